import dataclasses
import json
import pickle
import random
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

from maple_data import collate, open_dataset
from maple_data.dataset import DamagedDataset, DatasetError, verify, write_dataset
from maple_data.dataset.format.rounding import round_latents
from tests.pages import content, random_pages, rows

GIVEN = random_pages(14, images=True, words=True)
PAGES = [dataclasses.replace(page, latents=round_latents(page.latents)) for page in GIVEN]


@pytest.fixture(scope="module", params=["zarr", "hf"])
def stored(request, tmp_path_factory):
    out = tmp_path_factory.mktemp("stored") / "a [b]::c"
    write_dataset(GIVEN[::-1], out, format=request.param, shard_pages=5, lossless=False)
    return out


@pytest.fixture
def copy(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "copy")


def test_pages_come_back_whole_and_in_order(stored):
    dataset = open_dataset(stored)
    assert rows(stored) == [content(page) for page in PAGES]
    assert [dataset.text(n) for n in range(14)] == [page.text for page in PAGES]
    assert content(pickle.loads(pickle.dumps(dataset))[-1]) == content(PAGES[-1])
    assert dataset[0].latents.dtype == np.float16
    assert dataset[0].image.shape == (5, 7, 3)
    assert dataset.decode(dataset[0]).size == (700, 500)
    with pytest.raises(IndexError):
        dataset[14]


def test_the_index_and_statistics_agree_with_the_latents(stored):
    dataset = open_dataset(stored)
    for n, page in enumerate(PAGES):
        counts, *_ = np.histogram2d(*page.pos_2d.T, bins=[[0, 16, 32], [0, 16, 32, 48]])
        assert (dataset.index.tile_counts(n) == counts).all()
        assert dataset.index.doc_ids[dataset.index.doc[n]] == page.doc_id
    latents = np.concatenate([page.latents for page in PAGES]).astype(float)
    np.testing.assert_allclose(dataset.latent_stats(), (latents.mean(0), latents.std(0)), atol=1e-5)


def test_a_dataloader_with_workers_gives_every_page(stored):
    dataset = open_dataset(stored)
    dataset[0]  # Shards opened before the fork must still be good after it.
    loader = torch.utils.data.DataLoader(dataset, batch_size=4, num_workers=2, collate_fn=collate)
    seen = [row[mask].numpy() for b in loader for row, mask in zip(b["latents"], b["mask"], strict=True)]
    assert [latents.tobytes() for latents in seen] == [page.latents.tobytes() for page in PAGES]


def test_plain_zarr_reads_a_shard_of_many_chunks(tmp_path):
    pages = random_pages(20, grid=(80, 64))
    write_dataset(pages, tmp_path / "d")
    group = zarr.open_group(next((tmp_path / "d").glob("data/*/*.zarr")), mode="r")
    assert group["latents"].shape[0] > 2 * group["latents"].chunks[0]
    start, stop = group.attrs["offsets"]["cells"][7:9]
    for name in ("latents", "pos_1d", "pos_2d"):
        assert (group[name][start:stop] == getattr(pages[7], name)).all()
    assert rows(tmp_path / "d") == [content(page) for page in pages]


def test_no_flipped_bit_is_returned_or_missed_by_verify(copy):
    chance = random.Random(0)
    files = sorted(path for path in (copy / "data").rglob("*") if path.is_file())
    refused = 0
    for _ in range(60):
        path = chance.choice(files)
        original = path.read_bytes()
        damaged = bytearray(original)
        # Half of the flips go near the end, where footers and indexes are.
        reach = len(damaged) if chance.random() < 0.5 else min(len(damaged), 4000)
        damaged[-1 - chance.randrange(reach)] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        dataset = open_dataset(copy)
        for n, page in enumerate(PAGES):
            try:
                assert content(dataset[n]) == content(page)
            except DamagedDataset:
                refused += 1
        assert "checksum" in verify(copy).problems[0]
        path.write_bytes(original)
    assert refused > 10
    assert verify(copy).ok


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_lost_or_cut_shard_is_an_error_with_a_remedy(copy, damage):
    path = max((copy / "data").rglob("*"), key=lambda path: path.stat().st_size)
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DamagedDataset, match="maple-data verify"):
        rows(copy)
    found = verify(copy)
    assert damage in found.problems[0]
    assert "maple-data build" in found.repair


def test_a_damaged_ledger_is_an_error(copy):
    path = next(copy.glob("tables/ledger-*"))
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(DamagedDataset, match="ledger"):
        open_dataset(copy)
    assert "ledger" in verify(copy).repair


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 3}, "Upgrade"), ({"format": "x"}, "edited")]
)
def test_a_newer_or_edited_manifest_is_refused(copy, change, message):
    path = copy / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DatasetError, match=message):
        open_dataset(copy)


@pytest.mark.parametrize("format", ["zarr", "hf"])
@pytest.mark.parametrize("version", [1, 2])
def test_datasets_of_every_format_version_open_whole(tmp_path, version, format):
    """Each archive was written once, when its version was new, and must never be made again."""
    with tarfile.open(Path(__file__).with_name(f"version-{version}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert verify(tmp_path / format).ok
    assert open_dataset(tmp_path / format).summary()["format_version"] == version
    for page, values in zip(open_dataset(tmp_path / format), expected, strict=True):
        assert {name: np.array(getattr(page, name), object).tolist() for name in values} == values
    assert open_dataset(tmp_path / format).decode(page).size == (256, 256)
