"""Putting together the model of one stage, with fresh weights for everything but the LLM."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from maple_data.vae import Vae
from maple_train.config import TrainConfig
from maple_train.model.adapters import add_adapters
from maple_train.model.maple import MapleModel
from maple_train.objectives.base import Objective, Setup
from maple_train.objectives.loading import module_name, objective_class


@dataclass(frozen=True)
class LatentSpace:
    """The VAE whose latents the objectives read."""

    vae_sha256: str
    cell: int
    channels: int


def assemble(
    llm: Any, config: TrainConfig, index: int, context: int, space: LatentSpace | None, vae: Vae | None = None
) -> MapleModel:
    """The model of stage `index`. Without `space` it has no objectives.

    It holds the modules of every stage's objective, so that each checkpoint carries them all.
    """
    objectives, active = {}, None
    if space is not None:
        own = config.page_stage(index)
        stages = {module_name(config, config.for_stage(i).objective.kind): i for i in config.page_stages}
        active = module_name(config, config.for_stage(own).objective.kind)
        stages[active] = own
        objectives = {
            name: make_objective(llm, config.for_stage(i), space, vae) for name, i in stages.items()
        }
    if config.model.lora:
        with _seeded(config.seed):
            add_adapters(llm, config.model.lora)
    return MapleModel(llm, objectives, active, context)


def make_objective(llm: Any, config: TrainConfig, space: LatentSpace, vae: Vae | None) -> Objective:
    widths = llm.get_input_embeddings().embedding_dim, llm.get_output_embeddings().in_features
    with _seeded(config.seed):
        return objective_class(config.objective.kind)(Setup(config, space.cell, space.channels, *widths, vae))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@torch.no_grad()
def embedding_size(llm: Any) -> float:
    """The root mean square of the token embeddings, as the model's own embedding layer gives them."""
    layer = llm.get_input_embeddings()
    ids = torch.arange(
        0, layer.num_embeddings, max(1, layer.num_embeddings // 4096), device=layer.weight.device
    )
    return float(layer(ids).double().square().mean().sqrt())
