"""Glyphs: what is drawn in one place, with the characters that it stands for and its place on a line."""

from typing import Any, NamedTuple

import numpy as np
import pymupdf
from numpy.typing import NDArray

from maple_data.pages.text.kinds import ACCENTS, Kind, kinds_of
from maple_data.pages.text.mupdf_records import Records, read_records

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Points = NDArray[np.complex64]

_ANGLES = 24  # Baselines are grouped in steps of 15 degrees, so that a skewed scan has one direction.
_MAX_MARKS = 4  # On one letter.
_MAX_POINTS = 1e7  # Beyond it a coordinate is an error, and would overflow.
_MEAN_EXTENT = 0.6  # Of a letter's longer side, in ems.
_ASCENT = 0.88  # Of a CJK glyph's square, in ems above its baseline.
_DOTLESS = {0x131: ord("i"), 0x237: ord("j")}
_NEGATION, _VECTOR_ARROW = 0x338, 0x20D7
_RELATIONS = frozenset(map(ord, "=∈∋≡⊂⊃⊆⊇<>≤≥∼≃≅≈∃|∣"))
# The codes of ff, fi, fl, ffi and ffl in TeX's two text encodings. Bitmap fonts give no other name.
_TEX_LIGATURES = {first + n: 0xFB00 + n for first in (0x0B, 0x1B) for n in range(5)}


class Glyphs(NamedTuple):
    """Arrays with an entry for each glyph. Spaces are not glyphs.

    Coordinates are in points, turned so that a glyph's line runs from left to right and the next
    line lies below.
    """

    index: Indices  # type: ignore[assignment]
    """Of the glyph's main character in `Characters`. It rises in drawing order."""
    code: NDArray[np.int32]
    kind: NDArray[np.int16]
    angle: NDArray[np.intp]
    """Glyphs whose lines run the same way have the same number, and 0 is the commonest."""
    left: Floats
    right: Floats
    top: Floats
    bottom: Floats
    baseline: Floats
    em: Floats
    spaces: Indices
    """How many spaces were drawn before this glyph."""

    def take(self, chosen: NDArray[Any]) -> "Glyphs":
        return Glyphs(*(field[chosen] for field in self))


class Characters(NamedTuple):
    """Arrays with an entry for each character, in drawing order."""

    code: NDArray[np.int32]
    owner: Indices
    """The main character of its glyph: itself, but for accents, marks and the rest of a ligature."""
    quad: Points
    """[4, N]: its corners on the page, in points."""


def read_glyphs(content: pymupdf.DisplayList) -> tuple[Glyphs, Characters] | None:
    """A page's glyphs in drawing order and their characters, or None if it has none."""
    records, lines, lengths = read_records(content)
    direction, vertical = lines["direction"].repeat(lengths), lines["vertical"].repeat(lengths)
    quad = records["quad"].T.copy()
    usable = (np.abs(quad).max(axis=0) < _MAX_POINTS) & (records["size"] > 1 / _MAX_POINTS)
    usable &= np.abs(direction) > 0.5  # Text that is scaled to no width has no direction.
    if not usable.all():
        records, direction, vertical, quad = (
            records[usable],
            direction[usable],
            vertical[usable],
            quad[:, usable],
        )
    code, origin = records["code"].copy(), records["origin"].copy()
    code[code.view(np.uint32) > 0x10FFFF] = 0xFFFD
    kind = kinds_of(code)
    found = np.bitwise_or.reduce(kind)
    advance, height = quad[3] - quad[2], np.abs(quad[0] - quad[2])
    inkless = height == 0
    space = (kind & Kind.SPACE > 0) | ((kind & Kind.UNREADABLE > 0) & inkless)
    if space.all():
        return None
    em = _font_sizes(records, np.maximum(np.abs(advance), height), ~(space | inkless))
    if (inkless := inkless & ~space).any():  # As in some OCR layers.
        _set_nominal_height(quad, origin, advance, direction * em, inkless)
    if found & Kind.CJK or vertical.any():
        # For a CJK font that is not embedded, MuPDF gives the height of a line. The glyphs are square.
        square = (kind & Kind.CJK > 0) & (height > 1.25 * em) & (height < 1.4 * em) & ~vertical
        _set_nominal_height(quad, origin, advance, direction * em, square)
        _turn_vertical_text(origin, advance, quad, direction, em, kind, vertical)

    angle, turn = _group_directions(direction, space)
    start = origin * turn
    left, baseline = start.real.copy(), start.imag.copy()
    right = left + np.abs(advance)
    upper, lower = (quad[0] * turn).imag, (quad[3] * turn).imag
    top, bottom = np.minimum(upper, lower), np.maximum(upper, lower)
    # TeX's large operators, brackets and roots hang from their origin. They belong where their ink is.
    hanging = (upper > baseline - 0.15 * em) & (lower > baseline + 0.55 * em)
    if hanging.any():
        baseline[hanging] = ((top + bottom) / 2 + 0.25 * em)[hanging]

    index = np.arange(len(code))
    glyphs = Glyphs(index, code, kind, angle, left, right, top, bottom, baseline, em, space.cumsum())
    if found & Kind.UNREADABLE:
        _name_tex_ligatures(glyphs, records["font"])
    owner = index.copy()
    if (widthless := right == left).any():
        owner = _attach_widthless(glyphs, widthless, space)
        quad[:, widthless] = quad[:, owner[widthless]]
    if found & Kind.ACCENT:
        _attach_accents(glyphs, owner)
        owner = owner[owner]
    # A space is kept only inside a glyph that stands for several words.
    space[:-1] &= ~(widthless[:-1] & (owner[:-1] == owner[1:]))
    owner[space] = -1
    if len(main := (owner == index).nonzero()[0]) < len(index):
        glyphs = glyphs.take(main)
    return glyphs, Characters(code, owner, quad)


def _font_sizes(records: Records, extent: Floats, inked: NDArray[np.bool_]) -> Floats:
    """The size that each character appears to have. A Type 3 font may claim any size, such as 0.1."""
    size: Floats = records["size"].copy()
    relative = extent / size
    if not (((relative > 4) | (relative < 1 / 8)) & inked).any():
        return size
    font = np.unique(records["font"], return_inverse=True)[1]
    error = np.bincount(font, inked * relative) / np.maximum(np.bincount(font, inked), 1) / _MEAN_EXTENT
    size *= np.where((error > 5) | ((error > 0) & (error < 1 / 5)), error, 1)[font]
    return size


def _set_nominal_height(
    quad: Points, origin: Points, advance: Points, em: Points, chosen: NDArray[np.bool_]
) -> None:
    """Make the chosen quads one em high. `em` points along the baseline."""
    start, along, down = origin[chosen], advance[chosen], 1j * em[chosen]
    upper_left = start - _ASCENT * down
    quad[:, chosen] = upper_left, upper_left + along, upper_left + down, upper_left + down + along


def _turn_vertical_text(
    origin: Points,
    advance: Points,
    quad: Points,
    direction: Points,
    em: Floats,
    kind: NDArray[np.int16],
    vertical: NDArray[np.bool_],
) -> None:
    """Give vertical CJK text a baseline that runs down its middle. Changes the first four arrays."""
    across = np.where(vertical, quad[0] - quad[2], direction * em)
    corner = np.where(vertical, quad[3], origin) - 1j * _ASCENT * across
    # MuPDF's quad for a glyph of a vertical font lies below its ink.
    quad[:, vertical] = corner[vertical] + across[vertical] * np.array([[0], [1], [1j], [1 + 1j]])
    # Other writers stack the glyphs of a horizontal font, one by one.
    step = np.diff(origin) / (direction * em)[1:]
    stacked = (np.abs(step.real) < 0.7) & (np.abs(step.imag - 1) < 0.7) & (kind[1:] & Kind.CJK > 0)
    turned = vertical.copy()
    if stacked.sum() > max(2, len(stacked) / 2):
        turned[1:] |= stacked
        turned[:-1] |= stacked
    origin[turned] = (corner + across / 2)[turned]
    advance[turned] = 1j * across[turned]
    direction[turned] = 1j * across[turned] / np.abs(across[turned])


def _group_directions(direction: Points, space: NDArray[np.bool_]) -> tuple[Indices, Points]:
    """Each character's `angle`, and the factor that turns its line to run from left to right."""
    if (direction == direction[0]).all():
        return np.zeros(len(direction), np.intp), direction.conj()

    def steps(directions: Points) -> Indices:
        return np.rint(np.angle(directions) * (_ANGLES / 2 / np.pi)).astype(np.intp) % _ANGLES

    rough = steps(direction)
    main = direction[(rough == np.bincount(rough[~space]).argmax()) & ~space].mean()
    main /= abs(main)
    angle = steps(direction / main)
    return angle, np.exp(-2j * np.pi / _ANGLES * np.arange(_ANGLES)).astype(np.complex64)[angle] / main


def _name_tex_ligatures(characters: Glyphs, font: NDArray[np.uintp]) -> None:
    """The same codes are Greek letters in TeX's math fonts, but those are short, narrow or descend."""
    _, code, kind, _, left, right, top, bottom, baseline, em, _ = characters
    shaped = (baseline - top > 0.55 * em) & (bottom - baseline < 0.1 * em) & (right - left > 0.5 * em)
    touching = (font[1:] == font[:-1]) & (np.abs(left[1:] - right[:-1]) < 0.1 * em[1:])
    lowercase = (code >= ord("a")) & (code <= ord("z"))
    in_word = np.append(touching & lowercase[1:], False) | np.append(False, touching & lowercase[:-1])
    for n in np.flatnonzero((code < 0x20) & shaped & in_word):
        code[n] = _TEX_LIGATURES.get(code[n], code[n])
    kind[:] = kinds_of(code)


def _attach_widthless(characters: Glyphs, widthless: NDArray[np.bool_], space: NDArray[np.bool_]) -> Indices:
    """Each character's owner. MuPDF puts marks and the rest of a ligature at the end of the glyph before."""
    index, code, kind, _, left, right, _, _, _, em, _ = characters
    attached = widthless.copy()
    attached[0] = False
    attached[1:] &= (np.abs(left[1:] - right[:-1]) < 0.02 * em[1:]) | (kind[1:] & Kind.MARK > 0)
    owner: Indices = np.maximum.accumulate(np.where(attached, 0, index))
    kind[owner[attached & (kind & Kind.LETTER > 0)]] |= Kind.LIGATURE

    for n in np.flatnonzero(attached[:-1] & (kind[:-1] & Kind.MARK > 0)).tolist():
        before, after = owner[n], n + 1
        while kind[after] & Kind.MARK and after < min(n + _MAX_MARKS, len(code) - 1):
            after += 1
        # TeX draws a mark before its symbol, and so does right-to-left text that is drawn from the left.
        if code[n] == _NEGATION:
            leads = code[after] in _RELATIONS and code[before] not in _RELATIONS
        elif kind[after] & Kind.RIGHT_TO_LEFT:
            leads = left[after] > left[n] - 0.1 * em[n] and not kind[before] & Kind.LIGATURE
        else:
            leads = kind[after] & Kind.LETTER and (code[n] == _VECTOR_ARROW or not kind[before] & Kind.LETTER)
        if leads and not attached[after]:
            owner[n] = after
    return np.where(space[owner], index, owner)


def _attach_accents(characters: Glyphs, owner: Indices) -> None:
    """Give an accent that is drawn over or under a letter to that letter, as a combining mark."""
    index, code, kind, _, left, right, top, bottom, baseline, em, _ = characters
    accents = np.flatnonzero((kind & Kind.ACCENT > 0) & (owner == index))
    for step in (-1, 1):
        letter = (accents + step).clip(0, len(code) - 1)
        middle = (left[accents] + right[accents]) / 2
        over = (left[letter] < middle) & (middle < right[letter] + 0.05 * em[letter])
        near = (bottom[accents] > top[letter] - 0.5 * em[letter]) & (
            top[accents] < baseline[letter] + 0.3 * em[letter]
        )
        placed = over & near & (kind[letter] & Kind.LETTER > 0)
        owner[accents[placed]] = owner[letter[placed]]
    for n in accents[owner[accents] != accents].tolist():
        code[n], code[owner[n]] = ord(ACCENTS[chr(code[n])]), _DOTLESS.get(code[owner[n]], code[owner[n]])
