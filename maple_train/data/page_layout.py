"""Pages into the tokens, attention groups and targets of an objective. All of it is index arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maple_core.errors import UsageError
from maple_data.dataset import Page
from maple_data.vae import TILE
from maple_train.config import Objective
from maple_train.data.pixel_targets import PixelTargets, in_one_call, page_pixel_targets
from maple_train.data.planner import Span
from maple_train.data.sequences import Groups, Sequences

BUFFERS = 4
"""Learned tokens for each tile that has foreground."""


def hidden_count(cells: int, mask_ratio: float) -> int:
    """Leaves at least one cell of each kind. A lone cell is hidden, and predicted from the buffers."""
    return max(1, min(round(cells * mask_ratio), cells - 1))


def llm_tokens(cells: int, tiles: int, objective: Objective) -> int:
    if objective.kind != "masked":
        return cells
    return cells - hidden_count(cells, objective.mask_ratio) + BUFFERS * tiles


def split_page(item: int, tile_counts: NDArray[np.integer], objective: Objective, limit: int) -> list[Span]:
    """The page as runs of whole tiles, in raster order, of at most `limit` LLM tokens each."""
    spans: list[Span] = []
    cells = tiles = 0
    for tile, count in enumerate(tile_counts.ravel().tolist()):
        if not count:
            continue
        if spans and (tokens := llm_tokens(cells + count, tiles + 1, objective)) <= limit:
            spans[-1] = Span(item, spans[-1].start, tile + 1, tokens)
            cells, tiles = cells + count, tiles + 1
            continue
        cells, tiles = count, 1
        spans.append(Span(item, tile, tile + 1, llm_tokens(cells, tiles, objective)))
        if spans[-1].tokens > limit:
            raise UsageError(
                f"One tile of a page makes {spans[-1].tokens} tokens, but a sequence may hold only {limit}. "
                "Raise batch.tokens or model.context, or choose a model with a longer context."
            )
    return spans


def tile_of_cells(page: Page, cell: int) -> NDArray[np.int64]:
    """[L]: each cell's tile, numbered in raster order."""
    side = TILE // cell
    rows, columns = (page.pos_2d.astype(np.int64) // side).T
    return rows * (page.grid[1] // side) + columns


@dataclass(frozen=True)
class Segment:
    """The tiles of a page that make one sequence, and the source of its mask and noise."""

    page: Page
    span: Span
    random: np.random.Generator
    pixel_tiles: int | None = None
    """How many of its tiles the pixel loss scores; None for all."""
    hide: bool = True
    """False shows `masked` every cell, for analysis."""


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

    @property
    def counts(self) -> dict[str, int]:
        """The number of targets of each loss."""
        return {"diff": len(self.predicted), "pix": sum(len(page.scored) for page in self.pixel_targets)}


class _Rows(NamedTuple):
    """A table of tokens or of targets. `cell` indexes the batch's latents."""

    cell: NDArray[np.int64]
    group: NDArray[np.int64]
    slot: NDArray[np.int64]
    rank: NDArray[np.int64]
    xy: NDArray[np.float64]

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_] | slice) -> "_Rows":
        return _Rows(self.cell[rows], self.group[rows], self.slot[rows], self.rank[rows], self.xy[rows])

    def places(self) -> Places:
        return Places(*map(torch.from_numpy, (self.slot, self.rank, self.xy.astype(np.float32))))


def _join(tables: Sequence[_Rows]) -> _Rows:
    return _Rows(*map(np.concatenate, zip(*tables, strict=True)))


def pack_pages(
    segments: Sequence[Segment], objective: Objective, cell: int, whole_tiles: bool = False
) -> PageBatch:
    """One micro-batch. `whole_tiles` says that the VAE cannot decode a cell without its neighbours."""
    latents, tokens, targets, times, noises, pixel_targets = [], [], [], [], [], []
    cells_before = groups_before = 0
    for segment in segments:
        page, random, side = segment.page, segment.random, TILE // cell
        tile = tile_of_cells(page, cell)
        kept = np.flatnonzero((tile >= segment.span.start) & (tile < segment.span.stop))
        tile, position = tile[kept], page.pos_2d[kept].astype(np.int64)
        cells = _Rows(
            cell=cells_before + np.arange(len(kept)),
            group=groups_before + (tile if objective.kind == "masked" else np.zeros_like(tile)),
            slot=position[:, 0] % side * side + position[:, 1] % side,
            rank=page.pos_1d[kept].astype(np.int64),
            xy=(position[:, ::-1] + 0.5) * cell / page.size,
        )
        if objective.kind == "masked":
            hidden = random.permutation(len(kept)) < segment.hide * hidden_count(
                len(kept), objective.mask_ratio
            )
            tokens.append(_join([cells.take(~hidden), _buffers(cells, position // side, side, page.size)]))
        else:
            hidden = np.ones(len(kept), bool)
            tokens.append(_shifted(cells, side) if objective.kind == "next" else cells)
        latents.append(page.latents[kept])
        targets.append(cells.take(hidden))
        count, draws = int(hidden.sum()), objective.noise_draws
        # Each cell's draws are spread evenly over time, which steadies the loss.
        times.append((random.random((count, 1), np.float32) + np.arange(draws, dtype=np.float32) / draws) % 1)
        noises.append(random.standard_normal((count, draws, page.latents.shape[1]), np.float32))
        if segment.pixel_tiles != 0:
            chosen = np.isin(tile, random.permutation(np.unique(tile[hidden]))[: segment.pixel_tiles])
            decoded = np.flatnonzero(chosen if whole_tiles else chosen & hidden)
            pixel_targets.append(
                page_pixel_targets(page, cells.cell[decoded], position[decoded], hidden[decoded], cell)
            )
        cells_before, groups_before = cells_before + len(kept), int(cells.group.max()) + 1

    all_tokens, all_targets = _join(tokens), _join(targets)
    decoded_rows = _join([all_tokens, all_targets]) if objective.kind == "masked" else all_tokens
    return PageBatch(
        latents=torch.from_numpy(np.concatenate(latents, dtype=np.float32)),
        fed=torch.from_numpy(all_tokens.cell),
        tokens=all_tokens.places(),
        sequences=Sequences.of(len(rows.cell) for rows in tokens),
        predicted=torch.from_numpy(all_targets.cell),
        targets=all_targets.places(),
        encoder_groups=Groups.of(all_tokens.group),
        decoder_groups=Groups.of(decoded_rows.group),
        time=torch.from_numpy(np.concatenate(times)),
        noise=torch.from_numpy(np.concatenate(noises)),
        pixel_targets=tuple(pixel_targets) if whole_tiles else in_one_call(pixel_targets),
    )


def _buffers(cells: _Rows, tile_position: NDArray[np.int64], side: int, size: tuple[int, int]) -> _Rows:
    first = np.repeat(np.unique(cells.group, return_index=True)[1], BUFFERS)
    return cells.take(first)._replace(
        slot=side * side + np.arange(len(first)) % BUFFERS,
        rank=np.full(len(first), -1),
        xy=(tile_position[first, ::-1] + 0.5) * TILE / size,
    )


def _shifted(cells: _Rows, side: int) -> _Rows:
    """A start vector, then all cells but the last: token i is read to predict cell i."""
    start = cells.take(slice(1))._replace(slot=np.array([side**2]), rank=np.array([-1]), xy=np.zeros((1, 2)))
    return _join([start, cells.take(slice(-1))])
