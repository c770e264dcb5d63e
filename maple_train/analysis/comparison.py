"""The models side by side: scores, differences, and what each run used (the paper's section E)."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from maple_core.terminal import duration
from maple_train.analysis.arms import Arm
from maple_train.analysis.differences import Difference
from maple_train.analysis.parts import (
    COLOURS,
    Missing,
    Part,
    Picture,
    Table,
    png,
    score_title,
    shown,
    wrapped_panels,
)
from maple_train.evaluation.benchmarks import SOURCES
from maple_train.evaluation.results import METRICS, Score, format_score

_COUNTERS = (
    *(f"{stream}_{unit}" for stream in ("image", "text", "sft") for unit in ("tokens", "epochs")),
    *("step", "flops", "seconds"),
)
_CAPTIONS = {"accuracy": "Accuracy in per cent (higher is better)", "bpb": "Bits per byte (lower is better)"}


def scored(arms: list[Arm]) -> list[tuple[str, str]]:
    """Every (task, metric) that any model has, in a fixed order."""
    present = {(s.task, s.metric) for arm in arms for result in arm.results for s in result.scores}
    return [
        (task, metric) for metric, task in itertools.product(METRICS, SOURCES) if (task, metric) in present
    ]


def scores_part(arms: list[Arm]) -> Part:
    part = Part(
        "Scores",
        "Accuracy is few-shot pass@1. Bits per byte says how surprised a model is by the reference "
        "solutions, and moves long before accuracy does. Brackets hold 95% intervals.",
    )
    for metric in METRICS:
        if tasks := [task for task, each in scored(arms) if each == metric]:
            rows = [[arm.label, *(_cell(_score(arm, task, metric)) for task in tasks)] for arm in arms]
            part.blocks.append(Table(_CAPTIONS[metric], ["Model", *(SOURCES[t].title for t in tasks)], rows))
    part.blocks.extend(
        f"{arm.label} is {arm.result.model}."
        for arm in arms
        if not arm.run and arm.result and arm.result.model != arm.label
    )
    methods = [[score_title(*key), _method(arms, *key)] for key in scored(arms)]
    if methods:
        part.blocks.append(Table("How these were measured", ["Score", "Settings and notes"], methods))
    for arm in arms:
        snapshots = arm.run.snapshots() if arm.run else []
        if arm.run and not (arm.result and arm.start):
            what = "The starting model of " + arm.label if arm.result else arm.label
            part.blocks.append(Missing(f"{what} has no scores.", arm.command("eval")))
        elif arm.result and snapshots and (arm.result.step or 0) < snapshots[-1].llm_step:
            what = f"{arm.label} is shown at step {arm.result.step}, and has trained further."
            part.blocks.append(Missing(what, arm.command("eval")))
    return part


def _score(arm: Arm, task: str, metric: str) -> Score | None:
    return arm.result.score(task, metric) if arm.result else None


def _cell(score: Score | None) -> str:
    return format_score(score.metric, score.value, score.low, score.high) if score else "not scored"


def _method(arms: list[Arm], task: str, metric: str) -> str:
    """Settings and notes, each followed by the models it concerns unless it holds for all."""
    scores = {arm.label: score for arm in arms if (score := _score(arm, task, metric))}
    remarks: dict[str, list[str]] = {}
    for label, score in scores.items():
        settings = [f"{len(score.items):,} items"]
        settings += [f"{score.settings['shots']}-shot"] if "shots" in score.settings else []
        settings += ["chat template"] if score.settings.get("chat") else []
        settings += [f"up to {n} new tokens"] if (n := score.settings.get("max_new_tokens")) else []
        for remark in [", ".join(settings) + ".", *score.notes]:
            remarks.setdefault(remark, []).append(label)
    return " ".join(
        remark if len(labels) == len(scores) else f"{remark[:-1]} ({', '.join(labels)})."
        for remark, labels in remarks.items()
    )


def differences_part(differences: list[Difference]) -> Part:
    part = Part(
        "Differences",
        "Each difference is taken on the items that both models were scored on, with a 95% paired bootstrap "
        "interval. Bold ones are distinguishable from noise: p < 0.05 in a paired permutation test, after "
        "Holm's correction for all the comparisons here.",
    )
    if not differences:
        part.blocks.append(
            Missing("No two models have been scored on the same items.", "maple-train eval RUN")
        )
        return part
    found = {(f"{d.model} − {d.baseline}", d.task, d.metric): d for d in differences}
    for metric in METRICS:
        names = list(dict.fromkeys(name for name, _, each in found if each == metric))
        tasks = [task for task in SOURCES if any((name, task, metric) in found for name in names)]
        grid = [[found.get((name, task, metric)) for task in tasks] for name in names]
        rows = [
            [name, *(format_score(metric, d.value, d.low, d.high, "+") if d else "not scored" for d in row)]
            for name, row in zip(names, grid, strict=True)
        ]
        strong = {
            (r, c) for r, row in enumerate(grid) for c, d in enumerate(row, 1) if d and d.distinguishable
        }
        if rows:
            caption = _CAPTIONS[metric].replace("per cent", "percentage points")
            header = ["Difference", *(SOURCES[task].title for task in tasks)]
            part.blocks.append(Table(caption, header, rows, frozenset(strong)))
    for name, unlike in dict.fromkeys((key[0], ", ".join(d.unlike)) for key, d in found.items() if d.unlike):
        part.blocks.append(f"{name} is not like for like in accuracy: the evaluations differ in {unlike}.")
    if any(d.low == d.high == 0 for d in differences):
        part.blocks.append(
            "An interval of zero width means only that the two models got the same mark on every item, as "
            "when both get all wrong. Each model's own interval, under Scores, shows how little that may "
            "settle."
        )
    part.blocks.append(_forest(differences))
    return part


def _forest(differences: list[Difference]) -> Picture:
    names = list(dict.fromkeys((d.model, d.baseline) for d in differences))
    keys = list(dict.fromkeys((d.task, d.metric) for d in sorted(differences, key=lambda d: d.metric)))
    figure, axes = wrapped_panels(len(keys), height=0.9 + 0.28 * len(names))
    for ax, (task, metric) in zip(axes, keys, strict=True):
        ax.axvline(0, color="0.6", linewidth=0.8)
        for d in (d for d in differences if (d.task, d.metric) == (task, metric)):
            y, colour = names.index((d.model, d.baseline)), COLOURS[0] if d.distinguishable else "0.45"
            if d.low is not None and d.high is not None:
                ax.plot([shown(metric, d.low), shown(metric, d.high)], [y, y], color=colour)
            ax.plot(
                shown(metric, d.value), y, "o", color=colour, mfc=colour if d.distinguishable else "white"
            )
        first = ax.get_subplotspec().is_first_col()
        ax.set_yticks(range(len(names)), [f"{a} − {b}" if first else "" for a, b in names])
        ax.locator_params(axis="x", nbins=5)
        hint = "better →" if metric == "accuracy" else "← better"
        ax.set(title=score_title(task, metric), ylim=(len(names) - 0.5, -0.5), xlabel=hint)
    caption = "Differences with 95% intervals. Filled points are distinguishable from noise."
    return Picture("differences", caption, png(figure), difference_numbers(differences))


def difference_numbers(differences: list[Difference]) -> list[dict[str, Any]]:
    return [dataclasses.asdict(d) | {"distinguishable": d.distinguishable} for d in differences]


def costs(arm: Arm) -> list[dict[str, Any]]:
    """What a run used up to its scored step: a row for the stages that train the LLM, one for warm-up."""
    last = arm.result.step if arm.result and arm.result.step else None
    totals: dict[bool, dict[str, Any]] = {}
    before = dict.fromkeys(_COUNTERS, 0)
    for line in arm.lines("train"):
        if last is not None and line["step"] > last:
            break
        total = totals.setdefault(line["stage"] == "warmup", {"stages": [], **dict.fromkeys(_COUNTERS, 0)})
        total["stages"] = list(dict.fromkeys([*total["stages"], line["stage"]]))
        for key in _COUNTERS:
            now = line.get(key) or 0
            total[key], before[key] = total[key] + now - before[key], now
    return [
        {
            "model": arm.label,
            "warm_up": warm,
            "text": [] if warm else list(arm.text),
            "steps": total.pop("step"),
        }
        | total
        for warm, total in sorted(totals.items())
    ]


def costs_part(arms: list[Arm]) -> Part:
    part = Part(
        "What each run used",
        "Tokens are those that passed through the LLM, with epochs in brackets. At equal steps, a joint "
        "run reads less text than a text run. Warm-up trains only the visual modules, and is listed apart "
        "because a text run has none. FLOPs are estimated.",
    )
    rows = [
        [
            cost["model"],
            "warm-up (extra)" if cost["warm_up"] else " + ".join(cost["stages"]),
            f"{cost['steps']:,}",
            ", ".join("/".join(Path(source).parts[-2:]) for source in cost["text"]) or "none",
            _amount(cost, "image"),
            " + ".join(_amount(cost, stream) for stream in ("text", "sft") if cost[f"{stream}_tokens"])
            or "0",
            f"{cost['flops']:.2e}",
            duration(cost["seconds"]),
        ]
        for arm in arms
        for cost in costs(arm)
    ]
    header = ["Run", "Stages", "Steps", "Text", "Page tokens", "Text tokens", "FLOPs", "Time"]
    lacking = Missing("No run here has trained.", "maple-train run config.yaml")
    part.blocks.append(Table("", header, rows) if rows else lacking)
    part.blocks.extend(
        f"{arm.label} started from {arm.start.label}, whose costs come on top."
        for arm in arms
        if arm.start and arm.start.run
    )
    return part


def _amount(cost: dict[str, Any], stream: str) -> str:
    tokens = cost[f"{stream}_tokens"]
    return f"{tokens:,} ({cost[f'{stream}_epochs']:.3g})" if tokens else "0"
