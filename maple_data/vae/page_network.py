"""The page VAE's layers: two light encoders and one heavy decoder, all on single cells.

A build encodes millions of pages and decodes few, so nearly all the weights are in the decoder.
Pixels here are ink: 0 for white and 1 for black, in each of the RGB channels.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from maple_data.vae.cells import AREA, CELL
from maple_data.vae.page_config import Shape


class CellEncoder(nn.Module):
    """A ReLU MLP beside a linear map. ReLU is the cheapest activation, and rounds nothing."""

    def __init__(self, inputs: int, widths: tuple[int, ...], channels: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise((inputs, *widths)))
        self.out = nn.Linear(widths[-1], channels)
        self.linear = nn.Linear(inputs, channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = x
        for layer in self.hidden:
            h = layer(h).relu_()
        latents: Tensor = self.out(h) + self.linear(x)
        return latents


class SwiGluBlock(nn.Module):
    """A residual SwiGLU layer."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.up = nn.Linear(width, 2 * hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, h: Tensor) -> Tensor:
        gate, value = self.up(self.norm(h)).chunk(2, dim=-1)
        update: Tensor = self.down(functional.silu(gate) * value)
        return h + update


class CellDecoder(nn.Module):
    """Predicts a paper colour, a pen colour, a stencil (the mask that blends them) and a low-rank residual.

    Most cells have two colours. With a stencil, glyph shapes are learnt once for all pairs of colours.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.decoder_width
        self.embed = nn.Linear(shape.channels, width)
        self.blocks = nn.Sequential(
            *(SwiGluBlock(width, shape.decoder_hidden) for _ in range(shape.decoder_blocks))
        )
        self.stencil = nn.Linear(width, AREA)
        self.palette = nn.Linear(width, 6)
        self.to_detail = nn.Linear(width, shape.detail_rank, bias=False)
        self.detail = nn.Linear(shape.detail_rank, 3 * AREA, bias=False)

    def forward(self, latents: Tensor) -> Tensor:
        """[N, D] -> ink [N, 3, AREA], not yet clamped to [0, 1]."""
        h = self.blocks(self.embed(latents))
        # The constants start training at faint black on white, and keep each output's steps small.
        cover = 0.2 + 0.25 * self.stencil(h).float()[:, None]
        # Saturating gives flat paper and solid strokes; the leak keeps a gradient there.
        stencil = 0.97 * cover.clamp(0, 1) + 0.03 * cover
        paper, pen = (0.1 * self.palette(h).float()[..., None]).chunk(2, dim=1)
        detail = self.detail(0.1 * self.to_detail(h)).unflatten(1, (3, AREA))
        ink: Tensor = paper + (1 + pen) * stencil + detail
        return ink


class PageNetwork(nn.Module):
    """Grey cells take the grey encoder alone. For others the colour encoder adds a correction."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.grey = CellEncoder(AREA, shape.grey_widths, shape.channels)
        self.colour = CellEncoder(AREA + AREA // 2, shape.colour_widths, shape.channels)
        self.decoder = CellDecoder(shape)

    def encode_grey(self, ink: Tensor) -> Tensor:
        """[N, AREA] -> [N, D]."""
        latents: Tensor = self.grey(ink)
        return latents

    def encode_colour(self, ink: Tensor) -> Tensor:
        """[N, 3, AREA] -> [N, D]. As in JPEG, chroma is read at half the resolution."""
        red, green, blue = ink.unbind(1)
        luma = (red + blue + 2 * green) / 4
        chroma = torch.stack((red - green, blue - green), 1).unflatten(2, (CELL // 2, 2, CELL))
        rows = chroma[:, :, :, 0] + chroma[:, :, :, 1]
        pooled = (rows[..., 0::2] + rows[..., 1::2]).flatten(1) / 2
        latents: Tensor = self.grey(luma) + self.colour(torch.cat((luma, pooled), 1))
        return latents
