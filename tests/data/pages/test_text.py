import random
import unicodedata

import pymupdf
import pytest
from spellchecker import SpellChecker

from maple_data.pages.text import extract_text, repair_text
from maple_data.pages.text.repair import _is_english


@pytest.mark.parametrize(
    ("raw", "repaired"),
    [
        ("e\ufb03cient \ufb01eld", "efficient field"),
        ("G¨odel, Poincar´e, Erd˝os, na¨ıve, ˇCech", "Gödel, Poincaré, Erdős, naïve, Čech"),
        ("cafe\u0301", "café"),
        ("a \u0338= b, x \u0338∈ A", "a ≠ b, x ∉ A"),
        ("an exam-\nple of it", "an example of it"),
        ("de\ufb01-\nni-\ntion", "definition"),
        ("Über-\nführung", "Überführung"),
        ("SimplyCon-\nnectedRegion", "SimplyConnectedRegion"),
        ("INTRO-\nDUCTION", "INTRODUCTION"),
        ("soft\u00ad\nware, hy\u00adphen", "software, hyphen"),
        ("well-\nknown, well-known", "well-known, well-known"),
        ("a well-\nknown three-\ndimensional case", "a well-known three-dimensional case"),
        ("non-\nnegative non-\nsense", "non-negative nonsense"),
        ("Co-finite sets are co-\nfinite", "Co-finite sets are co-finite"),
        ("a hard-\ncoded path, also hardcoded", "a hardcoded path, also hardcoded"),
        ("with-\nout a sub-\nmagma", "without a submagma"),
        ("cette par-\ntie démontre notre théorème", "cette partie démontre notre théorème"),
        ("non-\nAbelian p-\nadic", "non-Abelian p-adic"),
        ("left-\nand right-handed", "left- and right-handed"),
        ("a\x00b\ud800c", "a\ufffdb\ufffdc"),
    ],
)
def test_typesetting_is_taken_out_of_words(raw, repaired):
    assert repair_text(raw) == repaired


@pytest.mark.parametrize(
    "text",
    [
        "x² + ½ ∈ ℝ, 𝑥ₙ",
        "x^n ~a `quoted'",
        "pages 3-\n4",
        "a -\nb",
        "don´t",
        "群，环（域）",
        "one\ntwo\tthree",
    ],
)
def test_mathematics_code_and_lines_are_left_alone(text):
    assert repair_text(text) == text


def test_the_word_list_is_searched_as_its_library_reads_it():
    words = sorted(SpellChecker().word_frequency.dictionary)
    sample = [*words[::150], words[-1]]
    assert all(map(_is_english, sample))
    assert not any(_is_english(f"{word}qx") for word in sample)


def test_repair_loses_no_letter_and_gives_valid_text():
    def letters(text):
        return [c for c in unicodedata.normalize("NFKD", text) if c.isalpha()]

    rng = random.Random(0)
    for _ in range(500):
        raw = "".join(
            rng.choices(["ab", "C", "-\n", "-", " ", "\ufb01", "¨", "\u00ad", "\udc80", "群", "or"], k=12)
        )
        repaired = repair_text(raw)
        assert letters(repaired.encode().decode()) == letters(raw)


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_only_the_visible_text_is_extracted(rotation):
    page = pymupdf.open().new_page()
    page.insert_text((72, 72), "A commu-\ntative ring")
    page.insert_text((72, 700), "cropped away")
    page.set_cropbox(pymupdf.Rect(50, 50, 400, 300))
    page.set_rotation(rotation)
    assert extract_text(page) == extract_text(page.get_displaylist()) == "A commutative ring"


def test_a_page_without_a_text_layer_gives_nothing():
    assert extract_text(pymupdf.open().new_page()) == ""


def test_a_real_tex_page_is_repaired(test_data):
    with pymupdf.open(test_data / "corpus" / "glpk-graphs.pdf") as pdf:
        raw = "".join(page.get_text() for page in pdf.pages(4, 20))
        text = "".join(extract_text(page) for page in pdf.pages(4, 20))
    assert "\ufb02ow" in raw and "\ufb02" not in text
    assert text.count("flow") >= raw.count("\ufb02ow")
