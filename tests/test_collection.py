"""A test file that pytest never collects checks nothing, and nobody is told."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_that_holds_tests_is_collected():
    line = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "--quiet"]
    listing = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    collected = {line.rpartition(": ")[0] for line in listing.splitlines()}
    holding_tests = {
        path.relative_to(ROOT).as_posix()
        for path in ROOT.glob("tests/**/*.py")
        if path.name.startswith("test_") or (path.name != "conftest.py" and "\ndef test_" in path.read_text())
    }
    assert "tests/data/build/test_cluster.py" in holding_tests
    assert holding_tests - collected == set()
