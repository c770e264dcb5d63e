"""Which pages have no ledger row yet, dealt out as units of page ranges."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from maple_data.build.discover import InputFile
from maple_data.dataset import settle, tables
from maple_data.dataset.draft import Draft
from maple_data.dataset.publish import live_documents
from maple_data.dataset.tables import FileRecord


@dataclass(frozen=True, slots=True)
class Piece:
    """Pages `start` to `stop - 1` of a document."""

    file: InputFile
    record: FileRecord
    start: int
    stop: int


def plan(draft: Draft, inputs: Mapping[str, InputFile], retry_failed: bool, limit: int | None) -> list[Piece]:
    """The missing pages of the documents in `inputs` (by doc_id), in (doc_id, number) order.

    `limit` caps the pages that the dataset accounts for, so that a resumed build ends where an unbroken one
    does. It takes files in the order of their names.
    """
    documents = live_documents(draft.files)
    keys = draft.keys(documents, draft.all_shards())
    stands = settle.settle(keys, draft.manifest.settings.deduplicate).stands
    starts = np.cumsum([0, *(record.pages for record in documents)])
    rows = starts[keys.doc[stands]] + keys.number[stands]
    missing = np.ones(starts[-1], bool)
    missing[rows] = False
    retried = rows[keys.state[stands] <= (settle.FAILED if retry_failed else settle.PASSING)]

    if limit is not None:
        derived = sum(file.pages for file in draft.files if file.status != tables.PRIMARY)
        # A limit never shrinks a dataset: a changed file gets back the room that it gave up.
        room = max(max(limit, draft.manifest.summary.pages) - len(rows) - derived, 0)
        for n in sorted(range(len(documents)), key=lambda n: documents[n].source):
            if documents[n].doc_id in inputs:
                numbers = starts[n] + np.flatnonzero(missing[starts[n] : starts[n + 1]])
                missing[numbers[room:]] = False
                room = max(room - len(numbers), 0)
    missing[retried] = True

    pieces = []
    for n in np.flatnonzero(np.logical_or.reduceat(missing, starts[:-1])).tolist() if documents else ():
        if file := inputs.get(documents[n].doc_id):
            edges = np.flatnonzero(np.diff(missing[starts[n] : starts[n + 1]], prepend=False, append=False))
            pieces += [
                Piece(file, documents[n], start, stop) for start, stop in edges.reshape(-1, 2).tolist()
            ]
    return pieces


def count_pages(pieces: Iterable[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


class Units:
    """Cuts pieces into units that shrink towards the end, so that all workers finish together.

    A unit may span many small files, or be a part of a long one.
    """

    def __init__(self, pieces: Sequence[Piece], workers: int, smallest: int, largest: int) -> None:
        self._pieces, self._pages = deque(pieces), count_pages(pieces)
        self._workers, self._smallest, self._largest = workers, smallest, largest

    def take(self) -> list[Piece] | None:
        room = min(max(self._pages // (2 * self._workers), self._smallest), self._largest)
        unit = []
        while room and self._pieces:
            piece = self._pieces.popleft()
            if piece.stop - piece.start > room:
                self._pieces.appendleft(dataclasses.replace(piece, start=piece.start + room))
                piece = dataclasses.replace(piece, stop=piece.start + room)
            unit.append(piece)
            room -= piece.stop - piece.start
        self._pages -= count_pages(unit)
        # Pieces that were put back are out of order, and a shard keeps the first of equal pages.
        return sorted(unit, key=lambda piece: (piece.record.doc_id, piece.start)) or None

    def put_back(self, pieces: Sequence[Piece]) -> None:
        self._pieces.extendleft(reversed(pieces))
        self._pages += count_pages(pieces)
