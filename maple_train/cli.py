"""The `maple-train` command."""

import typer

from maple_train.commands import evaluate, train

app = typer.Typer(
    help="Train a language model on page latents and text, and measure what changed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (train, evaluate):
    app.add_typer(module.app)
