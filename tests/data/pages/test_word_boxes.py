"""Word boxes are checked against the rendered ink, and spans against the text."""

import mmap
import random

import numpy as np
import pymupdf
import pytest

from maple_data.pages.outcome import PageOptions
from maple_data.pages.process import process_page
from maple_data.pages.render import render_page
from maple_data.pages.text import read_text
from tests.pdfs import drawn_page, text_at

WORDS = ["Every", "good", "map", "has", "a", "key."]


def words_and_boxes(page):
    """Also checks what holds on every page."""
    rendered = render_page(page)
    layer = read_text(page, rendered.size)
    boxes, spans = layer.word_boxes, layer.word_spans
    assert (boxes.dtype, boxes.shape, spans.dtype, spans.shape[1]) == (np.int32, (len(spans), 4), np.int32, 2)
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= rendered.size)).all()
    assert (np.diff(spans.ravel()) >= 0).all() and (spans[:, 0] < spans[:, 1]).all()
    words = [layer.text[start:end] for start, end in spans]
    assert "".join("".join(words).split()) == "".join(layer.text.split())
    return words, boxes


def ink(page):
    return render_page(page).unpadded.min(axis=2) < 160


def bounds(mask):
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def covered(boxes, shape, margin=1):
    mask = np.zeros(shape, bool)
    for x0, y0, x1, y1 in boxes:
        mask[max(y0 - margin, 0) : y1 + margin, max(x0 - margin, 0) : x1 + margin] = True
    return mask


def assert_boxes_fit_ink(page, boxes, slack):
    """No ink lies outside the boxes, and each edge is within `slack` pixels of its box's ink."""
    inked = ink(page)
    assert not (inked & ~covered(boxes, inked.shape)).any()
    for box in boxes:
        assert np.abs(bounds(inked & covered([box], inked.shape, 0)) - box).max() <= slack


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"CropBox": "[40 500 400 760]"},
        {"UserUnit": "10"},
        {"MediaBox": "[-100 300 500 800]", "UserUnit": "2"},
    ],
)
def test_each_box_holds_the_ink_of_its_own_word(rotation, keys):
    def page_with(numbers):
        page = drawn_page(*(text_at(60 + 34 * (n % 3), 700 - 14 * (n // 3), WORDS[n]) for n in numbers))
        for key, value in (keys | {"Rotate": str(rotation)}).items():
            page.parent.xref_set_key(page.xref, key, value)
        return page.parent.reload_page(page)

    page = page_with(range(len(WORDS)))
    words, boxes = words_and_boxes(page)
    assert words == WORDS
    for number in (0, 2, 5):
        assert np.abs(bounds(ink(page_with([number]))) - boxes[number]).max() <= 5


def test_a_word_that_the_edge_cuts_has_a_box_inside_the_page():
    words, boxes = words_and_boxes(drawn_page(text_at(-3, 786, "Corner"), text_at(-90, 400, "outside")))
    assert (words, boxes[0, :2].tolist()) == (["Corner"], [0, 0])


def test_a_hyphenated_word_has_a_box_on_each_line():
    page = drawn_page(
        text_at(50, 700, "An exam-"), text_at(50, 686, "ple of left-"), text_at(50, 672, "and right")
    )
    words, boxes = words_and_boxes(page)
    assert read_text(page, (9, 9)).text == "An example of left- and right"
    assert words == ["An", "exam", "ple", "of", "left-", "and", "right"]
    assert_boxes_fit_ink(page, boxes, slack=3)


def test_scripts_and_fractions_have_tight_boxes():
    parts = [
        (50, 700, "y =", 10),
        (68, 707, "a", 10),
        (68, 693, "b", 10),
        (78, 700, "+ x", 10),
        (92, 704, "2", 7),
    ]
    page = drawn_page(*(text_at(*part) for part in parts))
    words, boxes = words_and_boxes(page)
    assert words == ["y", "=", "a", "b", "+", "x2"]
    assert_boxes_fit_ink(page, boxes, slack=2)


def test_each_chinese_character_is_a_word_and_korean_has_spaces():
    page = pymupdf.open().new_page()
    writer = pymupdf.TextWriter(page.rect)
    writer.append((50, 90), "设G12是群 한국 사람", font=pymupdf.Font("cjk"))
    writer.write_text(page)
    words, boxes = words_and_boxes(page)
    assert (read_text(page, (9, 9)).text, words) == (
        "设G12是群 한국 사람",
        ["设", "G12", "是", "群", "한국", "사람"],
    )
    assert_boxes_fit_ink(page, boxes, slack=3)


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("vertical_font", [True, False])
def test_vertical_text_is_read_downwards_from_the_right(vertical_font, rotation):
    columns, page = ["春眠不觉晓", "处处闻啼鸟"], pymupdf.open().new_page()
    for x, column in zip((100, 120), reversed(columns), strict=True):
        for n, piece in enumerate([column] if vertical_font else column):
            page.insert_text((x, 100 + 12 * n), piece, fontname="china-s", fontsize=12)
    if vertical_font:
        page.parent.xref_set_key(page.get_fonts()[0][0], "Encoding", "/UniGB-UTF16-V")
    page.set_rotation(rotation)
    page = pymupdf.open("pdf", page.parent.tobytes())[0]
    words, boxes = words_and_boxes(page)
    assert (read_text(page, (9, 9)).text, words) == ("\n".join(columns), list("".join(columns)))
    assert_boxes_fit_ink(page, boxes, slack=3)


def test_right_to_left_words_run_leftwards():
    page = pymupdf.open().new_page()
    page.insert_htmlbox((50, 50, 550, 700), "<p dir=rtl>הילד קרא 25 ספרים</p>")
    words, boxes = words_and_boxes(page)
    assert words == ["הילד", "קרא", "25", "ספרים"]
    assert (boxes[1:, 2] < boxes[:-1, 0]).all()
    assert_boxes_fit_ink(page, boxes, slack=3)


@pytest.mark.parametrize("skew", [0, 0.03])
def test_the_invisible_layer_of_a_skewed_scan_has_boxes(skew):
    lines = [f"line {n} of a page that was laid on the glass at a slight angle to the edge" for n in range(6)]
    text = [f"1 {skew} {-skew} 1 0 0 cm", *(text_at(70, 700 - 13 * n, line) for n, line in enumerate(lines))]
    scan = drawn_page("q 3 Tr", *text, "Q")
    scan.insert_image(scan.rect, pixmap=drawn_page(*text).get_pixmap(dpi=200), overlay=False)
    words, boxes = words_and_boxes(scan)
    assert words == " ".join(lines).split()
    assert_boxes_fit_ink(scan, boxes, slack=4)


@pytest.mark.parametrize("seed", range(30))
def test_scattered_text_loses_no_letter(seed):
    rng, letters, operations = random.Random(seed), iter(range(0x4E00, 0x5000)), []
    page = pymupdf.open().new_page(width=200, height=200)
    for _ in range(rng.choice([1, 2, 40])):
        text = "".join(
            chr(next(letters)) + rng.choice(["", "", " ", "-", "´"]) for _ in range(rng.randint(1, 5))
        )
        at = pymupdf.Point(rng.uniform(70, 130), rng.uniform(70, 130))
        turn = pymupdf.Matrix(rng.choice([0, 0, 0, 90, rng.uniform(0, 360)]))
        page.insert_text(at, text, fontname="china-s", fontsize=rng.choice([0.1, 3, 6]), morph=(at, turn))
        operations.append(text)
    found, drawn = "".join(words_and_boxes(page)[0]), "".join(operations)
    assert sorted(filter(str.isalpha, found)) == sorted(filter(str.isalpha, drawn))


@pytest.mark.parametrize("seed", range(40))
def test_any_characters_give_valid_words(seed):
    rng = random.Random(seed)
    alphabet = [
        *"ab1-(=) ¨´`ıאבب群，\ufb01\ufefb\ufe70\u0301\u0338\u05b8\u20d7\u00ad\u00a0\u200b\x01\ue000",
        "a b",
        "fi",
    ]
    codes = [rng.choice(alphabet) for _ in range(rng.choice([1, 3, 26]))]
    operations, x, y = [], 50, 700
    for _ in range(rng.choice([1, 2, 5, 80])):
        meaning = rng.choice(codes).encode("utf-16-be").hex()
        operations.append(f"/Span<</ActualText<feff{meaning}>>>BDC {text_at(x, y, 'n')} EMC")
        x, y = rng.choice(
            [(x + 6.1, y)] * 5 + [(x + 9, y), (x, y), (x - 6.1, y), (50, y - 13), (x + 6, y + 4)]
        )
    words, _ = words_and_boxes(drawn_page(*operations))
    assert "\x01" not in "".join(words)


def test_a_processed_page_carries_its_words():
    document = drawn_page(text_at(50, 700, "Two words")).parent
    options = PageOptions(max_tiles=20, cell=16, images=False, max_image_pixels=1e6)
    _, content = process_page(document, 0, options, mmap.mmap(-1, 20 * 256 * 256 * 3))
    assert (content.text, content.word_spans.tolist(), content.unreadable_text) == (
        "Two words",
        [[0, 3], [4, 9]],
        False,
    )
    assert_boxes_fit_ink(document[0], content.word_boxes, slack=3)


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("formats/derived-cropped.pdf", 1),
        ("formats/derived-userunit.pdf", 1),
        ("corpus/pari-tutorial.pdf", 29),
        ("corpus/survival-analysis.pdf", 4),
        ("corpus/zh-algebra-methods-1.pdf", 110),
    ],
)
def test_boxes_cover_the_ink_of_real_pages(test_data, name, number):
    page = pymupdf.open(test_data / name)[number]
    inked, (_, boxes) = ink(page), words_and_boxes(page)
    assert covered(boxes, inked.shape)[inked].mean() > 0.99
    assert np.mean([inked[y0:y1, x0:x1].any() for x0, y0, x1, y1 in boxes]) > 0.98
