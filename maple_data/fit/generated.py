"""Synthetic training pages: text in any font, line drawings and photograph-like texture.

Sizes are in pixels, since these pages are rendered at one pixel a point.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np
import pymupdf
from numpy.typing import NDArray

SIDE = 768
BUILT_IN_FONTS = ("tiro", "tiit", "tibo", "tibi", "helv", "heit", "hebo", "cour", "cobo")
"""PyMuPDF's own Times, Helvetica and Courier, which every installation has."""


def _characters(*ranges: tuple[int, int]) -> str:
    return "".join(chr(code) for first, last in ranges for code in range(first, last + 1))


ASCII = _characters((0x21, 0x7E))
# The 3,755 commonest Chinese characters are the first level of GB 2312.
HANZI = b"".join(bytes((a, b)) for a in range(0xB0, 0xD8) for b in range(0xA1, 0xFF))[:7510].decode("gb2312")
KANA_AND_HANGUL = _characters((0x3041, 0x3093), (0x30A1, 0x30F6)) + _characters((0xAC00, 0xD7A3))[::37]
CJK_PUNCTUATION = "，。、：；（）《》“”？！"
ALPHABETS = (
    ASCII,
    "0123456789.,+-=()[]%/",
    _characters((0xC0, 0xFF), (0x2013, 0x2014), (0x2018, 0x2022)),
    _characters((0x391, 0x3C9)),
    _characters((0x410, 0x44F)),
    _characters((0x2190, 0x21A6), (0x21D0, 0x21D4), (0x2200, 0x22A5)),
    _characters((0x1D434, 0x1D467), (0x1D49C, 0x1D4B5), (0x1D504, 0x1D551), (0x1D6FC, 0x1D714)),
    _characters((0x5D0, 0x5EA), (0xFE8D, 0xFEF4), (0x905, 0x939)),
)
_INKS = ((0, 0, 0), (1, 0, 0), (0, 0, 1), (0, 0.5, 0), (0, 0, 0.55), (0.6, 0, 0), (1, 0, 1), (1, 0.5, 0))


def text_pages(
    font: pymupdf.Font, words: Sequence[str], count: int, rng: np.random.Generator
) -> Iterator[NDArray[np.uint8]]:
    """Pages in `font` at mixed sizes: runs of `words`, random symbols, and Chinese if it has it."""
    alphabets = [[c for c in alphabet if font.has_glyph(ord(c))] for alphabet in ALPHABETS]
    alphabets = [alphabet for alphabet in alphabets if len(alphabet) >= 10]
    chinese = bool(font.has_glyph(ord(HANZI[0])))
    if chinese:
        others = [c for c in KANA_AND_HANGUL if font.has_glyph(ord(c))]
        alphabets = [[*HANZI, *CJK_PUNCTUATION * 20, *others]] * 12 + alphabets[:2]
    if not alphabets:
        return
    # MuPDF would set a missing glyph in a fallback font, which may be one that is held out.
    missing = {c for c in set("".join(words)) if not font.has_glyph(ord(c))}
    words = [word for word in words if missing.isdisjoint(word)]
    with pymupdf.open() as document:
        for _ in range(count):
            page = document.new_page(width=SIDE, height=SIDE)
            pens = [_random_ink(rng) if rng.random() < 0.15 else (0, 0, 0) for _ in range(2)]
            writers = [pymupdf.TextWriter(page.rect, color=pen) for pen in pens]
            y = 0.0
            while y < SIDE:
                size = rng.uniform(22, 56) if rng.random() < 0.04 else 15 * rng.lognormal(0, 0.17)
                y += size * rng.uniform(1.05, 1.7 if chinese else 1.4)
                x = -rng.uniform(0, size)
                while x < SIDE:
                    # One run in eight is a subscript or a superscript.
                    small = rng.random() < 0.125
                    prose = () if small or rng.random() < (0.95 if chinese else 0.25) else words
                    run = _phrase(prose, alphabets, 3 if small else 16, rng)
                    rise = rng.choice((-0.2, 0.4)) * size if small else 0
                    writer = writers[int(rng.random() < 0.3)]
                    _, end = writer.append((x, y - rise), run, font, size * (0.7 if small else 1))
                    x = max(end.x, x + 1) + rng.uniform(0, 0.4) * size
                if rng.random() < 0.06:
                    page.draw_line((0, y + size / 4), (SIDE, y + size / 4), width=rng.uniform(0.3, 1.5))
            for writer in writers:
                writer.write_text(page)
            yield rasterise(page)


def drawing(rng: np.random.Generator) -> NDArray[np.uint8]:
    """Rules, curves, boxes and dots, as in plots, tables and diagrams."""
    coloured = rng.random() < 0.6
    with pymupdf.open() as document:
        page = document.new_page(width=SIDE, height=SIDE)
        shape = page.new_shape()
        for kind in rng.integers(5, size=90):
            a, b, c, d = (rng.uniform(0, SIDE, 2) + rng.normal(0, 80, (4, 2))).tolist()
            if kind == 0:
                shape.draw_line(a, b)
            elif kind == 1:
                shape.draw_bezier(a, b, c, d)
            elif kind == 2:
                shape.draw_circle(a, rng.lognormal(1.2, 1))
            else:
                shape.draw_rect(pymupdf.Rect(a, b).normalize())
            pen = _random_ink(rng) if coloured else [rng.random() ** 4]
            fill = rng.random(3) ** 0.4 if coloured else rng.random(1)
            shape.finish(
                color=pen,
                fill=fill.tolist() if kind > 1 and rng.random() < 0.4 else None,
                width=rng.lognormal(0, 0.6),
                dashes=f"[{rng.uniform(1, 6):.1f}] 0" if rng.random() < 0.15 else None,
                closePath=False,
            )
        shape.commit()
        return rasterise(page)


def photograph(rng: np.random.Generator) -> NDArray[np.uint8]:
    """Overlapping discs of every size, which have the edge statistics of natural images."""
    image = np.full((SIDE, SIDE, 3), 128, np.uint8)
    saturation, cast = rng.choice((0, 0.1, 0.15, 0.3)), rng.normal(0, 0.5, 3)
    for radius in np.sort(np.minimum(8 / rng.random(400) ** 0.8, SIDE / 2))[::-1]:
        colour = 255 * np.clip(rng.random() + saturation * (cast + rng.normal(0, 0.5, 3)), 0, 1)
        cv2.circle(image, rng.integers(SIDE, size=2).tolist(), int(radius), colour.tolist(), -1)
    soft = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.5, 3))
    return np.asarray(cv2.resize(soft, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.uint8)


def _phrase(words: Sequence[str], alphabets: list[list[str]], longest: int, rng: np.random.Generator) -> str:
    if words:
        start = int(rng.integers(len(words)))
        return " ".join(words[start : start + 5])
    alphabet = alphabets[rng.integers(len(alphabets))]
    return "".join(alphabet[i] for i in rng.integers(len(alphabet), size=rng.integers(longest) + 1))


def _random_ink(rng: np.random.Generator) -> Sequence[float]:
    return _INKS[rng.integers(len(_INKS))] if rng.random() < 0.5 else (rng.random(3) ** 1.5).tolist()


def rasterise(page: pymupdf.Page, matrix: pymupdf.Matrix = pymupdf.Identity) -> NDArray[np.uint8]:
    pixmap = page.get_pixmap(matrix=matrix)
    return np.frombuffer(pixmap.samples, np.uint8).reshape(pixmap.height, pixmap.width, 3)
