"""Finding and reading the documents to typeset."""

import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from maple_core import files as finder
from maple_core.errors import MapleError, UsageError
from maple_core.rows import QUESTION_COLUMNS, RESPONSE_COLUMNS, SOLUTION_COLUMNS, TEXT_COLUMNS, Row
from maple_core.textfiles import TABLE_SUFFIXES, content_suffix, read_json, read_rows, read_text

SYNTAXES = ("markdown", "latex", "text")
MOST_CHARACTERS = 20_000_000
_SUFFIXES = {".md": "markdown", ".markdown": "markdown", ".mmd": "markdown", ".tex": "latex", ".ltx": "latex"}
_SUFFIXES |= {".latex": "latex", ".txt": "text", ".text": "text"}
_TOO_LONG = f"it has over {MOST_CHARACTERS:,} characters. Split it into several documents"


@dataclass(frozen=True)
class SourceDocument:
    """A document to typeset, or the reason why it cannot be read."""

    path: str
    line: int | None
    """Its line in a table, or None if it is the whole file."""
    text: str = ""
    syntax: str = "text"
    unreadable: str | None = None

    @property
    def source(self) -> str:
        return self.path if self.line is None else f"{self.path}:{self.line}"


def find_files(inputs: Sequence[str | Path], out: Path, syntax: str | None) -> list[str]:
    """The files that `inputs` name: files, URLs, globs, and folders searched for known suffixes."""
    files = [file for name in map(str, inputs) for file in _files_in(name, out.resolve())]
    for file in files:
        if syntax is None and not _is_known(file):
            raise UsageError(
                f"{file} has no known suffix. Say what it holds with --from {'|'.join(SYNTAXES)}."
            )
    if not files:
        raise UsageError(f"Found no {', '.join([*_SUFFIXES, *TABLE_SUFFIXES])} file to typeset.")
    return list(dict.fromkeys(files))


def _files_in(name: str, out: Path) -> list[str]:
    if finder.is_url(name):
        return [name]
    is_folder = os.path.isdir(os.path.expanduser(name))

    def skip(path: str) -> bool:
        if os.path.isdir(path) and (Path(path).resolve() == out or (is_folder and os.path.islink(path))):
            return True
        return finder.is_hidden(path)

    listing = finder.find_files(name, lambda path, matched: matched or _is_known(path), skip=skip)
    listing.warn_of_skipped(name)
    if not (is_folder or listing.files or listing.ignored):
        raise UsageError(f"{name} does not exist.")
    for file in listing.files:
        if not is_folder and Path(file.path).resolve().is_relative_to(out):
            raise UsageError(f"{file.path} is inside the output folder. Choose another --out.")
    return [file.path for file in listing.files]


def _is_known(file: str) -> bool:
    return content_suffix(file) in (*_SUFFIXES, *TABLE_SUFFIXES)


def read_documents(
    files: Sequence[str], syntax: str | None, fields: Sequence[str]
) -> Iterator[SourceDocument]:
    """One document for each file, or for each row of a table. Unreadable ones are included, with the reason.

    If the first thousand are all unreadable, this call fails at once: a wrong option must not empty
    the output of an earlier run.
    """
    documents, head = _documents(files, syntax, fields), []
    for document in itertools.islice(documents, 1000):
        head.append(document)
        if not document.unreadable:
            return itertools.chain(head, documents)
    cause = f"{head[0].source}: {head[0].unreadable}" if head else f"{files[0]} has no rows"
    raise UsageError(f"Found no document to typeset. {cause.rstrip('.')}.")


def _documents(files: Sequence[str], syntax: str | None, fields: Sequence[str]) -> Iterator[SourceDocument]:
    for file in files:
        suffix = content_suffix(file)
        try:
            if suffix in (".jsonl", ".ndjson"):  # Unlike `read_rows`, this goes on after a broken line.
                for line, value in read_json(file):
                    if isinstance(value, ValueError):
                        yield SourceDocument(file, line, unreadable=f"it {value}")
                    else:
                        row = Row(value if isinstance(value, dict) else {"text": value}, file, line)
                        yield _from_row(row, syntax or "markdown", fields)
            elif suffix in TABLE_SUFFIXES:
                rows = read_rows(file, fields or TEXT_COLUMNS + QUESTION_COLUMNS)
                yield from (_from_row(row, syntax or "markdown", fields) for row in rows)
            else:
                text = read_text(file, MOST_CHARACTERS)
                yield SourceDocument(file, None, text, syntax or _SUFFIXES[suffix])
        except MapleError as error:
            rest = " No later row was read." if suffix in TABLE_SUFFIXES else ""
            yield SourceDocument(file, None, unreadable=f"{error}{rest}")


def _from_row(row: Row, syntax: str, fields: Sequence[str]) -> SourceDocument:
    if fields:
        chosen = [row.column(name) or name for name in fields]
    elif body := row.column(*TEXT_COLUMNS):
        chosen = [body]
    else:
        question, answer = row.column(*QUESTION_COLUMNS), row.column(*SOLUTION_COLUMNS, *RESPONSE_COLUMNS)
        chosen = [name for name in (question, answer) if question and name]
    parts: list[object] = []
    for name in chosen:
        value = row.values.get(name)
        parts += value if isinstance(value, list) else [value]
    if not parts or not all(isinstance(part, str | int | float) for part in parts):
        wanted = " and ".join(f"'{name}'" for name in chosen) or "'text'"
        reason = f"it has no text under {wanted}. Choose among {', '.join(row.values)} with --field"
        return SourceDocument(row.path, row.line, unreadable=reason)
    text = "\n\n".join(map(str, parts))
    if len(text) > MOST_CHARACTERS:
        return SourceDocument(row.path, row.line, unreadable=_TOO_LONG)
    return SourceDocument(row.path, row.line, text, syntax)
