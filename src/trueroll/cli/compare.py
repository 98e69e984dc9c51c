"""`trueroll compare A B`."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from trueroll.cli.options import RUN_HELP
from trueroll.core.errors import printable
from trueroll.core.items import Json


def compare(
    a: Annotated[Path, Argument(help=f"The run before. {RUN_HELP}")],
    b: Annotated[Path, Argument(help="The run after.")],
    by: Annotated[
        Literal["group", "prompt"] | None,
        Option(help="What makes two episodes one task. Default: their group, if all scored ones have one."),
    ] = None,
    top: Annotated[int, Option(min=0, help="How many tasks and first differences to list.")] = 5,
    tokenizer: Annotated[str | None, Option(help="The model whose tokenizer gives the text.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Tell whether run B did better than run A, and where they differ."""
    from trueroll.rollouts import read_rollouts
    from trueroll.rollouts.compare import Run, compare, headline, metrics_table

    report = compare(Run(str(a), read_rollouts(a)), Run(str(b), read_rollouts(b)), by, top)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    opening = [*_runs(report), headline(report)]
    sections = (opening, _aligned(metrics_table(report)), _tasks(report), _seeds(report, tokenizer))
    print("\n\n".join(filter(None, map("\n".join, sections))))


def _runs(report: Json) -> Iterator[str]:
    for side in "ab":
        run = report[side]
        counts = {"episodes": "episodes", "unscored": "unscored", "failed": "failed"}
        counts["unpaired_tasks"] = "tasks that the other run lacks"
        said = ", ".join(f"{run[key]:,} {words}" for key, words in counts.items() if run[key])
        yield f"{side.upper()}: {run['name']} ({said})"


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()


def _tasks(report: Json) -> Iterator[str]:
    if report["scored_tasks"]:
        yield f"Reward rose on {report['better_tasks']:,} tasks and fell on {report['worse_tasks']:,}."
    for task in report["changed_most"]:
        change = f"{task['a']:.3f} -> {task['b']:.3f}"
        yield f"  task {printable(task['task'])}: {change}  {task['question'][:60]!r}"


def _seeds(report: Json, tokenizer: str | None) -> Iterator[str]:
    from trueroll.chat import Tokenizer
    from trueroll.chat.local import local_tokenizer

    given = Tokenizer.load(tokenizer) if tokenizer else None
    local = cache(local_tokenizer)

    def text(side: str, ids: list[int]) -> str:
        if (vocabulary := given or local(report[side]["model"])) is None:
            return str(ids)
        return repr(b"".join(map(vocabulary.token_bytes, ids)).decode(errors="replace"))

    seeds = report["equal_seeds"]
    if not seeds["pairs"]:
        yield "No two episodes of a task share a seed, so their tokens are not compared."
        return
    median = seeds["median_shared"]
    parting = "" if median is None else f" The others part after a median of {median:,} tokens."
    yield f"Of {seeds['pairs']:,} pairs with equal seeds, {seeds['identical']:,} are identical.{parting}"
    for found in seeds["earliest"]:
        where = f"  task {printable(found['task'])}, sample {found['sample_index']}, turn {found['turn']}"
        if found["cause"] == "prompt":
            yield f"{where}: the prompts differ"
        elif found["token_ids"] == (None, None):
            yield f"{where}: only one run has this turn"
        else:
            in_a, in_b = (
                "nothing" if token is None else text(side, [token]) + _logprob(logprob)
                for side, token, logprob in zip("ab", found["token_ids"], found["logprobs"], strict=True)
            )
            after = f" after {text('a', found['before'])}," if found["before"] else ""
            yield f"{where}, token {found['position']}:{after} A has {in_a} and B {in_b}"


def _logprob(value: float | None) -> str:
    return "" if value is None else f" (logprob {value:.2f})"
