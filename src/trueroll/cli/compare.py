"""`trueroll compare A B`."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from trueroll.core.errors import printable
from trueroll.core.items import Json

_VERDICTS = {
    "better": "B is better.",
    "worse": "B is worse.",
    "unclear": "No clear change: the interval of the change includes 0, or fewer than six tasks changed.",
    "too_few_tasks": "Too few tasks to tell: an interval takes six.",
    "unscored": "No task has a reward in both runs.",
}


def compare(
    a: Annotated[Path, Argument(help="Rollouts of trueroll or NeMo Gym: the run before.")],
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
    from trueroll.chat import Tokenizer
    from trueroll.chat.local import local_tokenizer
    from trueroll.rollouts import read_rollouts
    from trueroll.rollouts.compare import Run, compare

    report = compare(Run(str(a), read_rollouts(a)), Run(str(b), read_rollouts(b)), by, top)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    given = Tokenizer.load(tokenizer) if tokenizer else None

    @cache
    def vocabulary(side: str) -> Tokenizer | None:
        return given or local_tokenizer(report[side]["model"])

    def text(side: str, ids: list[int]) -> str:
        if (own := vocabulary(side)) is None:
            return str(ids)
        return repr(b"".join(map(own.token_bytes, ids)).decode(errors="replace"))

    sections = (_runs(report), _metrics(report), _tasks(report), _seeds(report["equal_seeds"], text))
    print("\n\n".join(filter(None, map("\n".join, sections))))


def _runs(report: Json) -> Iterator[str]:
    for side in "ab":
        run = report[side]
        counts = {"episodes": "episodes", "unscored": "unscored", "failed": "failed"}
        counts["unpaired_tasks"] = "tasks that the other run lacks"
        said = ", ".join(f"{run[key]:,} {words}" for key, words in counts.items() if run[key])
        yield f"{side.upper()}: {run['name']} ({said})"
    scored = report["scored_tasks"]
    partly = f", {scored:,} with rewards in both" if 0 < scored < report["tasks"] else ""
    verdict = _VERDICTS[report["verdict"]]
    yield f"{report['tasks']:,} tasks, paired by {report['paired_by']}{partly}. {verdict}"


def _metrics(report: Json) -> Iterator[str]:
    rows = [["", "A", "B", "B - A (95% interval)"]]
    for name, metric in report["metrics"].items():
        style = ".1f" if name == "tokens" else ".3f"
        cells = _estimate(metric["a"], style), _estimate(metric["b"], style)
        rows.append([name, *cells, _estimate(metric["change"], "+" + style)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()


def _estimate(estimate: Json, style: str) -> str:
    interval = (
        "" if estimate["low"] is None else f" ({estimate['low']:{style}} to {estimate['high']:{style}})"
    )
    return f"{estimate['mean']:{style}}{interval}"


def _tasks(report: Json) -> Iterator[str]:
    if report["scored_tasks"]:
        yield f"Reward rose on {report['better_tasks']:,} tasks and fell on {report['worse_tasks']:,}."
    for task in report["changed_most"]:
        change = f"{task['a']:.3f} -> {task['b']:.3f}"
        yield f"  task {printable(task['task'])}: {change}  {task['question'][:60]!r}"


def _seeds(seeds: Json, text: Callable[[str, list[int]], str]) -> Iterator[str]:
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
