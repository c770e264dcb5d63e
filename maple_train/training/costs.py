"""What a model costs: floating-point operations for MFU, and memory and disk for the plan."""

import time
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from maple_train.config import Stage, TrainConfig
from maple_train.data.feed import pixel_tiles_per_step
from maple_train.data.page_layout import BUFFERS, PageBatch
from maple_train.data.text import TextBatch
from maple_train.model.backbone import llm_blocks
from maple_train.model.cross_entropy import CHUNK_LOGITS
from maple_train.model.maple import MapleModel, is_adapter
from maple_train.training.world import World

_OVERHEAD = {"cpu": 0.7e9, "cuda": 0.8e9}
_ALLOCATOR_SLACK = 1.1
_PAGE_VAE_BYTES_A_CELL = 4e4
_DIFFUSERS_BYTES_A_TILE = 1.5e9


def _count(*modules: nn.Module) -> int:
    return sum(
        p.numel() for module in modules for name, p in module.named_parameters() if not is_adapter(f".{name}")
    )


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
    visual: int = 0
    encoder: int = 0
    decoder: int = 0
    head: int = 0

    @classmethod
    def of(cls, model: MapleModel) -> Self:
        blocks, output = llm_blocks(model.llm), model.llm.get_output_embeddings()
        visual = {}
        if model.has_visual:
            parts = model.visual
            visual = {
                "visual": _count(parts),
                "encoder": _count(parts.embed, parts.f_mar.blocks, parts.w_in, parts.w_out),
                "decoder": _count(parts.g_mar.blocks),
                "head": _count(parts.head),
            }
        return cls(
            llm=_count(model.llm),
            adapters=sum(p.numel() for name, p in model.llm.named_parameters() if is_adapter(name)),
            blocks=_count(*blocks),
            output_layer=_count(output),
            layers=len(blocks),
            width=output.in_features,
            mlp_width=getattr(model.llm.config.get_text_config(), "intermediate_size", 0)
            or 4 * output.in_features,
            **visual,
        )

    @property
    def trainable_llm(self) -> int:
        return self.adapters or self.llm

    def trained(self, stage: Stage) -> int:
        return stage.trains_llm * self.trainable_llm + ("image" in stage.shares) * self.visual

    def flops(self, batch: PageBatch | TextBatch, stage: Stage, use_llm: bool) -> float:
        """Of the forward and backward pass, not counting recomputation, the VAE or the MAR's attention."""
        lengths = batch.sequences.lengths
        tokens = sum(lengths)
        # A weight costs 2 forward, 2 for its input's gradient and, if it is trained, 2 for its own.
        rate = 6 if stage.trains_llm and not self.adapters else 4
        attention = 6 * self.layers * self.width * sum(length**2 for length in lengths)
        llm = (rate * self.blocks + 6 * self.adapters) * tokens + attention
        if isinstance(batch, TextBatch):
            return llm + rate * self.output_layer * len(batch.labels)
        decoded, denoised = len(batch.decoder_groups.order), batch.time.numel()
        return use_llm * llm + 6 * (self.encoder * tokens + self.decoder * decoded + self.head * denoised)


def stage_memory(
    sizes: Sizes, config: TrainConfig, index: int, context: int, whole_tiles: bool, world: World
) -> float:
    """An estimate of the most bytes that one process holds on its device during stage `index`."""
    stage, half = config.stages[index], world.dtype != torch.float32
    number = 2 if half else 4
    frozen_llm = not holds_fp32_llm(config, index)
    state: float = (
        sizes.llm * (number if frozen_llm else 4)
        + 4 * (sizes.adapters + sizes.visual)
        + 12 * sizes.trained(stage)
    )
    if world.size > 1 and config.runtime.parallel == "fsdp":
        # Beside its shards, a rank gathers the layers outside the blocks and two blocks, with gradients.
        state = state / world.size + 8 * (
            sizes.llm - sizes.blocks + 2 * sizes.blocks / sizes.layers + sizes.head
        )
    elif world.size > 1:
        state += 4 * sizes.trained(stage)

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
    image = _visual_memory(config, tokens, number, whole_tiles) if "image" in stage.shares else 0
    return _OVERHEAD[world.device.type] + _ALLOCATOR_SLACK * (
        state + activations + max(image, stage.trains_llm * text)
    )


def holds_fp32_llm(config: TrainConfig, index: int) -> bool:
    """Until a stage trains them, the LLM's own matrices are kept in the precision of the arithmetic."""
    return not config.model.lora and any(stage.trains_llm for stage in config.stages[: index + 1])


def _visual_memory(config: TrainConfig, tokens: float, number: int, whole_tiles: bool) -> float:
    mar, objective = config.model.mar, config.objective
    masked = objective.kind == "masked"
    targets = (
        tokens * min(objective.mask_ratio / (1 - objective.mask_ratio), 256 / BUFFERS) if masked else tokens
    )
    passes = tokens * mar.encoder_layers + (tokens + masked * targets) * mar.decoder_layers
    per_layer, per_head_layer = (8 + 14 * number) * mar.width, (8 + 8 * number) * mar.head_width
    if config.runtime.activation_checkpointing:
        per_layer, per_head_layer = 4 * mar.width, 4 * mar.head_width + per_head_layer // mar.head_layers
    head = (
        targets
        * objective.noise_draws
        * (per_head_layer * mar.head_layers + (8 + 8 * number) * mar.head_width)
    )
    tiles = pixel_tiles_per_step(config, whole_tiles)
    if whole_tiles:
        pixels = _DIFFUSERS_BYTES_A_TILE * min(tiles or 0, 1 + (tiles or 0) * tokens / config.batch.tokens)
    else:
        pixels = _PAGE_VAE_BYTES_A_CELL * (targets if tiles is None else min(targets, 256 * tiles))
    return passes * per_layer + head + pixels


def matmul_rate(world: World) -> float:
    """The device's FLOP/s on a large matrix product in the run's precision: the yardstick for MFU."""
    side, repeats = (8192, 5) if world.device.type == "cuda" else (384, 20)
    generator = torch.Generator(world.device).manual_seed(0)
    matrix = torch.randn(side, side, device=world.device, dtype=world.dtype, generator=generator)
    times: list[float] = []
    while len(times) < repeats and sum(times[1:]) < 0.2:
        start = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)
