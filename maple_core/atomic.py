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


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a file name to write to. That file becomes `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(path)
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace the file `path`, or make it and its folder. Text is written as UTF-8."""
    with atomic_file(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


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
    """Yield a folder to fill. It becomes `path` if the block ends without an error."""
    partial = begin_folder(path)
    try:
        yield partial
        commit_folder(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Rename, then delete, so that a half-deleted folder is never mistaken for a whole one."""
    renamed = partial_path(path.with_name(f"{path.name}.old"))
    shutil.rmtree(renamed, ignore_errors=True)
    if path.exists():
        path.rename(renamed)
        shutil.rmtree(renamed)
