"""Shards in either container: writing, opening and rewriting them."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from maple_data.dataset.errors import DamagedDataset
from maple_data.dataset.manifest import Format, Manifest
from maple_data.dataset.page import Page, page_checksum, text_checksum
from maple_data.dataset.parquet_shard import ParquetShard, encode_parquet
from maple_data.dataset.store import Store
from maple_data.dataset.tables import WRITTEN, FileRecord, Shard
from maple_data.dataset.zarr_shard import ZarrShard, encode_zarr
from maple_data.vae import TILE

REPAIR = "Run `maple-data verify` on the dataset: it lists the damage and how to repair it."


def shard_path(name: str, format: Format) -> str:
    """Spread over 16 folders, since the hub allows 10,000 files in one."""
    return f"data/{name[0]}/{name}.{'zarr' if format == 'zarr' else 'parquet'}"


def labels_digest(manifest: Manifest, documents: Iterable[tuple[str, str, str]]) -> str:
    """Of (doc_id, source, metadata as JSON). A Parquet shard is out of date when this changes."""
    content = json.dumps([sorted(manifest.metadata_columns.items()), sorted(set(documents))])
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def labelled(page: Page, record: FileRecord) -> Page:
    return dataclasses.replace(page, source=record.source, metadata=json.loads(record.metadata))


def write_shard(store: Store, manifest: Manifest, pages: Sequence[Page], name: str | None = None) -> Shard:
    """Write `pages` under a fresh name. They belong to no dataset until the shard is committed."""
    name = name or secrets.token_hex(10)
    path = shard_path(name, manifest.format)
    if manifest.format == "zarr":
        parts = encode_zarr(pages, manifest.settings.images)
        files = tuple(store.write(f"{path}/{part}", data) for part, data in parts)
    else:
        files = (store.write(path, encode_parquet(pages, manifest)),)
    sums, squares = np.zeros((2, manifest.vae.channels))
    for page in pages:
        values = page.latents.astype(np.float32)
        sums += np.ones(len(values), np.float32) @ values
        squares += np.einsum("ld,ld->d", values, values)
    labels = ((page.doc_id, page.source, json.dumps(page.metadata, sort_keys=True)) for page in pages)
    return Shard(
        name=name,
        rows=len(pages),
        tokens=sum(len(page.latents) for page in pages),
        first=f"{pages[0].doc_id} {pages[0].number:09}",
        labels=labels_digest(manifest, labels),
        files=files,
        sums=tuple(sums.tolist()),
        squares=tuple(squares.tolist()),
    )


def written_row(page: Page, pixel_hash: bytes, cell: int, shard: str, row: int) -> dict[str, Any]:
    """The ledger's row for a stored page."""
    side = TILE // cell
    rows, columns = (-(-cells // side) for cells in page.grid)
    tiles = page.pos_2d[:, 0] // side * columns + page.pos_2d[:, 1] // side
    return {
        "doc_id": page.doc_id,
        "number": page.number,
        "status": WRITTEN,
        "pixel_hash": pixel_hash,
        "tokens": len(page.latents),
        "shard": shard,
        "row": row,
        "tile_columns": columns,
        "tile_counts": np.bincount(tiles, minlength=rows * columns).tolist(),
        "characters": len(page.text),
        "checksum": page_checksum(page),
        "text_checksum": text_checksum(page.text),
    }


def stored_path(shard: Shard, format: Format) -> str:
    """A push gives Parquet shards folders of its own, so theirs is the recorded path."""
    return shard_path(shard.name, format) if format == "zarr" else shard.files[0].name


def open_shard(store: Store, format: Format, shard: Shard) -> ZarrShard | ParquetShard:
    path = stored_path(shard, format)
    return ZarrShard(store, path, shard) if format == "zarr" else ParquetShard(store, path)


def read_shard(store: Store, format: Format, shard: Shard, rows: Iterable[int]) -> Iterator[Page]:
    """Unlabelled pages, after checking every byte of the shard: a copy must not hide damage."""
    try:
        for file in shard.files:
            store.read_checked(file)
    except DamagedDataset as error:
        raise DamagedDataset(f"{error} {REPAIR}") from None
    yield from map(open_shard(store, format, shard).page, rows)


@dataclass(frozen=True)
class Rewrite:
    """A shard to write again, with only `rows`, and with its documents' present names and metadata."""

    shard: Shard
    rows: list[int]
    documents: Mapping[str, FileRecord]


def rewrite_shard(store: Store, manifest: Manifest, job: Rewrite) -> Shard:
    pages = read_shard(store, manifest.format, job.shard, job.rows)
    return write_shard(store, manifest, [labelled(page, job.documents[page.doc_id]) for page in pages])
