"""The order in which to read the pieces of a page's lines.

Columns are read one after the other, and anything else from the top down, a row at a time. Where
position does not settle the order, as within a formula or a table's cells, the drawing order does.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

# Lengths are in ems.
_MIN_COLUMN_WIDTH = 5
_MIN_PROSE_WIDTH = 10
_MAX_CELL_HEIGHT = 12
# These two keep the time linear in the number of segments.
_MAX_GUTTERS = 6
_MAX_DEPTH = 12


class Segment(NamedTuple):
    """A piece of a line with no wide gap in it. `drawn` is its place in the drawing order."""

    drawn: int
    left: float
    right: float
    top: float
    bottom: float
    baseline: float


Band = list[Segment]
"""Segments that overlap vertically, directly or through others. Usually a row of text."""


def reading_order(segments: list[Segment], em: float, depth: int = 0) -> list[Segment]:
    """Sort segments whose lines run from left to right. `em` is their usual font size."""
    bands = _bands(segments)
    for gutter in _gutters(segments, em) if depth < _MAX_DEPTH else ():
        if zones := list(_column_zones(bands, gutter, em)):
            parts, done = [], 0
            for start, end in zones:
                parts += [_joined(bands[done:start]), *_sides(_joined(bands[start:end]), gutter)]
                done = end
            parts.append(_joined(bands[done:]))
            return _joined([reading_order(part, em, depth + 1) for part in parts if part])
    return _by_rows(bands, em)


def _joined(bands: list[Band]) -> list[Segment]:
    return list(itertools.chain.from_iterable(bands))


def _sides(segments: list[Segment], gutter: float) -> tuple[list[Segment], list[Segment]]:
    return [s for s in segments if s.left < gutter], [s for s in segments if s.left >= gutter]


def _bands(segments: list[Segment]) -> list[Band]:
    """From the top down. Each band's first segment is its highest."""
    bands: list[Band] = []
    bottom = -math.inf
    for segment in sorted(segments, key=lambda segment: segment.top):
        if segment.top > bottom:
            bands.append([segment])
        else:
            bands[-1].append(segment)
        if segment.bottom > bottom:
            bottom = segment.bottom
    return bands


def _drawing_order(bands: list[Band]) -> list[tuple[Segment, int]]:
    """Each segment, with the number of its band."""
    return sorted([(segment, number) for number, band in enumerate(bands) for segment in band])


def _gutters(segments: list[Segment], em: float) -> list[float]:
    """Where columns may part: just left of where several segments start. The likeliest come first."""
    lefts = sorted([segment.left for segment in segments])
    # Long segments count for more, since a figure or a table has many short ones.
    aligned = defaultdict(list)
    for segment in segments:
        if segment.left > lefts[0] + _MIN_COLUMN_WIDTH * em:
            aligned[segment.left // em].append(segment)
    groups = [group for group in aligned.values() if len(group) > 1]
    groups.sort(key=lambda group: sum([segment.left - segment.right for segment in group]))
    return [min([segment.left for segment in group]) - 0.4 * em for group in groups[:_MAX_GUTTERS]]


def _column_zones(bands: list[Band], gutter: float, em: float) -> Iterator[tuple[int, int]]:
    """The ranges of bands that form two columns, one on each side of `gutter`."""
    crossing = [
        n for n, band in enumerate(bands) for segment in band if segment.left < gutter < segment.right
    ]
    for above, end in itertools.pairwise([-1, *crossing, len(bands)]):
        if end - above > 1:
            for first, last in _columns_in(bands[above + 1 : end], gutter, em):
                yield above + 1 + first, above + 1 + last


def _columns_in(bands: list[Band], gutter: float, em: float) -> list[tuple[int, int]]:
    """A clear gutter may part columns or a table's cells. Columns are drawn as such, or hold prose."""
    drawn = _drawing_order(bands)
    if len(drawn) < 4:
        return []
    stretches = [list(group) for _, group in itertools.groupby(drawn, lambda item: item[0].left < gutter)]
    if len(stretches) == 1:
        return []
    first, last = _without_header_and_footer(bands, em)
    zones: list[tuple[int, int]] = []
    for left, right in itertools.pairwise(stretches):
        (before, from_band), (after, to_band) = left[-1], right[0]
        if before.left < gutter and after.bottom < before.top and min(len(left), len(right)) > 1:
            start = min(to_band, max(first, min(band for _, band in right)))
            end = max(from_band + 1, min(last, max(band for _, band in left) + 1))
            zones.append((start, end))
    if (not zones or len(stretches) > len(drawn) / 3) and _is_prose(_joined(bands[first:last]), gutter, em):
        return [(first, last)]
    return [zone for zone in _merged(zones) if _is_drawn_by_column(_joined(bands[slice(*zone)]), gutter, em)]


def _without_header_and_footer(bands: list[Band], em: float) -> tuple[int, int]:
    """The range of bands that is left without a first or last one that stands apart."""
    gaps = [lower[0].top - max(s.bottom for s in upper) for upper, lower in itertools.pairwise(bands)]
    if len(gaps) < 2:
        return 0, len(bands)
    wide = sorted(gaps)[(len(gaps) - 1) // 2] + 0.7 * em
    is_one_row = [max(s.bottom for s in band) - band[0].top < 2 * em for band in (bands[0], bands[-1])]
    return int(gaps[0] > wide and is_one_row[0]), len(bands) - (gaps[-1] > wide and is_one_row[1])


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _width(segments: list[Segment]) -> float:
    return max([s.right for s in segments]) - min([s.left for s in segments])


def _is_drawn_by_column(segments: list[Segment], gutter: float, em: float) -> bool:
    """Line numbers and the like may be drawn as a column too, but are narrow."""
    switches = sum((a.left < gutter) != (b.left < gutter) for a, b in itertools.pairwise(sorted(segments)))
    wide = all(_width(side) > _MIN_COLUMN_WIDTH * em for side in _sides(segments, gutter))
    return wide and switches <= 1 + len(segments) / 10


def _is_prose(segments: list[Segment], gutter: float, em: float) -> bool:
    """Whether both sides have several lines side by side, most of them long and of about one length."""
    sides = _sides(segments, gutter)
    if min(map(len, sides)) < 2:
        return False
    for side in sides:
        widths = sorted([segment.right - segment.left for segment in side])
        long = max(_MIN_PROSE_WIDTH * em, 0.75 * widths[len(widths) * 3 // 4])
        if sum(width > long for width in widths) < max(2, 0.6 * len(widths)):
            return False
    top, bottom = (
        max(min(s.top for s in side) for side in sides),
        min(max(s.bottom for s in side) for side in sides),
    )
    return bottom - top > em


def _by_rows(bands: list[Band], em: float) -> list[Segment]:
    """Bands from the top down, but for formulas and cells of several lines, which are read as drawn."""
    ranges = [(number, number + 1) for number in range(len(bands))]
    for (before, from_band), (after, to_band) in itertools.pairwise(_drawing_order(bands)):
        to_the_right = after.left > before.right - 0.1 * em
        if to_band < from_band and to_the_right and before.top - after.top < _MAX_CELL_HEIGHT * em:
            ranges.append((to_band, from_band + 1))
    ordered = []
    for start, end in _merged(ranges):
        if end - start > 1:
            ordered += sorted(_joined(bands[start:end]))
        else:
            ordered += _within_band(bands[start], em)
    return ordered


def _within_band(band: Band, em: float) -> list[Segment]:
    band = sorted(band)
    for before, after in itertools.pairwise(band):
        goes_left = after.right <= before.left and after.baseline < before.baseline + 0.3 * em
        goes_up = after.bottom < before.top and after.left < before.left + em
        if goes_left or goes_up:
            break
    else:
        return band
    rows = _bands([s._replace(top=s.baseline - 0.5 * em, bottom=s.baseline) for s in band])
    return _joined([sorted(row, key=lambda segment: segment.left) for row in rows])
