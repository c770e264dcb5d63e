"""Real processes and real signals. However a build is broken off, the same command ends as a clean one."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest

from maple_data.dataset import verify
from tests.pages import drops, rows
from tests.pdfs import write_book, write_pdf
from tests.programs import command_line, descendants, is_running, maple_data, wait_for


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments of a build in many small shards, and where a clean run put its dataset."""
    folder = tmp_path_factory.mktemp("job")
    for name in "abc":
        write_book(folder / f"in/{name}.pdf", 50)
    write_pdf(folder / "in/d.pdf", "a page 3", None, "b page 40")
    (folder / "config.yaml").write_text("shard_pages: 3\nmax_tiles: 4\n")
    arguments = ["build", "--pdfs", folder / "in", "--config", folder / "config.yaml"]
    assert maple_data(*arguments, "--out", folder / "clean", "--workers", "1")["written"] == 150
    return arguments, folder / "clean"


def receipts(out):
    return len(list(out.glob(".maple/journal-*/pages-*")))


def as_in_a_terminal():
    os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.


@contextlib.contextmanager
def running(arguments, out):
    """A build that has just committed more work. Afterwards, none of its processes may be left."""
    before = receipts(out)
    line = command_line(*arguments, "--out", out, "--workers", "2")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as driver:
        try:
            wait_for(lambda: receipts(out) > before + 1 or driver.poll() is not None)
            processes = descendants(driver.pid)
            yield driver
        finally:
            driver.kill()
    wait_for(lambda: not any(map(is_running, processes)), 90)


def assert_same(out, clean):
    assert rows(out) == rows(clean)
    assert drops(out) == drops(clean)
    assert verify(out).ok
    assert (
        sum(path.stat().st_size for path in out.glob("data/**/*") if path.is_file())
        == maple_data("info", out)["bytes"]
    )
    assert receipts(out) == 0


def test_kill_then_ctrl_c_then_a_killed_worker(job, tmp_path):
    arguments, clean = job
    out = tmp_path / "out"
    with running(arguments, out) as driver:
        driver.send_signal(signal.SIGSTOP)  # It keeps its lease for as long as the next command needs.
        assert "Another build" in maple_data(*arguments, "--out", out, code=1)["error"]
        driver.kill()
    assert "unfinished" in maple_data("info", out, code=1)["error"]

    with running(arguments, out) as driver:
        os.killpg(driver.pid, signal.SIGINT)
        message = driver.communicate(timeout=120)[1]
        assert (driver.returncode, "Traceback" in message) == (130, False), message

    done = receipts(out)
    with running(arguments, out) as driver:
        descendants(driver.pid, "ray::Worker")[0].kill()
        message = driver.communicate(timeout=300)[1]
        assert driver.returncode == 0, message
    assert "A worker was lost" in message
    assert f"/{153 - 3 * done}," in message
    assert_same(out, clean)


def test_a_full_disk_is_a_clear_error_and_the_build_carries_on_afterwards(job, tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("a small private disk needs Linux mount namespaces")
    arguments, clean = job
    disk, out = tmp_path / "disk", tmp_path / "out"
    disk.mkdir()
    room = sum(path.stat().st_size for path in clean.glob("vae/*")) + 600_000
    script = (
        'mount -t tmpfs -o "size=$1" none "$2"; d=$2 o=$3; shift 3; "$@"; c=$?; cp -r "$d/out" "$o"; exit $c'
    )
    prefix = [*private, "sh", "-c", script, "sh", str(room), disk, out]
    assert "is full" in maple_data(*arguments, "--out", disk / "out", prefix=prefix, code=1)["error"]
    assert 0 < maple_data(*arguments, "--out", out)["new_pages"] < 153
    assert_same(out, clean)
