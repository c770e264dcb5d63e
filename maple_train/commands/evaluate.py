"""`maple-train eval`, `grade` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from maple_core.terminal import JsonFlag, command

if TYPE_CHECKING:
    from maple_train.evaluation.runner import Evaluation

app = typer.Typer()


@app.command("eval")
def evaluate(
    model: Annotated[
        str, typer.Argument(help="A run, one of its checkpoints, a model's folder or a hub id.")
    ],
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            help="Separated by commas: math500, gsm8k, olympiadbench, aime24, mmlu, mmlu_math, mmlu_pro, "
            "mmlu_pro_math. Default: all, or all in --data."
        ),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="A folder of files named after the tasks, in place of the hub.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Score a fixed random sample of each task.")] = None,
    metrics: Annotated[
        str, typer.Option(help="accuracy, bpb (bits per byte of the reference solutions) or both.")
    ] = "accuracy,bpb",
    checkpoints: Annotated[
        Literal["ends", "last", "all"],
        typer.Option(help="Of a run: the base model and the last checkpoint, the last alone, or all."),
    ] = "ends",
    shots: Annotated[int, typer.Option(help="Worked examples before each question.")] = 4,
    chat: Annotated[
        bool | None, typer.Option(help="Use the chat template. Default: for checkpoints after an sft stage.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(help="Longest response; at most half the context.")] = 1024,
    batch_size: Annotated[int, typer.Option(help="Items run, and saved, at a time.")] = 8,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let a model outside a run execute its own code.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help="Where scores and outputs go. Default: RUN/eval, or evals/MODEL.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Score a run or any model on benchmarks. Running it again resumes."""
    with command(json, extra="eval") as output:
        from maple_train.evaluation import runner

        options = runner.Options(
            tasks=_names(",".join(tasks or [])),
            data=data,
            limit=limit,
            metrics=_names(metrics.replace("both", "accuracy,bpb")),
            checkpoints=checkpoints,
            shots=shots,
            chat=chat,
            max_new_tokens=max_new_tokens,
            batch_size=batch_size,
            device=device,
            trust_remote_code=trust_remote_code,
            out=out,
        )
        evaluation = runner.evaluate(model, options)
        output.result(evaluation.summary(), _score_table(evaluation))


@app.command()
def grade(
    file: Annotated[
        str, typer.Argument(help='JSON Lines with rows such as {"response": "...", "gold": "42"}.')
    ],
    timeout: Annotated[float, typer.Option(help="CPU seconds for one row, after which it is wrong.")] = 5.0,
    json: JsonFlag = False,
) -> None:
    """Mark mathematical responses against gold answers."""
    with command(json, extra="eval") as output:
        from maple_train.evaluation.grader import grade_file
        from maple_train.evaluation.intervals import wilson
        from maple_train.evaluation.results import format_score

        marks = grade_file(file, timeout)
        right = sum(mark.correct for mark in marks)
        score = wilson(right, len(marks))
        problems = [{"row": row, "reason": mark.problem} for row, mark in enumerate(marks, 1) if mark.problem]
        data = {
            "correct": [mark.correct for mark in marks],
            "answers": [mark.answer for mark in marks],
            "rows": len(marks),
            "accuracy": score.value,
            "low": score.low,
            "high": score.high,
            "ungraded": problems,
        }
        accuracy = format_score("accuracy", score.value, score.low, score.high)
        lines = [f"{right:,} of {len(marks):,} correct: {accuracy} per cent, with its 95% interval."]
        lines += [f"Row {problem['row']} {problem['reason']}, and counts as wrong." for problem in problems]
        output.result(data, "\n".join(lines))


@app.command()
def report(
    runs: Annotated[list[str], typer.Argument(help="Runs, and other models that eval has scored.")],
    out: Annotated[Path, typer.Option(help="The page. PNGs and JSON go in a folder beside it.")] = Path(
        "report.html"
    ),
    pages: Annotated[
        int, typer.Option(help="Held-out pages for reconstructions and geometry. 0 loads no model.")
    ] = 2,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    json: JsonFlag = False,
) -> None:
    """Compare runs on one self-contained HTML page."""
    with command(json, extra="eval") as output:
        from maple_train.analysis.report import write_report

        written = write_report(runs, out, pages=pages, device=device)
        output.result(written.summary(), "\n".join([*written.findings, *written.missing, f"Wrote {out}"]))


def _names(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def _score_table(evaluation: "Evaluation") -> str:
    from maple_train.evaluation.results import METRICS, format_score

    rows = [["model", "task", "metric", "score [95% interval]", "items"]]
    notes = []
    for result in evaluation.results:
        name = {None: result.model, 0: "base"}.get(result.step, f"{result.model}, step {result.step}")
        for score in result.scores:
            metric = METRICS[score.metric] + (", %" if score.metric == "accuracy" else "")
            value = format_score(score.metric, score.value, score.low, score.high)
            rows.append([name, score.task, metric, value, f"{len(score.items):,}"])
            notes += [f"{score.task}: {note}" for note in score.notes]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([*table, "", *dict.fromkeys(notes), f"Scores and outputs are in {evaluation.folder}"])
