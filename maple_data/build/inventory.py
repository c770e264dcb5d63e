"""Matching the files found now to the files that the dataset knows: same, changed, renamed, new or gone."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from maple_core.files import InputFile
from maple_core.terminal import counted
from maple_data.dataset.format import tables
from maple_data.dataset.format.tables import COPY, FAILED, PRIMARY, REMOVED, FileRecord

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Changes:
    """How the input differs from the dataset."""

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
    """Pass the records of the `unknown` files to `add` as they are scanned, then call `changes`.

    Args:
        found: The files in the input.
        published: The dataset's files table.
        scanned: The records that an interrupted build left.
        roots: The input folders of earlier builds. They tell a moved file from another of the same name.
        retry_failed: Whether files that failed before count as unknown.
    """

    def __init__(
        self,
        found: Sequence[InputFile],
        published: Sequence[FileRecord],
        scanned: Iterable[FileRecord],
        roots: Sequence[str],
        retry_failed: bool,
    ) -> None:
        self._found, self._published, self._roots = found, published, roots
        self._present = {file.origin for file in found}
        # A file is taken to be unchanged if its name, size and stamp are, even if its folder has moved.
        known: dict[tuple[str, int, str], FileRecord] = {}
        for each in (*scanned, *published):
            for name in (each.origin, each.source):
                key = name, each.size, each.stamp
                if each.stamp and (key not in known or known[key].status == FAILED):
                    known[key] = each

        self._current: dict[str, FileRecord] = {}
        self._counted_files = self._counted_pages = 0
        self.unknown: list[InputFile] = []
        for file in found:
            origin = file.origin
            record = known.get((origin, file.size, file.stamp))
            if record is None:
                moved = known.get((file.source, file.size, file.stamp))
                if moved and moved.origin not in self._present and not self._still_exists(moved):
                    record = replace(moved, origin=origin)
            retry = record and (retry_failed or record.reason in tables.TRANSIENT_FAILURES)
            if record is None or (record.status == FAILED and retry):
                self.unknown.append(file)
            else:
                self._current[origin] = record

    def add(self, records: Iterable[FileRecord]) -> None:
        self._current.update((record.origin, record) for record in records)

    def files_within(self, limit: int | None) -> int | None:
        """How many of the first files hold `limit` pages, or None if more must be scanned to tell."""
        while self._counted_files < len(self._found) and (limit is None or self._counted_pages < limit):
            if (record := self._current.get(self._found[self._counted_files].origin)) is None:
                return None
            self._counted_files += 1
            self._counted_pages += record.pages
        return self._counted_files

    def changes(self, count: int | None = None) -> Changes:
        """The files table after a build of the first `count` files found, or of all."""
        now, present = [(file, self._current[file.origin]) for file in self._found[:count]], self._present
        earlier = {record.origin: record for record in self._published if record.origin}
        absent = [record for record in earlier.values() if record.origin not in present]
        added = [record for _, record in now if record.origin not in earlier]
        predecessors = _predecessors(added, absent, self._still_exists)
        inputs = {record.doc_id: file for file, record in reversed(now) if record.pages}
        # Metadata follows content. It passes to a file's new content only if the old has left the input.
        metadata = {r.doc_id: r.metadata for r in self._published if r.pages and r.metadata != "{}"}

        table, unreadable, counts = [], [], Counter[str]()
        for _, record in now:
            origin = record.origin
            old = earlier.pop(predecessors.get(origin, origin), None)
            if old is None:
                table.append(_new_entry(record, metadata.get(record.doc_id, "{}")))
            elif not record.doc_id and old.pages:
                unreadable.append(record)
                table.append(old)
            elif record.doc_id == old.doc_id and old.pages:
                source = old.source if old.origin == origin else record.source
                counts["renamed"] += source != old.source
                updated = replace(old, source=source, size=record.size, stamp=record.stamp, origin=origin)
                table.append(old if updated == old else updated)
            else:
                counts["replaced"] += bool(old.pages) and old.status != REMOVED
                inherited = "{}" if old.doc_id in inputs else old.metadata
                table.append(_new_entry(record, metadata.get(record.doc_id, inherited)))
                if old.status == REMOVED:  # Remembered, so that it cannot return under any name.
                    table.append(replace(old, origin="", stamp="", pages=0))

        # Forget absent files that had failed, and absent copies of a document that is still in the input.
        kept = [r for r in earlier.values() if r.origin in present or r.status != FAILED]
        kept = [r for r in kept if r.origin in present or r.status == REMOVED or r.doc_id not in inputs]
        missing = [r.source for r in kept if r.origin not in present and r.status != REMOVED]
        without_origin = [record for record in self._published if not record.origin]
        files = tables.choose_primaries(table + kept + without_origin)
        return Changes(files, inputs, counts["replaced"], counts["renamed"], missing, unreadable)

    def _still_exists(self, record: FileRecord) -> bool:
        """Whether there is still a file where the record's was found."""
        paths = (os.path.join(root, record.source) for root in self._roots)
        return any(InputFile(path, "").origin == record.origin and os.path.lexists(path) for path in paths)


def _new_entry(record: FileRecord, metadata: str) -> FileRecord:
    """It enters as a copy, so that a document which already has a name keeps it."""
    status = COPY if record.pages else record.status
    return replace(record, status=status, metadata=metadata)


def _predecessors(
    added: Sequence[FileRecord], absent: Sequence[FileRecord], still_exists: Callable[[FileRecord], bool]
) -> dict[str, str]:
    """For each file at a new path that was renamed or moved there, its earlier origin, by its new one.

    Equal content is a rename. An equal name is a change only if the whole folder has moved: the old file is
    gone, and most shared names have kept their content. Two inputs may well each hold their own `paper.pdf`.
    """
    by_source = {record.source: record for record in absent}
    same_name = [(new, by_source.pop(new.source)) for new in added if new.source in by_source]
    same = [(new, old) for new, old in same_name if new.doc_id == old.doc_id]
    found = {new.origin: old.origin for new, old in same}

    taken = set(found.values())
    by_content = defaultdict(list)
    for old in sorted(absent, key=lambda record: record.status == PRIMARY):
        if old.doc_id and old.origin not in taken:
            by_content[old.doc_id].append(old.origin)
    for new in added:
        if new.origin not in found and by_content.get(new.doc_id):
            found[new.origin] = by_content[new.doc_id].pop()

    taken = set(found.values())
    different = [(new, old) for new, old in same_name if new.origin not in found and old.origin not in taken]
    if 2 * len(same) >= len(same_name):
        found |= {new.origin: old.origin for new, old in different if not still_exists(old)}
    if different := [(new, old) for new, old in different if new.origin not in found]:
        logger.warning(
            "%s the name of a different file from another folder, such as %s. Both are kept; "
            "`maple-data remove` drops a document by its doc_id.",
            counted(len(different), "file has", "files have"),
            different[0][0].source,
        )
    return found
