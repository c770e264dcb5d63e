from typing import Annotated

import typer

from maple_core.terminal import JsonFlag, command

app = typer.Typer()


@app.command()
def push(
    dataset: Annotated[str, typer.Argument(help="A dataset of either format.")],
    repo_id: Annotated[str, typer.Argument(help="The repository, as user/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone read it.")] = False,
    license: Annotated[
        str | None,
        typer.Option("--license", "--licence", help="For the card, such as cc-by-4.0. Later pushes keep it."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of another MAPLE dataset in the repository.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Print files and bytes against the hub's limits; upload nothing."),
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Upload a dataset to the Hugging Face hub, privately. Run it again to resume or to update."""
    with command(json, extra="data") as output:
        from maple_data import hub

        report = hub.push(dataset, repo_id, public=public, license=license, replace=replace, dry_run=dry_run)
        output.result(report.to_dict(), str(report).splitlines())
