"""Glyphs into words, lines and blocks, by their positions. All lengths here are in ems."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maple_data.pages.text.glyphs import Floats, Glyphs, Indices
from maple_data.pages.text.kinds import Kind
from maple_data.pages.text.reading_order import MIN_PROSE_LENGTH, Segment, reading_order

_WORD_GAP = 0.15
_NARROW_WORD_GAP = 0.08
_CJK_WORD_GAP = 0.5
_MAX_LETTER_SPACING = 0.45
_SEGMENT_GAP = 0.8
_SAME_PLACE = 0.1
_LINE_STEP = 0.85


class Break:
    """What follows a glyph."""

    NONE = 0
    WORD = 1
    """The end of a word with no space after it, as in Chinese."""
    SPACE = 2
    LINE = 3
    BLOCK = 4


def lay_out(glyphs: Glyphs) -> tuple[Glyphs, NDArray[np.int8]]:
    """Glyphs in reading order, without overprinted copies, and the `Break` after each."""
    gap, drop, em = _steps(glyphs)
    goes_back = (gap < 0.5 * (glyphs.left - glyphs.right)[1:]) & (drop < 0.3 * em)
    # Most pages are drawn from left to right and from the top down, and need no sorting.
    in_order = not (goes_back | (drop < -0.6 * em)).any() and not glyphs.angle.any()
    if not in_order:
        glyphs = _gather_lines(glyphs)
        gap, drop, em = _steps(glyphs)
    wide = gap > _SEGMENT_GAP * em
    starts, lengths = _runs(wide | (gap < -0.6 * em) | (np.abs(drop) > em) | _changes(glyphs.angle))
    sizes = np.divide(np.add.reduceat(glyphs.em, starts), lengths, dtype=np.float32)

    may_have_columns = lengths[1:][wide[starts[1:] - 1]].sum() >= MIN_PROSE_LENGTH / 2
    if may_have_columns or not in_order:
        order = _order_segments(glyphs, starts, lengths, sizes)
        starts, lengths, sizes = starts[order], lengths[order], sizes[order]
        if (shifts := starts - lengths.cumsum() + lengths).any():
            glyphs = glyphs.take(np.arange(len(glyphs.em)) + shifts.repeat(lengths))
    return glyphs, _breaks(glyphs, sizes.repeat(lengths))


def _changes(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.not_equal(values[1:], values[:-1])


def _runs(ends: NDArray[np.bool_]) -> tuple[Indices, Indices]:
    """The starts and lengths of runs of glyphs, given whether one ends between each glyph and the next."""
    bounds = np.concatenate(([True], ends, [True])).nonzero()[0]
    return bounds[:-1], bounds[1:] - bounds[:-1]


def _steps(glyphs: Glyphs) -> tuple[Floats, Floats, Floats]:
    """From each glyph to the next: the gap, how far the baseline drops, and the larger font size."""
    gap, drop = glyphs.left[1:] - glyphs.right[:-1], glyphs.baseline[1:] - glyphs.baseline[:-1]
    return gap, drop, np.maximum(glyphs.em[1:], glyphs.em[:-1])


def _gather_lines(glyphs: Glyphs) -> Glyphs:
    """Drop the copies that make fake bold and shadows, and sort lines that were not drawn in order.

    Other lines keep their drawing order, which puts scripts and fractions in their place.
    """
    height = glyphs.angle * (float(np.ptp(glyphs.baseline)) + float(glyphs.em.max())) + glyphs.baseline
    by_height = height.argsort(kind="stable")
    height = height[by_height]
    row = np.zeros(len(height))
    row[by_height[1:]] = (height[1:] - height[:-1] > _SAME_PLACE * glyphs.em[by_height[1:]]).cumsum()
    order = (row * (float(np.ptp(glyphs.left)) + 1) + glyphs.left).argsort(kind="stable")

    placed = glyphs.take(order)
    gap, drop, em = _steps(placed)
    shift, width = placed.left[1:] - placed.left[:-1], (placed.right - placed.left)[1:]
    linked = (np.abs(drop) < _SAME_PLACE * em) & ~_changes(row[order]) & (gap < _SEGMENT_GAP * em)
    copy = linked & ~_changes(placed.code) & (shift <= np.minimum(_SAME_PLACE * em, width / 2))
    copy &= np.minimum(placed.em[1:], placed.em[:-1]) > 0.9 * em
    backwards = (order[1:] < order[:-1]) & (gap > -0.3 * width)
    # A line may also be left for others and taken up later, as when each font is drawn in turn.
    # The parts of a formula do not count: they are smaller, or begin close by.
    drawn_gap, drawn_drop, drawn_em = _steps(glyphs)
    leaves = (np.abs(drawn_drop) > drawn_em) & (np.abs(drawn_gap) > 2 * drawn_em)
    leaves &= glyphs.em[1:] > 0.9 * glyphs.em[:-1]
    backwards |= np.append(leaves, False)[order[:-1]] & (np.abs(gap) < 0.5 * em)
    backwards &= linked & ((placed.kind[1:] | placed.kind[:-1]) & (Kind.ACCENT | Kind.UNREADABLE) == 0)
    if not (backwards | copy).any():
        return glyphs

    starts, lengths = _runs(~linked)
    line = np.arange(len(starts)).repeat(lengths)
    overprinted = linked & (gap < -0.6 * width) & ~copy & (width > 0.2 * em)
    # Sorting would interleave two texts that are printed over each other.
    mixed = np.bincount(line[1:], overprinted, len(starts)) > np.maximum(1, 0.1 * lengths)
    unordered = (np.bincount(line[1:], backwards | copy, len(starts)) > 0) & ~mixed
    first_drawn = np.minimum.reduceat(order, starts)
    kept = np.append(True, ~copy)
    rank = np.where(unordered[line], first_drawn[line], order)[kept]
    return glyphs.take(order[kept][np.argsort(rank, kind="stable")])


def _order_segments(glyphs: Glyphs, starts: Indices, lengths: Indices, sizes: Floats) -> Indices:
    """Text at each angle is ordered by itself, the commonest angle first."""
    baseline = np.add.reduceat(glyphs.baseline.astype(np.float64), starts) / lengths
    # Without the tips of their ascenders and descenders, neighbouring lines do not overlap.
    top = np.minimum(np.minimum.reduceat(glyphs.top, starts) + 0.15 * sizes, baseline - 0.35 * sizes)
    bottom = np.maximum(np.maximum.reduceat(glyphs.bottom, starts) - 0.15 * sizes, baseline - 0.15 * sizes)
    left, right = np.minimum.reduceat(glyphs.left, starts), np.maximum.reduceat(glyphs.right, starts)
    columns = (field.tolist() for field in (left, right, top, bottom, baseline))
    segments = list(map(Segment._make, zip(itertools.count(), *columns, strict=False)))
    angles, order = glyphs.angle[starts], []
    for angle in sorted(set(angles.tolist())):
        chosen = angles == angle
        em = float(np.dot(sizes[chosen], lengths[chosen]) / lengths[chosen].sum())
        order += reading_order(list(itertools.compress(segments, chosen.tolist())), em)
    return np.array([segment.drawn for segment in order])


def _breaks(glyphs: Glyphs, line_em: Floats) -> NDArray[np.int8]:
    gap, drop, em = _steps(glyphs)
    # Scripts are small, so steps between lines are measured in the size of the text around them.
    line_em = np.maximum(line_em[1:], line_em[:-1])
    gap, drop, advance = gap / em, drop / line_em, gap / line_em
    distance = np.abs(drop)
    beside = (advance > -0.3) & (advance < _SEGMENT_GAP) & (distance < 2 * _LINE_STEP)
    turns = _changes(glyphs.angle)
    new_line = ((distance > _LINE_STEP) & ~beside) | (advance < -6) | turns

    shared = glyphs.kind[:-1] & glyphs.kind[1:]
    threshold = np.where(shared & Kind.CJK, np.float32(_CJK_WORD_GAP), np.float32(_WORD_GAP))
    between_letters = (shared & (Kind.LETTER | Kind.CJK) == Kind.LETTER) & (distance < 0.05) & ~new_line
    _allow_for_narrow_spaces(threshold, gap, new_line, between_letters)
    _allow_for_letter_spacing(threshold, gap, new_line, between_letters)
    # Some writers leave a narrow gap after a ligature, or draw a space and take most of its width back.
    after_ligature = glyphs.kind[:-1] & Kind.LIGATURE > 0
    threshold[after_ligature] += 0.05
    spaces, others = glyphs.spaces, glyphs.index - glyphs.spaces
    drawn_space = _changes(spaces) & (np.abs(others[1:] - others[:-1]) == 1) & ~after_ligature
    stacked = (distance > 0.55) | ((gap < -0.3) & (distance > 0.3))
    space = (gap > threshold) | drawn_space | stacked

    breaks = np.full(len(glyphs.em), Break.LINE, np.int8)
    breaks[:-1] = space * Break.SPACE
    breaks[:-1][new_line] = Break.LINE
    if len(steps := np.sort(drop[new_line & (drop > 0)])):
        usual = max(steps[(len(steps) - 1) // 2], 1.15)
        breaks[:-1][new_line & (drop > 1.45 * usual)] = Break.BLOCK
    breaks[:-1][turns] = Break.BLOCK
    return breaks


def _allow_for_narrow_spaces(
    threshold: Floats, gap: Floats, new_line: NDArray[np.bool_], letters: NDArray[np.bool_]
) -> None:
    """Lower the threshold on lines of words whose spaces are all narrow, as in a condensed font."""
    apart = letters & (gap > _NARROW_WORD_GAP)
    if not (apart & (gap < _WORD_GAP)).any():
        return
    starts, lengths = _runs(new_line[:-1])
    spaces, pairs = np.add.reduceat(apart, starts), np.add.reduceat(letters, starts)
    widest = np.maximum.reduceat(gap * ~new_line, starts)
    narrow = (spaces > 0) & (spaces < pairs / 3) & (pairs > np.maximum(7, lengths / 2)) & (widest < 0.2)
    threshold[narrow.repeat(lengths) & (threshold == np.float32(_WORD_GAP))] = _NARROW_WORD_GAP


def _allow_for_letter_spacing(
    threshold: Floats, gap: Floats, new_line: NDArray[np.bool_], letters: NDArray[np.bool_]
) -> None:
    """Raise the threshold on lines whose letters all stand apart, as in some headings."""
    apart = letters & (gap > threshold) & (gap < _MAX_LETTER_SPACING)
    if not (apart[2:] & apart[1:-1] & apart[:-2]).any():
        return
    starts, lengths = _runs((new_line | (gap > 2))[:-1])
    narrowest = np.minimum.reduceat(np.where(letters, gap, np.inf), starts)
    widest = np.maximum.reduceat(gap * letters * (gap <= 2), starts)
    # Gaps as wide as a space part single letters, unless wider ones part words.
    is_spacing = (narrowest < 0.24) | ((narrowest < _MAX_LETTER_SPACING) & (widest > narrowest + _WORD_GAP))
    spaced = is_spacing & (narrowest > 0.05) & (np.add.reduceat(letters, starts) > 0.7 * lengths)
    np.maximum(threshold, np.where(spaced, narrowest + _WORD_GAP, 0).repeat(lengths), out=threshold)
