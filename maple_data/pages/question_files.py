"""The questions in benchmark files, whatever the files call them."""

import glob
import os
from collections.abc import Iterator, Sequence
from typing import Any

from maple_core.errors import MapleError
from maple_core.textfiles import TABLE_SUFFIXES, content_suffix, read_lines, read_rows

_FIELDS = ("question", "problem", "query", "prompt", "input", "instruction", "text")


def read_questions(paths: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each question's place and text. A place has no folder in it, since a ledger may be published."""
    for path in paths:
        for file in _files(str(path)):
            yield from _read(file)


def _files(path: str) -> list[str]:
    local = os.path.expanduser(path)
    if "://" in path or os.path.isfile(local):
        return [path]
    is_folder = os.path.isdir(local)
    found = glob.glob(os.path.join(glob.escape(local), "**") if is_folder else local, recursive=True)
    files = [f for f in found if os.path.isfile(f) and (not is_folder or content_suffix(f) in TABLE_SUFFIXES)]
    if not files:
        raise MapleError(
            f"{path} holds no {', '.join(TABLE_SUFFIXES)} file." if is_folder else f"{path} does not exist."
        )
    return sorted(files)


def _read(file: str) -> Iterator[tuple[str, str]]:
    if content_suffix(file) == ".txt":
        entries = [(number, line) for number, line in enumerate(read_lines(file), 1) if line.strip()]
    else:
        entries = [(row.line, text) for row in read_rows(file) for text in _questions(row.values, row.where)]
    if not entries:
        raise MapleError(f"{file} holds no question.")
    name = os.path.basename(file.partition("?")[0] if "://" in file else file)
    return ((f"{name}:{line}", text) for line, text in entries)


def _questions(values: dict[str, Any], where: str) -> list[str]:
    texts = {name.strip().lower(): value for name, value in values.items() if isinstance(value, str)}
    fields = [name for name in _FIELDS if name in texts]
    if not fields:
        raise MapleError(
            f"{where} has no question: its fields are {list(values)}. "
            f"Put its text under one of {', '.join(_FIELDS)}."
        )
    # Several questions of an olympiad may share one statement.
    return [texts[fields[0]], *filter(None, [texts.get("context")])]
