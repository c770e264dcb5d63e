import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pymupdf
import pytest
from PIL import Image

from maple_data import open_dataset
from pipelines import demo, demo_picture
from tests.train.tiny import save_llm


def run_demo(folder, *arguments):
    command = [sys.executable, demo.__file__, "--out", "my demo", *arguments]
    environment = os.environ | {"MAPLE_CACHE": str(folder / "cache")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def trained_on(out):
    lines = map(json.loads, (out / "run/metrics.jsonl").read_text().splitlines())
    return {(line["stage"], line["modality"]) for line in lines if "modality" in line}


def assert_clean(done):
    """The demo printed no warning, and none of tqdm's progress bars."""
    assert not re.search(r"(?i)warning|\d%\|", done.stdout + done.stderr), done.stderr


def test_the_demo_runs_on_the_samples_and_then_on_a_scan(tmp_path):
    llm, out = save_llm("llama", tmp_path / "llm"), tmp_path / "my demo"
    done = run_demo(tmp_path, "--llm", llm)
    assert done.returncode == 0, done.stderr
    assert len(open_dataset(out / "dataset")) == 11
    assert_clean(done)
    assert "val_loss_diff" in (out / "run/metrics.jsonl").read_text()
    assert trained_on(out) == {("warmup", "image"), ("joint", "image"), ("joint", "text")}
    assert (out / "run/model/model.safetensors").exists()
    assert "square-wave.pdf" in (out / "dataset.html").read_text(encoding="utf-8")
    assert all(place in done.stdout for place in ("my demo/dataset", "my demo/run/model", "dataset.html"))

    (tmp_path / "mine").mkdir()
    with pymupdf.open() as scan, pymupdf.open(out / "samples/square-wave.pdf") as sample:
        page = scan.new_page()
        page.insert_image(page.rect, pixmap=sample[0].get_pixmap())
        scan.save(tmp_path / "mine/scan.pdf")
    done = run_demo(tmp_path, "--llm", llm, "--pdfs", "mine/")
    assert done.returncode == 0, done.stderr
    assert_clean(done)
    assert [page.source for page in open_dataset(out / "dataset")] == ["scan.pdf"]
    assert trained_on(out) == {("warmup", "image"), ("joint", "image")}


@pytest.mark.parametrize(
    ("arguments", "message"), [([], "did not write"), (["--pdfs", "absent"], "does not exist")]
)
def test_the_demo_deletes_nothing_that_is_not_its_own(tmp_path, arguments, message):
    precious = tmp_path / "my demo/dataset/precious"
    precious.mkdir(parents=True)
    done = run_demo(tmp_path, *arguments)
    assert done.returncode == 2 and message in done.stderr and precious.exists()


def test_the_readme_picture_is_small_and_has_the_size_that_its_code_draws():
    path = Path(demo.__file__).parents[1] / "docs/images/sample.png"
    assert path.stat().st_size < 300_000
    with Image.open(path) as picture:
        assert picture.size == demo_picture.picture().size
