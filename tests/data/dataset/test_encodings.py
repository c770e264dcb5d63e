"""Rounding, compression and word boxes: what is stored comes back, through our reader and through others."""

import dataclasses

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from maple_core.errors import UsageError
from maple_data import collate, open_dataset
from maple_data.dataset import convert, remove, write_dataset
from maple_data.dataset.format import tables
from maple_data.dataset.format.manifest import Settings, VaeRecord, new_manifest
from maple_data.dataset.format.parquet_values import decode_values
from maple_data.dataset.format.rounding import LATENT_STEP, from_codes, round_latents, to_codes
from maple_data.dataset.format.shards import ShardReader, file_record, write_shard, written_row
from maple_data.dataset.storage import open_store
from maple_data.dataset.writing.transaction import open_transaction
from tests.pages import content, ledger, random_pages, rows
from tests.programs import maple_data

PAGES = random_pages(9, words=True)
PAGE_VAE = VaeRecord(kind="PageVae", sha256="", cell=16, channels=64)
both_formats = pytest.mark.parametrize("format", ["zarr", "hf"])
pytestmark = pytest.mark.filterwarnings("ignore:Numcodecs codecs")


def rounded(pages):
    return [dataclasses.replace(page, latents=round_latents(page.latents)) for page in pages]


def unusual_pages(seed):
    """Latents with few values, many, long repeats or huge outliers, which each take another path."""
    random, pages = np.random.default_rng(seed), []
    for page in random_pages(12, seed, words=True):
        latents = page.latents * np.float16(random.choice([0, 0.1, 1, 1, 1, 4]))
        for length in random.choice([3, 9, 40, 5000], size=random.integers(3)):
            start = random.integers(latents.size)
            latents.flat[start : start + length] = random.normal()
        latents[-1, -1] = random.choice([0, -9, 300, 1400])
        pages.append(dataclasses.replace(page, latents=latents))
    return rounded(pages)


def test_rounding_moves_every_float16_by_about_half_a_step_at_most_and_only_once():
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)]
    once = round_latents(values)
    errors = np.abs(once.astype(float) - values)
    assert errors[np.abs(values) < 32].max() <= LATENT_STEP / 2
    assert errors.max() < LATENT_STEP
    assert round_latents(once).tobytes() == once.tobytes()
    coded = once[np.abs(once) < 1500]
    assert from_codes(to_codes(coded, LATENT_STEP), LATENT_STEP).tobytes() == coded.tobytes()


@both_formats
@pytest.mark.parametrize("location", ["local", "memory"])
@pytest.mark.parametrize("seed", range(3))
def test_a_shard_gives_back_exactly_what_it_was_given(tmp_path, format, location, seed):
    pages = unusual_pages(seed)
    if seed == 0:  # One page that is not rounded, and beyond any code.
        pages[3] = dataclasses.replace(pages[3], latents=pages[3].latents + np.float16(0.01))
        pages[3].latents[0, 0] = 60_000
    store = open_store(tmp_path if location == "local" else f"memory://{tmp_path}")
    manifest = new_manifest(format, PAGE_VAE, Settings())
    reader = ShardReader(store, manifest, write_shard(store, manifest, pages))
    for row, page in enumerate(pages):
        found = reader.page(row)
        assert content(dataclasses.replace(found, source=page.source, metadata=page.metadata)) == content(
            page
        )
        assert found.latents.dtype == np.float16 and found.latents.flags.writeable


def test_the_parquet_shortcut_is_taken_for_usual_latents(tmp_path):
    write_dataset(PAGES, tmp_path / "d", format="hf", lossless=False)
    (path,) = tmp_path.glob("d/data/*/*")
    row = int(np.argmax([len(page.latents) for page in PAGES]))
    chunk = pq.read_metadata(path).row_group(row).column(6)
    assert decode_values(pa.OSFile(str(path)), chunk).tobytes() == round_latents(PAGES[row].latents).tobytes()


@pytest.mark.parametrize("lossless", [False, True])
def test_plain_zarr_reads_every_array(tmp_path, lossless):
    pages = unusual_pages(1)
    write_dataset(pages, tmp_path / "d", lossless=lossless)
    group = zarr.open_group(next(tmp_path.glob("d/data/*/*.zarr")), mode="r")
    for name in ("latents", "pos_1d", "pos_2d", "word_boxes", "word_spans"):
        assert (group[name][:] == np.concatenate([getattr(page, name) for page in pages])).all()
    assert group["latents"].dtype == np.float16
    assert group["background"][:].tobytes() == b"".join(page.background.tobytes() for page in pages)
    start, stop = group.attrs["offsets"]["text"][1:3]
    assert group["text"][start:stop].tobytes().decode() == pages[1].text


def test_plain_zarr_reads_arrays_that_are_empty(tmp_path):
    write_dataset(PAGES[:1], tmp_path / "d")
    group = zarr.open_group(next(tmp_path.glob("d/data/*/*.zarr")), mode="r")
    assert (group["text"][:].shape, group["word_boxes"][:].shape) == ((0,), (0, 4))
    assert rows(tmp_path / "d") == [content(PAGES[0])]


def test_plain_load_dataset_reads_rounded_latents_and_words(tmp_path):
    write_dataset(PAGES, tmp_path / "d", format="hf", lossless=False)
    plain = datasets.load_dataset(str(tmp_path / "d"), split="train", cache_dir=str(tmp_path / "cache"))
    for row, page in zip(plain, rounded(PAGES), strict=True):
        assert (np.array(row["latents"], np.float16).reshape(-1, 64) == page.latents).all()
        assert (row["word_boxes"], row["word_spans"]) == (page.word_boxes.tolist(), page.word_spans.tolist())


@both_formats
def test_convert_rounds_only_when_told_and_says_so(tmp_path, caplog, format):
    write_dataset(PAGES, tmp_path / "exact")
    assert rows(tmp_path / "exact") == [content(page) for page in PAGES]
    convert(tmp_path / "exact", tmp_path / "small", format, round_latents=True)
    assert "rounded" in caplog.text
    assert rows(tmp_path / "small") == [content(page) for page in rounded(PAGES)]
    exact, small = (open_dataset(tmp_path / name).summary() for name in ("exact", "small"))
    assert small["fingerprint"] != exact["fingerprint"]
    assert small["bytes"] < 0.55 * exact["bytes"]  # Random backgrounds do not shrink.

    again = maple_data("convert", tmp_path / "small", tmp_path / "again", "--round-latents")
    assert (again["fingerprint"], again["latent_step"]) == (small["fingerprint"], LATENT_STEP)
    assert rows(tmp_path / "again") == rows(tmp_path / "small")


def write_by_hand(out, manifest, **row_values):
    with open_transaction(out) as transaction:
        transaction.create(manifest)
        shard = write_shard(transaction.store, manifest, PAGES[:8])
        ledger_rows = [written_row(page, bytes(16), 16, shard.name, n) for n, page in enumerate(PAGES[:8])]
        transaction.commit_pages([row | row_values for row in ledger_rows], shard)
        transaction.set_files([file_record(PAGES[3]), file_record(PAGES[7])])
        transaction.publish()


def test_another_vaes_latents_are_never_rounded(tmp_path):
    manifest = new_manifest("zarr", PAGE_VAE.changed(kind="AutoencoderKL"), Settings(deduplicate=False))
    assert manifest.latent_step is None
    write_by_hand(tmp_path / "d", manifest)
    with pytest.raises(UsageError, match="Only a page VAE"):
        convert(tmp_path / "d", tmp_path / "copy", "hf", round_latents=True)


def test_page_columns_survive_every_writer(tmp_path):
    manifest = new_manifest("zarr", PAGE_VAE, Settings(deduplicate=False, lossless=True))
    write_by_hand(tmp_path / "d", manifest.changed(page_columns={"language": "string"}), language="de")
    remove(tmp_path / "d", [PAGES[0].source])
    convert(tmp_path / "d", tmp_path / "copy", "hf")
    assert [row["language"] for row in ledger(tmp_path / "copy")] == ["de"] * 4 + [None] * 4


def test_pages_with_unreadable_text_are_counted_but_not_as_dropped(tmp_path):
    manifest = new_manifest("zarr", PAGE_VAE, Settings(deduplicate=False, lossless=True))
    write_by_hand(tmp_path / "d", manifest, reason=tables.UNREADABLE_TEXT)
    summary = open_dataset(tmp_path / "d").summary()
    assert (summary["written"], summary["unreadable_text"], summary["reasons"]) == (8, 8, {})


def test_a_batch_has_each_pages_words():
    assert [boxes.tolist() for boxes in collate(PAGES)["word_boxes"]] == [
        p.word_boxes.tolist() for p in PAGES
    ]
