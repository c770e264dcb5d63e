"""Files and folders that appear whole or not at all, even across a power cut: write, sync, rename."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    partial = partial_path(path)
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def begin_folder(path: Path) -> Path:
    """An empty, hidden folder in which to prepare `path`."""
    partial = partial_path(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    return partial


def commit_folder(path: Path) -> None:
    """Make the prepared folder `path`, in place of any that is there."""
    partial = partial_path(path)
    for item in (*partial.rglob("*"), partial):
        if item.suffix == ".safetensors":  # The library makes them private, whatever the umask.
            item.chmod(partial.stat().st_mode & 0o666)
        sync(item)
    remove_folder(path)
    partial.rename(path)
    sync(path.parent)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    partial = begin_folder(path)
    try:
        yield partial
        commit_folder(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """The folder loses its name first, so that a half-deleted one is never taken for whole."""
    doomed = partial_path(path.with_name(f"{path.name}.old"))
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        path.rename(doomed)
        shutil.rmtree(doomed)
