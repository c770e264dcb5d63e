"""A shard as a zarr v3 group: flat arrays of values, with each page's offsets in the attributes.

zarr writes it, so any zarr library reads it. This reader takes byte ranges from the uncompressed chunks
itself, because a zarr call costs a millisecond or more and a page needs four.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maple_data.dataset.page import Page
from maple_data.dataset.store import Store
from maple_data.dataset.tables import Shard

_CHUNK_BYTES = 2**20
_CRC_BYTES = 4
# Which list of offsets divides each array into pages.
_OFFSETS = {
    "latents": "cells",
    "pos_1d": "cells",
    "pos_2d": "cells",
    "background": "background",
    "text": "text",
    "image": "image",
}


def _values(page: Page, array: str) -> NDArray[Any]:
    if array in ("text", "image"):
        return np.frombuffer(page.text.encode() if array == "text" else page.png or b"", np.uint8)
    if array == "background":
        return page.background.reshape(-1, 3)
    values: NDArray[Any] = getattr(page, array)
    return values.astype("<f2" if array == "latents" else "<i2", copy=False)


def encode_zarr(pages: Sequence[Page], images: bool) -> Iterator[tuple[str, memoryview]]:
    """The group's files as (name within the group, bytes), one array at a time."""
    import zarr
    from zarr.codecs import BytesCodec, Crc32cCodec
    from zarr.storage import MemoryStore

    written: dict[str, Any] = {}

    def drain() -> Iterator[tuple[str, memoryview]]:
        for name in sorted(written):
            yield name, written.pop(name).as_numpy_array().view(np.uint8).data

    offsets = {}
    for array in _OFFSETS:
        if array == "image" and not images:
            continue
        parts = [_values(page, array) for page in pages]
        offsets[_OFFSETS[array]] = np.cumsum([0, *map(len, parts)]).tolist()
        values = np.concatenate(parts)
        rest, length = values.shape[1:], max(len(values), 1)
        # Equal chunks that barely overshoot the array, since the last one is padded.
        count = max(-(-values.nbytes // _CHUNK_BYTES), 1)
        chunk = -(-length // count)
        zarr.create_array(
            MemoryStore(written),
            name=array,
            data=values,
            chunks=(chunk, *rest),
            shards=(-(-length // chunk) * chunk, *rest),
            serializer=BytesCodec(endian="little"),
            compressors=Crc32cCodec(),
            config={"write_empty_chunks": True},
        )
        del values, written["zarr.json"]
        yield from drain()
    attributes = {
        "doc_id": [page.doc_id for page in pages],
        "number": [int(page.number) for page in pages],
        "grid": [page.grid for page in pages],
        "size": [[int(side) for side in page.size] for page in pages],
        "offsets": offsets,
    }
    zarr.create_group(MemoryStore(written), attributes=attributes)
    yield from drain()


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
    def __init__(self, store: Store, folder: str, shard: Shard) -> None:
        self._store, self._folder = store, folder
        self._sizes = {file.name: file.size for file in shard.files}
        self._pages = json.loads(store.read(f"{folder}/zarr.json"))["attributes"]
        self._arrays: dict[str, _Array] = {}

    def _read(self, array: str, row: int) -> NDArray[Any]:
        if array not in self._arrays:
            self._arrays[array] = _Array(self._store, f"{self._folder}/{array}", self._sizes)
        return self._arrays[array].read(*self._pages["offsets"][_OFFSETS[array]][row : row + 2])

    def text(self, row: int) -> str:
        return self._read("text", row).tobytes().decode()

    def page(self, row: int) -> Page:
        """The page without its source and metadata, which the files table holds."""
        width, height = self._pages["size"][row]
        return Page(
            latents=self._read("latents", row),
            pos_2d=self._read("pos_2d", row).astype(np.int64),
            background=self._read("background", row).reshape(*self._pages["grid"][row], 3),
            size=(width, height),
            text=self.text(row),
            source="",
            number=self._pages["number"][row],
            doc_id=self._pages["doc_id"][row],
            png=self._read("image", row).tobytes() if "image" in self._pages["offsets"] else None,
        )
