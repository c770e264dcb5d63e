"""A dataset from pages already in hand, with no PDFs and no Ray."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from maple_data.dataset.draft import Draft, hold, new_manifest
from maple_data.dataset.errors import DatasetError
from maple_data.dataset.manifest import ColumnType, Format, Settings
from maple_data.dataset.page import Page
from maple_data.dataset.publish import elect_primaries, publish
from maple_data.dataset.shards import write_shard, written_row
from maple_data.dataset.stored_vae import store_vae
from maple_data.dataset.tables import FileRecord
from maple_data.vae import load_vae, locate_vae


def column_types(rows: Iterable[Mapping[str, Any]]) -> dict[str, ColumnType]:
    """The Parquet type of each metadata key. Mixed or nested values make a column of JSON text."""
    seen: dict[str, set[type]] = {}
    for row in rows:
        for name, value in row.items():
            too_large = isinstance(value, int) and abs(value) >= 2**53
            seen.setdefault(name, set()).add(str if too_large else type(value))
    known: list[tuple[set[type], ColumnType]] = [
        ({bool}, "bool"),
        ({int}, "int64"),
        ({float}, "float64"),
        ({int, float}, "float64"),
    ]
    return {
        name: next((kind for types, kind in known if seen[name] - {type(None)} == types), "string")
        for name in sorted(seen)
    }


def write_dataset(
    pages: Iterable[Page],
    out: str | os.PathLike[str],
    vae: str | os.PathLike[str] = "page",
    format: Format = "zarr",
    shard_pages: int = 256,
) -> None:
    """Write a new dataset of `pages`, whose latents are `vae`'s. None is filtered or deduplicated."""
    name = os.fspath(vae)
    found, model = locate_vae(name), load_vae(name)
    remaining = iter(pages)
    group = list(itertools.islice(remaining, shard_pages))
    settings = Settings(images=bool(group) and group[0].png is not None, deduplicate=False)
    with hold(out) as (store, lease, existing):
        if existing is not None:
            raise DatasetError(f"{store.location} already holds a dataset. Write into a new folder.")
        record = store_vae(store, found, model.cell, model.channels)
        draft = Draft(store, lease, new_manifest(format, record, settings))
        files: dict[str, FileRecord] = {}
        seen: set[bytes] = set()
        while group:
            ids = [xxhash.xxh3_128_digest(f"{page.doc_id} {page.number}".encode()) for page in group]
            for page, page_id in zip(group, ids, strict=True):
                _check(page, model.channels, settings.images, repeated=page_id in seen)
                seen.add(page_id)
                count = max(page.number + 1, files[page.doc_id].pages if page.doc_id in files else 0)
                metadata = json.dumps(page.metadata, sort_keys=True)
                files[page.doc_id] = FileRecord(page.source, page.doc_id, count, metadata=metadata)
            shard = write_shard(store, draft.manifest, group)
            rows = [
                written_row(page, ids[row], model.cell, shard.name, row) for row, page in enumerate(group)
            ]
            draft.journal.commit_pages(rows, shard)
            group = list(itertools.islice(remaining, shard_pages))
        draft.files = elect_primaries(files.values())
        columns = column_types(json.loads(file.metadata) for file in draft.files)
        draft.manifest = draft.manifest.model_copy(update={"metadata_columns": columns})
        publish(draft)


def _check(page: Page, channels: int, images: bool, repeated: bool) -> None:
    raster = page.pos_2d[:, 0] * page.grid[1] + page.pos_2d[:, 1]
    faults = {
        "is given twice": repeated,
        "has no cells": len(raster) == 0,
        f"needs latents of shape [{len(raster)}, {channels}]": page.latents.shape != (len(raster), channels),
        "has latents that are not finite in float16": not np.isfinite(page.latents.astype(np.float16)).all(),
        "has cells outside its grid": bool(((page.pos_2d < 0) | (page.pos_2d >= page.grid)).any()),
        "has cells that are not in raster order": bool((np.diff(raster) <= 0).any()),
        "must have an image if and only if the first page has": (page.png is not None) != images,
    }
    for fault, found in faults.items():
        if found:
            raise DatasetError(f"Page {page.number} of {page.source} {fault}.")
