"""The VAE that a dataset keeps, so that it stays decodable whatever later releases ship."""

import tempfile
from pathlib import Path

from maple_data.dataset.errors import DamagedDataset
from maple_data.dataset.manifest import VaeRecord
from maple_data.dataset.store import LocalStore, Store
from maple_data.vae import Vae, VaeFiles, load_vae

FOLDER = "vae"


def store_vae(store: Store, found: VaeFiles, cell: int, channels: int) -> VaeRecord:
    """Copy the VAE into the dataset, unless it is a pinned hub model."""
    files = []
    store.delete(list(store.sizes(FOLDER)))  # Of an attempt that got no further.
    if found.hub is None:
        config, *weights = found.files
        files.append(store.write(f"{FOLDER}/{config}", found.portable_config()))
        files += [store.write(f"{FOLDER}/{name}", (found.folder / name).read_bytes()) for name in weights]
    return VaeRecord(
        kind=found.kind, sha256=found.sha256, cell=cell, channels=channels, hub=found.hub, files=tuple(files)
    )


def load_stored_vae(store: Store, record: VaeRecord, device: str = "cpu") -> Vae:
    if record.hub is not None:
        return load_vae(record.hub, device)
    with tempfile.TemporaryDirectory(prefix="maple-vae-") as scratch:
        local = isinstance(store, LocalStore)
        for file in record.files:
            try:
                data = store.read_checked(file)
            except DamagedDataset as error:
                raise DamagedDataset(
                    f"{error} Copy it back from the VAE the dataset was built with."
                ) from None
            if not local:
                Path(scratch, Path(file.name).name).write_bytes(data)
        return load_vae(Path(store.location, FOLDER) if local else Path(scratch), device)
