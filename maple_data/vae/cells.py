"""Cutting a page into the cells that a page VAE encodes, and checking their latents. Imports no torch."""

import numpy as np
from numpy.typing import NDArray

from maple_data.vae.interface import PAGE_CELL as CELL
from maple_data.vae.interface import NonFiniteLatents

AREA = CELL * CELL
_FLOAT16_EXPONENT = 0x7C00


def cut_cells(pixels: NDArray[np.uint8], mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """[L, 16, 16, 3]: the cells that `mask` marks, in raster order."""
    rows, columns = mask.shape
    if pixels.shape != (rows * CELL, columns * CELL, 3) or pixels.dtype != np.uint8:
        raise ValueError(
            f"A mask of {rows} x {columns} cells needs uint8 pixels of shape "
            f"{(rows * CELL, columns * CELL, 3)}, not {pixels.dtype} of shape {pixels.shape}."
        )
    # numpy copies faster when each row of a cell is one element.
    grid = np.ascontiguousarray(pixels).reshape(rows, CELL, columns * CELL * 3).view(f"V{CELL * 3}")
    row, column = np.nonzero(mask)
    return np.ascontiguousarray(grid[row, :, column]).view(np.uint8).reshape(-1, CELL, CELL, 3)


def check_finite(latents: NDArray[np.float16]) -> NDArray[np.float16]:
    """Return `latents`, or raise NonFiniteLatents."""
    # np.isfinite converts each float16, which is many times slower than reading the exponents.
    if (latents.view(np.uint16) & _FLOAT16_EXPONENT).max(initial=0) == _FLOAT16_EXPONENT:
        raise NonFiniteLatents(
            "The page VAE gave latents that are not finite. Its weights are damaged or its "
            "training diverged: fit it again, or use the built-in VAE."
        )
    return latents
