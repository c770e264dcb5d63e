"""Score models on benchmarks, saving each output so that nothing is computed twice."""

import functools
import hashlib
import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maple_core.errors import UsageError
from maple_core.settings import nearest
from maple_core.terminal import progress
from maple_train.evaluation import models
from maple_train.evaluation.benchmarks import SOURCES, Benchmark, Item, load_benchmark, task_names
from maple_train.evaluation.grader import Grader
from maple_train.evaluation.intervals import bootstrap, wilson
from maple_train.evaluation.results import (
    FORMAT,
    METRICS,
    Result,
    Score,
    append_outputs,
    read_outputs,
    save_result,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The options of `maple-train eval`, whose --help describes them."""

    tasks: Sequence[str] = ()
    data: Path | None = None
    limit: int | None = None
    metrics: Sequence[str] = tuple(METRICS)
    checkpoints: models.Checkpoints = "ends"
    shots: int = 4
    chat: bool | None = None
    max_new_tokens: int = 1024
    batch_size: int = 8
    device: str = "auto"
    trust_remote_code: bool = False
    out: Path | None = None

    def __post_init__(self) -> None:
        for name, least in {"limit": 1, "shots": 0, "max_new_tokens": 1, "batch_size": 1}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise UsageError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
        for metric in self.metrics or [""]:
            if metric not in METRICS:
                raise UsageError(f"There is no metric '{metric}'. {nearest(metric, list(METRICS))}")


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    results: list[Result]

    def summary(self) -> dict[str, Any]:
        scores = [
            {"model": result.model, "step": result.step, **score.summary()}
            for result in self.results
            for score in result.scores
        ]
        return {"format": FORMAT, "out": str(self.folder), "scores": scores}


def evaluate(model: str | Path, options: Options, reuse: Sequence[Path] = ()) -> Evaluation:
    """Score a run, a checkpoint or an HF model. Calling it again carries on where it stopped.

    `reuse` names other evaluations' folders, whose outputs serve where weights and settings are
    equal, as they are for the base model of several runs.
    """
    names = task_names(options.tasks, options.data)
    found = models.find_models(str(model), options.checkpoints)
    benchmarks = [load_benchmark(name, options.data, options.shots) for name in names]
    folder = options.out or found[0].folder
    with Grader() as grader:
        return Evaluation(
            folder, [_evaluate(each, benchmarks, options, grader, folder, reuse) for each in found]
        )


def _evaluate(
    model: models.Model,
    benchmarks: list[Benchmark],
    options: Options,
    grader: Grader,
    folder: Path,
    reuse: Sequence[Path],
) -> Result:
    device, dtype = models.choose_device(options.device)
    chat = bool(model.snapshot and model.snapshot.chat) if options.chat is None else options.chat
    if (
        options.chat is None
        and not model.snapshot
        and re.search("instruct|chat", Path(model.name).name.lower())
    ):
        log.warning("%s looks like a chat model. Pass --chat to use its template, or --no-chat.", model.name)
    result = Result(model.name, model.step, models.weights_id(model), [])

    @functools.cache
    def backend() -> Any:
        from maple_train.data.chat import stop_at_end_of_turn
        from maple_train.evaluation.harness import wrap

        llm, tokenizer = models.load(model, device, dtype, options.trust_remote_code)
        if chat and tokenizer.chat_template:
            stop_at_end_of_turn(llm, tokenizer)
        return wrap(llm, tokenizer)

    def run(benchmark: Benchmark, metric: str, items: list[Item]) -> list[dict[str, Any]]:
        from maple_train.evaluation import harness  # seconds to import, which a finished job is spared

        if metric == "bpb":
            return harness.bits_per_byte(backend(), items, options.batch_size)
        return harness.accuracy(
            backend(), benchmark, items, grader, chat, options.max_new_tokens, options.batch_size
        )

    for benchmark in benchmarks:
        for metric in options.metrics:
            settings = _settings(benchmark, metric, options, chat)
            name = f"items/{benchmark.name}-{metric}-{_hash([FORMAT, result.weights, dtype, settings])}.jsonl"
            step = "" if model.step is None else f" at step {model.step}"
            records = _complete(
                benchmark.items[: options.limit],
                folder / name,
                [other / name for other in reuse],
                functools.partial(run, benchmark, metric),
                options.batch_size,
                f"{model.name}{step}: {SOURCES[benchmark.name].title} {METRICS[metric]}",
            )
            result.scores.append(_score(benchmark, metric, settings, name, records))
            save_result(folder, result)
    return result


def _settings(benchmark: Benchmark, metric: str, options: Options, chat: bool) -> dict[str, Any]:
    if metric == "bpb":
        return {}
    examples = benchmark.pool if benchmark.shots else []
    settings = {"shots": benchmark.shots, "examples": _hash([item.id for item in examples]), "chat": chat}
    return settings if benchmark.items[0].choices else settings | {"max_new_tokens": options.max_new_tokens}


def _complete(
    items: list[Item],
    file: Path,
    elsewhere: list[Path],
    run: Callable[[list[Item]], list[dict[str, Any]]],
    batch_size: int,
    label: str,
) -> list[dict[str, Any]]:
    """A record for each item: from `file`, from `elsewhere`, or computed and saved a batch at a time."""
    saved = read_outputs(file)
    for other in elsewhere:
        append_outputs(file, [record for key, record in read_outputs(other).items() if key not in saved])
        saved = read_outputs(file)
    todo = sorted((item for item in items if item.id not in saved), key=lambda item: -len(item.question))
    if todo:
        with progress(label, len(items), "items", done=len(items) - len(todo)) as meter:
            for start in range(0, len(todo), batch_size):
                records = run(todo[start : start + batch_size])
                append_outputs(file, records)
                saved |= {record["id"]: record for record in records}
                meter.advance(len(records))
    return [saved[item.id] for item in items]


def _score(
    benchmark: Benchmark, metric: str, settings: dict[str, Any], outputs: str, records: list[dict[str, Any]]
) -> Score:
    items: dict[str, tuple[float, float]]
    if metric == "bpb":
        items = {record["id"]: (record["bits"], record["bytes"]) for record in records}
        estimate = bootstrap(*zip(*items.values(), strict=True))
    else:
        items = {record["id"]: (int(record["correct"]), 1) for record in records}
        estimate = wilson(sum(record["correct"] for record in records), len(records))
    notes = _notes(benchmark, metric, records)
    return Score(
        benchmark.name, metric, estimate.value, estimate.low, estimate.high, settings, notes, outputs, items
    )


def _notes(benchmark: Benchmark, metric: str, records: list[dict[str, Any]]) -> list[str]:
    """Whatever sets this score apart from the full benchmark under the stated settings."""
    notes = []
    if benchmark.set_aside:
        notes.append(
            f"No training split: {benchmark.set_aside} rows are set aside as examples and not scored."
        )
    if len(records) < len(benchmark.items):
        notes.append(f"Limited to a fixed random sample of {len(records)} of {len(benchmark.items):,} items.")
    too_long = "were scored in windows" if metric == "bpb" else "lost the start of their question"
    counts = {
        "got fewer examples, to fit the model's context": sum(
            record.get("shots", benchmark.shots) < benchmark.shots for record in records
        ),
        f"exceed the model's context and {too_long}": sum(record["too_long"] for record in records),
        "ran into the limit on new tokens": sum(record.get("cut_off", False) for record in records),
        "could not be graded, and count as wrong": sum(bool(record.get("problem")) for record in records),
    }
    return notes + [f"{count} of {len(records)} items {what}." for what, count in counts.items() if count]


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
