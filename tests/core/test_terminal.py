import json
import os
import subprocess
import sys

import pytest
import typer

from maple_core.errors import UsageError
from maple_core.terminal import command, printable


def test_stdout_holds_only_the_json_object(capfd):
    with command(True, "data") as output:
        print("a library's chatter")
        os.write(1, b"a C library's chatter")
        output.result({"pages": 3}, "three pages")
    assert json.loads(capfd.readouterr().out) == {"pages": 3}


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (UsageError("[bold]no[/]"), 2, "[bold]no[/]"),
        (ModuleNotFoundError(name="ray"), 1, "pip install '.[data]'"),
        (OSError(28, "No space left on device"), 1, "disk is full"),
    ],
)
def test_an_expected_error_is_a_sentence_and_an_exit_code(capfd, error, code, message):
    with pytest.raises(typer.Exit) as stopped, command(True, "data"):
        raise error
    printed = capfd.readouterr()
    assert stopped.value.exit_code == code
    assert message in printed.err
    assert message in json.loads(printed.out)["error"]


def test_names_cannot_steer_the_terminal():
    assert printable("é\x1b[2J\udcff") == "é\\x1b[2J\\udcff"


@pytest.mark.parametrize("package", ["maple_data", "maple_train"])
def test_help_imports_nothing_heavy(package):
    line = [sys.executable, "-X", "importtime", "-m", package, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "pyarrow", "ray", "pymupdf", "transformers"}
