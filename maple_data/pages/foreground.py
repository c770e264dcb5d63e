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
    page = rendered.unpadded
    # Reducing rows is fast and reducing columns slow, so the second pass runs on a transpose.
    column_high = _transposed(_reduce_bands(np.maximum, page, cell))
    column_low = _transposed(_reduce_bands(np.minimum, page, cell))
    high = _transposed(_reduce_bands(np.maximum, column_high, cell))
    low = _transposed(_reduce_bands(np.minimum, column_low, cell))
    span = _largest_channel(high - low)

    flattest_column = _transposed(_reduce_bands(np.minimum, column_high - column_low, cell))
    noise = _noise(span, grainy=_largest_channel(flattest_column) > 0)
    # Three times the noise is a safe margin while it stays under INK. Heavier grain gets a
    # narrower one, and the comparison with the mean below still keeps all ink.
    kept = span > max(FAINTEST, min(3 * noise, INK), 1.5 * noise)

    mean = high.copy()
    uneven = ~kept & (span > 0)
    mean[uneven] = _mean_colours(rendered, uneven, cell)
    kept |= _largest_channel(np.maximum(high - mean, mean - low)) > INK
    mean[kept] = 0

    background = rendered.pixels[::cell, ::cell].copy()
    mask = np.zeros(background.shape[:2], np.bool_)
    rows, columns = kept.shape
    background[:rows, :columns] = mean
    mask[:rows, :columns] = kept
    return Foreground(mask, background)


def _reduce_bands(extreme: np.ufunc, image: Levels, cell: int) -> Levels:
    """[H, W, 3] -> [ceil(H / cell), W, 3]: the extreme of each band of rows and the row after it.

    The extra row catches an edge that falls exactly between two cells.
    """
    height, width, _ = image.shape
    rows = image.reshape(height, width * 3)
    whole = height // cell
    bands = np.empty((-(-height // cell), width * 3), np.uint8)
    extreme.reduce(rows[: whole * cell].reshape(whole, cell, width * 3), 1, out=bands[:whole])
    if whole < len(bands):
        extreme.reduce(rows[whole * cell :], 0, out=bands[whole])
    extreme(bands[:-1], rows[cell::cell], out=bands[:-1])
    return bands.reshape(-1, width, 3)


def _transposed(image: Levels) -> Levels:
    return np.asarray(cv2.transpose(image), np.uint8)


def _largest_channel(image: Levels) -> Levels:
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def _noise(span: Levels, grainy: NDArray[np.bool_]) -> float:
    """The typical span of a cell of bare paper; 0 on a clean page.

    Flat cells are left out, since a scan may sit inside white margins. Faint print differs from
    grain in having flat columns between its strokes.
    """
    quiet = (span > 0) & (span <= 2 * INK)
    if np.count_nonzero(quiet) < 0.1 * span.size:
        return 0.0
    return float(np.median((span * grainy)[quiet]))


def _mean_colours(rendered: Rendered, chosen: NDArray[np.bool_], cell: int) -> Levels:
    """[N, 3]: the mean of each chosen cell, over those of its pixels that lie on the page."""
    width, height = rendered.size
    row, column = np.nonzero(chosen)
    grid = rendered.pixels.reshape(-1, cell, rendered.pixels.shape[1] // cell, cell * 3)
    cells = grid[row, :, column]
    tall = np.minimum(height - row * cell, cell)
    wide = np.minimum(width - column * cell, cell)
    cells[np.arange(cell) >= tall[:, None]] = 0
    columns = cells.sum(axis=1, dtype=np.uint16).reshape(-1, cell, 3).astype(np.float32)
    on_page = (np.arange(cell) < wide[:, None]).astype(np.float32)
    total = (on_page[:, None] @ columns)[:, 0]
    means: Levels = np.rint(total / (tall * wide)[:, None]).astype(np.uint8)
    return means
