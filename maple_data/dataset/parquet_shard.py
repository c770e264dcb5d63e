"""A shard as one Parquet file, which plain `datasets.load_dataset` reads."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from maple_data.dataset.manifest import Manifest
from maple_data.dataset.page import Page
from maple_data.dataset.store import Store

_COLUMNS = {
    "doc_id": pa.string(),
    "source": pa.string(),
    "number": pa.int32(),
    "text": pa.string(),
    "grid": pa.list_(pa.int32()),
    "size": pa.list_(pa.int32()),
    "latents": pa.list_(pa.float16()),
    "pos_1d": pa.list_(pa.int16()),
    "pos_2d": pa.list_(pa.list_(pa.int16())),
    "background": pa.list_(pa.uint8()),
}
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
COLUMN_NAMES = (*_COLUMNS, "image")
"""Names that a metadata column cannot have."""


def parquet_schema(manifest: Manifest) -> pa.Schema:
    columns = dict(_COLUMNS)
    features = {}
    if manifest.settings.images:
        columns["image"] = _IMAGE
        features["image"] = {"_type": "Image"}
    columns |= {name: pa.type_for_alias(kind) for name, kind in sorted(manifest.metadata_columns.items())}
    return pa.schema(
        columns, {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    )


def _one_list(values: Any) -> pa.ListArray:
    return pa.ListArray.from_arrays(pa.array([0, len(values)], pa.int32()), values)


def _row(page: Page, schema: pa.Schema) -> pa.RecordBatch:
    pairs = pa.ListArray.from_arrays(
        np.arange(0, page.pos_2d.size + 1, 2, dtype=np.int32), page.pos_2d.astype(np.int16).ravel()
    )
    columns = {
        "latents": _one_list(page.latents.astype(np.float16, copy=False).ravel()),
        "pos_1d": _one_list(page.pos_1d.astype(np.int16)),
        "pos_2d": _one_list(pairs),
        "background": _one_list(page.background.ravel()),
    }
    for field in schema:
        if field.name == "image":
            columns["image"] = pa.array([{"bytes": page.png, "path": None}], _IMAGE)
        elif field.name not in _COLUMNS:
            value = page.metadata.get(field.name)
            if field.type == pa.string() and not isinstance(value, str | None):
                value = json.dumps(value)  # A column of mixed or nested values.
            columns[field.name] = pa.array([value], field.type)
        elif field.name not in columns:
            columns[field.name] = pa.array([getattr(page, field.name)], field.type)
    return pa.RecordBatch.from_pydict(columns, schema)


def encode_parquet(pages: Sequence[Page], manifest: Manifest) -> memoryview:
    """The file's bytes, which are the same for the same pages.

    Each page is a row group. Parquet is read a group at a time, and training reads pages at random.
    """
    schema = parquet_schema(manifest)
    sink = pa.BufferOutputStream()
    positions = ["pos_1d.list.element", "pos_2d.list.element.list.element"]
    with pq.ParquetWriter(
        sink,
        schema,
        # Latents and PNGs do not compress.
        compression=dict.fromkeys(["text", "background.list.element", *positions], "zstd"),
        use_dictionary=False,
        write_statistics=False,
        write_page_index=True,
        write_page_checksum=True,
        write_batch_size=2**16,
    ) as writer:
        for page in pages:
            writer.write_batch(_row(page, schema))
    return memoryview(sink.getvalue())


class ParquetShard:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        with store.open(name) as file:
            self._footer = pq.read_metadata(file)
        self._images = "image" in self._footer.schema.to_arrow_schema().names

    def _read(self, row: int, columns: list[str]) -> dict[str, pa.Array]:
        # Opened for each read: a file position shared across a fork would be a race.
        with self._store.open(self._name) as file:
            remote = self._store.local_path(self._name) is None
            reader = pq.ParquetFile(file, metadata=self._footer, pre_buffer=remote)
            table = reader.read_row_group(row, columns, use_threads=False)
        return {name: table[name].chunk(0) for name in columns}

    def text(self, row: int) -> str:
        text: str = self._read(row, ["text"])["text"][0].as_py()
        return text

    def page(self, row: int) -> Page:
        """The page without its source and metadata, which the files table holds."""
        names = [name for name in _COLUMNS if name not in ("source", "pos_1d")]
        values = self._read(row, [*names, "image"] if self._images else names)
        pos_2d = values["pos_2d"].values.values.to_numpy().astype(np.int64).reshape(-1, 2)
        width, height = values["size"][0].as_py()
        return Page(
            latents=values["latents"].values.to_numpy().reshape(len(pos_2d), -1).copy(),
            pos_2d=pos_2d,
            background=values["background"].values.to_numpy().reshape(*values["grid"][0].as_py(), 3).copy(),
            size=(width, height),
            text=values["text"][0].as_py(),
            source="",
            number=values["number"][0].as_py(),
            doc_id=values["doc_id"][0].as_py(),
            png=values["image"][0]["bytes"].as_py() if self._images else None,
        )
