"""A dataset held open for change: the lease, the published state, and the receipts beyond it."""

import contextlib
import json
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from maple_data.dataset import journal
from maple_data.dataset.card import CARD, dataset_card
from maple_data.dataset.errors import DamagedDataset, DatasetError
from maple_data.dataset.lease import Lease
from maple_data.dataset.manifest import MANIFEST, Format, Manifest, Settings, VaeRecord, read_manifest
from maple_data.dataset.settle import Keys, scan_keys
from maple_data.dataset.store import WORK, LocalStore, Store, open_store
from maple_data.dataset.stored_vae import FOLDER as VAE_FOLDER
from maple_data.dataset.tables import (
    PRIMARY,
    FileRecord,
    Shard,
    file_records,
    gather,
    read_shards_table,
    scan_table,
)

logger = logging.getLogger(__name__)

SUSPECTS = f"{WORK}/damaged.json"
"""The shards that `verify` found damaged, for the next build to redo."""
_MARKER = "about.txt"
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|lost\+found|\._.*|\.manifest\.json\..*\.partial")
# Only files named as this package names them are ever deleted.
_OURS = re.compile(r"data/[0-9a-f]+/\.?[0-9a-f]{20}\.(zarr/|parquet).*|tables/\.?\w+-[0-9a-f]{16}\.parquet.*")


def existing_manifest(store: Store) -> Manifest | None:
    """The manifest to add to, or None for a place that is free. Any other folder is refused."""
    names = {name for name in store.entries() if not _LITTER.fullmatch(name)}
    if MANIFEST in names and (manifest := read_manifest(store)):
        # An attempt that committed nothing binds no one to its settings.
        return (
            manifest if manifest.tables or not journal.Journal(store, manifest.journal).is_empty() else None
        )
    if names and not (WORK in names and names <= {WORK, VAE_FOLDER}):
        raise DatasetError(
            f"{store.location} is not a MAPLE dataset and is not empty (it holds '{min(names - {WORK})}' "
            f"but no {MANIFEST}), so nothing was written. Choose a new or empty folder."
        )
    return None


def new_manifest(format: Format, vae: VaeRecord, settings: Settings) -> Manifest:
    return Manifest(format=format, vae=vae, settings=settings, journal=secrets.token_hex(8))


@contextlib.contextmanager
def hold(location: str | os.PathLike[str]) -> Iterator[tuple[Store, Lease, Manifest | None]]:
    """Become the one writer of a dataset, or of a place for a new one."""
    store = open_store(location)
    existing_manifest(store)  # A stranger's folder must not get even a lease.
    is_new = not os.path.exists(store.location)
    try:
        with Lease(store) as lease:
            if _MARKER not in store.entries(WORK):
                store.write(f"{WORK}/{_MARKER}", b"maple-data keeps the state of builds here.\n")
            try:
                yield store, lease, existing_manifest(store)
            finally:
                if MANIFEST not in store.entries():  # It failed before any work, so it leaves nothing.
                    notes = [name for name in store.sizes(WORK) if not name.startswith(f"{WORK}/lease-")]
                    store.delete([*store.sizes(VAE_FOLDER), *notes])
    finally:
        if isinstance(store, LocalStore):
            for folder in (VAE_FOLDER, WORK, "") if is_new else (VAE_FOLDER, WORK):
                with contextlib.suppress(OSError):  # Only empty folders go.
                    store.local_path(folder).rmdir()


class Draft:
    """Change `files` and `manifest`, commit receipts to `journal`, then `publish`."""

    def __init__(self, store: Store, lease: Lease, manifest: Manifest) -> None:
        self.store, self.lease, self.manifest = store, lease, manifest
        self.files: list[FileRecord] = []
        self.shards: list[Shard] = []
        if manifest.tables:
            self.files = file_records(scan_table(store, manifest.tables.files))
            self.shards = read_shards_table(store, manifest.tables.shards)
        else:
            store.write(MANIFEST, manifest.to_bytes())
        self._lost: set[str] = set()

    @property
    def journal(self) -> journal.Journal:
        return journal.Journal(self.store, self.manifest.journal)

    def all_shards(self, receipts: bool = True) -> list[Shard]:
        shards = self.shards + (self.journal.shards() if receipts else [])
        return [shard for shard in shards if shard.name not in self._lost]

    def ledger(self, receipts: bool = True) -> Iterator[tuple[pa.RecordBatch, bool]]:
        """Published rows and then the receipts', each batch with whether it is from receipts."""
        if self.manifest.tables:
            yield from ((batch, False) for batch in scan_table(self.store, self.manifest.tables.ledger))
        if receipts:
            yield from ((batch, True) for batch in gather(self.journal.ledger()))

    def keys(self, documents: Sequence[FileRecord], shards: Sequence[Shard], receipts: bool = True) -> Keys:
        return scan_keys(
            self.ledger(receipts),
            {record.doc_id: n for n, record in enumerate(documents)},
            {shard.name: n for n, shard in enumerate(shards)},
        )

    def forget_damaged_shards(self, give_up: Callable[[set[str]], bool]) -> int:
        """Drop shards that have a missing or cut file, or that `verify` flagged. Returns how many.

        `give_up` is asked about each one's live doc_ids, since a shard that stays can still be restored.
        """
        sizes = self.store.sizes("data")
        suspects = set()
        with contextlib.suppress(FileNotFoundError):
            suspects = set(json.loads(self.store.read(SUSPECTS)))
        damaged: dict[str, set[str]] = {
            shard.name: set()
            for shard in self.all_shards()
            if any(sizes.get(file.name) != file.size for file in shard.files)
            or (shard.name in suspects and shard_damage(self.store, shard))
        }
        if not damaged:
            return 0
        for batch, _ in self.ledger():
            rows = batch.filter(pc.is_in(batch["shard"], pa.array(list(damaged))))
            for name, doc_id in zip(rows["shard"].to_pylist(), rows["doc_id"].to_pylist(), strict=True):
                damaged[name].add(doc_id)
        live = {file.doc_id for file in self.files if file.status == PRIMARY}
        for name, doc_ids in damaged.items():
            if give_up(doc_ids & live):
                logger.warning("Shard %s is damaged, so its pages have to be built again.", name)
                self._lost.add(name)
            else:
                logger.warning(
                    "Shard %s is damaged, and stays so: it holds documents that are not in this input. "
                    "Restore it from a copy, or build from their PDFs too, or `maple-data remove` them: %s",
                    name,
                    " ".join(sorted(doc_ids & live)[:5]),
                )
        return len(self._lost)

    def commit(self, manifest: Manifest, shards: list[Shard]) -> None:
        """Publish, in one write, a manifest whose tables and shards are already stored."""
        self.lease.check()
        self.store.write(MANIFEST, manifest.to_bytes())
        self.manifest, self.shards = manifest, shards
        self.tidy()

    def tidy(self) -> None:
        """Bring the card up to date, then delete the files that nothing names."""
        if tables := self.manifest.tables:
            card = dataset_card(self.manifest, self.shards).encode()
            if CARD not in self.store.entries() or self.store.read(CARD) != card:
                self.store.write(CARD, card)
        named = {file.name for shard in self.shards + self.journal.shards() for file in shard.files}
        if tables:
            named |= {tables.files.name, tables.ledger.name, tables.shards.name}
        stored = self.store.sizes("data") | self.store.sizes("tables")
        garbage = [name for name in stored if name not in named and _OURS.fullmatch(name)]
        garbage += [
            name
            for name in self.store.sizes(WORK)
            if name.startswith(journal.PREFIX) and not name.startswith(f"{self.journal.folder}/")
        ]
        self.lease.check()
        self.store.delete(garbage)


def shard_damage(store: Store, shard: Shard) -> list[str]:
    """What is wrong with each of the shard's files, reading every byte."""
    problems = []
    for file in shard.files:
        try:
            store.read_checked(file)
        except DamagedDataset as error:
            problems.append(str(error))
    return problems
