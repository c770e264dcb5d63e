"""Held-out losses, with fixed masks and noise, and pictures of cells generated from noise."""

import collections
import io
import math
from pathlib import Path

from maple_core.atomic import write_atomically
from maple_train.data.pages import PagePool
from maple_train.model.sampling import draw_page, generate_cells
from maple_train.training.checkpoints import Progress
from maple_train.training.folder import SAMPLES, step_name
from maple_train.training.parallel import evaluating
from maple_train.training.stage import ActiveStage
from maple_train.training.step import divergence, summed_losses


def validate(stage: ActiveStage, progress: Progress) -> dict[str, float]:
    """Every rank must call this. It records the base model's losses in `progress` on first seeing them."""
    results: dict[str, float] = {}
    for stream in stage.plan.inputs.held_out:
        if stream == "image":
            results |= {f"val_loss_{name}": loss for name, loss in _mean_losses(stage, stream).items()}
            continue
        name = "ce" if stream == "text" else stream
        if progress.llm_step == 0 and stream not in progress.base_losses:
            progress.base_losses[stream] = _mean_losses(stage, stream)["ce"]
        base = progress.base_losses.get(stream)
        results[f"val_loss_{name}"] = (
            _mean_losses(stage, stream)["ce"] if progress.llm_step or base is None else base
        )
        if base is not None:
            results[f"base_loss_{name}"] = base
    if not all(map(math.isfinite, results.values())):
        raise divergence(f"The held-out loss at step {progress.step} is not finite")
    return results


def _mean_losses(stage: ActiveStage, stream: str) -> dict[str, float]:
    sums: dict[str, float] = collections.defaultdict(float)
    counts: dict[str, float] = collections.defaultdict(float)
    with evaluating(stage.model, stage.world):
        for micro in stage.feed.validation(stream):
            for name, total in summed_losses(stage.model, stage, micro).items():
                sums[name] += float(total) * micro.real
                counts[name] += micro.batch.counts[name] * micro.real
    sums, counts = stage.world.sum(sums), stage.world.sum(counts)
    return {name: sums[name] / count for name, count in counts.items() if count}


def save_samples(stage: ActiveStage, step: int) -> list[Path]:
    """Original, masked input and sample side by side. Every rank must call this; rank 0 draws."""
    plan, paths = stage.plan, []
    if plan.vae is None or "image" not in plan.inputs.training:
        return []
    # A dataset too small to hold a page out still gets its pictures.
    pools = plan.inputs.held_out.get("image", plan.inputs.training["image"]).pools
    count = plan.config.validation.samples
    pages = [(pool, int(page)) for pool in pools if isinstance(pool, PagePool) for page in pool.pages[:count]]
    for number, (pool, index) in enumerate(pages[:count]):
        page = pool.read(index)
        with evaluating(stage.model, stage.world):
            latents, hidden = stage.model(generate_cells, page, 0)
        if stage.world.leads:
            path = plan.config.output / SAMPLES / f"{step_name(step)}-{number}.png"
            png = io.BytesIO()
            draw_page(plan.vae, page, latents, hidden).side_by_side().save(png, "PNG", compress_level=1)
            write_atomically(path, png.getvalue())
            paths.append(path)
    return paths
