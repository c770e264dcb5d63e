import dataclasses

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

from maple_core.errors import UsageError
from maple_data import open_dataset
from maple_data.dataset import DatasetError, convert, remove, verify, write_dataset
from tests.pages import content, drops, ledger, random_pages, rows
from tests.programs import maple_data

PAGES = random_pages(10, images=True, words=True)


@pytest.fixture
def made(tmp_path):
    write_dataset(PAGES, tmp_path / "zarr", shard_pages=6)
    return tmp_path / "zarr"


def plain_load(folder, **options):
    return datasets.load_dataset(
        str(folder), split="train", cache_dir=str(folder.parent / "cache"), **options
    )


def test_convert_goes_both_ways_and_loses_nothing(made, tmp_path):
    assert maple_data("convert", made, tmp_path / "hf", "--format", "hf")["format"] == "hf"
    convert(tmp_path / "hf", tmp_path / "back", "zarr")
    for copy in (tmp_path / "hf", tmp_path / "back"):
        assert rows(copy) == rows(made)
        assert ledger(copy) == ledger(made)
        assert open_dataset(copy).fingerprint == open_dataset(made).fingerprint
        assert verify(copy).ok
    with pytest.raises(DatasetError, match="already holds"):
        convert(made, tmp_path / "hf", "hf")


def test_convert_does_not_launder_damage(made, tmp_path):
    path = next(made.glob("data/*/*/latents/c/0/0"))
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(DatasetError, match="checksum"):
        convert(made, tmp_path / "hf", "hf")
    with pytest.raises(DatasetError, match="unfinished"):
        open_dataset(tmp_path / "hf")


@pytest.mark.parametrize("streaming", [False, True])
def test_plain_load_dataset_reads_the_hf_format(made, tmp_path, streaming):
    convert(made, tmp_path / "hf", "hf")
    for row, page in zip(plain_load(tmp_path / "hf", streaming=streaming), PAGES, strict=True):
        assert (np.array(row["latents"], np.float16).reshape(-1, 64) == page.latents).all()
        assert (row["pos_1d"], row["pos_2d"]) == (page.pos_1d.tolist(), page.pos_2d.tolist())
        assert (row["text"], row["source"], row["number"]) == (page.text, page.source, page.number)
        assert (row["licence"], row["year"]) == ("MIT", page.metadata["year"])
        assert isinstance(row["image"], Image.Image)
        assert (np.array(row["image"]) == page.image).all()
    column = pq.read_metadata(next(tmp_path.glob("hf/data/*/*.parquet"))).row_group(0).column(0)
    assert column.has_offset_index


def test_remove_takes_a_document_out_of_the_files_themselves(made, tmp_path):
    convert(made, tmp_path / "hf", "hf")
    result = maple_data("remove", tmp_path / "hf", "folder/doc 1.pdf")
    assert (result["written"], result["reasons"]) == (6, {"removed": 4})
    assert rows(tmp_path / "hf") == rows(made)[:4] + rows(made)[8:]
    assert drops(tmp_path / "hf") == {("folder/doc 1.pdf", n): "removed" for n in range(4)}
    assert sum(pq.read_metadata(path).num_rows for path in tmp_path.glob("hf/data/*/*")) == 6
    assert "folder/doc 1.pdf" not in plain_load(tmp_path / "hf")["source"]
    assert open_dataset(tmp_path / "hf").fingerprint != open_dataset(made).fingerprint


def test_remove_refuses_a_name_that_two_documents_share(tmp_path):
    write_dataset([dataclasses.replace(page, source="paper.pdf") for page in PAGES], tmp_path / "d")
    with pytest.raises(UsageError, match="3 different documents"):
        remove(tmp_path / "d", ["paper.pdf"])
    remove(tmp_path / "d", [PAGES[0].doc_id])
    assert len(open_dataset(tmp_path / "d")) == 6


def test_remove_gets_rid_of_a_damaged_shard(made):
    for path in made.glob("data/*/*/text/c/0"):
        path.unlink()
    remove(made, ["folder/doc 1.pdf"])
    assert verify(made).ok
    assert open_dataset(made).summary()["pending"] == 6


def test_remove_of_an_unknown_name_removes_nothing(made):
    with pytest.raises(UsageError, match=r"Did you mean 'folder/doc 1\.pdf'"):
        remove(made, ["folder/doc 0.pdf", "doc 1.pdf"])
    assert len(open_dataset(made)) == 10


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "README.md", "vae", "data"])
def test_a_folder_that_is_not_a_dataset_is_never_written_to(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(DatasetError, match="not a MAPLE dataset"):
        write_dataset(PAGES, tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"number": 0}, "twice"),
        ({"pos_2d": PAGES[1].pos_2d[::-1]}, "raster"),
        ({"latents": PAGES[1].latents * np.nan}, "finite"),
        ({"latents": PAGES[1].latents[:, :3]}, "shape"),
        ({"background": np.zeros((32, 50, 3), np.uint8)}, "whole tiles"),
        ({"background": PAGES[1].background / 255}, "RGB"),
        ({"metadata": {"licence": "CC0"}}, "other metadata"),
        ({"source": "other.pdf"}, "doc_id of folder/doc 0.pdf"),
        ({"doc_id": "new", "metadata": {"text": "mine"}}, "Parquet column"),
        ({"doc_id": "new", "metadata": {"tags": {"a"}}}, "JSON"),
        ({"number": -1}, "number from 0"),
        ({"png": None}, "image"),
        ({"word_boxes": PAGES[1].word_boxes[1:]}, "word_boxes of shape"),
        ({"word_boxes": PAGES[1].word_boxes / 2}, "integer"),
        ({"word_boxes": PAGES[1].word_boxes + 700}, "word box"),
        ({"word_boxes": PAGES[1].word_boxes[:, [2, 1, 0, 3]]}, "word box"),
        ({"word_spans": PAGES[1].word_spans + 1}, "word span"),
    ],
)
def test_pages_that_break_the_format_are_refused(tmp_path, change, message):
    with pytest.raises(DatasetError, match=message):
        write_dataset([PAGES[0], dataclasses.replace(PAGES[1], **change)], tmp_path / "d", format="hf")


@pytest.mark.parametrize("format", ["zarr", "hf"])
def test_a_failed_write_leaves_a_folder_that_can_be_written_again(tmp_path, format):
    with pytest.raises(DatasetError, match="twice"):
        write_dataset([*PAGES, PAGES[0]], tmp_path / "d", shard_pages=3)
    write_dataset(PAGES[:2], tmp_path / "d", format=format)
    assert rows(tmp_path / "d") == [content(page) for page in PAGES[:2]]
    assert len(list(tmp_path.glob("d/data/*/*"))) == 1
