"""Scores over training (the paper's section C), and losses against scores (section D)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import correlation, fmean, linear_regression
from typing import Any

from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from maple_train.analysis.arms import Arm
from maple_train.analysis.comparison import scored
from maple_train.analysis.parts import (
    COLOURS,
    Missing,
    Part,
    Picture,
    panels,
    png,
    score_title,
    shown,
    wrapped_panels,
)

_STEPS = "steps that trained the LLM"
_LEAST_POINTS = 3


@dataclass(frozen=True)
class Fit:
    slope: float
    intercept: float
    r: float | None
    """None where the score never changes."""


def least_squares(x: Sequence[float], y: Sequence[float]) -> Fit | None:
    """None for under three points, through which a line says nothing, or for a constant x."""
    if len(x) < _LEAST_POINTS or len(set(x)) == 1:
        return None
    return Fit(*linear_regression(x, y), correlation(x, y) if len(set(y)) > 1 else None)


def curve(arm: Arm, task: str, metric: str) -> list[dict[str, Any]]:
    """A run's score by step, at the checkpoints scored like its last: same items, same settings but chat."""
    found = [(r.step, score) for r in arm.results if r.step is not None and (score := r.score(task, metric))]
    return [
        {
            "step": step,
            "llm_steps": arm.llm_steps(step),
            "score": score.value,
            "low": score.low,
            "high": score.high,
        }
        for step, score in found
        if score.items.keys() == found[-1][1].items.keys()
        and score.settings | {"chat": None} == found[-1][1].settings | {"chat": None}
    ]


def curves_part(arms: list[Arm]) -> Part:
    part = Part(
        "Over training",
        "Step 0 is the starting model. Warm-up leaves the LLM unchanged and is not counted. The bars are "
        "each score's own 95% interval; the same items are scored throughout, so changes are surer than "
        "they suggest.",
    )
    runs = [arm for arm in arms if arm.run]
    curves = {
        key: {arm: points for arm in runs if len(points := curve(arm, *key)) > 1} for key in scored(runs)
    }
    if curves := {key: lines for key, lines in curves.items() if lines}:
        part.blocks.append(_score_curves(curves, runs))
    if validated := [arm for arm in runs if any(line.get("val_loss_ce") for line in arm.lines("validation"))]:
        part.blocks.append(_text_loss_curves(validated, runs))
    part.blocks.extend(_lacking(runs))
    return part


def _score_curves(curves: dict[tuple[str, str], dict[Arm, list[dict[str, Any]]]], runs: list[Arm]) -> Picture:
    figure, axes = wrapped_panels(len(curves))
    handles = {}
    for ax, ((task, metric), lines) in zip(axes, curves.items(), strict=True):
        span = max(points[-1]["llm_steps"] for points in lines.values())
        for place, (arm, points) in enumerate(lines.items()):
            nudge = (
                0.012 * span * (place - (len(lines) - 1) / 2)
            )  # so that equal scores do not hide each other
            x, look = [point["llm_steps"] + nudge for point in points], _look(runs.index(arm))
            [handles[arm.label]] = ax.plot(x, [shown(metric, point["score"]) for point in points], **look)
            for at, point in zip(x, points, strict=True):
                if point["low"] is not None:
                    ends = [shown(metric, point[end]) for end in ("low", "high")]
                    ax.plot([at, at], ends, color=look["color"], alpha=0.3, linewidth=1)
        ax.set(title=score_title(task, metric), xlabel=_STEPS)
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=min(4, 2 * len(axes)))
    numbers = [
        {"model": arm.label, "task": task, "metric": metric, "points": points}
        for (task, metric), lines in curves.items()
        for arm, points in lines.items()
    ]
    return Picture("scores-over-training", "Benchmark scores over training.", png(figure), numbers)


def _text_loss_curves(validated: list[Arm], runs: list[Arm]) -> Picture:
    figure, axes = panels(1, 1, width=6.5)
    ax, numbers, handles = axes[0, 0], [], []
    ax.axhline(0, color="0.6", linewidth=0.8)
    for arm in validated:
        points = [
            {key: line[key] for key in ("step", "val_loss_ce", "base_loss_ce")}
            | {"llm_steps": arm.llm_steps(line["step"])}
            for line in arm.lines("validation")
            if line.get("val_loss_ce") and line.get("base_loss_ce")
        ]
        change = [point["val_loss_ce"] - point["base_loss_ce"] for point in points]
        handles += ax.plot([point["llm_steps"] for point in points], change, **_look(runs.index(arm)))
        numbers.append({"model": arm.label, "points": points})
    ax.set(xlabel=_STEPS, ylabel="change in loss, nats per token", title="Held-out text loss")
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    figure.legend(handles, [arm.label for arm in validated], loc="outside right center")
    caption = (
        "Loss on each run's own held-out text, less the starting model's. Above zero, the LLM has forgotten."
    )
    return Picture("text-loss-over-training", caption, png(figure), numbers)


def _look(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": "os^Dv"[index % 5], "markersize": 4}


def _lacking(runs: list[Arm]) -> list[Missing]:
    if not runs:
        return [Missing("This needs a training run.", "maple-train run config.yaml")]
    lacking = []
    for arm in runs:
        assert arm.run
        if not (arm.run.config.uses("image") or arm.run.config.uses("text")):
            continue  # SFT has neither loss, and its curve is no part of the paper's analyses
        if max((len(curve(arm, *key)) for key in scored([arm])), default=0) >= _LEAST_POINTS:
            continue
        if len({snapshot.llm_step for snapshot in arm.run.snapshots()}) >= _LEAST_POINTS:
            what = f"{arm.label} has under three checkpoints scored alike."
            lacking.append(Missing(what, arm.command("eval", "--checkpoints all")))
        else:
            what = (
                f"{arm.label} kept under three snapshots. Train with more, then eval with --checkpoints all."
            )
            lacking.append(Missing(what, arm.command("run", "output=NEW checkpoint.snapshot_every=STEPS")))
    return lacking


def loss_at(arm: Arm, step: int, modality: str) -> float | None:
    """The held-out loss of the LLM saved at `step`; without validation, the recent training loss."""
    assert arm.run
    if step == 0:  # the base LLM as joint training found it: after warm-up
        step = max(
            (line["step"] for line in arm.lines("train") if not arm.llm_steps(line["step"])), default=0
        )
    stage = next((snapshot.stage_index for snapshot in arm.run.snapshots() if snapshot.step >= step), -1)
    weights = arm.run.config.for_stage(stage).loss.by_name()
    names = {"ce"} if modality == "text" else weights.keys() - {"ce"}
    held_out = [line for line in arm.lines("validation") if any(f"val_loss_{name}" in line for name in names)]
    if held_out:
        keys = {f"val_loss_{name}": weights[name] if modality == "image" else 1 for name in names}
        losses = [
            sum(w * line.get(key, 0) for key, w in keys.items()) for line in held_out if line["step"] == step
        ]
    else:
        lines = [line for line in arm.lines("train") if line["step"] <= step and line["modality"] == modality]
        losses = [loss for line in lines if (loss := line.get("loss" if modality == "image" else "loss_ce"))]
    return fmean(losses[-20:]) if losses else None


def correlation_part(arms: list[Arm]) -> Part:
    part = Part(
        "Loss against score",
        "Each point is a checkpoint. Losses are held-out ones where the run validated, else means over the "
        "last 20 training batches. Lower loss is to the right, as in the paper; where it goes with a "
        "better score, r is negative for accuracy and positive for bits per byte. Checkpoints of one run "
        "are not independent, and both axes drift with training, so r describes these points and shows no "
        "cause.",
    )
    runs = [arm for arm in arms if arm.run]
    for task, metric in scored(runs):
        clouds = []
        for arm in runs:
            for modality in (m for m in ("image", "text") if arm.run and arm.run.config.uses(m)):
                points: list[dict[str, Any]] = [
                    p | {"loss": loss_at(arm, p["step"], modality)} for p in curve(arm, task, metric)
                ]
                points = [point for point in points if point["loss"] is not None]
                if fit := least_squares([p["loss"] for p in points], [p["score"] for p in points]):
                    clouds.append(
                        {"model": arm.label, "loss": modality, "points": points} | dataclasses.asdict(fit)
                    )
        if clouds:
            part.blocks.append(_scatter(task, metric, sorted(clouds, key=lambda cloud: cloud["loss"])))
    part.blocks.extend(_lacking(runs))
    return part


def _scatter(task: str, metric: str, clouds: list[dict[str, Any]]) -> Picture:
    figure, axes = wrapped_panels(len(clouds), height=2.6)
    steps = Normalize(0, max(point["llm_steps"] for cloud in clouds for point in cloud["points"]))
    for ax, cloud in zip(axes, clouds, strict=True):
        x, y, step = ([point[key] for point in cloud["points"]] for key in ("loss", "score", "llm_steps"))
        ends = [min(x), max(x)]
        ax.plot(
            ends,
            [shown(metric, cloud["slope"] * end + cloud["intercept"]) for end in ends],
            "--",
            color="0.4",
        )
        dots = ax.scatter(x, [shown(metric, value) for value in y], c=step, norm=steps, zorder=3)
        r = "r undefined" if cloud["r"] is None else f"r = {cloud['r']:.2f}"
        ax.set(title=f"{cloud['model']}: {r}, n = {len(x)}", xlabel=f"{cloud['loss']} loss")
        ax.set_ylabel(score_title(task, metric) if ax.get_subplotspec().is_first_col() else "")
        ax.locator_params(nbins=5)
        ax.invert_xaxis()
    figure.colorbar(dots, ax=axes, label=_STEPS, aspect=30, ticks=MaxNLocator(6, integer=True))
    caption = f"{score_title(task, metric)} against image and text loss, with least-squares lines."
    return Picture(f"loss-against-{task}-{metric}", caption, png(figure), clouds)
