"""A shard as one Parquet file, which plain `datasets.load_dataset` reads."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from maple_data.dataset.format.fields import IMAGE, Field, stored_fields
from maple_data.dataset.format.manifest import Manifest
from maple_data.dataset.page import Page
from maple_data.dataset.storage import Store


def encode_parquet(pages: Sequence[Page], manifest: Manifest) -> bytes:
    """The file's bytes, which are the same for the same pages.

    Each page is a row group. Parquet is read a group at a time, and training reads pages at random.
    """
    fields = stored_fields(manifest)
    metadata = {name: pa.type_for_alias(kind) for name, kind in sorted(manifest.metadata_columns.items())}
    schema = pa.schema({field.name: field.type for field in fields} | metadata)
    if manifest.settings.images:
        features = {"info": {"features": {"image": {"_type": "Image"}}}}
        schema = schema.with_metadata({"huggingface": json.dumps(features)})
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
            values = [field.value(page) for field in fields] + [page.metadata.get(name) for name in metadata]
            writer.write_batch(pa.record_batch(list(map(_to_arrow, values, schema.types)), schema))
    return bytes(sink.getvalue())


def _to_arrow(value: Any, kind: pa.DataType) -> pa.Array:
    """A column of one row."""
    if isinstance(value, np.ndarray):
        column = pa.array(value.ravel())
        if value.ndim == 0:
            return column
        if pa.types.is_list(kind.value_type):
            column = pa.ListArray.from_arrays(np.arange(0, value.size + 1, value.shape[1]), column)
        return pa.ListArray.from_arrays([0, len(column)], column)
    if kind == IMAGE:
        value = {"bytes": value, "path": None}
    elif kind == pa.string() and not isinstance(value, str | None):
        value = json.dumps(value)  # Metadata of mixed or nested values.
    return pa.array([value], kind)


def _from_arrow(column: pa.Array) -> Any:
    if not isinstance(column, pa.ListArray):
        return column[0]["bytes"].as_py() if column.type == IMAGE else column[0].as_py()
    while isinstance(column, pa.ListArray):
        column = column.values
    return column.to_numpy().copy()


class ParquetShard:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        with store.open(name) as file:
            self._footer = pq.read_metadata(file)

    def read(self, row: int, fields: Sequence[Field]) -> dict[str, Any]:
        """One page's values, by field name."""
        # Opened for each read: a file position shared across a fork would be a race.
        with self._store.open(self._name) as file:
            remote = self._store.local_path(self._name) is None
            reader = pq.ParquetFile(file, metadata=self._footer, pre_buffer=remote)
            table = reader.read_row_group(row, [field.name for field in fields], use_threads=False)
        return {field.name: _from_arrow(table[field.name].chunk(0)) for field in fields}
