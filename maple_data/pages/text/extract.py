"""Puts a page's text together, with each word's box and its place in the text."""

from dataclasses import dataclass

import numpy as np
import pymupdf
from numpy.typing import NDArray

from maple_data.pages.text.bidi import logical_order
from maple_data.pages.text.characters import Kind, kinds_of
from maple_data.pages.text.glyphs import Characters, Glyphs, read_glyphs
from maple_data.pages.text.lines import Break, lay_out
from maple_data.pages.text.repair import WORD_END, repair_text

# A formula may have a few symbols with no name. A line with this many, and little else, is lost text.
_MIN_UNREADABLE_GLYPHS = 8
# What follows a glyph, for each `Break`, padded with zeros.
_SEPARATORS = (
    np.array(["", WORD_END, f"{WORD_END} ", f"{WORD_END}\n", f"{WORD_END}\n\n"]).view("u4").reshape(-1, 3)
)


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
    glyphs, characters, right_to_left = found
    glyphs, breaks = lay_out(glyphs)
    if (glyphs.kind & Kind.RIGHT_TO_LEFT).any():
        glyphs, breaks = logical_order(glyphs, breaks, right_to_left)
    readable = _readable(glyphs, breaks)
    if not readable.any():
        return _no_text(unreadable=True)
    if not readable.all():
        glyphs, breaks = glyphs.take(readable), breaks[readable]
    # Each character of a script without spaces counts as a word.
    unspaced = np.flatnonzero((glyphs.kind[:-1] | glyphs.kind[1:]) & Kind.CJK)
    breaks[unspaced] = np.maximum(breaks[unspaced], Break.WORD)

    marked_text, corners = _spell(glyphs, breaks, characters)
    text, spans = _word_spans(repair_text(marked_text))
    boxes = _pixel_boxes(corners, content.rect, size)
    kept = spans[:, 1] > spans[:, 0]
    return PageText(text, boxes[kept], spans[kept], unreadable=not readable.all())


def _no_text(unreadable: bool) -> PageText:
    return PageText("", np.zeros((0, 4), np.int32), np.zeros((0, 2), np.int32), unreadable)


def _readable(glyphs: Glyphs, breaks: NDArray[np.int8]) -> NDArray[np.bool_]:
    """False for the glyphs of lines that are mostly unreadable, and for all of them if the page is."""
    unreadable = glyphs.kind & Kind.UNREADABLE > 0
    if not unreadable.any() or unreadable.mean() > 0.5:
        return np.full(len(breaks), not unreadable.any())
    line = np.append(0, (breaks[:-1] >= Break.LINE).cumsum())
    counts = np.bincount(line, unreadable)
    readable: NDArray[np.bool_] = (counts < _MIN_UNREADABLE_GLYPHS) | (counts <= np.bincount(line) / 2)
    return readable[line]


def _spell(
    glyphs: Glyphs, breaks: NDArray[np.int8], characters: Characters
) -> tuple[str, NDArray[np.float32]]:
    """The text, with WORD_END after each word, and the words' boxes [N, 4] in points."""
    code = characters.code.copy()
    code[glyphs.index] = glyphs.code
    rank = np.full(len(code) + 1, -1)
    rank[glyphs.index] = np.arange(len(breaks))
    rank = rank[characters.owner]
    order = np.flatnonzero(rank >= 0)
    if len(order) > len(breaks):
        order = order[np.argsort(2 * rank[order] + (characters.owner[order] != order), kind="stable")]
        breaks = np.where(np.diff(rank[order], append=-1), breaks[rank[order]], 0)
    else:
        order = glyphs.index

    code = code[order]
    kind = kinds_of(code)
    code[(kind & Kind.UNREADABLE > 0) & ~_is_private_use(code)] = 0xFFFD
    slots = np.concatenate([code[:, None].view("u4"), _SEPARATORS[breaks]], axis=1).ravel()
    text = slots[slots > 0].astype("<u4").tobytes().decode("utf-32-le")

    starts = 4 * np.flatnonzero(np.append(True, breaks[:-1]))
    points = characters.quad[order].ravel()
    edges = [
        extreme.reduceat(axis, starts)
        for extreme in (np.minimum, np.maximum)
        for axis in (points.real, points.imag)
    ]
    return text, np.stack(edges, axis=1)


def _is_private_use(code: NDArray[np.int32]) -> NDArray[np.bool_]:
    return ((code >= 0xE000) & (code <= 0xF8FF)) | (code >= 0xF0000)


def _word_spans(marked_text: str) -> tuple[str, NDArray[np.int32]]:
    """The text without its WORD_END marks, and the spans [N, 2] that they ended."""
    words = marked_text.split(WORD_END)[:-1]
    ends = np.cumsum(list(map(len, words)))
    starts = ends - list(map(len, map(str.lstrip, words)))
    return "".join(words), np.stack([starts, ends], axis=1).astype(np.int32)


def _pixel_boxes(
    corners: NDArray[np.float32], page: pymupdf.Rect, size: tuple[int, int]
) -> NDArray[np.int32]:
    """Round outwards, keeping each box inside the page and at least a pixel wide and high."""
    scaled = (corners.reshape(-1, 2, 2) - (page.x0, page.y0)) * np.divide(size, (page.width, page.height))
    low = np.floor(scaled[:, 0]).clip(0, np.subtract(size, 1))
    high = np.ceil(scaled[:, 1]).clip(low + 1, size)
    return np.concatenate([low, high], axis=1).astype(np.int32)
