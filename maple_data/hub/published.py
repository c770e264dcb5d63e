"""What a repository holds before a push, and whether this dataset may take its place."""

from dataclasses import dataclass, field

from maple_data.dataset import DamagedDataset, Dataset, DatasetError
from maple_data.dataset.format.manifest import Manifest, parse_manifest
from maple_data.dataset.format.tables import PRIMARY, Shard, read_shards_table, scan_table
from maple_data.dataset.layout import CARD, MANIFEST
from maple_data.dataset.storage.hub_store import HubStore
from maple_data.hub.card import is_generated, split_card
from maple_data.hub.errors import HubError
from maple_data.hub.repository import Repository


@dataclass(frozen=True)
class Published:
    """The card and shards that readers see now. Both are empty before the first push."""

    card: str = ""
    shards: list[Shard] = field(default_factory=list)


def read_published(repository: Repository, dataset: Dataset, replace: bool) -> Published:
    """Refuses a repository that holds something else. With `replace`, another MAPLE dataset will do."""
    names = set(repository.files) - {".gitattributes"}
    if not names:
        return Published()
    store = HubStore(f"hf://datasets/{repository.name}@{repository.head or 'main'}", pin=False)
    card = store.read(CARD).decode("utf-8-sig", "replace") if CARD in names else ""
    manifest = _manifest(repository.name, store) if MANIFEST in names else None
    if manifest and manifest.tables and manifest.format == "hf":
        try:
            if not replace:
                _check_same_dataset(repository.name, store, manifest, dataset)
            return Published(card, read_shards_table(store, manifest.tables.shards))
        except DamagedDataset as error:
            if replace:
                return Published(card)
            raise HubError(
                f"The tables of the dataset in {repository.name} are damaged. Pass --replace to push it anew."
            ) from error
    unfinished = is_generated(card) and MANIFEST not in names
    # A repository made on the website starts with a card that has only a header.
    fresh = names == {CARD} and not split_card(card)[1].strip()
    if not (unfinished or fresh):
        raise HubError(
            f"{repository.name} already holds something else (such as '{min(names - {CARD} or names)}'), so"
            " nothing was uploaded. Push to a new or empty repository."
        )
    return Published(card)


def _manifest(name: str, store: HubStore) -> Manifest:
    content = store.read(MANIFEST)
    try:
        return parse_manifest(content, name)
    except DatasetError as error:
        raise HubError(f"{error} Nothing was uploaded: push to a new or empty repository.") from error


def _check_same_dataset(name: str, store: HubStore, theirs: Manifest, dataset: Dataset) -> None:
    """Builds and removals keep a record of each file, so a dataset knows the files of its earlier states."""
    assert theirs.tables
    ours = dataset.manifest
    if (theirs.vae.sha256, theirs.settings) != (ours.vae.sha256, ours.settings):
        difference = "it was built with another VAE or other settings"
    else:
        known = {
            value
            for batch in dataset.files()
            for key in ("doc_id", "source")
            for value in batch[key].to_pylist()
        }
        unknown = [
            row["source"]
            for batch in scan_table(store, theirs.tables.files, ["source", "doc_id", "status"])
            for row in batch.to_pylist()
            if row["status"] == PRIMARY and row["source"] not in known and row["doc_id"] not in known
        ]
        if not unknown:
            return
        difference = f"this one lacks {len(unknown):,} of its documents, such as '{unknown[0]}'"
    raise HubError(
        f"{name} already holds another dataset: {difference}. Nothing was uploaded. Push to a new"
        " repository, or pass --replace to put this dataset in its place."
    )
