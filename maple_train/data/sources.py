"""Reading text: files, folders, globs, URLs and hub datasets, all as streams."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.core import url_to_fs

from maple_core.errors import MapleError, UsageError
from maple_core.textfiles import content_suffix, read_lines, read_rows
from maple_train.config import TextSource
from maple_train.config_file import DOCUMENT_SUFFIXES, TEXT_SUFFIXES, is_hub_dataset, local_matches

logger = logging.getLogger(__name__)

_PIECE_CHARACTERS = 2**18


class Record(NamedTuple):
    """A table's row, and the words that lead a user to it."""

    values: Mapping[str, Any]
    where: str

    def find(self, names: Sequence[str]) -> str | None:
        """The row's own spelling of the first of `names` that has a value, whatever its case or padding."""
        keys = {str(key).strip().lower(): key for key, value in self.values.items() if value is not None}
        exact = {key: key for key in keys.values()}
        return next((key for name in names if (key := exact.get(name) or keys.get(name.lower()))), None)

    def error(self, problem: str) -> MapleError:
        return MapleError(f"{self.where} {problem}")

    def checked(self, text: str) -> str:
        """`text` with one kind of line ending, or an error if it could not be tokenised."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"holds half of a surrogate pair, at character {error.start}. Repair it."
            ) from None
        return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


class Piece(NamedTuple):
    """A document, or a part of one that is too long to hold at once."""

    text: str
    first: bool = True
    last: bool = True


@dataclass(frozen=True)
class Located:
    """A source with its files listed, or its hub revision pinned."""

    source: TextSource
    files: tuple[str, ...] = ()
    stamps: tuple[str, ...] = ()
    """For each file, something that changes when it does."""
    hub: tuple[str, str] | None = None
    """A hub dataset's name and commit."""

    @property
    def identity(self) -> list[Any]:
        settings = self.source.model_dump(exclude={"path", "weight"})
        return [settings, self.stamps, self.hub]


def locate(source: TextSource, suffixes: Sequence[str] = TEXT_SUFFIXES, commit: str | None = None) -> Located:
    """`commit` is a hub dataset's revision as an earlier start of the run recorded it."""
    if is_hub_dataset(source.path):
        name, _, revision = source.path.removeprefix("hf://datasets/").partition("@")
        return Located(source, hub=(name, commit or _hub_commit(name, revision or None)))
    found = _remote_files(source.path) if "://" in source.path else _local_files(source.path)
    files = sorted(name for name in found if content_suffix(name) in suffixes)
    kinds = f"{', '.join(suffixes)}, each also compressed"
    if not files:
        raise UsageError(f"{source.path} holds no file of a kind that is read here: {kinds}.")
    if others := sorted(set(found) - set(files)):
        logger.warning(
            "%s: left out %d files of other kinds, such as %s. Read are %s.",
            source.path,
            len(others),
            others[0],
            kinds,
        )
    return Located(source, tuple(files), tuple(found[name] for name in files))


def _local_files(path: str) -> dict[str, str]:
    files, entered = [], set()
    for match in map(Path, local_matches(path)):
        if not match.is_dir():
            files.append(match)
            continue
        for folder, subfolders, names in os.walk(match, followlinks=True):
            if (real := os.path.realpath(folder)) in entered:  # A link back to a folder already read.
                subfolders.clear()
                continue
            entered.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
            files += [Path(folder, name) for name in names if not name.startswith(".")]
    stats = {file: file.stat() for file in files}
    return {
        str(file): f"{file.resolve()} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        for file, stat in stats.items()
    }


def _remote_files(url: str) -> dict[str, str]:
    try:
        filesystem, inner = url_to_fs(url)
        paths = filesystem.glob(inner) if "*" in inner else filesystem.find(inner)
        names = {path: filesystem.unstrip_protocol(path) for path in paths if filesystem.isfile(path)}
        return {name: f"{name} {filesystem.ukey(path)}" for path, name in names.items()}
    except (OSError, ValueError, ImportError) as error:
        raise MapleError(f"{url} cannot be listed: {error}") from None


def _hub_commit(name: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    try:
        return str(HfApi().dataset_info(name, revision=revision).sha)
    except Exception as error:  # The client's network errors share no base class.
        raise UsageError(
            f"{name} is no file or folder here, and no dataset that the hub gives us ({_first_line(error)}). "
            "Check the name, the network, and for a private dataset `hf auth login`."
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _hub_records(source: TextSource, name: str, commit: str) -> Iterator[Record]:
    import datasets

    try:
        rows = datasets.load_dataset(name, source.subset, split=source.split, revision=commit, streaming=True)
        for number, values in enumerate(rows, 1):
            yield Record(values, f"{name} ({source.split}), row {number}")
    except Exception as error:  # It raises whatever its readers and the network do.
        raise MapleError(
            f"The hub dataset {name} cannot be read: {_first_line(error)} Check the source's subset and "
            "split."
        ) from None


def _file_records(path: str) -> Iterator[Record]:
    return (Record(row.values, row.where) for row in read_rows(path))


def records(located: Located) -> Iterator[Record]:
    """The rows of a source of tables, up to its limit."""
    rows = (
        _hub_records(located.source, *located.hub)
        if located.hub
        else itertools.chain.from_iterable(map(_file_records, located.files))
    )
    return itertools.islice(rows, located.source.limit)


def pieces(located: Located) -> Iterator[Piece]:
    """A source's documents, up to its limit: one for each text file, and one for each row of a table."""
    documents = 0
    for piece in _all_pieces(located):
        yield piece
        documents += piece.last
        if documents == located.source.limit:
            return


def _all_pieces(located: Located) -> Iterator[Piece]:
    field = located.source.field
    if located.hub:
        yield from (_row_piece(record, field) for record in records(located))
    for path in located.files:
        if content_suffix(path) in DOCUMENT_SUFFIXES:
            yield from _file_pieces(path)
        else:
            yield from (_row_piece(record, field) for record in _file_records(path))


def _row_piece(record: Record, field: str | None) -> Piece:
    key = record.find([field] if field else ["text", "content"])
    if key is None:
        raise record.error(
            f"has no value for '{field or 'text'}'. Its columns are: {', '.join(map(str, record.values))}. "
            "Repair the row, or name the right column with the source's `field`."
        )
    if not isinstance(text := record.values[key], str):
        raise record.error(f"has a {type(text).__name__} in '{key}', where text is expected.")
    return Piece(record.checked(text).lstrip("\n").rstrip())


def _file_pieces(path: str) -> Iterator[Piece]:
    lines: list[str] = []
    size, first = 0, True
    for line in itertools.dropwhile(lambda line: line == "\n", read_lines(path)):
        # Tokenisers break before a line that starts with a letter anyway, so cutting there changes no token.
        if size >= _PIECE_CHARACTERS and (
            line[0].isalpha() or (size >= 4 * _PIECE_CHARACTERS and line.strip())
        ):
            yield Piece("".join(lines), first, last=False)
            lines, size, first = [], 0, False
        lines.append(line)
        size += len(line)
    yield Piece("".join(lines).rstrip(), first)
