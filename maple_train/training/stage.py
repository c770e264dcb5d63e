"""A stage's model and optimiser, built afresh from what is on disk.

Entering a stage and resuming in it are the same code, so they cannot give different runs.
"""

from dataclasses import dataclass

import torch
from torch import nn

from maple_train.config import Stage
from maple_train.data.feed import Feed
from maple_train.data.pages import pooled_statistics
from maple_train.model.maple import MapleModel, assemble, embedding_size, is_adapter
from maple_train.training.checkpoints import (
    load_weights,
    read_progress,
    restore_model,
    restore_optimizer,
    visual_weights,
)
from maple_train.training.costs import holds_fp32_llm
from maple_train.training.export import initial_model
from maple_train.training.folder import Run, Snapshot
from maple_train.training.optimizer import make_optimizer
from maple_train.training.parallel import evaluating, place, replicate
from maple_train.training.plan import Plan
from maple_train.training.world import World


@dataclass(frozen=True)
class ActiveStage:
    plan: Plan
    world: World
    index: int
    model: MapleModel
    parallel_model: nn.Module
    """What training calls: `model`, or DDP's wrapper round it."""
    optimizer: torch.optim.Optimizer
    feed: Feed

    @property
    def settings(self) -> Stage:
        return self.plan.config.stages[self.index]


def enter_stage(plan: Plan, run: Run, index: int, checkpoint: Snapshot | None, world: World) -> ActiveStage:
    """`checkpoint` lies in the stage or at the end of the one before; None is the start of the run."""
    config, stage = plan.config, plan.config.stages[index]
    llm = initial_model(run).load(attention=config.model.attention)
    model = assemble(llm, config, plan.space, plan.context)
    if model.has_visual and not (checkpoint and checkpoint.has_visual):
        mean, std = pooled_statistics(plan.inputs.datasets)
        model.visual.calibrate(torch.from_numpy(mean), torch.from_numpy(std), embedding_size(llm))
    # A frozen LLM still passes gradients through to f_MAR, so it is frozen by these flags, not by no_grad.
    for name, parameter in model.named_parameters():
        in_llm = stage.trains_llm and (is_adapter(name) or not config.model.lora)
        parameter.requires_grad_(in_llm if name.startswith("llm.") else "image" in stage.shares)
    place(model, config.runtime, world, torch.float32 if holds_fp32_llm(config, index) else world.dtype)

    if checkpoint:
        restore_model(model, checkpoint)
    elif plan.start and plan.start.has_visual and model.has_visual:
        load_weights(plan.start, visual_weights(model))
    # The trial's shapes would each be compiled for nothing.
    with evaluating(model, world), torch.compiler.set_stance("force_eager"):
        model(lambda model: model.backbone.check(world.device, plan.context, config.model.attention is None))
    optimizer = make_optimizer(model, config)
    if checkpoint and len(read_progress(checkpoint).stage_ends) == index + 1:
        restore_optimizer(model, optimizer, checkpoint)
    if plan.vae is not None:
        plan.vae.to(world.device)
    feed = Feed(config, plan.inputs, plan.whole_tiles, world.rank, world.size)
    return ActiveStage(plan, world, index, model, replicate(model, world), optimizer, feed)
