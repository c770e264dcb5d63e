"""Random batches of cells, cropped and recoloured on the training device.

Every batch has the same shapes and nothing here waits for the device, so that a whole training
step can be compiled and replayed as one CUDA graph.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from maple_data.fit.patches import PATCH, Patches
from maple_data.vae.interface import PAGE_CELL


def batch_sampler(patches: Patches, size: int, device: torch.device) -> Callable[[], tuple[Tensor, Tensor]]:
    """A function that draws `size` cells: the ink of grey ones [N, 1, AREA] and colour ones [M, 3, AREA].

    An eighth are grey cells tinted at random. The share of true colour cells follows that in `patches`.
    """
    grey, colour = torch.from_numpy(patches.grey).to(device), torch.from_numpy(patches.colour).to(device)
    # Both encoders share the decoder, so both are trained even if the patches are all of one kind.
    grey = grey if len(grey) else colour[:, 1:2]
    colour = colour if len(colour) else grey.expand(-1, 3, -1, -1)
    sixteenths = min(max(round(11 * len(patches.colour) / len(patches)), 1), 12)
    tinted_cells, colour_cells = size // 8, size * sixteenths // 16

    def draw() -> tuple[Tensor, Tensor]:
        ink = _crop(grey, size - tinted_cells - colour_cells)
        shaded = _recolour(ink, planes=1)
        ink = torch.where(torch.rand_like(ink[..., :1]) < 0.1, shaded, ink)
        tinted = _recolour(_crop(grey, tinted_cells), planes=3)
        return ink, torch.cat((tinted, _crop(colour, colour_cells)))

    return draw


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
