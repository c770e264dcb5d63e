import resource
import subprocess
import sys

import pytest

from maple_core.atomic import atomic_folder, write_atomically


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "new folder" / "notes.txt"
    write_atomically(path, "x² before")
    code = "import pathlib, sys, maple_core.atomic as a\n"
    code += "a.write_atomically(pathlib.Path(sys.argv[1]), bytes(999))"
    done = subprocess.run(
        [sys.executable, "-B", "-c", code, path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        capture_output=True,
        text=True,
    )
    assert "File too large" in done.stderr
    assert [(file.name, file.read_bytes()) for file in path.parent.iterdir()] == [
        ("notes.txt", "x² before".encode())
    ]


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    with atomic_folder(tmp_path / "model") as folder:
        (folder / "old").touch()
    with pytest.raises(ZeroDivisionError), atomic_folder(tmp_path / "model") as folder:
        (folder / "failed").write_text(str(1 / 0))
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "old"]
    with atomic_folder(tmp_path / "model") as folder:
        (folder / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "new"]
