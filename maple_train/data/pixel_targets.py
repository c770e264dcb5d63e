"""Which cells the pixel loss decodes, and what it compares them with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maple_data.dataset import Page


@dataclass(frozen=True)
class PixelTargets:
    """What the pixel loss decodes in one call: cells of one page, or of any if they decode alone."""

    cells: Tensor
    """[C], into the batch's latents."""
    pos_2d: Tensor
    background: Tensor
    scored: Tensor
    """[S], into `cells`: the predicted ones. The others are context for a VAE that decodes whole tiles."""
    pixels: Tensor | None
    """uint8 [S, 3, cell, cell], where the dataset keeps them."""


def page_pixel_targets(
    page: Page, cells: NDArray[np.int64], position: NDArray[np.int64], hidden: NDArray[np.bool_], cell: int
) -> PixelTargets:
    pixels = None
    if (image := page.image) is not None:
        # Stored pixels end at the page's edge. Cells that cross it repeat its last row or column.
        height, width, _ = image.shape
        rows, columns = page.grid
        padded = np.pad(image, ((0, rows * cell - height), (0, columns * cell - width), (0, 0)), "edge")
        patches = padded.reshape(rows, cell, columns, cell, 3)[position[hidden, 0], :, position[hidden, 1]]
        pixels = torch.from_numpy(patches).permute(0, 3, 1, 2)
    return PixelTargets(
        cells=torch.from_numpy(cells),
        pos_2d=torch.from_numpy(position),
        background=torch.from_numpy(page.background.copy()),
        scored=torch.from_numpy(np.flatnonzero(hidden)),
        pixels=pixels,
    )


def in_one_call(pages: Sequence[PixelTargets]) -> tuple[PixelTargets, ...]:
    """Cells that decode alone need no page round them. Those with pixels stay apart from those without."""
    merged = []
    for has_pixels in (False, True):
        if group := [page for page in pages if (page.pixels is not None) == has_pixels]:
            cells, pos_2d = (
                torch.cat([page.cells for page in group]),
                torch.cat([page.pos_2d for page in group]),
            )
            pixels = (
                torch.cat([page.pixels for page in group if page.pixels is not None]) if has_pixels else None
            )
            merged.append(PixelTargets(cells, pos_2d, group[0].background, torch.arange(len(cells)), pixels))
    return tuple(merged)
