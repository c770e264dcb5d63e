"""`masked`, the default: hide most of a page's cells, and predict them from the others."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maple_data.vae import TILE
from maple_train.data.pages import Segment
from maple_train.model.mar import BUFFERS
from maple_train.objectives.diffusion import DiffusionObjective
from maple_train.objectives.layout import CellTable, PageBatch, join


class Masked(DiffusionObjective):
    """f_MAR and g_MAR attend within a tile, so the LLM is the only link between tiles."""

    causal = False

    def count_hidden(self, cells: int) -> int:
        """At least one cell is hidden and one visible. A lone cell is hidden."""
        return max(1, min(round(cells * self.options.mask_ratio), cells - 1))

    def count_tokens(self, cells: int, tiles: int) -> int:
        return cells - self.count_hidden(cells) + BUFFERS * tiles

    def choose_targets(self, segment: Segment) -> NDArray[np.bool_]:
        return segment.random.permutation(len(segment.cells)) < self.count_hidden(len(segment.cells))

    def choose_tokens(self, cells: CellTable, is_target: NDArray[np.bool_], segment: Segment) -> CellTable:
        """The visible cells in raster order, then the buffer tokens of each tile."""
        side, page = TILE // self.setup.cell, segment.page
        first = np.repeat(np.unique(cells.tile, return_index=True)[1], BUFFERS)
        buffers = cells.take(first)._replace(
            slot=side * side + np.arange(len(first)) % BUFFERS,
            rank=np.full(len(first), -1),
            xy=(page.pos_2d[segment.cells[first], ::-1] // side + 0.5) * TILE / page.size,
        )
        return join([cells.take(~is_target), buffers])

    def decode(self, u_hat: Tensor, batch: PageBatch) -> Tensor:
        """g_MAR reads û, and a mask vector at each hidden cell."""
        queries = torch.cat([u_hat, self.mask_vector.expand(len(batch.predicted), -1)])
        slots = torch.cat([batch.tokens.slot, batch.targets.slot])
        return self.g_mar(queries, slots, batch.decoder_groups)[len(u_hat) :]

    def targets_per_token(self) -> float:
        return min(self.options.mask_ratio / (1 - self.options.mask_ratio), 256 / BUFFERS)
