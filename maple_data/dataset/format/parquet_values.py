"""A shortcut for decoding one page's list of numbers from a Parquet shard of format version 2.

pyarrow works out the list's structure a value at a time, which makes random reads several times slower, as
benchmarks/dataset_size.py measures. This handles only what `encode_parquet` usually writes, and leaves every
other case to pyarrow. The reader checks the result against the page's checksum.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numcodecs import zstd
from numpy.typing import NDArray

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_STORED_TYPES = {"INT32": "<i4", "FIXED_LEN_BYTE_ARRAY": "<f2"}


def decode_values(file: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> NDArray[Any] | None:
    """The values of a column chunk that has one data page, or None if pyarrow should decode it."""
    dtype, count = np.dtype(_STORED_TYPES[chunk.physical_type]), chunk.num_values
    if count < 2:  # An empty list counts as one value.
        return None
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    stored = file.read_at(chunk.total_compressed_size, start)
    middle = chunk.data_page_offset - start
    pages = [stored[:middle], stored[middle:]] if middle else [stored]
    if chunk.compression == "ZSTD":
        try:  # Each page is a short header, then one zstd frame.
            pages = [zstd.decompress(page[page.index(_ZSTD_MAGIC) :]) for page in pages]
        except (RuntimeError, ValueError):  # The header's checksum can look like the start of a frame.
            return None
    if len(pages) == 1:  # Plain values end their page.
        return np.frombuffer(pages[0], dtype, offset=len(pages[0]) - count * dtype.itemsize).copy()
    indexes = _byte_indexes(pages[1])
    return None if indexes is None else np.frombuffer(pages[0], dtype).take(indexes[:count])


def _byte_indexes(data: bytes) -> NDArray[np.uint8] | None:
    """A data page's indexes into its dictionary, if they take 8 bits each."""
    at = 0
    for _ in ("repetition levels", "definition levels"):
        at += 4 + int.from_bytes(data[at : at + 4], "little")
    if data[at] != 8:
        return None

    # Parquet's hybrid encoding. A run's header is odd for groups of 8 indexes, and even for a repeated one.
    runs, at = [], at + 1
    while at < len(data):
        header = data[at]
        if header >= 0x80:  # It goes on in the next byte.
            return None
        if header & 1:  # Runs of one length usually fill most of the page, so take them all at once.
            size = 1 + 8 * (header >> 1)
            headers = data[at::size]
            end = at + size * (len(headers) - len(headers.lstrip(headers[:1])))
            run = bytearray(data[at:end])
            del run[::size]
        else:
            run, end = bytearray(data[at + 1 : at + 2] * (header >> 1)), at + 2
        runs.append(run)
        at = end
    return np.frombuffer(b"".join(runs), np.uint8)
