"""The batch of the diffusion objectives: tokens, attention groups and targets, as indices into the cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maple_data.vae import TILE
from maple_train.data.pages import Segment
from maple_train.data.sequences import Groups, Sequences
from maple_train.objectives.pixel_loss import PixelTargets


@dataclass(frozen=True)
class Places:
    """Where tokens lie on their pages."""

    slot: Tensor
    """[n]: the place within the tile. Buffers and the start vector have slots after the cells'."""
    rank: Tensor
    """[n]: t, the cell's rank on its page before masking; -1 for a token that is no cell."""
    xy: Tensor
    """[n, 2]: the centre over the unpadded page, (x/W, y/H)."""


@dataclass(frozen=True)
class PageBatch:
    """N cells, which make T tokens for the LLM and M targets."""

    latents: Tensor
    """float32 [N, D], as stored."""
    fed: Tensor
    """[T], into `latents`: the cell that each token carries, unless its rank is -1."""
    tokens: Places
    sequences: Sequences
    """The LLM's sequences, one a segment."""
    predicted: Tensor
    """[M], into `latents`."""
    targets: Places
    encoder_groups: Groups
    """Over the T tokens."""
    decoder_groups: Groups
    """Over the T tokens, followed for `masked` by the M mask vectors."""
    time: Tensor
    """[M, draws], in (0, 1)."""
    noise: Tensor
    """[M, draws, D]."""
    pixel_targets: tuple[PixelTargets, ...]


class CellTable(NamedTuple):
    """A row for each token or target. `cell` indexes the batch's latents; see `Places` for the others."""

    cell: NDArray[np.int64]
    tile: NDArray[np.int64]
    slot: NDArray[np.int64]
    rank: NDArray[np.int64]
    xy: NDArray[np.float64]

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_] | slice) -> "CellTable":
        return CellTable(self.cell[rows], self.tile[rows], self.slot[rows], self.rank[rows], self.xy[rows])

    def places(self) -> Places:
        return Places(*map(torch.from_numpy, (self.slot, self.rank, self.xy.astype(np.float32))))


def join(tables: Sequence[CellTable]) -> CellTable:
    return CellTable(*map(np.concatenate, zip(*tables, strict=True)))


def cell_table(segment: Segment, cell: int, offset: int) -> CellTable:
    """All the cells of a segment that follows `offset` other cells in its batch."""
    side, position = TILE // cell, segment.page.pos_2d[segment.cells].astype(np.int64)
    return CellTable(
        cell=offset + np.arange(len(position)),
        tile=segment.tiles,
        slot=position[:, 0] % side * side + position[:, 1] % side,
        rank=segment.cells,
        xy=(position[:, ::-1] + 0.5) * cell / segment.page.size,
    )


class Arrangement(NamedTuple):
    """One segment's part of a batch."""

    segment: Segment
    tokens: CellTable
    targets: CellTable
    time: NDArray[np.float32]
    noise: NDArray[np.float32]


def pack(parts: Sequence[Arrangement], causal: bool, pixel_targets: tuple[PixelTargets, ...]) -> PageBatch:
    """The MAR stacks attend over a whole segment if `causal`, and otherwise within each tile."""
    segments, token_tables, target_tables, times, noises = zip(*parts, strict=True)
    tokens, targets = join(token_tables), join(target_tables)
    segment_of_cell = np.repeat(np.arange(len(segments)), [len(segment.cells) for segment in segments])

    def groups(table: CellTable) -> Groups:
        segment = segment_of_cell[table.cell]
        return Groups.of(segment if causal else segment * (table.tile.max() + 1) + table.tile)

    return PageBatch(
        latents=torch.from_numpy(
            np.concatenate([s.page.latents[s.cells] for s in segments], dtype=np.float32)
        ),
        fed=torch.from_numpy(tokens.cell),
        tokens=tokens.places(),
        sequences=Sequences.of(len(table.cell) for table in token_tables),
        predicted=torch.from_numpy(targets.cell),
        targets=targets.places(),
        encoder_groups=groups(tokens),
        decoder_groups=groups(tokens if causal else join([tokens, targets])),
        time=torch.from_numpy(np.concatenate(times)),
        noise=torch.from_numpy(np.concatenate(noises)),
        pixel_targets=pixel_targets,
    )
