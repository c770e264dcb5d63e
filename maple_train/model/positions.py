"""Sinusoidal encodings of a cell's rank and of its place on the page."""

import math

import torch
from torch import Tensor


def sinusoid(values: Tensor, width: int, fastest: float, slowest: float) -> Tensor:
    """[..., width]: sines and cosines of `values` [...], at rates from `fastest` to `slowest` radians."""
    steps = torch.linspace(math.log(fastest), math.log(slowest), (width + 1) // 2, device=values.device)
    angles = values.float()[..., None] * steps.exp()
    return torch.cat([angles.sin(), angles.cos()], dim=-1)[..., :width]


def pe_1d(rank: Tensor, width: int) -> Tensor:
    """PE1D(t) as [n, width]; zero where `rank` [n] is -1."""
    return sinusoid(rank, width, 1, 1e-4) * (rank >= 0)[:, None]


def pe_2d(xy: Tensor, width: int) -> Tensor:
    """PE2D(x/W, y/H) as [n, width]. The fastest wave tells neighbouring cells apart on a page of 80."""
    return sinusoid(xy, (width + 1) // 2, 100, 1).flatten(1)[:, :width]
