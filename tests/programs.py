"""Running the real commands, and watching their processes."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil


def command_line(*arguments):
    return [sys.executable, "-m", "maple_data", *map(os.fspath, arguments)]


def maple_data(*arguments, code=0, prefix=(), **options):
    """Run `maple-data ... --json`, check its exit code, and return the one JSON object that it prints."""
    line = [*prefix, *command_line(*arguments, "--json")]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return json.loads(done.stdout)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def descendants(pid, containing=""):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if containing in " ".join(process.cmdline()) and is_running(process):
                found.append(process)
    return found


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
