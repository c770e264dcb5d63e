"""One zarr v3 array, chunked by rows and stored as a single sharded file.

Any zarr library reads it. numcodecs does the compression, but the layout is written and read here, because
zarr's own calls make both several times slower: benchmarks/dataset_size.py measures that.
"""

import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
from numpy.typing import NDArray

from maple_data.dataset.format.rounding import ZERO_CODE, from_codes, is_rounded, to_codes
from maple_data.dataset.storage import Store

# A compressed chunk is decoded whole, so it holds about a page at most. A plain one is read in part.
_SMALLEST_CHUNK_BYTES, _LARGEST_CHUNK_BYTES, _PLAIN_CHUNK_BYTES = 2**13, 2**15, 2**20
_BYTES, _CHECKSUM = {"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}
_SCALED = "numcodecs.fixedscaleoffset"
_CRC_BYTES = 4
numcodecs.blosc.use_threads = False  # As zarr sets it: Blosc's shared threads do not survive a fork.


def encode_array(
    parts: Sequence[NDArray[Any]], compress: bool, step: float | None
) -> Iterator[tuple[str, bytes]]:
    """The files, as (name, bytes), of the array that joins the pages' `parts`. It is never whole in memory.

    Values that are all rounded to `step` are stored as integers.
    """
    dtype, shape = parts[0].dtype, (sum(map(len, parts)), *parts[0].shape[1:])
    row_bytes, codecs, blosc = dtype.itemsize * math.prod(shape[1:]), [_BYTES], None
    # Blosc groups the bytes at each place within an item. With a row as the item, it groups each column.
    item_bytes = row_bytes if dtype.itemsize > 1 else 1
    stored: Iterable[NDArray[Any]] = parts
    if step and all(is_rounded(part, step) for part in parts):
        scaling = {"offset": -ZERO_CODE * step, "scale": 1 / step, "dtype": "<f2", "astype": "<i2"}
        codecs.insert(0, {"name": _SCALED, "configuration": scaling})
        stored, item_bytes, compress = (to_codes(part, step) for part in parts), 2, True
    total = shape[0] * row_bytes
    count = math.ceil(total / _PLAIN_CHUNK_BYTES)
    if compress:
        # Latents and text need zstd's entropy coding. lz4 does nearly as well on the rest, and reads faster.
        name, level = ("zstd", 1) if step or len(shape) == 1 else ("lz4", 9)
        options = {"cname": name, "clevel": level, "typesize": item_bytes, "blocksize": 0}
        codecs.append({"name": "blosc", "configuration": options | {"shuffle": "shuffle"}})
        blosc = numcodecs.Blosc(shuffle=numcodecs.Blosc.SHUFFLE, **options)
        count = max(math.ceil(total / _LARGEST_CHUNK_BYTES), min(len(parts), total // _SMALLEST_CHUNK_BYTES))
    rows = math.ceil(shape[0] / count) if count else 1  # Equal chunks leave the last one little padding.

    file, index = io.BytesIO(), []
    for chunk in _chunks(stored, rows * row_bytes):
        index.append((file.tell(), file.write(_with_checksum(blosc.encode(chunk) if blosc else chunk))))
    if index:  # The file ends with an (offset, length) pair for each chunk.
        file.write(_with_checksum(np.array(index, "<u8").tobytes()))
        yield "c" + "/0" * len(shape), file.getvalue()

    sharding = {
        "chunk_shape": [rows, *shape[1:]],
        "codecs": [*codecs, _CHECKSUM],
        "index_codecs": [_BYTES, _CHECKSUM],
        "index_location": "end",
    }
    shard_shape = [rows * max(len(index), 1), *shape[1:]]
    description = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": dtype.name,
        "fill_value": 0,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default"},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    yield "zarr.json", json.dumps(description).encode()


def _chunks(parts: Iterable[NDArray[Any]], size: int) -> Iterator[bytes]:
    """The parts' bytes, cut into chunks of one size. The last is padded with zeros."""
    rest = b""
    for part in parts:
        data = rest + part.tobytes()
        end = len(data) - len(data) % size
        yield from (data[start : start + size] for start in range(0, end, size))
        rest = data[end:]
    if rest:
        yield rest.ljust(size, b"\0")


def _with_checksum(data: bytes) -> bytes:
    return data + int(google_crc32c.value(data)).to_bytes(_CRC_BYTES, "little")


def _checked(stored: bytes) -> bytes:
    data = stored[:-_CRC_BYTES]
    if google_crc32c.value(data) != int.from_bytes(stored[-_CRC_BYTES:], "little"):
        raise ValueError("a chunk's checksum does not match")
    return data


class ZarrArray:
    """Reads ranges of rows. `sizes` has the size of each of the shard's files."""

    def __init__(self, store: Store, folder: str, sizes: Mapping[str, int], step: float | None) -> None:
        description = json.loads(store.read(f"{folder}/zarr.json"))
        sharding = description["codecs"][0]["configuration"]
        codecs = {codec["name"] for codec in sharding["codecs"]}
        self._store, self._compressed = store, "blosc" in codecs
        self._step = step if _SCALED in codecs else None
        self._dtype = np.dtype("<i2" if self._step else description["data_type"]).newbyteorder("<")
        self._chunk_rows, *self._row_shape = sharding["chunk_shape"]
        self._row_bytes = self._dtype.itemsize * math.prod(self._row_shape)
        self._file = f"{folder}/c" + "/0" * len(description["shape"])
        if count := math.ceil(description["shape"][0] / self._chunk_rows):
            end = sizes[self._file] - _CRC_BYTES - 16 * count
            index = np.frombuffer(_checked(store.read(self._file, end, sizes[self._file])), "<u8")
            self._bounds = np.append(index[::2].astype(np.int64), end)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        data = self._read_bytes(start * self._row_bytes, stop * self._row_bytes) if start < stop else b""
        rows = np.frombuffer(data, self._dtype).reshape(stop - start, *self._row_shape)
        return from_codes(rows, self._step) if self._step else rows.copy()

    def _read_bytes(self, start: int, stop: int) -> bytes | memoryview:
        """A range of the decoded array's bytes, in one request."""
        size = self._chunk_rows * self._row_bytes
        first, last = start // size, (stop - 1) // size
        bounds = self._bounds[first : last + 2].tolist()
        skipped = start - first * size
        if not self._compressed:  # Each chunk is followed by its checksum, which the page's makes needless.
            data = self._store.read(self._file, bounds[0] + skipped, bounds[-2] + stop - last * size)
            starts = range(-skipped, len(data), size + _CRC_BYTES)
            return b"".join(data[max(at, 0) : at + size] for at in starts)
        stored = self._store.read(self._file, bounds[0], bounds[-1])
        # Checked first, since Blosc trusts the lengths in its header.
        chunks = (_checked(stored[a - bounds[0] : b - bounds[0]]) for a, b in pairwise(bounds))
        return memoryview(b"".join(map(numcodecs.blosc.decompress, chunks)))[skipped : skipped + stop - start]
