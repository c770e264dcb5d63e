"""Dropping documents for good."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Sequence

from maple_core.errors import UsageError
from maple_data.dataset.draft import Draft, hold
from maple_data.dataset.manifest import read_published
from maple_data.dataset.publish import elect_primaries, publish
from maple_data.dataset.store import open_store
from maple_data.dataset.tables import REMOVED, escaped_name


def remove(location: str | os.PathLike[str], sources: Sequence[str]) -> list[str]:
    """Delete the pages of the documents named by source or doc_id, and keep later builds from adding them.

    Copies under other names go too. Returns the sources of all these files.
    """
    read_published(open_store(location))
    wanted = {escaped_name(source).removeprefix("./") for source in sources}
    with hold(location) as (store, lease, _):
        draft = Draft(store, lease, read_published(store)[0])
        named = [file for file in draft.files if file.source in wanted or file.doc_id in wanted]
        if unknown := wanted - {name for file in named for name in (file.source, file.doc_id) if name}:
            base = os.path.basename(min(unknown))
            similar = next((f.source for f in draft.files if os.path.basename(f.source) == base), None)
            hint = f"Did you mean '{similar}'?" if similar else "Name files by their path within the input."
            raise UsageError(f"The dataset has no file '{min(unknown)}', so nothing was removed. {hint}")
        namesakes = defaultdict(set)
        for file in named:
            if file.source in wanted and file.doc_id and file.status != REMOVED:
                namesakes[file.source].add(file.doc_id)
        for source, choices in namesakes.items():
            if len(choices) > 1:
                raise UsageError(
                    f"{len(choices)} different documents are named '{source}', so nothing was removed. "
                    f"Give a doc_id, which is the file's SHA-256: {', '.join(sorted(choices))}"
                )
        doc_ids = {file.doc_id for file in named}
        # A damaged shard cannot be rewritten without these pages, so it has to go whole.
        draft.forget_damaged_shards(lambda held: not held.isdisjoint(doc_ids))
        # A file that was never read has no doc_id to bar: its record just goes.
        unread = {file for file in named if not file.doc_id}
        draft.files = elect_primaries(
            dataclasses.replace(file, status=REMOVED, metadata="{}")
            if file.doc_id in doc_ids - {""}
            else file
            for file in draft.files
            if file not in unread
        )
        publish(draft, receipts=False)
        return sorted(
            f.source for f in [*unread, *draft.files] if f in unread or (f.doc_id and f.doc_id in doc_ids)
        )
