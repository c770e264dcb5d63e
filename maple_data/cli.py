"""The `maple-data` command."""

import typer

from maple_data.commands import build, fit, inspect, push, show, typeset

app = typer.Typer(
    help="Turn PDFs into datasets of page latents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (build, inspect, show, push, typeset, fit):
    app.add_typer(module.app)
