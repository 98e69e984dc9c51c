"""`trueroll view FILE`."""

import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trueroll.cli.options import with_flag_groups
from trueroll.cli.verify import ScoringFlags
from trueroll.core import RequestError


@with_flag_groups
def view(
    file: Annotated[Path, Argument(help="Rollouts of trueroll or NeMo Gym.")],
    scoring: ScoringFlags,
    out: Annotated[Path | None, Option(help="The page to write. Default: FILE, ending in .html.")] = None,
    tokenizer: Annotated[str | None, Option(help="The model whose tokenizer gives the text.")] = None,
    show: Annotated[bool, Option("--open/--no-open", help="Open the page in a browser.")] = True,
) -> None:
    """Write a rollout file as one self-contained web page. With --model, it also shows each token's gap."""
    from collections.abc import Iterator

    from trueroll.chat import Tokenizer
    from trueroll.rollouts import read_rollouts
    from trueroll.viewer.page import write_page

    notes: list[str] = []
    skipped = 0

    def skip(line: int, reason: str) -> None:
        nonlocal skipped
        if not skipped:
            notes.append(f"Line {line} is left out: {reason}.")
        skipped += 1

    def all_notes() -> Iterator[str]:
        yield from notes
        if skipped > 1:
            yield f"So are {skipped - 1} more."

    if not scoring.model and scoring != ScoringFlags():
        raise RequestError("The scoring flags apply to the gap view only. Add --model, or leave them out.")
    out = out or file.parent / f"{file.stem}.html"
    rollouts = read_rollouts(file, on_error=skip, on_note=notes.append)
    vocabulary = Tokenizer.load(tokenizer) if tokenizer else None
    if scoring.model:
        with scoring.open_verifier() as verifier:
            gaps, vocabulary = verifier.check(rollouts), vocabulary or verifier.tokenizer
            count = write_page(gaps, out, title=file.name, tokenizer=vocabulary, notes=all_notes())
    else:
        plain = ((rollout, None) for rollout in rollouts)
        count = write_page(plain, out, title=file.name, tokenizer=vocabulary, notes=all_notes())
    for note in all_notes():
        print(note, file=sys.stderr)
    print(f"Wrote {count:,} rollouts to {out}")
    # Without a screen, Python would start a text browser in this terminal.
    has_screen = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY", "BROWSER"} & os.environ.keys()
    if show and has_screen and sys.stdout.isatty():
        import webbrowser

        webbrowser.open(out.resolve().as_uri())
