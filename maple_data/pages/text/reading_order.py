"""The order in which to read the pieces of a page's lines.

Columns of prose are read one after the other, and anything else from the top down, a row at a time.
The drawing order is kept where it shows a structure that position alone does not: where a writer
finished one column, table cell or part of a formula and went back up for the next.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

# In ems: a line of prose, all the lines of a column together, and the tallest cell or formula.
_MIN_PROSE_WIDTH = 8
MIN_PROSE_LENGTH = 48
_MAX_CELL_HEIGHT = 6
# These two keep the time linear in the number of segments.
_MAX_GUTTERS = 4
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
Zone = tuple[int, int]
"""A range of bands: the first, and the one after the last."""


def reading_order(segments: list[Segment], em: float, depth: int = 0) -> list[Segment]:
    """Sort segments whose lines run from left to right. `em` is their usual font size."""
    bands = _bands(segments)
    gutters = _gutters(segments, em) if depth < _MAX_DEPTH else []
    candidates = [(list(_prose_columns(bands, gutter, em)), gutter) for gutter in gutters]
    zones, gutter = max(candidates, key=lambda c: sum(end - start for start, end in c[0]), default=([], 0))
    if not zones:
        return _by_rows(bands, em)
    parts, done = [], 0
    for start, end in zones:
        parts += [_joined(bands[done:start]), *_sides(_joined(bands[start:end]), gutter)]
        done = end
    parts.append(_joined(bands[done:]))
    return _joined([reading_order(part, em, depth + 1) for part in parts if part])


def _joined(bands: list[Band]) -> list[Segment]:
    return list(itertools.chain.from_iterable(bands))


def _sides(segments: list[Segment], gutter: float) -> tuple[list[Segment], list[Segment]]:
    return [s for s in segments if s.left < gutter], [s for s in segments if s.left >= gutter]


def _bands(segments: list[Segment]) -> list[Band]:
    """From the top down. Each band's first segment is its highest."""
    bands: list[Band] = []
    bottom = -math.inf
    for segment in sorted(segments, key=attrgetter("top")):
        if segment.top > bottom:
            bands.append([segment])
        else:
            bands[-1].append(segment)
        if segment.bottom > bottom:
            bottom = segment.bottom
    return bands


def _gutters(segments: list[Segment], em: float) -> list[float]:
    """Where columns may part: just left of where several long lines start, and right of where one ends."""
    long = [segment for segment in segments if segment.right - segment.left > _MIN_PROSE_WIDTH * em]
    first_end = min([segment.right for segment in long], default=0)
    starts = defaultdict(list)
    for segment in long:
        if segment.left > first_end:
            starts[segment.left // em].append(segment.left)
    likeliest = sorted(starts.values(), key=len, reverse=True)[:_MAX_GUTTERS]
    return [min(lefts) - 0.3 * em for lefts in likeliest if len(lefts) > 1]


def _prose_columns(bands: list[Band], gutter: float, em: float) -> Iterator[Zone]:
    """Zones with a column of prose on each side of `gutter`, unless they are already drawn in order."""
    crossing = [n for n, band in enumerate(bands) for s in band if s.left < gutter < s.right]
    for above, end in itertools.pairwise([-1, *crossing, len(bands)]):
        if end - above > 1:
            start, end = _without_header_and_footer(bands, (above + 1, end), em)
            segments = _joined(bands[start:end])
            if not _is_drawn_in_order(segments, gutter) and _is_prose(*_sides(segments, gutter), em):
                yield start, end


def _without_header_and_footer(bands: list[Band], zone: Zone, em: float) -> Zone:
    """Leave out a first or last row that stands further from the rest than those do from each other."""
    start, end = zone
    if end - start < 3:
        return zone
    bottoms = [max([segment.bottom for segment in band]) for band in bands[start:end]]
    gaps = [band[0].top - bottom for band, bottom in zip(bands[start + 1 : end], bottoms, strict=False)]
    wide = sorted(gaps)[(len(gaps) - 1) // 2] + em
    header = gaps[0] > wide and bottoms[0] - bands[start][0].top < 2 * em
    footer = gaps[-1] > wide and bottoms[-1] - bands[end - 1][0].top < 2 * em
    return start + header, end - footer


def _is_drawn_in_order(segments: list[Segment], gutter: float) -> bool:
    """Whether drawing begins on the left, and mostly goes down one side. Cells of a table may be so drawn."""
    drawn = sorted(segments)
    jumps = [(a.left < gutter) != (b.left < gutter) or b.bottom < a.top for a, b in itertools.pairwise(drawn)]
    return drawn[0].left < gutter and sum(jumps) <= max(1, len(drawn) / 2.5)


def _is_prose(left: list[Segment], right: list[Segment], em: float) -> bool:
    """Whether two sides stand beside each other, with lines that are mostly long and equally so."""
    for side in (left, right):
        widths = sorted([segment.right - segment.left for segment in side]) or [0]
        shortest = max(_MIN_PROSE_WIDTH * em, 0.8 * widths[len(widths) * 3 // 4])
        full = [width for width in widths if width > shortest]
        if len(full) < 0.6 * len(widths) or sum(full) < MIN_PROSE_LENGTH * em:
            return False
    top = max(min(segment.top for segment in side) for side in (left, right))
    return min(max(segment.bottom for segment in side) for side in (left, right)) > top + em


def _by_rows(bands: list[Band], em: float) -> list[Segment]:
    ordered, done = [], 0
    for start, end in [*_zones_drawn_in_parts(bands, em), (len(bands), len(bands))]:
        for band in bands[done:start]:
            ordered += _within_band(band, em) if len(band) > 1 else band
        passes = _passes(sorted(_joined(bands[start:end])), em)
        extents = [(min(s.left for s in each), max(s.right for s in each), each) for each in passes]
        extents.sort(key=itemgetter(0))
        side_by_side = all(a[1] < b[0] for a, b in itertools.pairwise(extents))
        ordered += _joined([extent[2] for extent in extents] if side_by_side else passes)
        done = end
    return ordered


def _passes(drawn: list[Segment], em: float) -> list[list[Segment]]:
    """Split the drawing order wherever it jumps far up the page."""
    jumps = [n for n in range(1, len(drawn)) if drawn[n - 1].top - drawn[n].top > _MAX_CELL_HEIGHT * em]
    return [drawn[start:end] for start, end in itertools.pairwise([0, *jumps, len(drawn)]) if end > start]


def _zones_drawn_in_parts(bands: list[Band], em: float) -> list[Zone]:
    """Zones in which the drawing goes back up, for the next column, table cell or numerator."""
    band_of = {segment.drawn: number for number, band in enumerate(bands) for segment in band}
    drawn = sorted(_joined(bands))
    numbers = [band_of[segment.drawn] for segment in drawn]
    zones = [
        (to_band, from_band + 1)
        for before, after, from_band, to_band in zip(drawn, drawn[1:], numbers, numbers[1:], strict=False)
        if to_band < from_band
        and after.left > before.right - 0.5 * em
        and before.top - after.top <= _MAX_CELL_HEIGHT * em
    ]
    # After a longer jump comes another column if its lines stand beside earlier ones. A header does not.
    filled: set[float] = set()
    for earlier, later in itertools.pairwise(_passes(drawn, em)):
        filled.update(s.baseline // (em / 3) + n for s in earlier for n in range(-1, 2))
        beside = [band_of[s.drawn] for s in later if s.baseline // (em / 3) in filled]
        if len(set(beside)) > 1 or len(beside) > 3:
            is_on_the_left = max(s.right for s in later) < min(s.left for s in earlier)
            spanned = [band_of[s.drawn] for s in later] if is_on_the_left else beside
            zones.append((min(spanned), max(spanned) + 1))

    # Take in what was drawn between a zone's parts: the end of one column and the start of the next.
    places = [segment.drawn for segment in drawn]
    widened, in_order = [], np.array(numbers)
    for start, end in _merged(zones):
        inside = _joined(bands[start:end])
        first = bisect.bisect_left(places, min(inside).drawn)
        meanwhile = in_order[first : bisect.bisect_right(places, max(inside).drawn)]
        widened.append((int(meanwhile.min()), int(meanwhile.max()) + 1))
    return _merged(widened)


def _merged(zones: list[Zone]) -> list[Zone]:
    merged: list[Zone] = []
    for start, end in sorted(zones):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _within_band(band: Band, em: float) -> list[Segment]:
    """As drawn if that only ever goes down or to the right, and otherwise row by row."""
    band = sorted(band)
    for before, after in itertools.pairwise(band):
        goes_left = after.right <= before.left and after.baseline < before.baseline + 0.3 * em
        goes_up = after.bottom < before.top and after.left < before.left + em
        if goes_left or goes_up:
            rows = _bands([s._replace(top=s.baseline - 0.5 * em, bottom=s.baseline) for s in band])
            return _joined([sorted(row, key=attrgetter("left")) for row in rows])
    return band
