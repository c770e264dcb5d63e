"""Puts lines that hold right-to-left text in the order in which they are typed."""

import re

import numpy as np
from numpy.typing import NDArray

from maple_data.pages.text.glyphs import Glyphs
from maple_data.pages.text.kinds import Kind
from maple_data.pages.text.lines import Break, lay_out

# These match a line's classes: L or R for a letter, by its direction, 0 for a digit, and else itself.
_NUMBER = r"[$€£#]?0+(?:[.,:/+-]0+)*[%°]?"
_LEFT_TO_RIGHT_RUN = re.compile(rf"(?:{_NUMBER})?L(?:[^R]*[L0])?|{_NUMBER}")
_RIGHT_TO_LEFT_RUN = re.compile(r"R(?:[^L]*R)?")
_OPENING, _CLOSING = "([{", ")]}"
_MIRRORED = dict(zip(_OPENING + _CLOSING, _CLOSING + _OPENING, strict=True))
_SPACE = -1


def lay_out_both_directions(glyphs: Glyphs) -> tuple[Glyphs, NDArray[np.int8]]:
    """Like `lay_out`. A page that mostly reads from the right is mirrored, so its columns do too."""
    letters = glyphs.kind[glyphs.kind & Kind.LETTER > 0]
    right_to_left = 2 * int(np.count_nonzero(letters & Kind.RIGHT_TO_LEFT)) > len(letters)
    if right_to_left:
        glyphs = glyphs._replace(left=-glyphs.right, right=-glyphs.left)
    return _logical_order(*lay_out(glyphs), right_to_left)


def _logical_order(
    glyphs: Glyphs, breaks: NDArray[np.int8], right_to_left: bool
) -> tuple[Glyphs, NDArray[np.int8]]:
    """Reorder each line's glyphs, which are given in the page's direction of reading."""
    classes = np.select(
        [glyphs.kind & kind > 0 for kind in (Kind.RIGHT_TO_LEFT, Kind.LETTER, Kind.DIGIT, Kind.UNREADABLE)],
        [ord(name) for name in "RL0?"],
        glyphs.code,
    )
    # A slot is a glyph's position or _SPACE. Each line ends in a space.
    slots = np.insert(np.arange(len(breaks)), np.flatnonzero(breaks) + 1, _SPACE)
    line_classes = (
        np.where(slots == _SPACE, ord(" "), classes[slots]).astype("<u4").tobytes().decode("utf-32-le")
    )
    line_ends = np.flatnonzero(slots == _SPACE)[breaks[breaks > 0] >= Break.LINE].tolist()
    code, start = glyphs.code.copy(), 0
    for end in line_ends:
        line, seen = line_classes[start:end], slots[start:end]
        if right_to_left:
            line, seen[:] = line[::-1], seen[::-1]
        if "R" in line or (right_to_left and "L" not in line):
            whole = right_to_left or line.count("R") > line.count("L")
            for low, high in (
                [(0, len(line))] if whole else [r.span() for r in _RIGHT_TO_LEFT_RUN.finditer(line)]
            ):
                _reverse(line[low:high], seen[low:high], code)
        start = end + 1

    is_glyph = slots != _SPACE
    new_breaks = np.where(is_glyph[1:], Break.NONE, Break.SPACE).astype(np.int8)[is_glyph[:-1]]
    new_breaks[breaks >= Break.LINE] = breaks[breaks >= Break.LINE]
    return glyphs._replace(code=code).take(slots[is_glyph]), new_breaks


def _reverse(classes: str, slots: NDArray[np.intp], code: NDArray[np.int32]) -> None:
    """Reverse `slots` but for the numbers and left-to-right words in them, and mend `code`'s brackets."""
    outside_runs = _LEFT_TO_RIGHT_RUN.sub(lambda run: "L" * len(run[0]), classes)
    # Some fonts name a mirrored bracket by its shape, and others by the character that was typed.
    brackets = [match.start() for match in re.finditer(r"[][(){}]", outside_runs)]
    if brackets and classes[brackets[0]] in _OPENING and classes[brackets[-1]] in _CLOSING:
        code[slots[brackets]] = [ord(_MIRRORED[classes[n]]) for n in brackets]
    for run in _LEFT_TO_RIGHT_RUN.finditer(classes):
        slots[run.start() : run.end()] = slots[run.start() : run.end()][::-1]
    slots[:] = slots[::-1]
