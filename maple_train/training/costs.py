"""What a model costs: floating-point operations for MFU, and memory and disk for the plan."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from maple_train.config import Stage, TrainConfig
from maple_train.model.adapters import is_adapter
from maple_train.model.backbone import llm_blocks
from maple_train.model.cross_entropy import CHUNK_LOGITS
from maple_train.model.maple import MapleModel
from maple_train.objectives.base import Objective
from maple_train.training.world import World

_OVERHEAD = {"cpu": 0.7e9, "cuda": 0.8e9}
_ALLOCATOR_SLACK = 1.1


def _count(*modules: nn.Module) -> int:
    named = (pair for module in modules for pair in module.named_parameters())
    return sum(parameter.numel() for name, parameter in named if not is_adapter(f".{name}"))


@dataclass(frozen=True)
class Sizes:
    """Counts of parameters, and the LLM's dimensions."""

    llm: int
    adapters: int
    blocks: int
    output_layer: int
    layers: int
    width: int
    mlp_width: int
    visual: int
    """Of all the objectives together."""

    @classmethod
    def of(cls, model: MapleModel) -> Self:
        blocks, output = llm_blocks(model.llm), model.llm.get_output_embeddings()
        return cls(
            llm=_count(model.llm),
            adapters=sum(p.numel() for name, p in model.llm.named_parameters() if is_adapter(name)),
            blocks=_count(*blocks),
            output_layer=_count(output),
            layers=len(blocks),
            width=output.in_features,
            mlp_width=getattr(model.llm.config.get_text_config(), "intermediate_size", 0)
            or 4 * output.in_features,
            visual=_count(*model.objectives.values()),
        )

    @property
    def trainable_llm(self) -> int:
        return self.adapters or self.llm

    def trained(self, stage: Stage, objective: Objective | None) -> int:
        visual = objective.parameters() if objective and "image" in stage.shares else ()
        return stage.trains_llm * self.trainable_llm + sum(p.numel() for p in visual if p.requires_grad)

    def flops_per_weight(self, stage: Stage) -> int:
        """An LLM weight costs 2 forward, 2 for its input's gradient and, if it is trained, 2 for its own."""
        return 6 if stage.trains_llm and not self.adapters else 4

    def llm_flops(self, lengths: Sequence[int], stage: Stage) -> float:
        """Of the forward and backward pass through the LLM's blocks, not counting recomputation."""
        attention = 6 * self.layers * self.width * sum(length**2 for length in lengths)
        return (self.flops_per_weight(stage) * self.blocks + 6 * self.adapters) * sum(lengths) + attention


def stage_memory(
    sizes: Sizes, config: TrainConfig, index: int, context: int, objective: Objective | None, world: World
) -> float:
    """An estimate of the most bytes that one process holds on its device during stage `index`."""
    stage, half = config.stages[index], world.dtype != torch.float32
    value_bytes = 2 if half else 4
    frozen_llm = not holds_fp32_llm(config, index)
    state: float = (
        sizes.llm * (value_bytes if frozen_llm else 4)
        + 4 * (sizes.adapters + sizes.visual)
        + 12 * sizes.trained(stage, objective)
    )
    if world.size > 1 and config.runtime.parallel == "fsdp":
        # Beside its shards, a rank gathers the layers outside the blocks and two blocks, with gradients.
        state = state / world.size + 8 * (sizes.llm - sizes.blocks + 2 * sizes.blocks / sizes.layers)
    elif world.size > 1:
        state += 4 * sizes.trained(stage, objective)

    tokens = max(min(config.batch.micro_tokens, config.batch.tokens / world.size), context)
    # What autograd keeps of a token in a layer: the MLP's four wide tensors, and the norms', which stay fp32.
    layer = (8 * sizes.mlp_width + 36 * sizes.width) if half else (16 * sizes.mlp_width + 40 * sizes.width)
    layer += bool(sizes.adapters) * half * (2 * sizes.mlp_width + 8 * sizes.width)
    recompute = config.runtime.activation_checkpointing
    activations = tokens * (
        4 * sizes.width * sizes.layers + 2 * layer if recompute else (sizes.layers + 1) * layer
    )
    if half and not frozen_llm and not recompute:
        activations += 2 * sizes.blocks  # Each weight's half-precision copy waits for the backward pass.
    logits = min(CHUNK_LOGITS[world.device.type], tokens * sizes.output_layer / sizes.width)
    text = 12 * logits + (0 if frozen_llm else 8) * sizes.output_layer
    image = objective.activation_bytes(tokens, value_bytes) if objective and "image" in stage.shares else 0
    return _OVERHEAD[world.device.type] + _ALLOCATOR_SLACK * (
        state + activations + max(image, stage.trains_llm * text)
    )


def holds_fp32_llm(config: TrainConfig, index: int) -> bool:
    """Until a stage trains them, the LLM's own matrices are kept in the precision of the arithmetic."""
    return not config.model.lora and any(stage.trains_llm for stage in config.stages[: index + 1])


def matmul_rate(world: World) -> float:
    """The device's FLOP/s on a large matrix product in the run's precision, as the peak for MFU."""
    side, repeats = (8192, 5) if world.device.type == "cuda" else (384, 20)
    generator = torch.Generator(world.device).manual_seed(0)
    matrix = torch.randn(side, side, device=world.device, dtype=world.dtype, generator=generator)
    times: list[float] = []
    while len(times) < repeats and sum(times[1:]) < 0.2:
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)
