"""What a build stores for a page, and that it does not depend on how the work was divided."""

import os
import subprocess
import sys

import numpy as np
import pymupdf
import pytest

from maple_core.errors import UsageError
from maple_data import open_dataset
from maple_data.dataset import verify
from maple_data.pages.foreground import detect_foreground
from maple_data.pages.render import render_page
from maple_data.vae import load_vae
from maple_data.vae.page import BUILT_IN, load_network, save_network
from tests.pages import ledger, rows
from tests.pdfs import write_book, write_pdf
from tests.programs import command_line, maple_data


def coloured(page):
    page.draw_circle((150, 200), 80, color=(1, 0, 0), fill=(0.2, 0.6, 1))
    page.insert_text((30, 40), "red and blue")


def test_lossless_keeps_the_float_encoders_latents_and_the_default_is_close(run, tmp_path):
    path = write_pdf(tmp_path / "in/a.pdf", coloured)
    rendered = render_page(pymupdf.open(path)[0])
    expected = load_vae("page").encode(rendered.pixels, detect_foreground(rendered, 16).mask)

    run(out=tmp_path / "lossless", lossless=True)
    assert open_dataset(tmp_path / "lossless")[0].latents.tobytes() == expected.tobytes()
    run()
    error = open_dataset(tmp_path / "out")[0].latents.astype(np.float32) - expected
    assert 0 < np.sqrt(np.mean(error**2)) < 0.03

    with pytest.raises(UsageError, match="lossless is False there"):
        run(lossless=True)
    write_pdf(tmp_path / "in/b.pdf", coloured, "another")
    run(out=tmp_path / "lossless")
    assert open_dataset(tmp_path / "lossless").manifest.settings.lossless


@pytest.mark.parametrize("format", ["zarr", "hf"])
def test_each_word_has_its_box(run, tmp_path, format):
    write_pdf(tmp_path / "in/a.pdf", coloured)
    run(format=format)
    page = open_dataset(tmp_path / "out")[0]
    assert [page.text[start:end] for start, end in page.word_spans] == ["red", "and", "blue"]
    left, top, _, bottom = page.word_boxes[0] * 300 / page.size[0]
    assert (left, top < 35 < bottom) == (pytest.approx(30, abs=2), True)


def test_a_page_with_unreadable_text_is_written_and_counted(run, tmp_path, test_data):
    summary = run(pdfs=test_data / "faults/no-tounicode.pdf").summary
    assert (summary["written"], summary["unreadable_text"], summary["reasons"]) == (1, 1, {})
    assert [(row["status"], row["reason"]) for row in ledger(tmp_path / "out")] == [
        ("written", "unreadable_text")
    ]
    assert open_dataset(tmp_path / "out")[0].text == ""


def test_a_default_build_needs_no_torch_and_a_small_addition_no_ray(run, tmp_path):
    def without(*modules):
        folder = tmp_path / "-".join(modules)
        folder.mkdir()
        for module in modules:
            (folder / f"{module}.py").write_text(f"raise ModuleNotFoundError(name='{module}')")
        path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
        return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "2"}}

    build = ["build", "--pdfs", "in", "--workers", "1"]
    write_book(tmp_path / "in/a.pdf", 3)
    no_torch = without("torch")
    assert maple_data(*build, **no_torch)["new_written"] == 3
    assert (
        "torch is not installed"
        in maple_data(*build, "--lossless", "--out", "x", **no_torch, code=1)["error"]
    )
    write_pdf(tmp_path / "in/b.pdf", coloured, "a page 1", "more")
    added = maple_data(*build, **without("torch", "ray"))
    assert (added["new_written"], added["new_filtered"]) == (2, 1)
    assert verify(tmp_path / "maple-dataset").ok

    run(shard_pages=1, deduplicate=False)
    together = rows(tmp_path / "out")
    assert all(page in together for page in rows(tmp_path / "maple-dataset"))


def test_a_large_addition_moves_on_to_ray(run, tmp_path):
    write_book(tmp_path / "in/a.pdf", 1)
    run(max_tiles=1)
    write_book(tmp_path / "in/b.pdf", 300)
    line = command_line("build", "--pdfs", "in", "--out", "out", "--workers", "1")
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=True)
    assert (
        done.stderr.index("Reading") < done.stderr.index("Starting workers") < done.stderr.index("Building")
    )
    assert open_dataset(tmp_path / "out").summary()["pages"] == 301


def test_a_vae_that_is_inaccurate_in_int8_is_reported(run, tmp_path, caplog):
    network = load_network(BUILT_IN)
    network.grey.out.weight.data *= 3
    save_network(network, tmp_path / "vae")
    write_pdf(tmp_path / "in/a.pdf", "text")
    assert run(vae=tmp_path / "vae").new_written == 1
    assert caplog.text.count("runs in floating point") == 1


def test_pyarrow_can_be_kept_from_importing_pandas():
    program = """
import sys, pyarrow as pa
from maple_data.build.worker import keep_pandas_unloaded
keep_pandas_unloaded()
table = pa.Table.from_pylist([{"a": 1}])
assert table["a"].to_numpy().tolist() == [1] and "pandas" not in sys.modules
assert table.to_pandas()["a"].tolist() == [1]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
