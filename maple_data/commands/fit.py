"""`maple-data fit-vae`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maple_core.errors import UsageError
from maple_core.terminal import JsonFlag, command, counted

if TYPE_CHECKING:
    from maple_data.fit.run import FitReport

app = typer.Typer()


@app.command("fit-vae")
def fit_vae(
    pdfs: Annotated[list[str], typer.Option(help="A folder, file, glob or URL of PDFs. May be repeated.")],
    out: Annotated[Path, typer.Option(help="The folder to write the VAE to.")],
    vae: Annotated[str | None, typer.Option(help="The page VAE to start from, if not the built-in.")] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Start from random weights.")] = False,
    minutes: Annotated[float, typer.Option(help="How long to train, after rendering.")] = 3,
    steps: Annotated[int | None, typer.Option(help="Stop after this many steps, if that is sooner.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="Default: one that suits the device.")] = None,
    device: Annotated[str, typer.Option(help="Where to train: cpu or cuda.")] = "cpu",
    workers: Annotated[int | None, typer.Option(help="Number of rendering processes.")] = None,
    password: Annotated[list[str] | None, typer.Option(help="Tried on locked PDFs. May be repeated.")] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**63 - 1, metavar="N", help="Seed for pages and batches.")
    ] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model in --out.")] = False,
    json: JsonFlag = False,
) -> None:
    """Fine-tune the page VAE on your PDFs, and score it on pages held out."""
    with command(json, extra="data") as output:
        if from_scratch and vae:
            raise UsageError("--from-scratch and --vae both say where to start. Pass one of them.")
        from maple_data.fit import run

        report = run.fit_vae(
            pdfs,
            out,
            start=None if from_scratch else vae or "page",
            minutes=minutes,
            steps=steps,
            learning_rate=learning_rate,
            device=device,
            workers=workers,
            passwords=password or (),
            seed=seed,
            overwrite=overwrite,
        )
        output.result(asdict(report), _summary(report))


def _summary(report: "FitReport") -> list[str]:
    pages = counted(report.held_out_pages, "page")
    scored = {
        "documents": f"{pages} of held-out documents",
        "pages": f"{pages} held out of the training documents",
        "nothing": f"{pages}, also trained on, since none could be held out",
    }[report.held_out]
    lines = [f"Could not read {file['source']}: {file['reason']}" for file in report.failed_files]
    lines.append(f"PSNR on {scored}:")
    lines.append(
        f"  {report.before:.2f} dB before, {report.after:.2f} dB after {counted(report.steps, 'step')}."
    )
    if not report.improved:
        lines.append("That is no gain, so the starting weights were saved. Try more --minutes or more PDFs.")
    lines.append(f"Build with it: maple-data build --pdfs DIR --vae {shlex.quote(report.out)}")
    return lines
