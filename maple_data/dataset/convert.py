"""From one container to the other, a shard at a time."""

import os
from collections.abc import Callable

from maple_core.terminal import progress
from maple_data.dataset.draft import Draft, hold, new_manifest
from maple_data.dataset.errors import DatasetError
from maple_data.dataset.manifest import Format, Tables, read_published
from maple_data.dataset.page import Page
from maple_data.dataset.publish import live_documents, stored_bytes
from maple_data.dataset.reader import INPUTS, Dataset
from maple_data.dataset.shards import labelled, read_shard, write_shard
from maple_data.dataset.store import WORK, LocalStore
from maple_data.dataset.tables import Shard, file_records, write_shards_table

QUESTIONS = f"{WORK}/questions.json"
"""The questions given to `--decontaminate`, for later builds."""


def shard_reader(dataset: Dataset) -> Callable[[Shard], list[Page]]:
    """A function from one of the dataset's shards to its pages, checked and labelled."""
    documents = {record.doc_id: record for record in live_documents(file_records(dataset.files()))}

    def read(shard: Shard) -> list[Page]:
        pages = read_shard(dataset.store, dataset.manifest.format, shard, range(shard.rows))
        return [labelled(page, documents[page.doc_id]) for page in pages]

    return read


def convert(source: str | os.PathLike[str], out: str | os.PathLike[str], format: Format) -> None:
    """Copy a dataset into `format`. Pages, ledger and fingerprint stay the same."""
    dataset = Dataset(source)
    origin = dataset.store
    manifest, tables = read_published(origin)
    with hold(out) as (store, lease, existing):
        if existing is not None:
            raise DatasetError(f"{store.location} already holds a dataset. Convert into a new folder.")
        blank = new_manifest(format, manifest.vae, manifest.settings)
        draft = Draft(store, lease, blank)
        target = manifest.model_copy(update={"format": format, "journal": blank.journal})
        read, shards = shard_reader(dataset), []
        with progress("Converting", len(dataset), "pages") as meter:
            for shard in dataset.shards():
                # Under the same name, so that the ledger holds as it is.
                shards.append(write_shard(store, target, read(shard), shard.name))
                meter.advance(shard.rows)
        for file in (tables.files, tables.ledger, *manifest.vae.files):
            store.write(file.name, origin.read_checked(file))
        if not origin.location.startswith("hf://"):
            for name in origin.sizes(WORK):
                if name == QUESTIONS or (name == INPUTS and isinstance(store, LocalStore)):
                    store.write(name, origin.read(name))
        changes = {
            "tables": Tables(
                files=tables.files, ledger=tables.ledger, shards=write_shards_table(store, shards)
            ),
            "summary": manifest.summary.model_copy(update={"bytes": stored_bytes(shards)}),
        }
        draft.commit(target.model_copy(update=changes), shards)
