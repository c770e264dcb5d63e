"""The VAE that a dataset keeps, so that it stays decodable whatever later releases ship."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from maple_data.dataset.errors import DamagedDataset
from maple_data.dataset.format.manifest import VaeRecord
from maple_data.dataset.layout import VAE_FOLDER
from maple_data.dataset.storage import LocalStore, Store
from maple_data.vae import Vae, VaeFiles, load_vae


def store_vae(store: Store, found: VaeFiles, cell: int, channels: int) -> VaeRecord:
    """Copy the VAE into the dataset, unless it is a pinned hub model."""
    files = []
    store.delete(list(store.sizes(VAE_FOLDER)))  # A failed attempt may have left another VAE's files.
    if found.hub is None:
        config, *weights = found.files
        files.append(store.write(f"{VAE_FOLDER}/{config}", found.portable_config()))
        files += [store.write(f"{VAE_FOLDER}/{name}", (found.folder / name).read_bytes()) for name in weights]
    return VaeRecord(
        kind=found.kind, sha256=found.sha256, cell=cell, channels=channels, hub=found.hub, files=tuple(files)
    )


@contextlib.contextmanager
def stored_vae_path(store: Store, record: VaeRecord) -> Iterator[str | Path]:
    """Where to load the dataset's VAE from: its hub name, or a local folder whose files have been checked."""
    if problems := store.problems(record.files):
        raise DamagedDataset(f"{problems[0]} Copy it back from the VAE the dataset was built with.")
    if record.hub or isinstance(store, LocalStore):
        yield record.hub or Path(store.location, VAE_FOLDER)
        return
    with tempfile.TemporaryDirectory(prefix="maple-vae-") as scratch:
        for file in record.files:
            Path(scratch, Path(file.name).name).write_bytes(store.read_checked(file))
        yield Path(scratch)


def load_stored_vae(store: Store, record: VaeRecord, device: str = "cpu") -> Vae:
    with stored_vae_path(store, record) as path:
        return load_vae(path, device)
