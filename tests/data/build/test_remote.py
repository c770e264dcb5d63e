"""Inputs and output by URL, against real servers on loopback."""

import contextlib
import functools
import http.server
import json
import shutil
import socket
import subprocess
import threading

import pytest
import s3fs

from maple_data.dataset import DatasetError, convert, verify
from maple_data.dataset.storage import open_store
from maple_data.dataset.writing.lease import Lease
from tests.pages import rows, texts
from tests.pdfs import pdf_bytes, write_pdf
from tests.programs import maple_data, wait_for


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (`weed`) is not installed")
    folder = tmp_path_factory.mktemp("seaweed")
    user = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    line = [
        "weed",
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    line += ["-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.raftHashicorp"]
    line += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-volume.minFreeSpace=0"]
    line += [f"-{name}={port}" for name, port in ports.items()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(line, cwd=folder, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['s3.port']}")
        patch.setenv("AWS_ACCESS_KEY_ID", "key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")

        def listening():
            assert server.poll() is None, (folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        try:
            wait_for(listening)
            filesystem = s3fs.S3FileSystem(use_listings_cache=False)
            filesystem.mkdir("bucket")
            yield filesystem
        finally:
            server.kill()
            s3fs.S3FileSystem.clear_instance_cache()


def test_building_from_s3_to_s3_follows_etags(s3, tmp_path):
    for name in ("a [1].pdf", "sub/b.PDF", "c.pdf"):
        s3.pipe_file(f"bucket/in/{name}", pdf_bytes(name, "shared"))
    out = "s3://bucket/out"
    build = ["build", "--pdfs", "s3://bucket/in", "--out", out, "--workers", "1"]
    assert maple_data(*build)["reasons"] == {"duplicate_page": 2}

    s3.pipe_file("bucket/in/c.pdf", s3.cat_file("bucket/in/c.pdf"))  # A new time, but the same ETag.
    assert maple_data(*build)["startup_seconds"] == 0
    s3.pipe_file("bucket/in/sub/b.PDF", pdf_bytes("changed"))
    assert maple_data(*build)["replaced_files"] == 1
    assert sorted(text for _, text in texts(out)) == ["a [1].pdf", "c.pdf", "changed", "shared"]
    assert ("sub/b.PDF", "changed") in texts(out)
    assert verify(out).ok

    convert(out, "s3://bucket/hf", "hf")
    assert rows("s3://bucket/hf") == rows(out)
    assert not any(b"bucket" in data for data in s3.cat(s3.find("bucket/hf")).values())
    assert "not a MAPLE dataset" in maple_data(*build[:3], "--out", "s3://bucket/in", code=1)["error"]


def test_the_lease_holds_on_s3(s3):
    store = open_store("s3://bucket/leased")
    with Lease(store):
        with pytest.raises(FileExistsError):
            store.create(".maple/lease-1", b"")
        with pytest.raises(DatasetError, match="Another build"), Lease(store):
            pass


def test_a_list_of_signed_web_addresses_leaves_no_signature_behind(run, tmp_path):
    write_pdf(tmp_path / "site/a b.pdf", "from the web")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        (tmp_path / "urls.txt").write_text(f"{site}/a%20b.pdf?Signature=hush\n{site}/no.pdf?Signature=hush\n")
        summary = run(pdfs=tmp_path / "urls.txt").summary
        server.shutdown()
    assert texts(tmp_path / "out") == [("a b.pdf", "from the web")]
    assert [(file["source"], file["reason"]) for file in summary["failed_files"]] == [
        ("no.pdf", "unreadable")
    ]
    assert "hush" not in json.dumps(summary)
