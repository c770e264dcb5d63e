"""How closely a page VAE reproduces the cells that hold ink."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from maple_data.pages.foreground import INK, detect_foreground
from maple_data.pages.render import Rendered
from maple_data.vae.cells import cut_cells
from maple_data.vae.page import PageVae


def inked_cells(page: Rendered) -> NDArray[np.uint8]:
    """[N, 16, 16, 3]: the foreground cells whose pixels span more than INK levels in a channel."""
    cells = cut_cells(page.pixels, detect_foreground(page, PageVae.cell).mask)
    inked: NDArray[np.uint8] = cells[np.ptp(cells, axis=(1, 2)).max(axis=1) > INK]
    return inked


def cell_psnr(vae: PageVae, cells: NDArray[np.uint8], noise: float = 0) -> float:
    """The `decoded_psnr` of `cells` [N, 16, 16, 3] with the latents that `vae` gives them.

    `noise` is the deviation of Gaussian noise added to the latents.
    """
    latents = vae.encode_cells(cells)
    return decoded_psnr(vae, latents + noise * np.random.default_rng(0).standard_normal(latents.shape), cells)


def decoded_psnr(vae: PageVae, latents: NDArray[np.floating], cells: NDArray[np.uint8]) -> float:
    """PSNR in dB, at most 100, of `latents` decoded to 8 bits, against `cells`."""
    decoded = vae.decode_cells(torch.from_numpy(latents))
    levels = ((decoded + 1) * 127.5).round().permute(0, 2, 3, 1).cpu().numpy()
    return -10 * math.log10(max(float(np.square((levels - cells) / 255).mean()), 1e-10))


def mean_psnr(vae: PageVae, pages: Iterable[NDArray[np.uint8]]) -> float:
    """The mean of `cell_psnr` over pages, each given as its inked cells."""
    return float(np.mean([cell_psnr(vae, cells) for cells in pages]))
