"""`trueroll view FILE [OTHER]`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from trueroll.cli.options import RUN_HELP, with_flag_groups
from trueroll.cli.verify import ScoringFlags
from trueroll.core import RequestError


@with_flag_groups
def view(
    file: Annotated[Path, Argument(help=RUN_HELP)],
    scoring: ScoringFlags,
    other: Annotated[Path | None, Argument(help="A second run, to show beside the first.")] = None,
    by: Annotated[
        Literal["group", "prompt"] | None, Option(help="What makes two episodes one task, as in compare.")
    ] = None,
    out: Annotated[Path | None, Option(help="The page to write. Default: FILE, ending in .html.")] = None,
    tokenizer: Annotated[str | None, Option(help="The model whose tokenizer gives the text.")] = None,
    show: Annotated[bool, Option("--open/--no-open", help="Open the page in a browser.")] = True,
) -> None:
    """Write one or two rollout files as a self-contained web page. --model adds each token's gap."""
    from contextlib import nullcontext
    from functools import partial

    from trueroll.chat import Tokenizer
    from trueroll.rollouts import read_rollouts
    from trueroll.rollouts.permissions import umask_like
    from trueroll.rollouts.records import record_files
    from trueroll.viewer.page import Source, write_page

    notes: list[str] = []

    def skip(path: Path, line: int, reason: str) -> None:
        notes.append(f"Line {line} of {path.name} is left out: {reason}.")

    if not scoring.model and scoring != ScoringFlags():
        raise RequestError("The scoring flags apply to the gap view only. Add --model, or leave them out.")
    paths = [file] if other is None else [file, other]
    out = out or file.parent / f"{'-vs-'.join(path.stem.replace('*', '') or 'run' for path in paths)}.html"
    vocabulary = Tokenizer.load(tokenizer) if tokenizer else None
    with scoring.open_verifier() if scoring.model else nullcontext() as verifier:
        sources = []
        for path in paths:
            rollouts = read_rollouts(path, on_error=partial(skip, path), on_note=notes.append)
            name = str(path) if other and other.name == file.name else path.name
            sources.append(
                Source(name, verifier.check(rollouts) if verifier else ((r, None) for r in rollouts))
            )
        vocabulary = vocabulary or (verifier.checkpoints.tokenizer if verifier else None)
        with umask_like(record_files(paths)):
            count = write_page(sources, out, by=by, tokenizer=vocabulary, notes=notes)
    for note in notes:
        print(note, file=sys.stderr)
    print(f"Wrote {count:,} rollouts to {out}")
    # Without a screen, Python would start a text browser in this terminal.
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    if show and has_screen and sys.stdout.isatty():
        import webbrowser

        webbrowser.open(out.resolve().as_uri())
