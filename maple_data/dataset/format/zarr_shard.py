"""A shard as a zarr v3 group: flat arrays of values, with each page's offsets in the attributes.

zarr writes it, so any zarr library reads it. This reader takes byte ranges from the chunks itself: through
zarr, random reads are several times slower, as benchmarks/dataset_size.py measures.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maple_data.dataset.format.fields import IMAGE, Field, stored_fields
from maple_data.dataset.format.manifest import Manifest
from maple_data.dataset.page import Page
from maple_data.dataset.storage import Store, StoredFile

_CHUNK_BYTES = 2**20
_CRC_BYTES = 4


def encode_zarr(pages: Sequence[Page], manifest: Manifest) -> Iterator[tuple[str, bytes]]:
    """The group's files as (name within the group, bytes), one array at a time."""
    import zarr
    from zarr.codecs import BytesCodec, Crc32cCodec
    from zarr.storage import MemoryStore

    attributes: dict[str, Any] = {"offsets": {}}
    for field in stored_fields(manifest):
        if field.offsets is None:
            if not field.derived:  # Without `source`, renaming a file rewrites no zarr shard.
                attributes[field.name] = [field.value(page) for page in pages]
            continue
        parts = [_to_rows(field.value(page)) for page in pages]
        attributes["offsets"][field.offsets] = np.cumsum([0, *map(len, parts)])
        values = np.concatenate(parts)
        rest, length = values.shape[1:], max(len(values), 1)
        # Equal chunks that barely overshoot the array, since the last one is padded.
        count = max(-(-values.nbytes // _CHUNK_BYTES), 1)
        chunk = -(-length // count)
        files: dict[str, Any] = {}
        zarr.create_array(
            MemoryStore(files),
            data=values,
            chunks=(chunk, *rest),
            shards=(-(-length // chunk) * chunk, *rest),
            serializer=BytesCodec(endian="little"),
            compressors=Crc32cCodec(),
            config={"write_empty_chunks": True},
        )
        yield from ((f"{field.name}/{name}", files[name].to_bytes()) for name in sorted(files))
    group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    yield "zarr.json", json.dumps(group, default=np.ndarray.tolist).encode()


def _to_rows(value: str | bytes | NDArray[Any]) -> NDArray[Any]:
    if isinstance(value, np.ndarray):
        return value.reshape(-1, value.shape[-1]) if value.ndim > 1 else value
    return np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)


class _Array:
    """Row ranges of one sharded array."""

    def __init__(self, store: Store, folder: str, sizes: dict[str, int]) -> None:
        description = json.loads(store.read(f"{folder}/zarr.json"))
        self._store = store
        self._dtype = np.dtype(description["data_type"]).newbyteorder("<")
        self._chunk, *self._rest = description["codecs"][0]["configuration"]["chunk_shape"]
        self._row_bytes = self._dtype.itemsize * int(np.prod(self._rest))
        self._file = f"{folder}/c" + "/0" * len(description["shape"])
        if count := -(-description["shape"][0] // self._chunk):
            # The file ends with an (offset, length) pair for each chunk, and their checksum.
            end = sizes[self._file] - _CRC_BYTES
            self._starts = np.frombuffer(store.read(self._file, end - 16 * count, end), "<u8")[::2].tolist()

    def read(self, start: int, stop: int) -> NDArray[Any]:
        data = bytearray()
        row = start
        while row < stop:
            chunk, skipped = divmod(row, self._chunk)
            rows = min(stop - row, self._chunk - skipped)
            first = self._starts[chunk] + skipped * self._row_bytes
            data += self._store.read(self._file, first, first + rows * self._row_bytes)
            row += rows
        return np.frombuffer(data, self._dtype).reshape(stop - start, *self._rest)


class ZarrShard:
    def __init__(self, store: Store, folder: str, files: Sequence[StoredFile]) -> None:
        self._store, self._folder = store, folder
        self._sizes = {file.name: file.size for file in files}
        self._attributes = json.loads(store.read(f"{folder}/zarr.json"))["attributes"]
        self._arrays: dict[str, _Array] = {}

    def read(self, row: int, fields: Sequence[Field]) -> dict[str, Any]:
        """One page's values, by field name."""
        return {field.name: self._value(row, field) for field in fields}

    def _value(self, row: int, field: Field) -> Any:
        if field.offsets is None:
            return self._attributes[field.name][row]
        if field.name not in self._arrays:
            self._arrays[field.name] = _Array(self._store, f"{self._folder}/{field.name}", self._sizes)
        rows = self._arrays[field.name].read(*self._attributes["offsets"][field.offsets][row : row + 2])
        if field.type == pa.string():
            return rows.tobytes().decode()
        return rows.tobytes() if field.type == IMAGE else rows
