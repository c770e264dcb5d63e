"""Matching the files found now to the files that the dataset knows: same, changed, renamed, new or gone."""

import dataclasses
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from maple_data.build.discover import InputFile
from maple_data.dataset import tables
from maple_data.dataset.publish import elect_primaries
from maple_data.dataset.tables import FileRecord

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    files: list[FileRecord]
    """The new files table."""
    inputs: dict[str, InputFile]
    """Where each document can be read now, by doc_id."""
    replaced: int
    renamed: int
    missing: list[str]
    """Known files that are not in the input. They keep their pages."""
    unreadable: list[FileRecord]
    """Known files that cannot be read just now. They keep their pages too."""


class Inventory:
    """Call `recall` for each file found, `add` what is surveyed, and then `changes`.

    `roots` are the folders of earlier builds. They show whether a file has moved or has a namesake.
    """

    def __init__(
        self,
        published: Sequence[FileRecord],
        surveyed: Iterable[FileRecord],
        roots: Sequence[str],
        retry_failed: bool,
    ) -> None:
        self._published, self._roots, self._retry_failed = published, roots, retry_failed
        self._current: dict[str, FileRecord] = {}
        # A file is taken to be unchanged if its name, size and stamp are, even if its folder has moved.
        self._known: dict[tuple[str, int, str], FileRecord] = {}
        for record in (*surveyed, *published):
            for name in (record.origin, record.source):
                key = name, record.size, record.stamp
                if record.stamp and (key not in self._known or self._known[key].status == tables.FAILED):
                    self._known[key] = record

    def recall(self, file: InputFile, present: set[str]) -> FileRecord | None:
        """The file's record if it needs no survey. `present` holds the origins of all files found."""
        origin = file.origin
        record = self._known.get((origin, file.size, file.stamp))
        if record is None:
            moved = self._known.get((file.source, file.size, file.stamp))
            record = moved if moved and moved.origin not in present and not self._in_place(moved) else None
        if record is None:
            return None
        if record.status == tables.FAILED and (
            self._retry_failed or record.reason in tables.PASSING_FAILURES
        ):
            return None
        self._current[origin] = (
            record if record.origin == origin else dataclasses.replace(record, origin=origin)
        )
        return self._current[origin]

    def add(self, records: Iterable[FileRecord]) -> None:
        self._current.update((record.origin, record) for record in records)

    def first_pages(self, found: Sequence[InputFile], limit: int) -> int | None:
        """How many of the first files hold `limit` pages, or None if the surveyed ones do not."""
        pages = 0
        for count, file in enumerate(found):
            if pages >= limit:
                return count
            if file.origin not in self._current:
                return None
            pages += self._current[file.origin].pages
        return len(found)

    def changes(self, used: Sequence[InputFile], present: set[str]) -> Changes:
        """The table after this build. `used` are the files found, or under a limit the first of them."""
        now = [(file, self._current[file.origin]) for file in used]
        earlier = {record.origin: record for record in self._published if record.origin}
        absent = [record for record in earlier.values() if record.origin not in present]
        arrivals = [record for _, record in now if record.origin not in earlier]
        predecessors = _predecessors(arrivals, absent, self._in_place)
        inputs = {record.doc_id: file for file, record in reversed(now) if record.pages}
        # Metadata follows content. It passes to a file's new content only if the old has left the input.
        labels = {r.doc_id: r.metadata for r in self._published if r.pages and r.metadata != "{}"}

        table, unreadable, counts = [], [], Counter[str]()
        for _, record in now:
            old = earlier.pop(
                record.origin if record.origin in earlier else predecessors.get(record.origin, ""), None
            )
            if old is None:
                table.append(_newcomer(record, labels.get(record.doc_id, "{}")))
            elif not record.doc_id and old.pages:
                unreadable.append(record)
                table.append(old)
            elif record.doc_id == old.doc_id and old.pages:
                source = old.source if old.origin == record.origin else record.source
                counts["renamed"] += source != old.source
                place = {
                    "source": source,
                    "size": record.size,
                    "stamp": record.stamp,
                    "origin": record.origin,
                }
                updated = dataclasses.replace(old, **place)  # type: ignore[arg-type]
                table.append(old if updated == old else updated)
            else:
                counts["replaced"] += bool(old.pages) and old.status != tables.REMOVED
                inherited = "{}" if old.doc_id in inputs else old.metadata
                table.append(_newcomer(record, labels.get(record.doc_id, inherited)))
                if old.status == tables.REMOVED:  # The removed content stays barred, under any name.
                    table.append(dataclasses.replace(old, origin="", stamp="", pages=0))

        # A failure that has left the input has no pages to keep.
        kept = [old for old in earlier.values() if old.status != tables.FAILED or old.origin in present]
        # Nor has a document's spare name, once another name for it is at hand.
        kept = [
            r for r in kept if r.origin in present or r.doc_id not in inputs or r.status == tables.REMOVED
        ]
        missing = [r.source for r in kept if r.origin not in present and r.status != tables.REMOVED]
        placeless = [record for record in self._published if not record.origin]
        files = elect_primaries(table + kept + placeless)
        return Changes(files, inputs, counts["replaced"], counts["renamed"], missing, unreadable)

    def _in_place(self, record: FileRecord) -> bool:
        """Whether there is still a file where the record's was found."""
        paths = (os.path.join(root, record.source) for root in self._roots)
        return any(InputFile(path, "").origin == record.origin and os.path.lexists(path) for path in paths)


def _newcomer(record: FileRecord, metadata: str) -> FileRecord:
    """Until it is elected, a new name ranks below the one that a document already has."""
    status = tables.COPY if record.pages else record.status
    return dataclasses.replace(record, status=status, metadata=metadata)


def _predecessors(
    arrivals: Sequence[FileRecord], absent: Sequence[FileRecord], in_place: Callable[[FileRecord], bool]
) -> dict[str, str]:
    """For files at new places, the origin of the record that each continues.

    Equal content is a rename. An equal name is a change only if the whole folder has moved: the old file is
    gone, and most shared names have kept their content. Two inputs may well each hold their own `paper.pdf`.
    """
    by_source = {record.source: record for record in absent}
    namesakes = [(new, by_source.pop(new.source)) for new in arrivals if new.source in by_source]
    same = [(new, old) for new, old in namesakes if new.doc_id == old.doc_id]
    found = {new.origin: old.origin for new, old in same}

    taken = set(found.values())
    by_content = defaultdict(list)
    for old in sorted(absent, key=lambda record: record.status == tables.PRIMARY):
        if old.doc_id and old.origin not in taken:
            by_content[old.doc_id].append(old.origin)
    for new in arrivals:
        if new.origin not in found and by_content.get(new.doc_id):
            found[new.origin] = by_content[new.doc_id].pop()

    taken = set(found.values())
    different = [(new, old) for new, old in namesakes if new.origin not in found and old.origin not in taken]
    if 2 * len(same) >= len(namesakes):
        found |= {new.origin: old.origin for new, old in different if not in_place(old)}
    if different := [(new, old) for new, old in different if new.origin not in found]:
        logger.warning(
            "%d files, such as %s, have the name of a different file from another folder. Both are kept; "
            "`maple-data remove` drops a document by its doc_id.",
            len(different),
            different[0][0].source,
        )
    return found
