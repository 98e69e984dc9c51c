"""The `trueroll` command. Each subcommand's module imports its heavy parts when it runs."""

import sys
from importlib import import_module

import typer

from trueroll.core import TruerollError

COMMANDS = ("collect", "verify", "serve", "audit", "view", "export")


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Token-exact rollouts for reinforcement learning on language models.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(lambda: None)
    for name in COMMANDS:
        app.command(name)(getattr(import_module(f"trueroll.cli.{name}"), name))
    return app


def main() -> None:
    try:
        build_app()(prog_name="trueroll")
    except TruerollError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
