import os
import shutil

import pyarrow.parquet as pq
import pytest

from maple_core.errors import UsageError
from maple_data import open_dataset
from maple_data.dataset import remove, verify
from maple_data.vae import VaeError, locate_vae
from tests.diffusers_models import save_tiny_vae
from tests.pages import drops, rows, texts
from tests.pdfs import write_book, write_pdf


def test_added_changed_renamed_and_gone_files(run, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    for name in ("same", "changed", "renamed", "gone", "removed"):
        write_pdf(source / f"{name}.pdf", name)
    assert run(format="hf").new_pages == 5

    # Bytes that would fail if they were read, behind the same size and time.
    status = (source / "same.pdf").stat()
    (source / "same.pdf").write_bytes(bytes(status.st_size))
    os.utime(source / "same.pdf", ns=(status.st_atime_ns, status.st_mtime_ns))
    manifest = (out / "manifest.json").read_bytes()
    idle = run()
    assert (idle.new_pages, idle.startup_seconds) == (0, 0)
    assert (out / "manifest.json").read_bytes() == manifest

    remove(out, ["removed.pdf"])
    shutil.copy(source / "removed.pdf", source / "smuggled.pdf")
    write_pdf(source / "changed.pdf", "new one", "new two")
    write_pdf(source / "added.pdf", "added")
    (source / "renamed.pdf").rename(source / "moved.pdf")
    (source / "gone.pdf").unlink()
    report = run()
    assert (report.new_pages, report.replaced_files, report.renamed_files) == (3, 1, 1)
    assert report.missing_files == ["gone.pdf"]
    expected = [
        ("added.pdf", "added"),
        ("changed.pdf", "new one"),
        ("changed.pdf", "new two"),
        ("gone.pdf", "gone"),
        ("moved.pdf", "renamed"),
        ("same.pdf", "same"),
    ]
    assert texts(out) == expected
    stored = [row for path in out.glob("data/*/*") for row in pq.read_table(path).to_pylist()]
    assert sorted((row["source"], row["text"]) for row in stored) == expected


def test_a_duplicate_comes_back_when_its_survivor_is_replaced(run, tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    for name in "ab":
        write_pdf(source / f"{name}.pdf", "shared", name)
    first = run(shard_pages=1)
    assert (first.new_pages, first.new_written, first.new_filtered, first.new_failed) == (4, 3, 1, 0)
    survivor = open_dataset(out)[0].source  # The smallest doc_id.
    other = ({"a.pdf", "b.pdf"} - {survivor}).pop()
    assert drops(out) == {(other, 0): "duplicate_page"}

    write_pdf(source / survivor, "rewritten")
    assert run().new_pages == 2
    assert texts(out) == sorted([(survivor, "rewritten"), (other, other[0]), (other, "shared")])
    assert drops(out) == {}


def test_limit_is_a_total_and_lifting_it_gives_the_whole_dataset(run, tmp_path):
    for name in "abc":
        write_book(tmp_path / f"in/{name}.pdf", 3)
    first = run(limit=4).summary
    assert (first["files"], first["pages"], first["pending"]) == (2, 4, 2)
    assert run(limit=4).new_pages == 0
    write_pdf(tmp_path / "in/a.pdf", *(f"a page {n}" for n in range(3)), garbage=3, deflate=True)
    assert run(limit=2).summary["pages"] == 4  # A lower limit loses nothing, though a file has changed.
    assert run().new_pages == 5
    assert texts(tmp_path / "out") == [
        (f"{name}.pdf", f"{name} page {n}") for name in "abc" for n in range(3)
    ]


def test_a_build_repairs_the_shards_that_are_missing_or_that_verify_found_damaged(run, tmp_path):
    out = tmp_path / "out"
    write_book(tmp_path / "in/a.pdf", 6)
    run(shard_pages=2)
    before = rows(out)
    missing, flipped, _ = out.glob("data/*/*/latents/c/0/0")
    missing.unlink()
    flipped.write_bytes(bytes([flipped.read_bytes()[0] ^ 1]) + flipped.read_bytes()[1:])
    assert verify(out).damaged_pages == 4

    # Without their PDF the shards cannot be redone, so they stay for a copy to mend.
    write_pdf(tmp_path / "other/b.pdf", None)
    assert run(pdfs=tmp_path / "other").summary["written"] == 6
    assert flipped.exists()
    assert run().new_pages == 4
    assert verify(out).ok
    assert rows(out) == before


def test_a_dataset_supplies_its_own_vae_and_settings_and_refuses_others(run, tmp_path, caplog):
    caplog.set_level("INFO")
    write_pdf(tmp_path / "in/a.pdf", "first")
    save_tiny_vae("dc", tmp_path / "vae")
    run(vae=tmp_path / "vae", max_tiles=2, images=True)
    assert "expect up to about" in caplog.text
    shutil.rmtree(tmp_path / "vae")

    write_pdf(tmp_path / "in/b.pdf", "second")
    with pytest.raises(UsageError, match=r"max_tiles is 2 there, but 4 here; format is zarr.*; vae is"):
        run(max_tiles=4, vae="page", format="hf")
    assert run().new_pages == 1
    dataset = open_dataset(tmp_path / "out")
    assert dataset.cell == 32
    for page in dataset:
        assert page.image.shape[1::-1] == page.size == dataset.decode(page).size == (256, 341)


def test_a_vae_that_does_not_load_stops_the_build_before_any_work(run, tmp_path):
    write_pdf(tmp_path / "in/a.pdf", "text")
    broken = shutil.copytree(locate_vae("page").folder, tmp_path / "vae")
    (broken / "config.json").write_text('{"_class_name": "PageVae", "channels": 7}')  # The weights have 64.
    with pytest.raises(VaeError):
        run(vae=broken)
    assert not (tmp_path / "out").exists()
