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
    """A build paused just after it has committed more work. Later, none of its processes may be left."""
    before = receipts(out)
    line = command_line(*arguments, "--out", out, "--workers", "2")
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as driver:
        try:
            wait_for(lambda: receipts(out) > before + 1 or driver.poll() is not None)
            driver.send_signal(signal.SIGSTOP)  # So that it cannot finish first.
            processes = descendants(driver.pid)
            yield driver
        finally:
            driver.kill()
    wait_for(lambda: not any(map(is_running, processes)), 90)


def carry_on(driver):
    """Let a paused build run to its end. Returns its exit code and its messages."""
    driver.send_signal(signal.SIGCONT)
    message = driver.communicate(timeout=300)[1]
    return driver.returncode, message


def assert_same(out, clean):
    assert rows(out) == rows(clean)
    assert drops(out) == drops(clean)
    assert verify(out).ok
    assert (
        sum(path.stat().st_size for path in out.glob("data/**/*") if path.is_file())
        == maple_data("info", out)["bytes"]
    )
    assert receipts(out) == 0


def test_kill_then_ctrl_c_then_sigterm_then_a_killed_worker(job, tmp_path):
    arguments, clean = job
    out = tmp_path / "out"
    with running(arguments, out) as driver:
        # Workers with a lower priority would starve on a busy machine.
        assert [worker.nice() for worker in descendants(driver.pid, "ray::Worker")] == [os.nice(0)] * 2
        assert "Another build" in maple_data(*arguments, "--out", out, code=1)["error"]
        driver.kill()
    assert "unfinished" in maple_data("info", out, code=1)["error"]

    with running(arguments, out) as driver:
        os.killpg(driver.pid, signal.SIGINT)
        code, message = carry_on(driver)
        assert (code, "Traceback" in message) == (130, False), message

    with running(arguments, out) as driver:
        driver.terminate()
        code, message = carry_on(driver)
        assert (code, "SIGTERM" in message, "Traceback" in message) == (143, False, False), message
        assert message.splitlines()[-1] == "Error: Terminated. Run the same command again to carry on."
    assert not list(out.glob(".maple/lease-*"))

    done = receipts(out)
    with running(arguments, out) as driver:
        descendants(driver.pid, "ray::Worker")[0].kill()
        code, message = carry_on(driver)
        assert code == 0, message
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


def test_a_limit_on_the_size_of_files_is_named(job, tmp_path):
    arguments, clean = job
    out = shutil.copytree(clean, tmp_path / "out")
    extra = write_pdf(tmp_path / "extra.pdf", "one more")
    prefix = ["sh", "-c", 'ulimit -f 1000; exec "$@"', "sh"]
    for folder in (tmp_path / "new", out):
        line = [*arguments, "--pdfs", extra, "--out", folder, "--workers", "1"]
        assert "File too large" in maple_data(*line, prefix=prefix, code=1)["error"]
    assert_same(out, clean)
