"""The LLM and the objectives' modules as one module."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from maple_train.model.backbone import Backbone

if TYPE_CHECKING:
    from maple_train.objectives.base import Objective

Value = TypeVar("Value")


class MapleModel(nn.Module):
    """`llm` is the Hugging Face model, and `backbone` runs it on packed sequences."""

    def __init__(
        self, llm: Any, objectives: Mapping[str, Objective], active: str | None, context: int
    ) -> None:
        """`objectives` are named as in checkpoints. `context` is the longest sequence, in tokens."""
        super().__init__()
        self.llm, self.backbone = llm, Backbone(llm)
        self.objectives, self._active, self.context = dict(objectives), active, context
        for name, objective in objectives.items():
            self.add_module(name, objective)
        # Dropout stays off, as is usual in pretraining. It would also tie the losses to the number of ranks.
        self.eval()

    @property
    def objective(self) -> Objective | None:
        """The page objective of the current stage."""
        return self.objectives[self._active] if self._active else None

    def forward(self, task: Callable[..., Value], *arguments: Any) -> Value:
        """`task(self, *arguments)`. DDP and FSDP act on a module's call, so all work passes through here."""
        return task(self, *arguments)
