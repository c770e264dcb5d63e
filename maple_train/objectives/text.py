"""Next-token prediction, for text and SFT steps. It offers the loop the same methods as a page objective."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from maple_train.data.sequences import Sequences
from maple_train.data.text import Passage
from maple_train.model.maple import MapleModel


@dataclass(frozen=True)
class TextBatch:
    ids: Tensor
    """[T]."""
    sequences: Sequences
    scored: Tensor
    """[S], into `ids`: the tokens whose successor is a target."""
    labels: Tensor
    """[S]: those successors."""


@dataclass(frozen=True)
class NextToken:
    flops_per_target: float = 0
    """The cost of the LLM's output layer."""
    uses_llm: ClassVar[bool] = True
    loss_weights: ClassVar[dict[str, float]] = {"ce": 1.0}

    def lay_out(self, passages: Sequence[Passage]) -> TextBatch:
        scored = np.flatnonzero(np.concatenate([passage.is_target for passage in passages]))
        return TextBatch(
            ids=torch.from_numpy(np.concatenate([passage.ids[:-1] for passage in passages])),
            sequences=Sequences.of(len(passage.is_target) for passage in passages),
            scored=torch.from_numpy(scored),
            labels=torch.from_numpy(np.concatenate([passage.ids[1:] for passage in passages])[scored]),
        )

    def count_targets(self, batch: TextBatch) -> dict[str, int]:
        return {"ce": len(batch.labels)}

    def losses(self, model: MapleModel, batch: TextBatch) -> dict[str, Tensor]:
        """L_CE, summed over the scored tokens."""
        return {"ce": model.backbone.cross_entropy(batch.ids, batch.sequences, batch.scored, batch.labels)}

    def flops(self, batch: TextBatch, tokens: int) -> float:
        return self.flops_per_target * len(batch.labels)
