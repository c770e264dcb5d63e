"""Score models on benchmarks, saving each output so that nothing is computed twice."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from maple_core.atomic import write_atomically
from maple_core.errors import UsageError
from maple_core.settings import nearest
from maple_core.terminal import printable, progress
from maple_train.evaluation import models, results
from maple_train.evaluation.benchmarks import SOURCES, Benchmark, Item, load_benchmark, task_names
from maple_train.evaluation.grader import Grader
from maple_train.evaluation.intervals import bootstrap, wilson
from maple_train.evaluation.results import FORMAT, METRICS, ModelScores, Record, Score, format_score

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """The options of `evaluate`, which are those of `maple-train eval`."""

    tasks: Sequence[str] = ()
    """Names such as `gsm8k`, as a list or separated by commas. Default: all, or all that are in `data`."""
    data: Path | None = None
    """A folder of files named after the tasks, in place of the hub."""
    limit: int | None = None
    """Score a fixed random sample of this many items of each task."""
    metrics: Sequence[str] = tuple(METRICS)
    """`accuracy`, `bpb` (bits per byte of the reference solutions) or both."""
    checkpoints: models.Checkpoints = "ends"
    """Of a run: the base model and the last checkpoint (`ends`), the `last` alone, or `all`."""
    shots: int = 4
    """The number of worked examples before each question."""
    chat: bool | None = None
    """Use the chat template. Default: for checkpoints after an sft stage."""
    max_new_tokens: int = 1024
    """The longest response, up to half the context."""
    batch_size: int = 8
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    trust_remote_code: bool = False
    out: Path | None = None
    """Where scores and outputs go. Default: RUN/eval, or evals/MODEL."""

    def __post_init__(self) -> None:
        for name in ("data", "out"):
            if path := getattr(self, name):
                object.__setattr__(self, name, Path(path).expanduser())
        object.__setattr__(self, "tasks", _names(self.tasks))
        metrics = _names(self.metrics)
        object.__setattr__(self, "metrics", tuple(METRICS) if "both" in metrics else metrics)
        for name, least in {"limit": 1, "shots": 0, "max_new_tokens": 1, "batch_size": 1}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise UsageError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
        for metric in self.metrics or [""]:
            if metric not in METRICS:
                raise UsageError(f"There is no metric '{metric}'. {nearest(metric, list(METRICS))}")
        if self.checkpoints not in get_args(models.Checkpoints):
            raise UsageError(f"--checkpoints takes ends, last or all, not '{self.checkpoints}'.")


def _names(names: Sequence[str]) -> tuple[str, ...]:
    """Each name once. A list's entries may hold commas, and spaces as in "MATH 500"."""
    parts = re.split(r"[,\s]", names) if isinstance(names, str) else ",".join(names).split(",")
    return tuple(dict.fromkeys(part.strip() for part in parts if part.strip()))


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns. Print it to see a table of the scores."""

    folder: Path
    """Where the scores and each item's output are saved."""
    results: list[ModelScores]
    """One entry for each model that was scored, in order of training step."""

    def score(self, task: str, metric: str = "accuracy") -> Score | None:
        """The last model's score, or None if that task and metric were not asked for."""
        return self.results[-1].score(task, metric)

    def summary(self) -> dict[str, Any]:
        """What `maple-train eval --json` prints."""
        scores = [
            {"model": result.model, "step": result.step, **score.summary()}
            for result in self.results
            for score in result.scores
        ]
        return {"format": FORMAT, "out": str(self.folder), "scores": scores}

    def __str__(self) -> str:
        rows = [["model", "task", "metric", "score [95% interval]", "items"]]
        notes = []
        for result in self.results:
            name = {None: result.model, 0: "base"}.get(result.step, f"{result.model}, step {result.step}")
            for score in result.scores:
                metric = METRICS[score.metric] + (", %" if score.metric == "accuracy" else "")
                value = format_score(score.metric, score.value, score.low, score.high)
                rows.append([printable(name), score.task, metric, value, f"{len(score.items):,}"])
                notes += [f"{score.task}: {note}" for note in score.notes]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*table, "", *dict.fromkeys(notes)])


def evaluate(
    model: str | Path, options: Options | None = None, reuse: Sequence[Path] = (), **settings: Any
) -> Evaluation:
    """Score a model on benchmarks, as `maple-train eval` does.

    Outputs are saved after each batch, so calling it again resumes.

        evaluation = evaluate("runs/maple", tasks="gsm8k", data="benchmarks", limit=100)
        print(evaluation.score("gsm8k", "bpb").value)

    Args:
        model: A run's folder, one of its checkpoints, a Hugging Face model's folder or a hub id.
        options: The options, as one object.
        reuse: Other evaluations' folders. Their outputs are used where the weights and settings are
            the same, as they are for the base model of several runs.
        **settings: Any fields of `Options`, such as `tasks`, `data` or `limit`. They override `options`.
    """
    options = dataclasses.replace(options or Options(), **settings)
    names = task_names(options.tasks, options.data)
    found = models.find_models(str(model), options.checkpoints)
    benchmarks = [load_benchmark(name, options.data, options.shots) for name in names]
    with Grader() as grader:
        scores = [_evaluate(each, benchmarks, options, grader, reuse) for each in found]
    return Evaluation(options.out or found[0].folder, scores)


def _evaluate(
    model: models.Model, benchmarks: list[Benchmark], options: Options, grader: Grader, reuse: Sequence[Path]
) -> ModelScores:
    folder = options.out or model.folder
    device, dtype = models.choose_device(options.device)
    chat = bool(model.snapshot and model.snapshot.chat) if options.chat is None else options.chat
    named_as_chat = re.search("instruct|chat", Path(model.name).name.lower())
    if named_as_chat and options.chat is None and not model.snapshot:
        log.warning("%s looks like a chat model. Pass --chat to use its template, or --no-chat.", model.name)
    result = ModelScores(model.name, model.step, models.weights_id(model), [])

    @functools.cache
    def load() -> Any:
        from maple_train.evaluation.harness import wrap

        return wrap(*models.load(model, device, dtype, options.trust_remote_code), chat)

    def run(benchmark: Benchmark, metric: str, items: list[Item]) -> list[Record]:
        from maple_train.evaluation import harness  # Slow to import, and a finished job needs none of it.

        if metric == "bpb":
            return harness.bits_per_byte(load(), items)
        if items[0].choices:
            return harness.choose_options(load(), benchmark, items, chat)
        records = harness.generate_answers(load(), benchmark, items, chat, options.max_new_tokens)
        return [_graded(record, grader) for record in records]

    step = "" if model.step is None else f" at step {model.step}"
    for benchmark, metric in itertools.product(benchmarks, options.metrics):
        settings = _settings(benchmark, metric, options, chat)
        name = f"items/{benchmark.name}-{metric}-{_hash([FORMAT, result.weights, dtype, settings])}.jsonl"
        items = benchmark.items[: options.limit]
        saved = {key: r for each in (*reuse, folder) for key, r in results.read_outputs(each / name).items()}
        if "max_new_tokens" in settings:  # An earlier release may have graded these differently.
            saved |= {item.id: _graded(saved[item.id], grader) for item in items if item.id in saved}
        label = f"{model.name}{step}: {SOURCES[benchmark.name].title} {METRICS[metric]}"
        compute = functools.partial(run, benchmark, metric)
        records = _complete(saved, items, folder / name, compute, options.batch_size, label)
        result.scores.append(_score(benchmark, metric, settings, name, records))
        results.save_result(folder, result)
    return result


def _graded(record: Record, grader: Grader) -> Record:
    return record | dataclasses.asdict(grader.mark(record["response"], record["gold"]))


def _settings(benchmark: Benchmark, metric: str, options: Options, chat: bool) -> dict[str, Any]:
    if metric == "bpb":
        return {}
    examples = benchmark.pool if benchmark.shots else []
    settings = {"shots": benchmark.shots, "examples": _hash([item.id for item in examples]), "chat": chat}
    return settings if benchmark.items[0].choices else settings | {"max_new_tokens": options.max_new_tokens}


def _complete(
    saved: dict[str, Record],
    items: list[Item],
    file: Path,
    run: Callable[[list[Item]], list[Record]],
    batch_size: int,
    label: str,
) -> list[Record]:
    """A record for each item. `file` gets those already `saved`, then the others a batch at a time."""
    write_atomically(file, _json_lines(saved.values()))
    todo = sorted((item for item in items if item.id not in saved), key=lambda item: -len(item.question))
    if todo:
        with progress(label, len(items), "items", done=len(items) - len(todo)) as meter:
            for start in range(0, len(todo), batch_size):
                records = run(todo[start : start + batch_size])
                with file.open("a") as stream:
                    stream.write(_json_lines(records))
                saved |= {record["id"]: record for record in records}
                meter.advance(len(records))
    return [saved[item.id] for item in items]


def _json_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def _score(
    benchmark: Benchmark, metric: str, settings: dict[str, Any], file: str, records: list[Record]
) -> Score:
    items: dict[str, tuple[float, float]]
    if metric == "bpb":
        items = {record["id"]: (record["bits"], record["bytes"]) for record in records}
        estimate = bootstrap(*zip(*items.values(), strict=True))
    else:
        items = {record["id"]: (int(record["correct"]), 1) for record in records}
        estimate = wilson(sum(record["correct"] for record in records), len(records))
    return Score(benchmark.name, metric, *estimate, settings, _notes(benchmark, metric, records), file, items)


def _notes(benchmark: Benchmark, metric: str, records: list[Record]) -> list[str]:
    """Each way in which this score differs from the full benchmark under the stated settings."""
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
        "reached the limit on new tokens": sum(record.get("cut_off", False) for record in records),
        "could not be graded, and count as wrong": sum(bool(record.get("problem")) for record in records),
    }
    return notes + [f"{count} of {len(records)} items {what}." for what, count in counts.items() if count]


def _hash(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
