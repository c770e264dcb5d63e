"""Text and tables as people save them: any BOM or line ending, compressed or not, local or by URL.

Nothing is guessed or replaced: bytes that do not decode, and rows that do not parse, are errors that
name the file and the line.
"""

import codecs
import contextlib
import csv
import io
import itertools
import json
import lzma
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.compression import compr
from fsspec.core import url_to_fs

from maple_core.errors import MapleError
from maple_core.rows import Row

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
# UTF-32's marks go first: the little-endian one begins with UTF-16's.
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def content_suffix(path: str | Path) -> str:
    """The lower-case suffix under any compression: `.jsonl` for `a.JSONL.gz`."""
    name = PurePosixPath(str(path).lower())
    return PurePosixPath(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


@contextlib.contextmanager
def _open(path: str | Path) -> Iterator[IO[bytes]]:
    name = str(path)
    compression = _COMPRESSIONS.get(PurePosixPath(name).suffix.lower())
    try:
        with contextlib.ExitStack() as stack:
            if "://" in name:
                try:
                    filesystem, inner = url_to_fs(name)
                except (ValueError, ImportError) as error:  # An unknown scheme, or its package is missing.
                    raise MapleError(f"{path} cannot be read: {error}") from None
                stream = stack.enter_context(filesystem.open(inner, "rb"))
            else:
                stream = stack.enter_context(open(Path(name).expanduser(), "rb"))
            if compression == "zstd":  # fsspec's reader takes a file that is cut short for a whole one.
                stream = stack.enter_context(pa.CompressedInputStream(stream, "zstd"))
            elif compression:
                stream = stack.enter_context(compr[compression](stream, mode="rb"))
            yield stream
    except FileNotFoundError:
        raise MapleError(f"{path} does not exist.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise MapleError(f"{path} cannot be read: {error}") from None


def read_lines(path: str | Path, file_names: bool = False) -> Iterator[str]:
    """The file's lines as a stream, each with its ending turned into `\\n`.

    With `file_names`, bytes that are not UTF-8 are kept as `os.fsdecode` keeps them.
    """
    with _open(path) as raw:
        stream = io.BufferedReader(raw)  # type: ignore[type-var]
        head = stream.peek(4)
        encoding = next((name for bom, name in _BOMS if head.startswith(bom)), "utf-8-sig")
        number = 0
        try:
            for number, line in enumerate(io.TextIOWrapper(stream, encoding, "surrogateescape"), 1):
                if not file_names:
                    line.encode()  # Escaped bytes fail here, where their line is known.
                if "\0" in line:
                    raise MapleError(f"{path}, line {number} holds NUL bytes. Save the file as UTF-8 text.")
                yield line
        except UnicodeError:
            raise MapleError(f"{path}, line {max(number, 1)} is not UTF-8. Save the file as UTF-8.") from None


def read_text(path: str | Path) -> str:
    return "".join(read_lines(path))


def read_rows(path: str | Path) -> Iterator[Row]:
    """The records of a Parquet, CSV or TSV file, by its suffix; else of JSON Lines or a JSON array."""
    suffix = content_suffix(path)
    reader = (
        _parquet_rows if suffix == ".parquet" else _csv_rows if suffix in (".csv", ".tsv") else _json_rows
    )
    for line, values in reader(path):
        if not isinstance(values, dict):
            raise MapleError(f'{path}, line {line} is not a JSON object such as {{"key": "value"}}.')
        yield Row(values, str(path), line)


def _json_rows(path: str | Path) -> Iterator[tuple[int, Any]]:
    lines = enumerate(read_lines(path), 1)
    first = True
    for number, line in lines:
        text = line.lstrip("\ufeff").strip()  # Files joined with `cat` have a BOM in mid-stream.
        if not text:
            continue
        if first and (text.startswith("[") or text == "{"):
            whole = _parse_json(line + "".join(rest for _, rest in lines), path, number)
            yield from enumerate(whole if isinstance(whole, list) else [whole], 1)
            return
        first = False
        yield number, _parse_json(text, path, number)


def _parse_json(text: str, path: str | Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise MapleError(
            f"{path}, line {first_line + error.lineno - 1} is not valid JSON: "
            f"{error.msg} (column {error.colno})."
        ) from None


def _csv_rows(path: str | Path) -> Iterator[tuple[int, Any]]:
    lines = read_lines(path)
    skipped, header = next(((n, line) for n, line in enumerate(lines) if line.strip()), (0, ""))
    if header.lower().startswith("sep="):  # Excel's own way to name the delimiter.
        skipped, header = skipped + 1, next(lines, "")
    csv.field_size_limit(2**31 - 1)
    delimiter = max("\t,;|" if content_suffix(path) == ".tsv" else ",\t;|", key=header.count)
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, strict=True)
    try:
        names = [name.strip() for name in next(reader, [])]
        if repeated := {name for name in names if name and names.count(name) > 1}:
            raise MapleError(f"{path} has more than one column named '{min(repeated)}'.")
        for cells in reader:
            line = skipped + reader.line_num
            if not any(cell.strip() for cell in cells):
                continue
            pairs = list(itertools.zip_longest(names, cells, fillvalue=""))
            if any(cell.strip() and not name for name, cell in pairs):
                raise MapleError(f"{path}, line {line} has a value under no column name. Check its header.")
            yield line, {name: cell for name, cell in pairs if name}
    except csv.Error as error:
        raise MapleError(f"{path}, line {skipped + reader.line_num} is not valid CSV: {error}.") from None


def _parquet_rows(path: str | Path) -> Iterator[tuple[int, Any]]:
    with _open(path) as stream:
        try:
            batches = pq.ParquetFile(stream).iter_batches(batch_size=256)
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
        except pa.ArrowException as error:
            raise MapleError(f"{path} is not a readable Parquet file: {error}") from None
