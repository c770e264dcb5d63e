"""Held-out losses, with fixed masks and noise, and pictures of generated cells."""

import math
from pathlib import Path
from typing import Any

from maple_core.atomic import atomic_file
from maple_train.data.pages import PagePool
from maple_train.data.sequences import to_device
from maple_train.model.sampling import draw_page
from maple_train.objectives.base import Objective
from maple_train.training.checkpoints import Progress
from maple_train.training.folder import SAMPLES, step_name
from maple_train.training.parallel import evaluating
from maple_train.training.stage import ActiveStage
from maple_train.training.step import add_up, divergence, summed_losses, target_counts


def validate(stage: ActiveStage, progress: Progress) -> dict[str, float]:
    """Every rank must call this. While the LLM is untrained, its text losses are kept as the base model's."""
    results: dict[str, float] = {}
    for stream, held_out in stage.feed.inputs.held_out.items():
        if stream == "image":
            results |= {f"val_loss_{name}": loss for name, loss in _mean_losses(stage, stream).items()}
            results |= _page_figures(stage, results)
            continue
        key, name = held_out.key, "ce" if stream == "text" else stream
        if progress.llm_step or key not in progress.base_losses:
            (loss,) = _mean_losses(stage, stream).values()
        else:
            loss = progress.base_losses[key]
        results[f"val_loss_{name}"] = loss
        if not progress.llm_step:
            progress.base_losses[key] = loss
        if key in progress.base_losses:
            results[f"base_loss_{name}"] = progress.base_losses[key]
    if not all(map(math.isfinite, results.values())):
        raise divergence(f"The held-out loss at step {progress.step} is not finite")
    return results


def _page_figures(stage: ActiveStage, results: dict[str, float]) -> dict[str, float]:
    """The objective's own measures, and how much its first loss rises when the LLM reads another page."""
    objective, figures = stage.feed.objectives["image"], {}
    name = next(iter(objective.loss_weights))
    if objective.uses_llm and results.get(f"val_loss_{name}") and "image" in stage.feed.inputs.training:
        other = _mean_losses(stage, "image", stage.feed.other_page())[name]
        figures = {"val_other_page": other, "val_page_gap": other / results[f"val_loss_{name}"] - 1}
    if type(objective).measure is Objective.measure:
        return figures
    sums, counts = [], []
    with evaluating(stage.model, stage.world):
        for micro in stage.feed.validation("image"):
            measures = stage.model(objective.measure, to_device(micro.batch, stage.world.device))
            sums.append({f"val_{name}": total * micro.weight for name, (total, _) in measures.items()})
            counts.append({f"val_{name}": count * micro.weight for name, (_, count) in measures.items()})
    return figures | _means(stage, sums, counts)


def _mean_losses(stage: ActiveStage, stream: str, *other: Any) -> dict[str, float]:
    objective, sums, counts = stage.feed.objectives[stream], [], []
    with evaluating(stage.model, stage.world):
        for micro in stage.feed.validation(stream):
            losses = summed_losses(stage.model, stage, objective, micro, *other)
            sums.append({name: loss.double() for name, loss in losses.items()})
            counts.append(target_counts(objective, micro))
    return _means(stage, sums, counts)


def _means(stage: ActiveStage, sums: list[Any], counts: list[Any]) -> dict[str, float]:
    totals = stage.world.sum(add_up(sums))
    return {name: totals[name] / count for name, count in stage.world.sum(add_up(counts)).items() if count}


def save_samples(stage: ActiveStage, step: int) -> list[Path]:
    """Original, masked input and sample side by side. Every rank must call this; rank 0 draws."""
    plan, inputs, objective, paths = stage.plan, stage.feed.inputs, stage.model.objective, []
    if objective is None or objective.setup.vae is None or "image" not in inputs.training:
        return []
    # A dataset too small to hold a page out still gets its pictures.
    pools, count = (
        inputs.held_out.get("image", inputs.training["image"]).pools,
        plan.config.validation.samples,
    )
    pages = [(pool, int(page)) for pool in pools if isinstance(pool, PagePool) for page in pool.pages[:count]]
    for number, (pool, index) in enumerate(pages[:count]):
        page = pool.read(index)
        with evaluating(stage.model, stage.world):
            generated = stage.model(objective.generate_cells, page, 0)
        if generated and stage.world.is_leader:
            paths.append(plan.config.output / SAMPLES / f"{step_name(step)}-{number}.png")
            with atomic_file(paths[-1]) as partial:
                draw_page(objective.setup.vae, page, *generated).side_by_side().save(
                    partial, "PNG", compress_level=1
                )
    return paths
