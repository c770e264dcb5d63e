import ipaddress
import os
import re
import shutil

import pytest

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
