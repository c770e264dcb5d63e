"""PDFs -> build -> push -> plain `load_dataset`, and training from the hub."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pymupdf
import yaml
from typer.testing import CliRunner

from maple_data import open_dataset
from maple_train.cli import app as train_app
from tests.data.hub.repositories import REPO, URL, contents, shard_files
from tests.stand_in_hub import WRITE_TOKEN
from tests.train import tiny

# Runs the card's lines as someone without this project would, then the same without streaming.
STRANGER = """
import pickle, sys
sys.modules["maple_data"] = None
import datasets
datasets.config.USE_PARQUET_EXPORT = False
results = []
for code in (sys.argv[1], sys.argv[1].replace(", streaming=True", "")):
    exec(code)
    assert latents.shape == (len(pos_1d), 64) and pos_2d.shape == (len(pos_1d), 2)
    results.append([row | {"image": np.array(row["image"])} for row in pages])
with open(sys.argv[2], "wb") as file:
    pickle.dump(results, file)
"""


def write_pdf(path, pages):
    with pymupdf.open() as document:
        for number in range(pages):
            page = document.new_page(width=200, height=200)
            page.insert_text((20, 40), f"Chapter {path.stem}\nTheorem {number}: all is well.", fontsize=12)
        document.save(path)


def maple_data(hub, *arguments):
    command = [sys.executable, "-m", "maple_data", *map(str, arguments), "--json"]
    done = subprocess.run(command, env=hub.environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert WRITE_TOKEN not in done.stdout + done.stderr
    return json.loads(done.stdout)


def readable_text(path, content):
    """All that a reader can get out of a file: Parquet compresses its strings."""
    if not path.endswith(".parquet"):
        return content.decode(errors="replace")
    table = pq.read_table(pa.BufferReader(content))
    return str([table[field.name].to_pylist() for field in table.schema if field.type == pa.string()])


def train(tmp_path, llm, pages, name):
    config = tmp_path / f"{name}.yaml"
    config.write_text(yaml.safe_dump(tiny.settings(llm, pages, tmp_path / name)))
    result = CliRunner().invoke(
        train_app, ["run", str(config)], env={"MAPLE_CACHE": str(tmp_path / f"{name}-cache")}
    )
    assert result.exit_code == 0, result.output
    lines = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
    return [(line["modality"], line["loss"]) for line in lines if "loss" in line]


def test_pdfs_to_the_hub_and_back(hub, tmp_path):
    pdfs, dataset = tmp_path / "pdfs", tmp_path / "dataset"
    pdfs.mkdir()
    for name in "abc":
        write_pdf(pdfs / f"{name}.pdf", 2)
    (pdfs / "broken.pdf").write_text(f"{tmp_path}, and not a PDF")
    (tmp_path / "build.yaml").write_text("{max_tiles: 1, shard_pages: 2, workers: 1, images: true}")
    build = ["build", "--pdfs", pdfs, "--out", dataset, "--config", tmp_path / "build.yaml"]
    maple_data(hub, *build)
    hub.fail("commit", "drop-late")
    maple_data(hub, "push", dataset, REPO, "--license", "cc-by-4.0")
    first = dict(hub.dataset(REPO).files)

    # One file stays, one is new, one is replaced, and one is renamed, which changes no zarr shard.
    write_pdf(pdfs / "d.pdf", 2)
    write_pdf(pdfs / "b.pdf", 1)
    (pdfs / "c.pdf").rename(pdfs / "renamed.pdf")
    maple_data(hub, *build)
    hub.served.clear()
    report = maple_data(hub, "push", dataset, REPO)
    files = hub.dataset(REPO).files
    (kept,) = shard_files(first) & shard_files(files)
    assert "'a.pdf'" in readable_text(kept, files[kept])
    assert len(hub.seen("upload")) == len(shard_files(files)) - 1 + 3
    assert contents(URL) == contents(dataset)
    for path, content in (first | files).items():
        assert not re.search(
            f"{re.escape(str(tmp_path)[:12])}|{WRITE_TOKEN}", readable_text(path, content)
        ), path

    example = re.search(r"```python\n(.*?)```", files["README.md"].decode(), re.DOTALL)[1]
    stranger = [sys.executable, "-c", STRANGER, example, tmp_path / "rows.pickle"]
    subprocess.run(stranger, env=hub.environment() | {"USE_TORCH": "0"}, check=True, cwd=tmp_path)
    for rows in pickle.loads((tmp_path / "rows.pickle").read_bytes()):
        rows.sort(key=lambda row: (row["doc_id"], row["number"]))
        for row, page in zip(rows, open_dataset(dataset), strict=True):
            assert (row["source"], row["number"], row["text"]) == (page.source, page.number, page.text)
            assert np.array_equal(row["latents"], page.latents.ravel())
            assert (row["pos_1d"], row["pos_2d"]) == (page.pos_1d.tolist(), page.pos_2d.tolist())
            assert np.array_equal(row["image"], page.image)

    llm = tiny.save_llm("llama", tmp_path / "llm")
    losses = train(tmp_path, llm, dataset, "local")
    assert len(losses) == 6
    assert train(tmp_path, llm, URL, "remote") == losses
    recorded = "".join((tmp_path / "remote" / name).read_text() for name in ("config.yaml", "run.json"))
    assert f"{URL}@{report['revision']}" in recorded
