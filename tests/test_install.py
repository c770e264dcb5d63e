"""Runs `make install` with real pip, on a stand-in project and two package indexes on loopback."""

import functools
import http.server
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest

PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import shutil

def build_editable(directory, *arguments, **options):
    shutil.copy("project-1-py3-none-any.whl", directory)
    return "project-1-py3-none-any.whl"
"""


def write_wheel(folder, name, version, *metadata):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *metadata]
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", "\n".join(fields))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def indexes(tmp_path):
    """The address of `usual/` and `cpu/`. Like PyTorch's own index, `cpu/` has only an old sympy."""
    root = tmp_path / "indexes"
    for index, torch, sympy in (("usual", "2.0", "1.1"), ("cpu", "2.0+cpu", "1.0")):
        write_wheel(root / index / "torch", "torch", torch, "Requires-Dist: sympy")
        write_wheel(root / index / "sympy", "sympy", sympy)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("torch_index", "torch"), [(None, "2.0"), ("cpu", "2.0+cpu")])
def test_torch_comes_from_the_chosen_index_and_its_pinned_dependencies_from_the_usual_one(
    tmp_path, indexes, torch_index, torch
):
    project = tmp_path / "project"
    write_wheel(project, "project", "1", "Provides-Extra: dev", 'Requires-Dist: torch; extra == "dev"')
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "backend.py").write_text(BACKEND)
    (project / "constraints.txt").write_text("sympy==1.1\ntorch==2.0\n")
    shutil.copy(Path(__file__).parents[1] / "Makefile", project)

    command = ["make", "install", f"PYTHON={sys.executable}"]
    if torch_index:
        command.append(f"TORCH_INDEX={indexes}/{torch_index}")
    environment = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"{indexes}/usual",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    installed = {path.stem for path in project.glob(".venv/lib/*/site-packages/*.dist-info")}
    assert {f"torch-{torch}", "sympy-1.1", "project-1"} <= installed
