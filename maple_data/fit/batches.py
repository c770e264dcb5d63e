"""Random batches of cells, cropped and recoloured on the training device.

Every batch has the same shapes and nothing here waits for the device, so that a whole training
step can be compiled and replayed as one CUDA graph.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from maple_data.fit.patches import PATCH, Patches
from maple_data.vae.interface import PAGE_CELL


@dataclass(frozen=True)
class Batches:
    """Patches on a device, and how many cells of each kind a batch takes from them."""

    grey: Tensor
    colour: Tensor
    grey_cells: int
    tinted_cells: int
    colour_cells: int

    @classmethod
    def of(cls, patches: Patches, size: int, device: torch.device) -> Self:
        """Batches of `size` cells: an eighth are tinted grey cells, and colour follows its share."""
        grey, colour = torch.from_numpy(patches.grey), torch.from_numpy(patches.colour)
        # Both encoders share the decoder, so both are trained even if the patches are all of one kind.
        grey = grey if len(grey) else colour[:, 1:2]
        colour = colour if len(colour) else grey.expand(-1, 3, -1, -1)
        sixteenths = min(max(round(11 * len(patches.colour) / len(patches)), 1), 12)
        tinted, coloured = size // 8, size * sixteenths // 16
        return cls(grey.to(device), colour.to(device), size - tinted - coloured, tinted, coloured)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Ink of grey cells [N, 1, AREA] and of colour cells [M, 3, AREA]."""
        grey = _crop(self.grey, self.grey_cells)
        shaded = _recolour(grey, planes=1)
        grey = torch.where(torch.rand_like(grey[..., :1]) < 0.1, shaded, grey)
        tinted = _recolour(_crop(self.grey, self.tinted_cells), planes=3)
        return grey, torch.cat((tinted, _crop(self.colour, self.colour_cells)))


def _crop(patches: Tensor, count: int) -> Tensor:
    device = patches.device
    chosen = torch.randint(len(patches), (count, 1, 1, 1), device=device)
    top, left = torch.randint(PATCH - PAGE_CELL + 1, (2, count, 1, 1, 1), device=device)
    plane = torch.arange(patches.shape[1], device=device)[:, None, None]
    steps = torch.arange(PAGE_CELL, device=device)
    levels = patches[chosen, plane, top + steps[:, None], left + steps]
    return (255 - levels.flatten(2).float()) / 255


def _recolour(ink: Tensor, planes: int) -> Tensor:
    """The same marks in random ink and paper colours. The paper is dark in 30% of the cells."""
    paper, pen = torch.rand(2, len(ink), planes, 1, device=ink.device)
    depth, strength, kind, inverted = torch.rand(4, len(ink), 1, 1, device=ink.device)
    paper = torch.where(kind < 0.25, 0, 0.8 * depth**2 * paper)
    # Pens often have a channel at its limit, as pure red and pure blue do.
    vivid = 1.3 * strength if planes == 3 else 0.6 * strength**2
    pen = torch.where(kind > 0.7, 1, 1 - vivid * (1.6 * pen - 0.4).clamp(0, 1)).clamp(0, 1)
    painted = paper + (pen - paper) * ink
    return torch.where(inverted < 0.3, 1 - painted, painted)
