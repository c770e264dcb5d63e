"""Finding a page's lines in reading order, columns before rows, by cutting along blank rows and columns.

Sizes are in pixels, and suit type of about 10 to 40 pixels. Rules and figures come out as lines too.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Box = tuple[int, int, int, int]
"""x0, y0, x1, y1."""

_GUTTER = 12
_NARROWEST_COLUMN = 120
"""Narrower columns belong to a table, which is read row by row."""
_SHORTEST_COLUMN = 40
_SHORTEST_LINE = 8
_TALLEST_LINE = 72
_FIGURE_BAND = 32
_RULE_BLOCK = 8
"""An upright rule is solid for six blocks of this many rows, and under six pixels wide."""
_ACCENT = 4
"""A band of ink this thin is joined to one that it nearly touches, as the dot of an i is."""


def find_lines(is_ink: NDArray[np.bool_]) -> NDArray[np.int64]:
    """[N, 4]: the box of each line. Every inked pixel of `is_ink` [H, W] lies in exactly one."""
    height, width = is_ink.shape
    return np.array(list(_lines_in(is_ink, (0, 0, width, height))), np.int64).reshape(-1, 4)


def without_upright_rules(is_ink: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Frames, table borders and a scan's edge would join all the lines beside them into one band."""
    blocks = np.logical_and.reduce(is_ink.reshape(-1, _RULE_BLOCK, is_ink.shape[1]), axis=1)
    tall = np.pad(
        np.logical_and.reduce([blocks[n : len(blocks) - 5 + n] for n in range(6)]), ((7, 7), (6, 6))
    )
    tall = np.logical_or.reduce([tall[n + 1 : n + 1 + len(blocks)] for n in range(8)])
    thin = tall[:, 6:-6] & ~tall[:, :-12] & ~tall[:, 12:]
    return is_ink & ~thin.repeat(_RULE_BLOCK, axis=0)


def _lines_in(is_ink: NDArray[np.bool_], box: Box) -> Iterator[Box]:
    x0, y0, x1, y1 = box
    region = is_ink[y0:y1, x0:x1]
    bands, first = _bands(np.logical_or.reduce(region, axis=1)), 0
    while first < len(bands):
        last, gutter = _columns_from(region, bands, first)
        top, bottom = y0 + bands[first][0], y0 + bands[last][1]
        if gutter:
            yield from _lines_in(is_ink, (x0, top, x0 + gutter, bottom))
            yield from _lines_in(is_ink, (x0 + gutter, top, x1, bottom))
        else:
            for start, stop in _split_band(is_ink[top:bottom, x0:x1].sum(axis=1)):
                rows = is_ink[top + start : top + stop, x0:x1]
                if len(inked := np.flatnonzero(rows.any(axis=0))):
                    yield x0 + inked[0], top + start, x0 + inked[-1] + 1, top + stop
        first = last + 1


def _runs(flags: NDArray[np.bool_]) -> NDArray[np.intp]:
    """[N, 2]: the start and stop of each run of true values."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _bands(has_ink: NDArray[np.bool_]) -> list[tuple[int, int]]:
    bands: list[tuple[int, int]] = []
    for start, stop in _runs(has_ink).tolist():
        if bands and start - bands[-1][1] <= 2 and min(stop - start, bands[-1][1] - bands[-1][0]) <= _ACCENT:
            start = bands.pop()[0]
        bands.append((start, stop))
    return bands


def _columns_from(region: NDArray[np.bool_], bands: list[tuple[int, int]], first: int) -> tuple[int, int]:
    """The last of the bands from `first` on that share a gutter, and its x. Without one, (first, 0)."""
    occupied, found = np.zeros(region.shape[1], bool), (first, 0)
    for index in range(first, len(bands)):
        occupied |= region[slice(*bands[index])].any(axis=0)
        runs = _runs(occupied)
        left, right = runs[:-1, 1], runs[1:, 0]
        wide = np.minimum(left - runs[0, 0], runs[-1, 1] - right) >= _NARROWEST_COLUMN
        gutters = right[wide & (right - left >= _GUTTER)]
        if not len(gutters):
            break
        if bands[index][1] - bands[first][0] >= _SHORTEST_COLUMN:
            found = index, int(gutters[0])
    return found


def _split_band(profile: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Separate lines that touch, at the valleys of their ink by row. What is still too tall is a figure."""
    parts, waiting = [], [(0, len(profile))]
    while waiting:
        start, stop = waiting.pop()
        ink = profile[start:stop]
        peaks = np.minimum(np.maximum.accumulate(ink), np.maximum.accumulate(ink[::-1])[::-1])
        depth = (ink / np.maximum(peaks, 1))[_SHORTEST_LINE:-_SHORTEST_LINE]
        if len(depth) > _SHORTEST_LINE // 2 and depth.min() < 0.25:
            cut = start + _SHORTEST_LINE + int(depth.argmin())
        elif len(ink) > _TALLEST_LINE:
            cut = start + _FIGURE_BAND
        else:
            parts.append((start, stop))
            continue
        waiting += [(cut, stop), (start, cut)]
    return parts
