"""What `maple-data` 0.1.0 wrote still works. make_data_fixtures.py describes the archive."""

import hashlib
import json
import tarfile
from pathlib import Path

import datasets
import numpy as np
import pytest

from maple_data import open_dataset
from maple_data.build import BuildConfig, build
from maple_data.build.cluster import connect
from maple_data.dataset import DatasetError, convert, remove, verify
from maple_data.typeset import typeset
from maple_data.vae import load_vae

both_formats = pytest.mark.parametrize("format", ["zarr", "hf"])


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpacks the archive into the working directory, and gives what 0.1.0 read from it."""
    with tarfile.open(Path(__file__).with_name("data-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.fixture(scope="module")
def local_ray():
    with connect(None, "cpu"):
        yield


def describe(page):
    values = {name: getattr(page, name) for name in ("source", "number", "doc_id", "text", "metadata")}
    for name in ("latents", "pos_1d", "pos_2d", "background", "size", "grid", "image"):
        array = getattr(page, name)
        values[name] = None if array is None else hashlib.sha256(np.array(array).tobytes()).hexdigest()
    return values


def pages(location):
    return [describe(page) for page in open_dataset(location)]


def format_version(location):
    return json.loads(Path(location, "manifest.json").read_text())["format_version"]


def holds(found, released):
    """Whether `found` has each released key with its value. A later release may add keys."""
    if isinstance(released, dict):
        return all(holds(found[key], value) for key, value in released.items())
    return found == released


@both_formats
def test_a_dataset_opens_whole(expected, format):
    dataset = open_dataset(format)
    assert pages(format) == expected[format]["pages"]
    assert holds(dataset.summary() | {"location": None}, expected[format]["summary"])
    assert dataset.decode(dataset[0]).size == dataset[0].size
    assert verify(format).ok


@both_formats
def test_a_dataset_takes_new_files_and_loses_removed_ones(expected, local_ray, format):
    assert build(BuildConfig(pdfs="first", out=format, workers=1)).new_pages == 0
    assert open_dataset(format).fingerprint == expected[format]["summary"]["fingerprint"]
    assert build(BuildConfig(pdfs="later", out=format, workers=1)).new_pages == 2
    assert open_dataset(format).fingerprint == expected[format]["appended"]
    assert [page for page in pages(format) if page["source"] != "geometry.pdf"] == expected[format]["pages"]

    assert all(page.word_boxes.shape == (0, 4) for page in open_dataset(format))

    remove(format, ["algebra.pdf"])
    assert open_dataset(format).fingerprint == expected[format]["removed"]
    assert verify(format).ok
    assert format_version(format) == 1
    if format == "hf":  # Old and new shards must have the same columns.
        plain = datasets.load_dataset("./hf", split="train", cache_dir="cache")
        assert sorted(plain["text"]) == sorted(page["text"] for page in pages(format))


def test_a_killed_build_resumes_from_its_receipts(expected, local_ray):
    with pytest.raises(DatasetError, match="unfinished"):
        open_dataset("killed")
    report = build(BuildConfig(pdfs="first", out="killed", metadata="metadata.csv", workers=1))
    assert report.new_pages == 11 - 4
    assert report.summary["fingerprint"] == expected["resumed"]["summary"]["fingerprint"]
    for found, released in zip(pages("killed"), expected["resumed"]["pages"], strict=True):
        assert found | {"latents": None} == released | {"latents": None}  # Their last bits vary by CPU.
    assert verify("killed").ok
    assert format_version("killed") == 1


@pytest.mark.parametrize(("format", "other"), [("zarr", "hf"), ("hf", "zarr")])
def test_a_dataset_upgrades_without_loss(expected, caplog, format, other):
    convert(format, "copy", other)
    assert format_version("copy") == 2
    assert "word boxes" in caplog.text and "rebuild" in caplog.text
    assert pages("copy") == expected[format]["pages"]
    assert open_dataset("copy").fingerprint == expected[format]["summary"]["fingerprint"]
    assert verify("copy").ok


def test_an_upgraded_dataset_takes_new_files_with_word_boxes(expected, local_ray):
    convert("zarr", "copy", "zarr")
    build(BuildConfig(pdfs="later", out="copy", workers=1))
    assert open_dataset("copy").fingerprint == expected["zarr"]["appended"]
    assert {page.source for page in open_dataset("copy") if len(page.word_boxes)} == {"geometry.pdf"}


def test_a_fitted_vae_gives_the_same_latents(expected):
    pixels = (np.arange(32 * 32 * 3) % 251).astype(np.uint8).reshape(32, 32, 3)
    latents = load_vae("vae").encode(pixels, np.ones((2, 2), bool))
    # Some CPUs encode in bfloat16.
    np.testing.assert_allclose(latents, expected["vae"], atol=0.02 * np.abs(expected["vae"]).max())


def test_a_typeset_folder_takes_new_text(expected):
    before = json.loads(Path("typeset/text.jsonl").read_text())
    Path("texts/sums.md").write_text("The sum $1 + 2$ is odd.\n")
    assert typeset(["texts"], Path("typeset"), workers=1).written == 2
    rows = [json.loads(line) for line in Path("typeset/text.jsonl").read_text().splitlines()]
    assert rows[0] | {"pdf": None} == before | {"pdf": None}  # A PDF's name depends on the typesetter's code.
    assert set(Path("typeset/pdfs").rglob("*.pdf")) == {Path("typeset/pdfs", row["pdf"]) for row in rows}
