"""The top level of a command: its subcommands, `--help` and `--version`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from maple_core.version import __version__


def make_app(name: str, description: str, parts: Sequence[typer.Typer]) -> typer.Typer:
    app = typer.Typer(
        help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
    )
    for part in parts:
        app.add_typer(part)

    @app.callback(invoke_without_command=True)
    def main(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
        if version:
            print(name, __version__)
            raise typer.Exit

    return app
