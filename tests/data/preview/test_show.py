import base64
import dataclasses
import hashlib
import io
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pymupdf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from maple_data import open_dataset
from maple_data.cli import app
from maple_data.dataset import Page, remove, write_dataset
from maple_data.dataset.format.tables import FAILED, FileRecord
from maple_data.dataset.layout import INPUTS
from maple_data.dataset.writing.transaction import open_transaction
from maple_data.pages.foreground import detect_foreground
from maple_data.pages.render import render_page
from maple_data.preview import show
from maple_data.preview.samples import cell_runs, choose_pages, ink_psnr
from maple_data.preview.statistics import drop_reasons, histogram
from maple_data.vae import load_vae
from tests.browser import open_in_browser

VERSION_1 = Path(__file__).parents[1] / "dataset" / "version-1.tar.xz"
NAME = "<img src=x onerror=alert(1)> {{ 7 * 7 }} &amp; 数学.pdf"
TEXT = "\n</pre><script>alert(2)</script> <!-- \"x\" & 'y'"
WORD_BOXES, WORD_SPANS = np.int32([[20, 5, 90, 40], [100, 8, 130, 50]]), np.int32([[1, 32], [33, 37]])
DETAIL = "It begins b'<html><iframe src=//example.org>'."


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "png")
    return buffer.getvalue()


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """(folder of PDFs, their pages with images). The second PDF is locked."""
    pdfs, pages, vae = tmp_path_factory.mktemp("pdfs"), [], load_vae("page")
    locked = {"encryption": pymupdf.PDF_ENCRYPT_AES_256, "user_pw": "open"}
    for name, count, options in ((NAME, 3, {}), ("locked.pdf", 1, locked)):
        document = pymupdf.open()
        for number in range(count):
            document.new_page(width=595, height=60).insert_text((20, 30), f"Lemma {number} of {count}")
        document.save(pdfs / name, **options)
        doc_id = hashlib.sha256((pdfs / name).read_bytes()).hexdigest()
        for number, source in enumerate(document):
            rendered = render_page(source)
            found = detect_foreground(rendered, vae.cell)
            latents, pos_2d = vae.encode(rendered.pixels, found.mask), np.argwhere(found.mask)
            image = png(rendered.unpadded)
            page = Page(latents, pos_2d, found.background, rendered.size, TEXT, name, number, doc_id, image)
            pages.append(dataclasses.replace(page, word_boxes=WORD_BOXES, word_spans=WORD_SPANS))
    return pdfs, pages


@pytest.fixture
def dataset(built, tmp_path):
    """Without images, with its files' sizes as a build records them, and with one file that failed."""
    pdfs, pages = built
    write_dataset((dataclasses.replace(page, png=None) for page in pages), tmp_path / "dataset")
    with open_transaction(tmp_path / "dataset") as transaction:
        files = [dataclasses.replace(f, size=(pdfs / f.source).stat().st_size) for f in transaction.files]
        transaction.files = [*files, FileRecord(f"bad {NAME}", "f" * 64, 0, FAILED, "not_pdf", DETAIL)]
        transaction.publish()
    return tmp_path / "dataset"


def pictures(html, alt):
    found = re.findall(rf'<img src="data:image/png;base64,([^"]+)"[^>]*alt="{alt}', html.read_text())
    return [np.array(Image.open(io.BytesIO(base64.b64decode(data)))) for data in found]


def test_in_a_browser_it_is_whole_and_pdf_text_stays_text(built, dataset, tmp_path):
    remove(dataset, ["locked.pdf"])
    show(dataset, tmp_path / "out" / "page.html", samples=1, pdfs=[built[0]])
    assert str(tmp_path) not in (tmp_path / "out" / "page.html").read_text()
    with open_in_browser(tmp_path / "out" / "page.html") as visit:
        browser = visit.page
        page = open_dataset(dataset)[int(browser.locator(".sample").get_attribute("data-position"))]
        assert browser.locator(".sample h3").text_content() == f"{NAME}, page {page.number + 1}"
        assert browser.locator(".sample pre").text_content() == TEXT
        dropped = browser.locator("#drops").text_content()
        assert all(
            text in dropped for text in (f"bad {NAME}", DETAIL, "not_pdf", "1 file", "removed", "1 page")
        )
        assert browser.locator("script, iframe").count() == 0
        assert browser.locator("#totals dd").first.text_content() == "3"

        assert browser.evaluate("[...document.images].map(i => i.naturalWidth)") == [page.size[0]] * 2
        bars = browser.locator(".histogram").first.locator("[data-count]")
        assert sum(int(bar.get_attribute("data-count")) for bar in bars.all()) == 3
        covered = browser.locator(".mask path").evaluate(
            "(path, [rows, columns]) => Array.from({length: rows}, (_, y) => Array.from({length: columns},"
            " (_, x) => path.isPointInFill(new DOMPoint(x + .5, y + .5))))",
            list(page.grid),
        )
        assert np.array_equal(np.argwhere(covered), page.pos_2d)
        assert browser.locator(".order title").last.text_content().endswith(f"to {len(page.latents) - 1}")

        words = browser.locator(".words rect").evaluate_all(
            "rs => rs.map(r => (b => [r.textContent, b.x, b.y, b.x + b.width, b.y + b.height])(r.getBBox()))"
        )
        assert words == [["</pre><script>alert(2)</script>", *WORD_BOXES[0]], ["<!--", *WORD_BOXES[1]]]

        small = browser.locator(".reconstruction img").bounding_box()["width"]
        browser.get_by_label("Enlarge").check()
        assert browser.locator(".reconstruction img").bounding_box()["width"] > 1.9 * small
        browser.set_viewport_size({"width": 360, "height": 700})
        assert browser.evaluate("document.documentElement.scrollWidth") == 360
    assert visit.problems == []


def test_stored_images_are_the_originals(built, tmp_path):
    write_dataset(built[1][:1], tmp_path / "dataset")
    assert show(tmp_path / "dataset", tmp_path / "page.html").originals == 1
    opened = open_dataset(tmp_path / "dataset")
    assert np.array_equal(pictures(tmp_path / "page.html", "The page as rendered"), [opened[0].image])
    assert np.array_equal(pictures(tmp_path / "page.html", "The page decoded"), [opened.decode(opened[0])])


def test_originals_are_found_where_the_build_read_them_or_by_content(built, dataset, tmp_path):
    pdfs, out = shutil.copytree(built[0], tmp_path / "pdfs"), tmp_path / "page.html"
    assert show(dataset, out, samples=2).originals == 0
    assert "--pdfs" in out.read_text()

    (dataset / INPUTS).parent.mkdir(exist_ok=True)
    (dataset / INPUTS).write_text(json.dumps([str(pdfs)]))
    assert show(dataset, out, samples=2).originals == 1
    assert "--password" in out.read_text()

    (pdfs / NAME).rename(pdfs / "moved.pdf")
    (pdfs / NAME).write_bytes((pdfs / "moved.pdf").read_bytes() + b"\n")
    assert show(dataset, out, samples=2, passwords=["open"]).originals == 1
    assert "has changed since the build" in out.read_text()

    assert show(dataset, out, samples=2, pdfs=[pdfs], passwords=["open"]).originals == 2
    by_name = {(page.source, page.number): page.image for page in built[1]}
    opened = open_dataset(dataset)
    expected = [by_name[opened[n].source, opened[n].number] for n in choose_pages(opened, 2, seed=0)]
    assert np.array_equal(pictures(out, "The page as rendered"), expected)


@pytest.mark.parametrize("name", [b"caf\xe9.pdf", b"\xca\xfd\xd1\xa7/\xff.pdf", rb"typed \xe9.pdf"])
def test_an_original_whose_name_is_not_utf8_is_found(built, tmp_path, name):
    path = tmp_path / os.fsdecode(b"pdfs \xe9/" + name)
    path.parent.mkdir(parents=True)
    shutil.copy(built[0] / NAME, path)
    page = dataclasses.replace(built[1][0], source=name.decode(errors="backslashreplace"), png=None)
    write_dataset([page], tmp_path / "dataset")
    (tmp_path / "dataset" / INPUTS).parent.mkdir(exist_ok=True)
    (tmp_path / "dataset" / INPUTS).write_text(json.dumps([str(tmp_path / os.fsdecode(b"pdfs \xe9"))]))
    show(tmp_path / "dataset", tmp_path / "page.html")
    assert np.array_equal(pictures(tmp_path / "page.html", "The page as rendered"), [built[1][0].image])


def test_a_page_without_word_boxes_says_why(built, tmp_path):
    bare = dataclasses.replace(built[1][0], word_boxes=WORD_BOXES[:0], word_spans=WORD_SPANS[:0])
    write_dataset([bare], tmp_path / "text")
    write_dataset([dataclasses.replace(bare, text="")], tmp_path / "scan")
    shutil.unpack_archive(VERSION_1, tmp_path / "released")
    version_1 = next((tmp_path / "released").rglob("manifest.json")).parent
    reasons = {
        tmp_path / "text": "stored without word boxes",
        tmp_path / "scan": "no readable text layer",
        version_1: "A version 1 dataset has no word boxes",
    }
    for dataset, reason in reasons.items():
        show(dataset, tmp_path / "page.html", samples=1)
        assert reason in (tmp_path / "page.html").read_text()


def test_samples_take_each_document_before_any_twice(dataset):
    opened = open_dataset(dataset)
    for seed in range(8):
        assert len({opened.index.doc[n] for n in choose_pages(opened, 2, seed)}) == 2
        assert sorted(choose_pages(opened, 99, seed)) == [0, 1, 2, 3]
    assert len({tuple(choose_pages(opened, 2, seed)) for seed in range(8)}) > 1


def test_drops_are_counted_by_reason_with_an_example_for_each_file(dataset):
    remove(dataset, [NAME, "locked.pdf"])
    removed, failed = drop_reasons(open_dataset(dataset))
    assert (removed.reason, removed.status, removed.unit, removed.count) == ("removed", "filtered", "page", 4)
    assert {example["source"] for example in removed.examples} == {NAME, "locked.pdf"}
    assert (failed.unit, failed.count, failed.examples[0]["detail"]) == ("file", 1, DETAIL)


def test_the_command_explains_an_empty_dataset_and_refuses_a_wrong_output(dataset, tmp_path):
    def run(out):
        result = CliRunner().invoke(
            app, ["show", str(dataset), "--out", str(out), "--samples", "0", "--json"]
        )
        return result.exit_code, json.loads(result.stdout)

    out = tmp_path / "page.html"
    assert run(out) == (
        0,
        {"out": str(out), "bytes": out.stat().st_size, "pages": 4, "samples": 0, "originals": 0},
    )
    assert [run(wrong)[0] for wrong in (tmp_path, dataset / "manifest.json")] == [2, 2]
    remove(dataset, [NAME, "locked.pdf"])
    assert run(out)[0] == 1
    assert "holds no page" in out.read_text()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.integers(0, 10**6), st.integers(1, 10**4), min_size=1))
def test_a_histogram_puts_each_value_in_its_bin(frequencies):
    result = histogram("", "", Counter(frequencies))
    last = len(result.counts) - 1
    assert last <= 25
    for n, count in enumerate(result.counts):
        top = np.inf if n == last and result.open_ended else (n + 1) * result.step
        assert count == sum(weight for value, weight in frequencies.items() if n * result.step <= value < top)
    assert sum(result.counts) == sum(frequencies.values())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sets(st.tuples(st.integers(0, 3), st.integers(0, 5)), min_size=1))
def test_runs_give_back_each_cell_at_its_rank(cells):
    runs = cell_runs(np.array(sorted(cells)))
    ranked = [(run.rank + n, (run.row, run.column + n)) for run in runs for n in range(run.length)]
    assert ranked == list(enumerate(sorted(cells)))


def test_psnr_leaves_out_blank_paper():
    original = np.full((40, 64, 3), 255, np.uint8)
    assert ink_psnr(original, original, 16) is None
    original[3, 3] = 100
    decoded = original - 5
    decoded[:, 16:] = 0
    assert ink_psnr(original, decoded, 16) == pytest.approx(20 * np.log10(255 / 5))
