"""Algorithm 3: one training step."""

import collections
import math
from typing import Any

import torch
from torch import Tensor, nn

from maple_core.errors import MapleError
from maple_train.data.feed import MicroBatch, Step
from maple_train.data.sequences import to_device
from maple_train.data.text import TextBatch
from maple_train.model.objectives import image_losses, text_losses
from maple_train.training.checkpoints import Progress
from maple_train.training.optimizer import rates_at, update
from maple_train.training.parallel import accumulating
from maple_train.training.stage import ActiveStage

_MOST_FAILURES = 5
_STEPS_TO_RAISE_SCALE = 1000


def summed_losses(module: nn.Module, stage: ActiveStage, micro: MicroBatch) -> dict[str, Tensor]:
    batch = to_device(micro.batch, stage.world.device)
    with stage.world.autocast():
        if isinstance(batch, TextBatch):
            return module(text_losses, batch)
        return module(image_losses, batch, stage.plan.vae)


def train_step(stage: ActiveStage, step: Step, progress: Progress) -> dict[str, Any]:
    """L = λ_text L_CE + λ_diff L_diff + λ_pix L_pix on one step's batch, and the update. Returns its metrics.

    Each loss is divided by its count of targets in the whole step, over all ranks, so neither the
    micro-batches nor the number of ranks change the gradient.
    """
    config, world = stage.plan.config, stage.world
    weights = {"ce": config.loss.text, "diff": config.loss.diff, "pix": config.loss.pix}
    scale = progress.loss_scale if world.dtype == torch.float16 else 1.0
    own: dict[str, float] = collections.defaultdict(float)
    for micro in step.micro_batches:
        for name, count in micro.batch.counts.items():
            own[name] += count * micro.real
    counts = {name: max(count, 1) for name, count in world.sum(own).items()}

    sums: dict[str, Any] = dict.fromkeys(counts, 0.0)
    for micro in step.micro_batches:
        with accumulating(stage.parallel_model, last=micro is step.micro_batches[-1]):
            parts = summed_losses(stage.parallel_model, stage, micro)
            # DDP and FSDP average the ranks' gradients, where these need adding.
            factor = micro.real * scale * world.size
            torch.stack(
                [part * (factor * weights[name] / counts[name]) for name, part in parts.items()]
            ).sum().backward()
        for name, part in parts.items():
            sums[name] += part.detach().double() * micro.real

    totals = world.sum({name: float(total) for name, total in sums.items()})
    losses = {f"loss_{name}": totals[name] / count for name, count in counts.items()}
    loss = sum(weights[name] * losses[f"loss_{name}"] for name in counts)
    steps = stage.plan.stage_steps(stage.index)
    rates = rates_at(config, stage.settings, step.number - steps.start + 1, len(steps))
    norm = update(stage.optimizer, rates, config.optimizer.clip, scale, math.isfinite(loss))
    skipped = not (math.isfinite(loss) and math.isfinite(norm))
    _track_failures(progress, skipped, may_be_overflow=scale > 1 and math.isfinite(loss))
    notes = ({"skipped": True} if skipped else {}) | (
        {"loss_scale": scale} if world.dtype == torch.float16 else {}
    )
    return {"loss": loss, **losses, **rates, "grad_norm": norm, **notes}


def _track_failures(progress: Progress, skipped: bool, may_be_overflow: bool) -> None:
    """Dynamic loss scaling for fp16, and the end of a run whose steps all fail."""
    if not skipped:
        progress.failures_in_a_row, progress.steps_at_scale = 0, progress.steps_at_scale + 1
        if progress.steps_at_scale == _STEPS_TO_RAISE_SCALE:
            progress.loss_scale, progress.steps_at_scale = min(2 * progress.loss_scale, 2.0**24), 0
    elif may_be_overflow:
        progress.loss_scale, progress.steps_at_scale = progress.loss_scale / 2, 0
    else:
        progress.failures_in_a_row += 1
        if progress.failures_in_a_row == _MOST_FAILURES:
            raise divergence(f"The loss or its gradient was not finite in {_MOST_FAILURES} steps in a row")


def divergence(symptom: str) -> MapleError:
    return MapleError(
        f"{symptom}, so the run stops. No such step changed the weights or was saved. Lower the learning "
        "rate or use a wider runtime.precision; model.start_from can begin a new run at this one's last "
        "checkpoint."
    )
