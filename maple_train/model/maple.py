"""The LLM and the visual modules as one module, and how it is put together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from maple_core.errors import UsageError
from maple_train.config import Lora, Objective, TrainConfig
from maple_train.model.backbone import Backbone
from maple_train.model.visual import LatentSpace, VisualModules

Result = TypeVar("Result")


class MapleModel(nn.Module):
    def __init__(self, llm: Any, visual: VisualModules | None, objective: Objective, context: int) -> None:
        """`context` is the longest sequence, in tokens, that the model is given."""
        super().__init__()
        self.llm, self.backbone = llm, Backbone(llm)
        self.objective, self.context = objective, context
        self.has_visual = visual is not None
        if visual is not None:
            self.visual = visual
        # Dropout stays off, as is usual in pretraining. It would also tie the losses to the number of ranks.
        self.eval()

    def forward(self, task: Callable[..., Result], *arguments: Any) -> Result:
        """`task(self, *arguments)`. DDP and FSDP act on a module's call, so all work passes through here."""
        return task(self, *arguments)


def assemble(llm: Any, config: TrainConfig, space: LatentSpace | None, context: int) -> MapleModel:
    """`llm` with fresh adapters if the config asks for them, and fresh visual modules if `space` is given."""
    visual = None
    with torch.random.fork_rng(devices=[]):
        if space is not None:
            torch.default_generator.manual_seed(config.seed)
            widths = llm.get_input_embeddings().embedding_dim, llm.get_output_embeddings().in_features
            visual = VisualModules(config.model.mar, space, config.objective.kind != "masked", *widths)
        if config.model.lora:
            torch.default_generator.manual_seed(config.seed)
            _add_adapters(llm, config.model.lora)
    return MapleModel(llm, visual, config.objective, context)


def is_adapter(parameter_name: str) -> bool:
    return ".lora_" in parameter_name


def _add_adapters(llm: Any, lora: Lora) -> None:
    import peft
    from transformers.pytorch_utils import Conv1D

    settings = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.targets) if lora.targets else "all-linear",
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in llm.modules()),
    )
    # Merging into a head that is tied to the embeddings would change those too.
    embeddings = llm.get_input_embeddings().weight
    names = [
        name
        for name, layer in llm.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer.weight is not embeddings
    ]
    for target in lora.targets or ():
        if not any(name == target or name.endswith(f".{target}") for name in names):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UsageError(
                f"model.lora.targets: no layer is named {target}, among the linear ones with weights of "
                f"their own. Choose from: {choices}."
            )
    peft.get_peft_model(llm, settings)  # It changes `llm` in place; its wrapper is not needed.


def merge_adapters(llm: Any) -> None:
    """Fold the adapters into their layers, leaving a plain model."""
    from peft.tuners.lora import LoraLayer

    for name, layer in list(llm.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            llm.set_submodule(name, layer.get_base_layer())
    vars(llm).pop("peft_config", None)


@torch.no_grad()
def embedding_size(llm: Any) -> float:
    """The root mean square of the token embeddings, as the model's own embedding layer gives them."""
    layer = llm.get_input_embeddings()
    ids = torch.arange(
        0, layer.num_embeddings, max(1, layer.num_embeddings // 4096), device=layer.weight.device
    )
    return float(layer(ids).double().square().mean().sqrt())
