"""`next`: predict each cell from the cells before it, in raster order."""

import numpy as np
from numpy.typing import NDArray

from maple_data.vae import TILE
from maple_train.data.pages import Segment
from maple_train.objectives.diffusion import DiffusionObjective
from maple_train.objectives.layout import CellTable, join


class NextCell(DiffusionObjective):
    weights_name = "causal"

    def choose_tokens(self, cells: CellTable, is_target: NDArray[np.bool_], segment: Segment) -> CellTable:
        """A start vector, then all cells but the last, so that token i is read to predict cell i."""
        if not is_target.any():  # `embed_cells` asks for every cell.
            return cells
        slot = np.array([(TILE // self.setup.cell) ** 2])
        start = cells.take(slice(1))._replace(slot=slot, rank=np.array([-1]), xy=np.zeros((1, 2)))
        return join([start, cells.take(slice(-1))])
