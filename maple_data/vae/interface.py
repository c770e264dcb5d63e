"""The interface of every VAE, and decoding a whole page with one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from maple_core.errors import MapleError

if TYPE_CHECKING:
    import torch
    from PIL import Image

TILE = 256
"""Pixels per tile side. A rendered page is a whole number of tiles, and a tile of cells."""
PAGE_CELL = 16
"""Pixels per cell side in a page VAE."""


class VaeError(MapleError):
    """A VAE cannot be loaded or run."""


class NonFiniteLatents(VaeError):
    """A page encoded to NaN or infinity. Only that page fails."""


class Encoder(Protocol):
    """The half of a VAE that a build needs: it turns each foreground cell of a page into one vector."""

    @property
    def cell(self) -> int:
        """Pixels per cell side."""

    @property
    def channels(self) -> int:
        """Values per cell, D."""

    @property
    def per_cell(self) -> bool:
        """Whether each cell is encoded and decoded on its own. If not, the VAE works on whole tiles."""

    def encode(self, pixels: NDArray[np.uint8], mask: NDArray[np.bool_]) -> NDArray[np.float16]:
        """Latents [L, D] of the cells of `pixels` [H, W, 3] that `mask` [rows, columns] marks.

        They come in raster order, and are the same bit for bit whatever was encoded before.
        Raises NonFiniteLatents.
        """


class Vae(Encoder, Protocol):
    """A frozen VAE: an `Encoder` that also decodes."""

    def decode_cells(
        self, latents: torch.Tensor, pos_2d: torch.Tensor, background: torch.Tensor
    ) -> torch.Tensor:
        """Pixels [L, 3, cell, cell] in [-1, 1], differentiable in `latents` [L, D].

        The cells are any subset of one page's (whole tiles unless `per_cell`). `pos_2d` [L, 2]
        holds their rows and columns, and `background` is the page's uint8 [rows, columns, 3].
        """

    def to(self, device: str | torch.device) -> Vae:
        """Move the weights to `device` and return this VAE."""


def decode_page(
    vae: Vae,
    latents: NDArray[np.floating],
    pos_2d: NDArray[np.integer],
    background: NDArray[np.uint8],
    size: tuple[int, int],
) -> Image.Image:
    """The page as an RGB image of `size` (width, height): decoded cells over the background."""
    import torch
    from PIL import Image

    rows, columns, _ = background.shape
    canvas = background.repeat(vae.cell, axis=0).repeat(vae.cell, axis=1)
    if len(latents):
        with torch.no_grad():
            cells = vae.decode_cells(
                torch.from_numpy(latents.astype(np.float32)),
                torch.from_numpy(pos_2d.astype(np.int64)),
                torch.from_numpy(background.copy()),
            )
        levels = ((cells.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
        grid = canvas.reshape(rows, vae.cell, columns, vae.cell, 3)
        grid[pos_2d[:, 0], :, pos_2d[:, 1]] = levels.permute(0, 2, 3, 1).cpu().numpy()
    width, height = size
    return Image.fromarray(canvas[:height, :width])
