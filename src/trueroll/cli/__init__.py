"""The `trueroll` command. Each subcommand's module imports its heavy parts when it runs."""

import sys
import traceback
from importlib import import_module

import typer

from trueroll.cli.help import GroupedCommand
from trueroll.core import TruerollError
from trueroll.host.resources import conserve_address_space, out_of_memory_message

COMMANDS = ("collect", "verify", "serve", "audit", "view", "compare", "export", "selftest")


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Token-exact rollouts for reinforcement learning on language models.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in COMMANDS:
        app.command(name, cls=GroupedCommand)(getattr(import_module(f"trueroll.cli.{name}"), name))
    return app


def main() -> None:
    conserve_address_space()
    reserve = bytes(8 << 20)  # Address space, to say so in if all the rest is used up.
    try:
        build_app()(prog_name="trueroll")
    except (SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:
        del reserve
        if message := out_of_memory_message(error):
            print(f"error: {message}", file=sys.stderr)
        elif isinstance(error, TruerollError):
            print(f"error: {error}", file=sys.stderr)
        else:
            traceback.print_exc()
        sys.exit(2)  # Never Python's own 1, which `verify` and `audit` give for "differs".
