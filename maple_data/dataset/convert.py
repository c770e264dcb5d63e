"""Copying a dataset from one container to the other, a shard at a time."""

import os

from maple_core.terminal import progress
from maple_data.dataset.format.manifest import Format, new_manifest
from maple_data.dataset.format.shards import write_shard
from maple_data.dataset.format.tables import file_records
from maple_data.dataset.layout import INPUTS, QUESTIONS, WORK
from maple_data.dataset.reader import Dataset
from maple_data.dataset.storage import LocalStore
from maple_data.dataset.writing.transaction import open_transaction


def convert(source: str | os.PathLike[str], out: str | os.PathLike[str], format: Format) -> None:
    """Copy a dataset into a new folder, in `format`. Pages, ledger and fingerprint stay the same."""
    dataset = Dataset(source)
    origin, old = dataset.store, dataset.manifest
    with open_transaction(out, must_be_new=True) as transaction:
        store = transaction.store
        transaction.create(new_manifest(format, old.vae, old.settings), resumable=False)
        transaction.set_files(file_records(dataset.files()))
        transaction.ledger = dataset.ledger
        with progress("Converting", len(dataset), "pages") as meter:
            for shard in dataset.shards():
                # Under the same name, which the ledger uses.
                pages = dataset.read_shard(shard)
                transaction.shards.append(write_shard(store, transaction.manifest, pages, shard.name))
                meter.advance(shard.rows)
        for file in old.vae.files:
            store.write(file.name, origin.read_checked(file))
        for name in () if origin.location.startswith("hf://") else origin.sizes(WORK):
            if name == QUESTIONS or (name == INPUTS and isinstance(store, LocalStore)):
                store.write(name, origin.read(name))
        transaction.publish()
