"""Putting together the model of one stage, with fresh weights for everything but the LLM."""

import contextlib
import dataclasses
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


def make_setup(
    llm: Any, tokenizer: Any, config: TrainConfig, context: int, space: LatentSpace, vae: Vae | None = None
) -> Setup:
    embeddings, hidden = llm.get_input_embeddings(), llm.get_output_embeddings().in_features
    sizes = space.cell, space.channels, embeddings.embedding_dim, hidden, embeddings.num_embeddings
    return Setup(config, *sizes, context, tokenizer, vae)


def assemble(llm: Any, config: TrainConfig, index: int, context: int, setup: Setup | None) -> MapleModel:
    """The model of stage `index`. Without `setup` it has no objectives.

    It holds the modules of every stage's objective, so that each checkpoint carries them all.
    """
    objectives, active = {}, None
    if setup is not None:
        own = config.page_stage(index)
        stages = {module_name(config, config.for_stage(i).objective.kind): i for i in config.page_stages}
        active = module_name(config, config.for_stage(own).objective.kind)
        stages[active] = own
        objectives = {name: make_objective(setup, i) for name, i in stages.items()}
    if config.model.lora:
        with _seeded(config.seed):
            add_adapters(llm, config.model.lora)
    return MapleModel(llm, objectives, active, context)


def make_objective(setup: Setup, index: int) -> Objective:
    config = setup.config.for_stage(index)
    with _seeded(config.seed):
        return objective_class(config.objective.kind)(dataclasses.replace(setup, config=config))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
