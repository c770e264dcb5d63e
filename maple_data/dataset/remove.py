"""Removing documents permanently."""

import dataclasses
import os
from collections.abc import Sequence
from itertools import groupby

from maple_core.errors import UsageError
from maple_core.files import escaped_name
from maple_data.dataset.format.manifest import read_published
from maple_data.dataset.format.tables import REMOVED, choose_primaries
from maple_data.dataset.storage import open_store
from maple_data.dataset.writing.transaction import open_transaction


def remove(location: str | os.PathLike[str], sources: Sequence[str]) -> list[str]:
    """Delete the pages of the documents named by source or doc_id, and keep later builds from adding them.

    Copies under other names go too. Returns the sources of all these files.
    """
    read_published(open_store(location))
    wanted = {escaped_name(source).removeprefix("./") for source in sources}
    with open_transaction(location) as transaction:
        files = transaction.files
        named = [file for file in files if file.source in wanted or file.doc_id in wanted]
        if unknown := wanted - {name for file in named for name in (file.source, file.doc_id) if name}:
            base = os.path.basename(min(unknown))
            similar = next((f.source for f in files if os.path.basename(f.source) == base), None)
            hint = f"Did you mean '{similar}'?" if similar else "Name files by their path within the input."
            raise UsageError(f"The dataset has no file '{min(unknown)}', so nothing was removed. {hint}")
        readable = (
            file for file in named if file.source in wanted and file.doc_id and file.status != REMOVED
        )
        for source, group in groupby(readable, lambda file: file.source):  # Files are sorted by source.
            if len(choices := {file.doc_id for file in group}) > 1:
                raise UsageError(
                    f"{len(choices)} different documents are named '{source}', so nothing was removed. "
                    f"Give a doc_id, which is the file's SHA-256: {', '.join(sorted(choices))}"
                )
        doc_ids = {file.doc_id for file in named} - {""}
        # A damaged shard cannot be rewritten without these pages, so it has to go whole.
        transaction.drop_damaged_shards(lambda held: not held.isdisjoint(doc_ids))
        # A file that was never read has no doc_id to block, so its record is deleted.
        unread = {file for file in named if not file.doc_id}
        transaction.files = choose_primaries(
            dataclasses.replace(file, status=REMOVED, metadata="{}") if file.doc_id in doc_ids else file
            for file in files
            if file not in unread
        )
        transaction.publish(receipts=False)
        return sorted(file.source for file in files if file in unread or file.doc_id in doc_ids)
