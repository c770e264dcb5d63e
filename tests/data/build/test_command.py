import ipaddress
import os
import re
import shutil

import pytest
from typer.testing import CliRunner

from maple_core.errors import UsageError
from maple_data.build import driver
from maple_data.cli import app
from tests.pages import texts
from tests.pdfs import write_pdf
from tests.programs import maple_data


def test_a_local_build_listens_and_connects_on_loopback_only(tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    write_pdf(tmp_path / "in/a.pdf", "one", "two")
    long = tmp_path / ("x" * 120)  # Too long for Ray's sockets.
    long.mkdir()
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", calls, "-o", tmp_path / "trace"]
    result = maple_data(
        "build", "--pdfs", "in", prefix=trace, cwd=tmp_path, env=os.environ | {"TMPDIR": str(long)}
    )
    assert result["written"] == result["new_pages"] == 2
    assert texts(tmp_path / "maple-dataset") == [("a.pdf", "one"), ("a.pdf", "two")]

    pattern = r'(bind|connect|send)\w*\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"'
    seen = set(re.findall(pattern, (tmp_path / "trace").read_text()))
    assert {call for call, _ in seen} >= {"bind", "connect"}
    assert {
        (call, address) for call, address in seen if not ipaddress.ip_address(address).is_loopback
    } == set()


def test_exit_codes(run, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    (source / "bad.pdf").write_text("<html>")
    run()
    build = ["build", "--pdfs", source, "--out", out]
    assert maple_data(*build, code=1)["failed_files"][0]["reason"] == "not_pdf"
    write_pdf(source / "good.pdf", "text")
    run()
    assert maple_data(*build)["new_pages"] == 0
    assert maple_data(*build, "--strict", code=3)["written"] == 1
    assert "images is False there" in maple_data(*build, "--images", code=2)["error"]
    assert "2 mistakes" in maple_data(*build, "--workers", "0", "--device", "gpu", code=2)["error"]
    assert maple_data("verify", out)["ok"]
    assert "no dataset" in maple_data("info", source, code=1)["error"]


@pytest.mark.parametrize(
    ("line", "pdfs", "questions"),
    [
        ("--pdfs a b --decontaminate q", "a b", "q"),
        ("--decontaminate q r --pdfs a b", "a b", "q r"),
        ("--pdfs=a b --decontaminate=q r --out o --strict s", "a b", "q r s"),
        ("--pdfs a --decontaminate q b.PDF", "a b.PDF", "q"),
        ("--pdfs a --password --decontaminate b", "a b", ""),
    ],
)
def test_a_loose_name_belongs_to_the_option_before_it(monkeypatch, line, pdfs, questions):
    def refuse(config):
        raise UsageError(f"{' '.join(config.pdfs)}|{' '.join(config.decontaminate)}")

    monkeypatch.setattr("maple_data.build.build", refuse)
    assert CliRunner().invoke(app, ["build", *line.split(), "--json"]).stdout == (
        f'{{"error": "{pdfs}|{questions}"}}\n'
    )


def test_a_loose_name_with_no_option_is_a_usage_error():
    result = CliRunner().invoke(app, ["build", "papers", "--json"])
    assert (result.exit_code, "Did you mean --pdfs papers?" in result.stdout) == (2, True)


def test_the_last_lines_tell_written_from_failed_and_no_name_forges_one(local_ray, tmp_path, monkeypatch):
    source = tmp_path / "in"
    write_pdf(source / "kept.pdf", "one", None, "two")
    deleted = write_pdf(source / "deleted\nForged.pdf", "three", "four", "five")
    (source / "bad\nForged.pdf").write_text("<html>")
    plan = driver.plan
    monkeypatch.setattr(driver, "plan", lambda *arguments: deleted.unlink() or plan(*arguments))
    arguments = ["build", "--pdfs", str(source), "--out", str(tmp_path / "out"), "--workers", "1"]

    lines = CliRunner().invoke(app, arguments).stdout.splitlines()
    assert re.fullmatch(r"Processed 6 pages in .*: 2 written, 1 filtered, 3 failed\.", lines[-1])
    monkeypatch.undo()
    lines += CliRunner().invoke(app, arguments).stdout.splitlines()
    assert "  deleted\\nForged.pdf" in lines
    assert not any(line.startswith("Forged") for line in lines)


def test_a_dry_run_starts_no_ray(tmp_path):
    write_pdf(tmp_path / "in/a.pdf", "one", "two")
    prefix = ["sh", "-c", 'ulimit -f 50000; exec "$@"', "sh"]  # Too small for Ray's object store.
    result = maple_data("build", "--pdfs", "in", "--dry-run", prefix=prefix, cwd=tmp_path)
    assert (result["pages"], 1 <= result["workers"] <= os.cpu_count()) == (2, True)
