"""Training patches: squares of two cells a side, from which a cell is cropped at any offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from maple_data.pages.foreground import detect_foreground
from maple_data.pages.render import pad_to_tiles
from maple_data.vae.interface import PAGE_CELL

PATCH = 2 * PAGE_CELL


@dataclass(frozen=True)
class Patches:
    """Grey patches [N, 1, PATCH, PATCH] and colour ones [M, 3, PATCH, PATCH]."""

    grey: NDArray[np.uint8]
    colour: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.grey) + len(self.colour)

    @classmethod
    def join(cls, parts: Sequence["Patches"]) -> Self:
        """Concatenate `parts`, which may be empty."""
        grey, colour = (np.empty((0, planes, PATCH, PATCH), np.uint8) for planes in (1, 3))
        return cls(
            np.concatenate([grey, *(part.grey for part in parts)]),
            np.concatenate([colour, *(part.colour for part in parts)]),
        )


def cut_patches(image: NDArray[np.uint8], count: int, rng: np.random.Generator) -> Patches:
    """Patches centred on at most `count` random foreground cells of an RGB image."""
    rendered = pad_to_tiles(image)
    cells = rng.permutation(np.argwhere(detect_foreground(rendered, PAGE_CELL).mask))[:count]
    height, width, _ = rendered.pixels.shape
    top, left = np.clip(cells * PAGE_CELL - PAGE_CELL // 2, 0, (height - PATCH, width - PATCH)).T
    rows = rendered.pixels.reshape(height, width * 3)
    windows = np.lib.stride_tricks.sliding_window_view(rows, (PATCH, PATCH * 3))
    planes = windows[top, left * 3].reshape(-1, PATCH, PATCH, 3).transpose(0, 3, 1, 2).copy()
    grey = (planes[:, 1:] == planes[:, :-1]).all(axis=(1, 2, 3))
    return Patches(planes[grey, :1], planes[~grey])
