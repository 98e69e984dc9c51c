"""`trueroll verify FILE...`."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from trueroll.cli.options import FILES_HELP, named_adapters, with_flag_groups

if TYPE_CHECKING:
    from trueroll.audit.verifier import Verifier

ScorerChoice = Literal["auto", "engine", "transformers"]


@dataclass(frozen=True)
class ScoringFlags:
    model: Annotated[
        list[str] | None, Option(help="MODEL, or VERSION=MODEL for one weight version; repeatable.")
    ] = None
    lora_modules: Annotated[
        list[str] | None, Option(help="NAME=PATH: the adapter of that name's turns, on --model; repeatable.")
    ] = None
    logits_processors: Annotated[list[str] | None, Option(help="module:Class to replay; repeatable.")] = None
    assume: Annotated[
        list[str] | None, Option(help="SETTING=VALUE for rows that another server sampled; repeatable.")
    ] = None
    dtype: Annotated[str | None, Option(help="int16, bfloat16 or float32, for rows that record none.")] = None
    scorer: Annotated[ScorerChoice, Option(help="auto takes the engine where it can.")] = "auto"
    device: Annotated[
        str, Option(help="cpu, cuda, cuda:N or auto. On cuda, all but int16 goes to transformers.")
    ] = "cpu"
    threads: Annotated[
        int | None, Option(help="CPU threads. Default: the cores that this process may use.")
    ] = None

    @contextmanager
    def open_verifier(self) -> Iterator["Verifier"]:
        from trueroll.audit.checkpoints import Checkpoints
        from trueroll.audit.settings import parse_assumed
        from trueroll.audit.verifier import Verifier

        checkpoints = Checkpoints(
            self.model or (),
            adapters=named_adapters(self.lora_modules),
            dtype=self.dtype,
            scorer=self.scorer,
            device=self.device,
            threads=self.threads,
            logits_processors=self.logits_processors or (),
        )
        with closing(checkpoints):
            yield Verifier(checkpoints, parse_assumed(self.assume or ()))


@with_flag_groups
def verify(
    files: Annotated[list[Path], Argument(help=FILES_HELP)],
    scoring: ScoringFlags,
    allow_rounding: Annotated[
        bool,
        Option("--allow-rounding", help="Exit 0, not 3, if another server's rows differ by rounding only."),
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print the report as one JSON object.")] = False,
) -> None:
    """Recompute a file's logprobs and masks. Exits 0 if every bit agrees, and otherwise names the cause.

    Without --model it checks lengths and contiguity only.
    """
    from rich.console import Console

    console = Console(stderr=True, force_terminal=sys.stderr.isatty())
    with scoring.open_verifier() as verifier, console.status("Verifying") as status:
        report = verifier.verify(files, lambda rows: status.update(f"Verifying: {rows:,} rows"))
    print(json.dumps(report.to_json(), indent=2) if as_json else report)
    codes = {"exact": 0, "well_formed": 0, "rounding_only": 0 if allow_rounding else 3}
    raise typer.Exit(codes.get(report.verdict, 1))
