"""Foreground detection: finds the cells whose local contrast is above the page's noise."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from maple_data.pages.render import Rendered

FAINTEST = 12
"""On a clean page, a cell is kept when its pixels span more than this many levels."""
INK = 32
"""On any page, a cell is kept when a pixel is more than this many levels from the cell's mean."""
_QUIET_SHARE = 0.1
"""A page with a smaller share of low-contrast cells is clean, and has no noise."""

Levels = NDArray[np.uint8]


@dataclass(frozen=True)
class Foreground:
    """The cells to encode, and what stands in for the others."""

    mask: NDArray[np.bool_]
    """[rows, columns], true for a kept cell."""
    background: Levels
    """[rows, columns, 3], the mean colour of each dropped cell and 0 for a kept one."""


def detect_foreground(rendered: Rendered, cell: int) -> Foreground:
    """Split a page into kept and dropped cells of `cell` pixels a side.

    No pixel of a dropped cell is more than INK levels from its background colour, in any
    channel. Only the page is judged, so its edge against the padding is never foreground.
    """
    width, height = rendered.size
    # Reducing rows is fast and reducing columns slow, so the second pass runs on a transpose.
    # From then on, arrays are [columns, 3, rows] or [columns, rows].
    page = rendered.unpadded.reshape(height, width * 3)
    column_high, column_low = (
        cv2.transpose(_reduce_bands(extreme, page, cell)).reshape(width, -1)
        for extreme in (np.maximum, np.minimum)
    )

    def per_cell(extreme: np.ufunc, columns: Levels) -> Levels:
        return _reduce_bands(extreme, columns, cell).reshape(-(-width // cell), 3, -1)

    high, low = per_cell(np.maximum, column_high), per_cell(np.minimum, column_low)
    span = (high - low).max(axis=1)

    # The noise is the typical span of a cell of bare paper. Flat cells are left out, since a scan may
    # sit inside white margins. Faint print differs from grain in having flat columns between strokes.
    noise, quiet = 0.0, (span > 0) & (span <= 2 * INK)
    if np.count_nonzero(quiet) >= _QUIET_SHARE * span.size:
        grainy = per_cell(np.minimum, column_high - column_low).any(axis=1)
        noise = float(np.median((span * grainy)[quiet]))
    # Three times the noise is a safe margin while it stays under INK. Heavier grain gets a
    # narrower one, and the comparison with the mean below still keeps all ink.
    kept = span > max(FAINTEST, min(3 * noise, INK), 1.5 * noise)

    mean = high.copy()
    column, row = np.nonzero(~kept & (span > 0))
    if len(row):
        mean[column, :, row] = _mean_colours(rendered, row, column, cell)
        kept |= np.maximum(high - mean, mean - low).max(axis=1) > INK
    mean *= ~kept[:, None]

    columns, rows = kept.shape
    mask = np.zeros((len(rendered.pixels) // cell, rendered.pixels.shape[1] // cell), np.bool_)
    mask[:rows, :columns] = kept.T
    background, corners = np.empty((*mask.shape, 3), np.uint8), rendered.pixels[::cell, ::cell]
    background[rows:], background[:, columns:] = corners[rows:], corners[:, columns:]
    background[:rows, :columns] = mean.transpose(2, 0, 1)
    return Foreground(mask, background)


def _reduce_bands(extreme: np.ufunc, rows: Levels, cell: int) -> Levels:
    """[H, W] -> [ceil(H / cell), W]: the extreme of each band of rows and the row after it.

    The extra row catches an edge that falls exactly between two cells.
    """
    height, width = rows.shape
    whole = height // cell
    bands = np.empty((-(-height // cell), width), np.uint8)
    extreme.reduce(rows[: whole * cell].reshape(whole, cell, width), 1, out=bands[:whole])
    if whole < len(bands):
        extreme.reduce(rows[whole * cell :], 0, out=bands[whole])
    extreme(bands[:-1], rows[cell::cell], out=bands[:-1])
    return bands


def _mean_colours(rendered: Rendered, row: NDArray[np.intp], column: NDArray[np.intp], cell: int) -> Levels:
    """[N, 3]: the mean of the cells at `row` and `column`, over their pixels on the page."""
    width, height = rendered.size
    tall, wide = np.minimum(height - row * cell, cell), np.minimum(width - column * cell, cell)
    steps, across = np.arange(cell)[:, None], rendered.pixels.shape[1] // cell
    # [cell, N, 3 * cell]. With the cells' rows first, each step of the sum is one long vector.
    lines = rendered.pixels.reshape(-1, cell * 3).take((row * cell + steps) * across + column, axis=0)
    lines[steps >= tall] = 0
    columns = lines.sum(axis=0, dtype=np.uint16).reshape(-1, cell, 3)
    columns[wide[:, None] <= steps.T] = 0
    total = columns.reshape(len(row), -1) @ np.tile(np.eye(3, dtype=np.float32), (cell, 1))
    means: Levels = np.rint(total / (tall * wide)[:, None]).astype(np.uint8)
    return means
