"""Words, lines and reading order from the glyphs' positions, however the page was drawn."""

import random
import string

import pymupdf
import pytest

from maple_data.pages.text import extract_text, read_text
from tests.pdfs import drawn_page, text_at, with_type3_font

RIVER = [
    "The river rises in the northern hills and",
    "runs south through three small towns until",
    "it reaches the wide plain where farmers",
    "grow barley in the long dry summer.",
]
PRIMES = [
    "A prime number has exactly two divisors",
    "and there is no largest one, as Euclid",
    "showed by multiplying all the known",
    "primes together and then adding one.",
]
ROOF = ["Snow settled on the roof of the old mill"] * 3 + ["and stayed until the end of April."]


def width(text, size=11):
    return pymupdf.get_text_length(text, "helv", size)


def paragraph(lines, x=50, y=700):
    return [text_at(x, y - 14 * n, line) for n, line in enumerate(lines)]


def pieces(lines, x=50, y=700, unit="word"):
    """(x, y, text) of each word or glyph."""
    for row, line in enumerate(lines):
        for n, character in enumerate(line):
            if character != " " and (unit == "glyph" or n == 0 or line[n - 1] == " "):
                yield x + width(line[:n]), y - 14 * row, character if unit == "glyph" else line[n:].split()[0]


def lines_of(page):
    return [line for line in extract_text(page).split("\n") if line]


def html_page(html):
    page = pymupdf.open().new_page()
    page.insert_htmlbox((50, 50, 550, 700), html)
    return page


def placed_glyphs(*rows, font=None, size=12):
    """Each row, (x, y, text), is drawn from left to right as given, with no shaping."""
    page = pymupdf.open().new_page()
    font = font or pymupdf.Font(script=pymupdf.mupdf.UCDN_SCRIPT_HEBREW)
    writer = pymupdf.TextWriter(page.rect)
    for x, y, text in rows:
        for character in text:
            face = font if font.has_glyph(ord(character), fallback=False) else pymupdf.Font("helv")
            x = writer.append((x, y), character, font=face, fontsize=size)[1].x
    writer.write_text(page)
    return page


def test_tiny_upside_down_spaces_do_not_break_lines():
    space = "BT /F 1 Tf .001 0 0 -.001 {} {} Tm ( ) Tj ET"
    words = [text_at(x, y, word) + " " + space.format(x + width(word) + 1, y) for x, y, word in pieces(RIVER)]
    assert lines_of(drawn_page(*words)) == RIVER


@pytest.mark.parametrize("nominal_size", [0.1, 11, 1000])
def test_a_type_3_font_may_claim_any_size(nominal_size):
    kerned = "BT /F {} Tf 50 {} Td [(ri) {k} (ver) {s} (ba) {k} (nk)] TJ ET"
    scale = 11 / nominal_size
    page = drawn_page(*(kerned.format(nominal_size, y, k=-30 * scale, s=-330 * scale) for y in (700, 686)))
    page = with_type3_font(page, {ord(letter): letter for letter in string.ascii_lowercase}, scale)
    assert extract_text(page) == "river bank\nriver bank"


@pytest.mark.parametrize("code", [0x0C, 0x1C])
def test_the_ligatures_of_tex_bitmap_fonts_are_named(code):
    names = {n: f"a{n}" for n in (code, *b"rst")}
    assert extract_text(with_type3_font(drawn_page(text_at(50, 700, f"\\{code:03o}rst")), names)) == "first"


@pytest.mark.parametrize("offsets", [[(0.3, 0), (0.6, 0)], [(0, 0)], [(0.5, -0.5)], [(-0.3, 0.2), (0, 0.4)]])
@pytest.mark.parametrize("unit", ["glyph", "word", "line", "page"])
def test_overprinted_text_is_read_once(unit, offsets):
    lines = [(50, 700 - 14 * n, line) for n, line in enumerate(RIVER)]
    parts = list(pieces(RIVER, unit=unit)) if unit in ("glyph", "word") else lines
    copies = [[text_at(x + dx, y + dy, text) for dx, dy in [(0, 0), *offsets]] for x, y, text in parts]
    groups = zip(*copies, strict=True) if unit == "page" else copies
    assert lines_of(drawn_page(*(operation for group in groups for operation in group))) == RIVER


def test_repeated_letters_and_lines_are_not_taken_for_overprinting():
    lines = ["all 1111 iii ...", "all 1111 iii ..."]
    assert lines_of(drawn_page(*reversed(paragraph(lines)))) == lines


ORDERS = {
    "by column": lambda left, right: left + right,
    "by row": lambda left, right: [line for row in zip(left, right, strict=True) for line in row],
    "right first": lambda left, right: right + left,
    "upwards": lambda left, right: left[::-1] + right[::-1],
    "backwards": lambda left, right: (left + right)[::-1],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("misalignment", [0, 6])
def test_columns_are_read_one_after_the_other(order, misalignment):
    title, note = "Two short notes that have nothing at all to do with each other", "Page 7"
    columns = ORDERS[order](paragraph(RIVER), paragraph(PRIMES, 275, 700 - misalignment))
    margins = text_at(450, 40, note), text_at(50, 770, "Notes"), text_at(450, 770, "May")
    page = drawn_page(*margins, text_at(120, 730, title), *columns)
    assert lines_of(page) == ["Notes May", title, *RIVER, *PRIMES, note]


@pytest.mark.parametrize("unit", ["line", "word", "glyph"])
@pytest.mark.parametrize("seed", range(8))
def test_three_columns_are_read_in_order_whatever_the_drawing_order(unit, seed):
    columns = [(RIVER * 3, 30), (PRIMES * 3, 260), (ROOF * 3, 490)]
    if unit == "line":
        operations = [line for lines, x in columns for line in paragraph(lines, x)]
    else:
        operations = [text_at(*piece) for lines, x in columns for piece in pieces(lines, x, unit=unit)]
    random.Random(seed).shuffle(operations)
    assert lines_of(drawn_page(*operations, width=720)) == RIVER * 3 + PRIMES * 3 + ROOF * 3


@pytest.mark.parametrize("seed", range(8))
def test_one_column_is_read_downwards_and_blocks_are_set_apart(seed):
    operations = paragraph(RIVER) + paragraph(PRIMES, y=625) + paragraph(ROOF, y=550)
    random.Random(seed).shuffle(operations)
    assert extract_text(drawn_page(*operations)) == "\n\n".join(map("\n".join, (RIVER, PRIMES, ROOF)))


def test_lines_that_are_drawn_a_font_at_a_time_are_whole():
    labels = paragraph(["Name:", "Born:"])
    values = [text_at(53 + width("Name:"), 700, "Ada"), text_at(53 + width("Born:"), 686, "1815")]
    assert extract_text(drawn_page(*labels, *values)) == "Name: Ada\nBorn: 1815"


def test_a_table_is_read_by_rows_and_a_cell_of_several_lines_whole():
    rows = [("Town", "People"), ("Upper Ashby", "1,200"), ("Lee", "300"), ("Marsh End", "45")]
    cells = [
        text_at(x, 700 - 14 * n, cell)
        for n, row in enumerate(rows)
        for x, cell in zip((50, 200), row, strict=True)
    ]
    tall = paragraph(["All other", "places"], 50, 644) + paragraph(["not yet", "counted"], 200, 644)
    assert lines_of(drawn_page(*cells, *tall)) == [
        *map(" ".join, rows),
        "All other",
        "places",
        "not yet",
        "counted",
    ]


def test_a_sidebar_that_is_drawn_first_follows_the_body():
    menu = ["Start", "Rivers", "Primes", "Snow", "Mills", "Roofs", "End"]
    assert lines_of(drawn_page(*paragraph(menu, 450), *paragraph(RIVER + PRIMES))) == RIVER + PRIMES + menu


def test_a_formula_keeps_its_scripts_and_fractions_in_place():
    formula = [
        (50, 700, "y =", 10),
        (68, 707, "a", 10),
        (68, 693, "b", 10),
        (78, 700, "+ x", 10),
        (92, 704, "2", 7),
    ]
    assert extract_text(drawn_page(*(text_at(*part) for part in formula))) == "y = a\nb + x2"


def test_text_at_another_angle_comes_last():
    stamp = "BT /F 11 Tf 0 1 -1 0 30 640 Tm (Preprint of May) Tj ET"
    assert extract_text(drawn_page(stamp, *paragraph(RIVER))) == "\n".join([*RIVER, "", "Preprint of May"])


@pytest.mark.parametrize("matrix", ["-1 0 0 1", "1 0 0 -1", "1 0 .3 1", ".3 0 0 1", ".7 .7 -.7 .7"])
def test_mirrored_slanted_and_condensed_text_keeps_its_words(matrix):
    assert (
        extract_text(drawn_page(f"BT /F 11 Tf {matrix} 300 400 Tm (a little typing) Tj ET"))
        == "a little typing"
    )


@pytest.mark.parametrize(
    ("text", "space"), [("A condensed font has narrow spaces", 0.12), ("A B C D E", 0.3)]
)
def test_spaces_that_are_not_drawn_are_found(text, space):
    words = f" {-1000 * space} ".join(f"({word})" for word in text.split())
    assert extract_text(drawn_page(f"BT /F 11 Tf 50 700 Td [{words}] TJ ET")) == text


def test_letter_spacing_does_not_split_words():
    assert extract_text(drawn_page("BT /F 11 Tf 2.5 Tc 50 700 Td (CHAPTER ONE) Tj ET")) == "CHAPTER ONE"


@pytest.mark.parametrize(
    ("gap", "space", "expected"),
    [
        (0.17, "", "définir"),
        (0.0, " ", "définir"),
        (0.1, " ", "définir"),
        (0.28, "", "défi nir"),
        (0.25, " ", "défi nir"),
    ],
)
def test_a_narrow_gap_after_a_ligature_is_no_space(gap, space, expected):
    font = pymupdf.Font("tiro")
    after = 50 + font.text_length("dé\ufb01", 12) + 12 * gap
    assert (
        extract_text(placed_glyphs((50, 90, f"dé\ufb01{space}"), (after, 90, "nir"), font=font)) == expected
    )


def test_an_accent_joins_the_letter_that_it_is_drawn_over():
    font = pymupdf.Font("tiro")
    x = 50 + font.text_length("voil", 12)
    page = placed_glyphs(
        (50, 90, "voil`"), (x, 90, "a `x^2'"), (50, 105, "c"), (51, 105, "¸"), (55.4, 105, "a"), font=font
    )
    assert extract_text(page) == "voilà `x^2'\nça"


@pytest.mark.parametrize(
    "sentence",
    [
        "הילד קרא 25 ספרים בשנת 2019 בבית הספר.",
        "המחיר (כולל מס) הוא 3.50 ליחידה",
        "כתבתי את זה עם Python 3 אתמול.",
        "שָׁלוֹם לכם",
        "كتب 25 درسا في 2019",
    ],
)
def test_right_to_left_text_is_one_line_in_typing_order(sentence):
    assert extract_text(html_page(f"<p dir=rtl>{sentence}</p>")) == sentence


@pytest.mark.parametrize(
    ("seen", "typed"),
    [
        (".םירפס 25 ארק דליה", "הילד קרא 25 ספרים."),
        ("בוט (דואמ) רפס", "ספר (מאוד) טוב"),
        ("They say םלוע םולש to greet the world.", "They say שלום עולם to greet the world."),
    ],
)
def test_right_to_left_text_that_is_drawn_from_the_left(seen, typed):
    assert extract_text(placed_glyphs((50, 90, seen))) == typed


def test_right_to_left_columns_begin_on_the_right():
    first, second = (["הילד קרא ספרים רבים בבית הספר " + n for n in group] for group in ("אבגדה", "וזחטי"))
    rows = [(x, 90 + 15 * n, lines[n][::-1]) for n in range(5) for x, lines in ((50, second), (300, first))]
    assert lines_of(placed_glyphs(*rows)) == first + second


def without_unicode(*readable):
    page = pymupdf.open().new_page()
    page.insert_font("lost", fontbuffer=pymupdf.Font("tiro").buffer)
    page.insert_text((50, 90), RIVER, fontname="lost")
    page.parent.xref_set_key(page.get_fonts()[0][0], "ToUnicode", "null")
    page.insert_text((50, 200), readable)
    return pymupdf.open("pdf", page.parent.tobytes())[0]


@pytest.mark.parametrize(("readable", "kept"), [([], []), (["7"], []), (PRIMES * 2, PRIMES * 2)])
def test_unreadable_text_is_left_out_and_flagged(readable, kept):
    layer = read_text(without_unicode(*readable), (600, 800))
    assert (layer.text, layer.unreadable) == ("\n".join(kept), True)
    assert len(layer.word_boxes) == len(layer.word_spans) == len(layer.text.split())


def test_one_unreadable_symbol_is_marked_in_its_line():
    page = with_type3_font(drawn_page(text_at(50, 700, "XY\\001Z")), {n: f"a{n}" for n in b"XYZ\1"})
    layer = read_text(page, (600, 800))
    assert (layer.text, layer.unreadable) == ("XY\ufffdZ", False)


def test_a_real_two_column_paper_is_read_by_column(test_data):
    text = extract_text(pymupdf.open(test_data / "formats" / "multicolumn.pdf")[0])
    assert text.startswith("Two-Column Document with Lorem Ipsum")
    assert text.index("Nulla malesuada porttitor diam") < text.index("Quisque ullamcorper placerat ipsum")


def test_text_scaled_to_no_width_does_not_fail_the_page():
    flat = "q BT /F 900 Tf 0 Tz .7 .7 -.7 .7 300 700 Tm (a ghfgg) Tj ET Q"
    mirrored = "q BT /F 12 Tf -100 Tz .7 .7 -.7 .7 50 672 Tm (cacdh) Tj ET Q"
    page = drawn_page(flat, mirrored)
    document, unicode = (
        page.parent,
        {"a": "0338", "c": "05b8", "d": "200d", "f": "05d1", "g": "0000", "h": "0001"},
    )
    pairs = " ".join(f"<{ord(letter):02x}> <{code}>" for letter, code in unicode.items())
    table = document.get_new_xref()
    document.update_object(table, "<<>>")
    codes = "1 begincodespacerange <00> <ff> endcodespacerange"
    document.update_stream(table, f"{codes} 6 beginbfchar {pairs} endbfchar".encode())
    document.xref_set_key(page.get_fonts()[0][0], "ToUnicode", f"{table} 0 R")
    text = read_text(pymupdf.open("pdf", document.tobytes())[0], (612, 792))
    assert len(text.word_boxes) == len(text.word_spans) == len(text.text.split())
