"""The transformer stack that serves as both f_MAR and g_MAR."""

import torch
from torch import Tensor, nn

from maple_train.data.page_layout import BUFFERS
from maple_train.data.sequences import Groups, Sequences
from maple_train.model.attention import packed_attention
from maple_train.model.positions import sinusoid


class Block(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        # With keys that start as the queries, each token first attends to its neighbours, whose positions
        # resemble its own. Finding that from random weights takes thousands of steps.
        with torch.no_grad():
            nn.init.normal_(self.qkv.weight[:width], std=1.2 * width**-0.5)
            self.qkv.weight[width : 2 * width] = self.qkv.weight[:width]

    def forward(self, x: Tensor, sequences: Sequences) -> Tensor:
        query, key, value = self.qkv(self.norm(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
        x = x + self.out(packed_attention(query, key, value, sequences, self.causal).flatten(1))
        return x + self.mlp(x)


class MarStack(nn.Module):
    def __init__(self, width: int, heads: int, layers: int, tile_side: int, causal: bool) -> None:
        """`tile_side` is in cells. The rows of `slots` after the cells' are the buffer tokens."""
        super().__init__()
        self.slots = nn.Embedding(tile_side**2 + BUFFERS, width)
        self.blocks = nn.ModuleList(Block(width, heads, causal) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        with torch.no_grad():
            grid = torch.cartesian_prod(torch.arange(tile_side), torch.arange(tile_side))
            self.slots.weight[: tile_side**2] = 2**0.5 * sinusoid(grid, width // 2, 1.5, 0.1).flatten(1)

    def forward(self, x: Tensor, slot: Tensor, groups: Groups) -> Tensor:
        """[n, width] from `x` [n, width], with attention inside each group and none between them."""
        x = (x + self.slots(slot)).index_select(0, groups.order)
        for block in self.blocks:
            x = block(x, groups.sequences)
        return self.norm(x).index_select(0, groups.inverse)
