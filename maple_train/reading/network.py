"""The reader's layers: convolutions along each line, then a match of each unit against the vocabulary."""

import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maple_train.reading.frames import GAP, HEIGHT, WIDTH
from maple_train.reading.labels import CHARACTER_CLASSES, SPACE_MARKS

BLANK, START, INSIDE = range(3)
"""What a frame can be: between units, a unit's first frame, or a later one."""

_DILATIONS = (1, 2, GAP)
_KEY_WIDTH = 256
_ZONES = 4
"""A unit's features are averaged over this many zones from left to right, which keeps its letters' order."""
_SPELLING_FEATURES = 4096
_SPELLED_CHARACTERS = 14


class LineBlock(nn.Module):
    """A residual convolution over three frames."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm, self.mix, self.out = (
            nn.LayerNorm(width),
            nn.Linear(3 * width, width),
            nn.Linear(width, width),
        )

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        return x + self.out(F.gelu(self.mix(_with_neighbours(self.norm(x) * real, self.dilation))))


def _with_neighbours(x: Tensor, distance: int) -> Tensor:
    padded = F.pad(x, (0, 0, distance, distance))
    return torch.cat([padded[: len(x)], x, padded[2 * distance :]], dim=1)


class LineReader(nn.Module):
    """Class `vocabulary`, the one after the last token, stands for ink that is not text."""

    embedding_keys: Tensor
    spellings: Tensor

    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.not_text = vocabulary
        self.embed = nn.Linear(3 * HEIGHT * WIDTH, width)
        self.blocks = nn.ModuleList(LineBlock(width, _DILATIONS[i % len(_DILATIONS)]) for i in range(layers))
        self.norm = nn.LayerNorm(width)
        self.state, self.character = nn.Linear(width, 3), nn.Linear(width, CHARACTER_CLASSES)
        self.length = nn.Linear(1, 4 * width)
        self.hidden, self.query = nn.Linear(_ZONES * width, 4 * width), nn.Linear(4 * width, _KEY_WIDTH)
        self.spelling = nn.EmbeddingBag(_SPELLING_FEATURES, _KEY_WIDTH, mode="sum", padding_idx=0)
        nn.init.normal_(self.spelling.weight, std=0.02)
        self.register_buffer("embedding_keys", torch.zeros(vocabulary + 1, _KEY_WIDTH))
        self.register_buffer("spellings", torch.zeros(vocabulary + 1, 2 * _SPELLED_CHARACTERS + 2).short())

    @torch.no_grad()
    def learn_vocabulary(self, embeddings: Tensor, tokenizer: Any) -> None:
        """Freeze each token's key: its embedding's main directions, whitened, and the way it is spelled."""
        centred = embeddings.float() - embeddings.float().mean(dim=0)
        variances, directions = torch.linalg.eigh((centred.T @ centred).double())
        whitened = centred @ (directions / variances.clamp(min=1e-6 * variances[-1]).sqrt()).float()
        keys = F.normalize(whitened[:, -_KEY_WIDTH:], dim=1)
        self.embedding_keys[:-1, : keys.shape[1]] = keys
        tokens = tokenizer.convert_ids_to_tokens(list(range(min(len(tokenizer), self.not_text))))
        # Embeddings beyond the tokenizer's last token are padding, and share one spelling.
        tokens += ["\0unused"] * (self.not_text - len(tokens)) + ["\0not text"]
        self.spellings.copy_(torch.tensor([_spell(token or "", self.spellings.shape[1]) for token in tokens]))

    def forward(self, pixels: Tensor, real: Tensor) -> Tensor:
        """Features [F, width] of the frames `pixels` [F, HEIGHT x WIDTH]; `real` [F] is false in the gaps."""
        x = self.embed(_with_neighbours(3 * pixels, 1))
        for block in self.blocks:
            x = block(x, real[:, None])
        return self.norm(x)

    def queries(self, features: Tensor, unit: Tensor, units: int) -> Tensor:
        """[units, key width]. `unit` [F] says which unit each frame belongs to, or -1."""
        frames = torch.nonzero(unit >= 0)[:, 0]
        unit, place = unit[frames], frames.float()
        first = place.new_zeros(units).scatter_reduce(0, unit, place, "amin", include_self=False)
        last = place.new_zeros(units).scatter_reduce(0, unit, place, "amax", include_self=False)
        length = last - first + 1
        along = ((place - first[unit] + 0.5) / length[unit] * _ZONES)[:, None]
        weights = torch.exp(-2 * (along - 0.5 - torch.arange(_ZONES, device=unit.device)).square()) + 1e-6
        weights = weights / weights.new_zeros(units, _ZONES).index_add(0, unit, weights)[unit]
        zoned = (weights[..., None] * features.index_select(0, frames)[:, None]).flatten(1)
        pooled = zoned.new_zeros(units, zoned.shape[1]).index_add(0, unit, zoned)
        return self.query(F.gelu(self.hidden(pooled) + self.length(length.log()[:, None])))

    def keys(self, tokens: Tensor | slice = slice(None)) -> Tensor:
        """A unit's logit for a token is its query times that token's key."""
        return self.embedding_keys[tokens] + self.spelling(self.spellings[tokens].long())

    def find_units(self, features: Tensor, real: Tensor) -> Tensor:
        """[F]: each frame's unit, or -1. A frame is merged with its left neighbour unless it starts one."""
        states = self.state(features).float().softmax(dim=1) * real[:, None]
        before, start, after = _with_neighbours(states[:, START, None], 1).unbind(1)
        # A token's first frame is known only roughly, so its probability is spread over neighbours.
        starts = (start > before) & (start >= after) & (before + start + after > 0.5)
        inked = real & (states[:, BLANK] < 0.5)
        lines = torch.cumsum(~real, 0)
        latest = torch.cummax(torch.where(starts, lines, -1), 0).values
        starts |= inked & (latest != lines) & ~F.pad(inked, (1, -1))
        starts[0] |= ~starts.any()
        return torch.where(starts | inked, torch.cumsum(starts, 0) - 1, -1)


def _spell(token: str, size: int) -> list[int]:
    """Hashed features of a token's letters, which let the reader name tokens that it was never shown."""
    letters = token.lstrip(SPACE_MARKS)[:_SPELLED_CHARACTERS]
    features = [f"space {token[:1] in SPACE_MARKS}", f"length {len(letters)}"]
    for place, letter in enumerate(letters):
        features += [
            f"{letter} in {int((place + 0.5) / len(letters) * _ZONES)}",
            letters[place : place + 2] + "$",
        ]
    hashed = [1 + zlib.crc32(each.encode(errors="replace")) % (_SPELLING_FEATURES - 1) for each in features]
    return hashed + [0] * (size - len(hashed))
