"""Puts a page's text together, with each word's box and its place in the text."""

from dataclasses import dataclass

import numpy as np
import pymupdf
from numpy.typing import NDArray

from maple_data.pages.text.bidi import lay_out_both_directions
from maple_data.pages.text.glyphs import Characters, Glyphs, read_glyphs
from maple_data.pages.text.kinds import Kind
from maple_data.pages.text.lines import Break, lay_out
from maple_data.pages.text.repair import WORD_END, repair_text

# A formula may have a few symbols with no name. A line with this many, and little else, is lost text.
_MIN_UNREADABLE_GLYPHS = 8
# For each `Break`, a row of code points: a place for the character, then what follows it, padded with zeros.
_SEPARATORS = np.array(["?", *(f"?{WORD_END}{space}" for space in ("", " ", "\n", "\n\n"))], "<U4")
_SEPARATORS = _SEPARATORS.view("<u4").reshape(-1, 4)
_IS_BLANK = np.array([chr(code) in " \n" for code in range(64)])


@dataclass(frozen=True)
class PageText:
    """The text layer of a page."""

    text: str
    """In reading order, with a line break after each line and an empty line after each block."""
    word_boxes: NDArray[np.int32]
    """[N, 4]: each word's x0, y0, x1, y1 in pixels, inside the page. x1 and y1 are exclusive."""
    word_spans: NDArray[np.int32]
    """[N, 2]: each word is `text[start:end]`. A word hyphenated over two lines has an entry for each part."""
    unreadable: bool
    """Whether some or all of the text was left out because its font does not say what the glyphs mean."""


def extract_text(page: pymupdf.Page | pymupdf.DisplayList) -> str:
    """The text of the visible page, in reading order. A scan with no text layer gives none."""
    return read_text(page, (1, 1)).text


def read_text(page: pymupdf.Page | pymupdf.DisplayList, size: tuple[int, int]) -> PageText:
    """The text of the visible page, with word boxes for a rendering of `size`: (width, height) in pixels."""
    content = page.get_displaylist() if isinstance(page, pymupdf.Page) else page
    found = read_glyphs(content)
    if found is None:
        return _no_text(unreadable=False)
    glyphs, characters = found
    kinds = np.bitwise_or.reduce(glyphs.kind)
    glyphs, breaks = lay_out_both_directions(glyphs) if kinds & Kind.RIGHT_TO_LEFT else lay_out(glyphs)
    unreadable = False
    if kinds & Kind.UNREADABLE:
        readable = _readable(glyphs, breaks)
        glyphs, breaks, unreadable = glyphs.take(readable), breaks[readable], not readable.all()
        if not len(breaks):
            return _no_text(unreadable)
    if kinds & Kind.CJK:  # Each character of a script without spaces counts as a word.
        unspaced = np.flatnonzero((glyphs.kind[:-1] | glyphs.kind[1:]) & Kind.CJK)
        breaks[unspaced] = np.maximum(breaks[unspaced], Break.WORD)

    marked_text, corners = _spell(glyphs, breaks, characters)
    text, spans = _word_spans(repair_text(marked_text))
    boxes = _pixel_boxes(corners, content.rect, size)
    if not (kept := spans[:, 1] > spans[:, 0]).all():  # A soft hyphen by itself leaves no word.
        boxes, spans = boxes[kept], spans[kept]
    return PageText(text, boxes, spans, unreadable)


def _no_text(unreadable: bool) -> PageText:
    return PageText("", np.zeros((0, 4), np.int32), np.zeros((0, 2), np.int32), unreadable)


def _readable(glyphs: Glyphs, breaks: NDArray[np.int8]) -> NDArray[np.bool_]:
    """False for the glyphs of lines that are mostly unreadable, and for all of them if the page is."""
    unreadable = glyphs.kind & Kind.UNREADABLE > 0
    if unreadable.mean() > 0.5:
        return np.zeros(len(breaks), np.bool_)
    line = np.append(0, (breaks[:-1] >= Break.LINE).cumsum())
    counts = np.bincount(line, unreadable)
    readable: NDArray[np.bool_] = (counts < _MIN_UNREADABLE_GLYPHS) | (counts <= np.bincount(line) / 2)
    return readable[line]


def _spell(
    glyphs: Glyphs, breaks: NDArray[np.int8], characters: Characters
) -> tuple[str, NDArray[np.float32]]:
    """The text, with WORD_END after each word, and the words' boxes [4, N] in points."""
    code, owner, quad = characters
    code[glyphs.index] = glyphs.code
    order = glyphs.index
    attached = ((owner >= 0) & (owner != np.arange(len(owner)))).nonzero()[0]
    if len(attached):  # Each follows its glyph's main character, if that glyph was kept.
        rank = np.full(len(owner), -1)
        rank[order] = np.arange(len(order))
        attached = attached[rank[owner[attached]] >= 0]
        positions = rank[owner[attached]]
        order, breaks = np.insert(order, positions + 1, attached), np.insert(breaks, positions, Break.NONE)

    slots = _SEPARATORS.take(breaks, axis=0)
    slots[:, 0] = np.where(code < ord(" "), 0xFFFD, code)[order]
    text = slots[slots > 0].tobytes().decode("utf-32-le", "surrogatepass")

    starts = np.concatenate(([0], breaks[:-1].nonzero()[0] + 1))
    points = quad.take(order, axis=1).view(np.float32)
    low = np.minimum.reduceat(points.min(axis=0).reshape(-1, 2), starts)
    high = np.maximum.reduceat(points.max(axis=0).reshape(-1, 2), starts)
    return text, np.concatenate([low.T, high.T])


def _word_spans(marked_text: str) -> tuple[str, NDArray[np.int32]]:
    """The text without its WORD_END marks, and the spans [N, 2] that they ended."""
    code = np.frombuffer(marked_text.encode("utf-32-le"), "<u4")
    marks = (code == ord(WORD_END)).nonzero()[0]
    spans = np.zeros((len(marks), 2), np.int32)
    spans[:, 1] = marks - np.arange(len(marks))
    # A word starts after the spaces that follow the word before, of which there are at most two.
    first = _IS_BLANK.take(code.take(marks[:-1] + 1), mode="clip")
    second = _IS_BLANK.take(code.take(marks[:-1] + 2, mode="clip"), mode="clip")
    spans[1:, 0] = spans[:-1, 1] + first + (first & second)
    return marked_text.replace(WORD_END, ""), spans


def _pixel_boxes(
    corners: NDArray[np.float32], page: pymupdf.Rect, size: tuple[int, int]
) -> NDArray[np.int32]:
    """Round outwards, keeping each box inside the page and at least a pixel wide and high."""
    origin, pixels = np.array([[page.x0], [page.y0]]), np.array(size)[:, None]
    low, high = (corners.reshape(2, 2, -1) - origin) * (pixels / [[page.width], [page.height]])
    low = np.minimum(np.maximum(np.floor(low), 0), pixels - 1)
    high = np.minimum(np.maximum(np.ceil(high), low + 1), pixels)
    return np.concatenate([low, high]).T.astype(np.int32, order="C")
