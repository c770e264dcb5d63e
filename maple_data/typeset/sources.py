"""The documents in the user's files, as a stream."""

import glob
import itertools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from maple_core.errors import MapleError, UsageError
from maple_core.textfiles import TABLE_SUFFIXES, Row, content_suffix, read_lines, read_rows

log = logging.getLogger(__name__)

SYNTAXES = ("markdown", "latex", "text")
MOST_CHARACTERS = 20_000_000
_SUFFIXES = {".md": "markdown", ".markdown": "markdown", ".mmd": "markdown", ".tex": "latex", ".ltx": "latex"}
_SUFFIXES |= {".latex": "latex", ".txt": "text", ".text": "text"}
_BODIES = ("text", "content", "markdown", "body")
_QUESTIONS = ("problem", "question", "prompt", "instruction")
_ANSWERS = ("solution", "answer", "response", "output", "completion")
_TOO_LONG = f"it has over {MOST_CHARACTERS:,} characters. Split it into several documents"


@dataclass(frozen=True)
class Document:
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
    files: list[str] = []
    for name in map(str, inputs):
        local = os.path.expanduser(name)
        if "://" in name:
            files.append(name)
            continue
        matches = [local] if os.path.exists(local) else sorted(glob.glob(local, recursive=True))
        if not matches:
            raise UsageError(f"{name} does not exist.")
        for match in matches:
            if os.path.isdir(match):
                files += _in_folder(match, out)
            elif Path(match).resolve().is_relative_to(out.resolve()):
                raise UsageError(f"{match} is inside the output folder. Choose another --out.")
            else:
                files.append(match)
    for file in files:
        if syntax is None and not _is_known(file):
            raise UsageError(
                f"{file} has no known suffix. Say what it holds with --from {'|'.join(SYNTAXES)}."
            )
    if not files:
        raise UsageError(f"Found no {', '.join([*_SUFFIXES, *TABLE_SUFFIXES])} file to typeset.")
    return list(dict.fromkeys(files))


def _is_known(file: str) -> bool:
    return content_suffix(file) in (*_SUFFIXES, *TABLE_SUFFIXES)


def _in_folder(folder: str, out: Path) -> list[str]:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [f for f in folders if f[0] != "." and Path(parent, f).resolve() != out.resolve()]
        files += [os.path.join(parent, name) for name in names if name[0] != "."]
    if others := sorted(file for file in files if not _is_known(file)):
        log.warning("Passed over %d files of other kinds in %s, such as %s.", len(others), folder, others[0])
    return sorted(filter(_is_known, files))


def read_documents(files: Sequence[str], syntax: str | None, fields: Sequence[str]) -> Iterator[Document]:
    """One document a file, or a row of a table. What cannot be read is a document too, with the reason.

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


def _documents(files: Sequence[str], syntax: str | None, fields: Sequence[str]) -> Iterator[Document]:
    for file in files:
        suffix = content_suffix(file)
        try:
            if suffix in (".jsonl", ".ndjson") and not next(read_lines(file), "").startswith("["):
                yield from _from_lines(file, syntax or "markdown", fields)
            elif suffix in TABLE_SUFFIXES:
                yield from (_from_row(row, syntax or "markdown", fields) for row in read_rows(file))
            else:
                yield Document(file, None, _bounded(file), syntax or _SUFFIXES[suffix])
        except MapleError as error:
            rest = " No later row was read." if suffix in TABLE_SUFFIXES else ""
            yield Document(file, None, unreadable=f"{error}{rest}")


def _from_lines(file: str, syntax: str, fields: Sequence[str]) -> Iterator[Document]:
    """Unlike `read_rows`, this goes on after a broken line."""
    for number, line in enumerate(read_lines(file), 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield Document(file, number, unreadable=f"it is not valid JSON ({getattr(error, 'msg', error)})")
            continue
        yield _from_row(
            Row(values if isinstance(values, dict) else {"text": values}, file, number), syntax, fields
        )


def _bounded(file: str) -> str:
    lines, size = [], 0
    for line in read_lines(file):
        lines.append(line)
        if (size := size + len(line)) > MOST_CHARACTERS:
            raise MapleError(_TOO_LONG)
    return "".join(lines)


def _from_row(row: Row, syntax: str, fields: Sequence[str]) -> Document:
    names = {name.strip().lower(): name for name, value in row.values.items() if value is not None}

    def first(candidates: Sequence[str]) -> list[str]:
        return [names[name] for name in candidates if name in names][:1]

    chosen = fields or first(_BODIES) or (first(_QUESTIONS) and first(_QUESTIONS) + first(_ANSWERS))
    parts: list[object] = []
    for name in chosen:
        value = row.values.get(name)
        parts += value if isinstance(value, list) else [value]
    if not parts or not all(isinstance(part, str | int | float) for part in parts):
        wanted = " and ".join(f"'{name}'" for name in chosen) or "'text'"
        reason = f"it has no text under {wanted}. Choose among {', '.join(row.values)} with --field"
        return Document(row.path, row.line, unreadable=reason)
    text = "\n\n".join(map(str, parts))
    if len(text) > MOST_CHARACTERS:
        return Document(row.path, row.line, unreadable=_TOO_LONG)
    return Document(row.path, row.line, text, syntax)
