"""`maple-data typeset`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maple_core.terminal import JsonFlag, command, counted

if TYPE_CHECKING:
    from maple_data.typeset import Report

app = typer.Typer()

_LOSSES = {
    "formula": "formulas that could not be typeset",
    "diagram": "diagrams",
    "image": "images",
    "glyph": "characters that no font has",
    "passage": "paragraphs that do not parse",
    "included_file": "included files, which are never read",
}
_FAILURES_SHOWN = 10


@app.command()
def typeset(
    text: Annotated[list[str], typer.Argument(help="Markdown, LaTeX, text or JSONL files; folders; globs.")],
    out: Annotated[Path, typer.Option(help="The folder for pdfs/ and text.jsonl.")],
    syntax: Annotated[
        str | None,
        typer.Option("--from", help="markdown, latex or text. Default: by suffix, and markdown for rows."),
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(help="A column to typeset; repeat for several. Default: text, or problem and solution."),
    ] = None,
    preamble: Annotated[Path | None, typer.Option(help="A file of LaTeX macro definitions.")] = None,
    workers: Annotated[
        int | None, typer.Option(help="The number of processes. Default: one per core.")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which one document fails.")] = 600,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 3 if any document fails.")] = False,
    json: JsonFlag = False,
) -> None:
    """Typeset text as clean PDFs, and write the same content as JSONL."""
    with command(json, extra="data") as output:
        from maple_data.typeset import typeset

        report = typeset(
            text, out, syntax=syntax, fields=field or (), preamble=preamble, workers=workers, timeout=timeout
        )
        code = 1 if not report.written else 3 if strict and report.failed else 0
        output.result(report.as_dict(), _summary(report), code)


def _summary(report: "Report") -> list[str]:
    lines = [
        f"Typeset {report.written:,} of {counted(report.documents, 'document')} "
        f"on {counted(report.pages, 'page')}, keeping {report.kept:.1%} of the source."
    ]
    counts = {f"{name}, left out of both outputs": report.losses[kind] for kind, name in _LOSSES.items()} | {
        "uses of undefined macros, shown as their names or arguments (define them with --preamble)": (
            report.losses["undefined_macro"]
        ),
        "duplicate documents, left out of both outputs": report.duplicates,
        "documents reused from an earlier run": report.reused,
        "PDFs of an earlier run removed, as their documents are no longer in the inputs": report.removed,
        "failed documents": report.failed,
    }
    lines += [f"{count:>9,}  {name}" for name, count in counts.items() if count]
    lines += [
        f"{'':11}{failure['source']}: {failure['reason']}" for failure in report.failures[:_FAILURES_SHOWN]
    ]
    return [*lines, f"PDFs:   {report.pdfs}", f"Text:   {report.text}", f"Ledger: {report.ledger}"]
