"""Did run B do better than run A, and where do they differ? Tasks are paired, and each weighs the same."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile, zip_longest
from operator import eq
from statistics import NormalDist, fmean, median_low, stdev
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts.groups import EpisodeNumbers, opens_episode, pass_at, reported_ks
from trueroll.rollouts.images import held_digests
from trueroll.rollouts.reading import Rollout
from trueroll.rollouts.turn import Turn

PairBy = Literal["group", "prompt"]

# An interval needs this many tasks. Five can all move one way by chance more than once in 20.
FEWEST_TASKS = 6
_SHOWN_BEFORE = 8  # Sampled tokens before a difference.
_VERDICTS = {
    "better": "B is better.",
    "worse": "B is worse.",
    "unclear": "No clear change: the interval of the change includes 0, or fewer than six tasks changed.",
    "too_few_tasks": "Too few tasks to tell: an interval takes six.",
    "unscored": "No task has a reward in both runs.",
}


class _Sampled(NamedTuple):
    """What is kept of a turn: twelve bytes a token."""

    id: int
    seed: tuple[int, int] | None  # With the sample's index.
    prompt: int  # A hash of its ids and its images.
    token_ids: NDArray[np.int32]
    logprobs: NDArray[np.float64]

    @classmethod
    def of(cls, turn: Turn) -> "_Sampled":
        seed = None if turn.params is None else turn.params.seed
        return cls(
            turn.id,
            None if seed is None else (seed, turn.sample_index),
            hash((tuple(turn.prompt_token_ids), *(span.image.digest for span in turn.images))),
            np.array(turn.token_ids, np.int32),
            np.array(turn.logprobs),
        )


@dataclass
class _Episode:
    group: str | None
    numbered: bool  # Its group is only the task's place in a file.
    prompt: int  # A hash of the first input.
    question: str  # The last user message of that input.
    images: frozenset[str]  # The digests of that input's images.
    reward: float | None = None
    truncated: bool = False
    reported_tokens: int = 0  # For rows without token ids.
    turns: list[_Sampled] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return sum(len(turn.token_ids) for turn in self.turns) or self.reported_tokens

    @property
    def seed(self) -> tuple[int, int] | None:
        return self.turns[0].seed if self.turns else None


class Run:
    """A file's episodes. Failed rollouts are counted and left out."""

    def __init__(self, name: str, rollouts: Iterable[Rollout] = ()) -> None:
        self.name, self.failed = name, 0
        self.model: str | None = None
        self.episodes: dict[int, _Episode] = {}
        self._numbers = EpisodeNumbers()
        for rollout in rollouts:
            self.add(rollout)

    def add(self, rollout: Rollout) -> None:
        if rollout.failure is not None:
            self.failed += 1
            return
        number = self._numbers.of(rollout)
        if number not in self.episodes:
            numbered = rollout.group == str(rollout.task_index)
            self.episodes[number] = _Episode(rollout.group, numbered, *_task_of(rollout))
        episode = self.episodes[number]
        if opens_episode(rollout):
            episode.prompt, episode.question, episode.images = _task_of(rollout)
        if rollout.reward is not None:
            episode.reward = rollout.reward
        episode.truncated |= rollout.truncated and not rollout.unused
        match rollout.row:
            case {"response": {"usage": {"output_tokens": int(count)}}}:
                episode.reported_tokens += count
        episode.turns = sorted([*episode.turns, *map(_Sampled.of, rollout.turns)], key=lambda turn: turn.id)
        if self.model is None and rollout.turns:
            self.model = rollout.turns[0].model

    def tasks(self, by: PairBy) -> dict[object, list[_Episode]]:
        tasks: dict[object, list[_Episode]] = defaultdict(list)
        for episode in self.episodes.values():
            tasks[episode.group if by == "group" else episode.prompt].append(episode)
        if None in tasks and len(tasks) > 1 and not _rewards(tasks[None]):
            del tasks[None]  # A group often comes with the reward, so an episode that is open has neither.
        return dict(tasks)


def _task_of(rollout: Rollout) -> tuple[int, str, frozenset[str]]:
    return prompt_key(rollout), rollout.question, frozenset(held_digests(rollout.input))


def prompt_key(rollout: Rollout) -> int:
    """Equal, within one process, for rollouts that began with the same messages."""
    instructions = (rollout.row.get("responses_create_params") or {}).get("instructions")
    items = [{key: value for key, value in item.items() if key != "id"} for item in rollout.input]
    return hash(json.dumps([instructions, items], sort_keys=True))


def estimate(values: Sequence[float], low: float = -math.inf, high: float = math.inf) -> Json:
    """A mean over tasks, and its 95% interval if there are enough of them. `low` and `high` bound a value."""
    mean = fmean(values)
    if len(values) < FEWEST_TASKS:
        return {"mean": mean, "low": None, "high": None}
    margin = student_975(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return {"mean": mean, "low": max(mean - margin, low), "high": min(mean + margin, high)}


def student_975(degrees: int) -> float:
    """The 97.5th percentile of Student's t, by Cornish and Fisher's series: within 0.2% from 5 degrees on."""
    z = NormalDist().inv_cdf(0.975)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / degrees**power for power, term in enumerate(terms))


class _Divergence(NamedTuple):
    """The first difference between two episodes of one task and one seed."""

    turn: int
    cause: Literal["token", "prompt", "end"]  # Another token was drawn; the prompts differ; one has stopped.
    shared: int  # Sampled tokens of the episode before it.
    position: int = 0  # In the turn's output.
    before: Sequence[int] = ()  # The last few ids that this turn sampled before the difference.
    token_ids: Sequence[int | None] = (None, None)
    logprobs: Sequence[float | None] = (None, None)


class _Pair(NamedTuple):
    name: str
    a: list[_Episode]
    b: list[_Episode]


def compare(a: Run, b: Run, by: PairBy | None = None, top: int = 5) -> Json:
    """The report, as docs/reference/compare.md describes it."""
    for run in (a, b):
        if not run.episodes:
            raise DataError(f"{run.name} holds no rollouts that finished. Check the path.")
    lacks_groups = None in a.tasks("group") or None in b.tasks("group")
    paired_by = by or ("prompt" if lacks_groups else "group")
    pairs = _pairs(a, b, paired_by)
    if by is None:
        _check_questions(pairs, a, b)
    scored = [pair for pair in pairs if _rewards(pair.a) and _rewards(pair.b)]
    metrics = {}
    if scored:
        metrics["reward"] = _metric(scored, lambda episodes: fmean(_rewards(episodes)))
        fewest = min(len(_rewards(side)) for pair in scored for side in (pair.a, pair.b))
        for k in reported_ks(fewest):
            metrics[f"pass@{k}"] = _metric(scored, partial(_passes, k), is_share=True)
    metrics["tokens"] = _metric(pairs, lambda episodes: fmean(episode.tokens for episode in episodes))
    metrics["truncated"] = _metric(
        pairs, lambda episodes: fmean(episode.truncated for episode in episodes), is_share=True
    )
    changes = sorted(map(_change, scored), key=lambda change: -abs(change["b"] - change["a"]))
    return {
        "a": _counts(a, paired_by, len(pairs)),
        "b": _counts(b, paired_by, len(pairs)),
        "paired_by": paired_by,
        "tasks": len(pairs),
        "scored_tasks": len(scored),
        "verdict": _verdict(metrics.get("reward"), sum(change["a"] != change["b"] for change in changes)),
        "metrics": metrics,
        "better_tasks": sum(change["b"] > change["a"] for change in changes),
        "worse_tasks": sum(change["b"] < change["a"] for change in changes),
        "changed_most": [change for change in changes[:top] if change["a"] != change["b"]],
        "equal_seeds": _equal_seeds(pairs, top),
    }


def headline(report: Json) -> str:
    scored = report["scored_tasks"]
    partly = f", {scored:,} with rewards in both" if 0 < scored < report["tasks"] else ""
    verdict = _VERDICTS[report["verdict"]]
    return f"{report['tasks']:,} tasks, paired by {report['paired_by']}{partly}. {verdict}"


def metrics_table(report: Json) -> list[list[str]]:
    """The cells that the terminal and the viewer show, under a row of headings."""
    rows = [["", "A", "B", "B - A (95% interval)"]]
    for name, metric in report["metrics"].items():
        style = ".1f" if name == "tokens" else ".3f"
        means = [_cell(style, **metric[side]) for side in "ab"]
        rows.append([name, *means, _cell("+" + style, **metric["change"])])
    return rows


def _cell(style: str, mean: float, low: float | None, high: float | None) -> str:
    return f"{mean:{style}}" if low is None else f"{mean:{style}} ({low:{style}} to {high:{style}})"


def _pairs(a: Run, b: Run, by: PairBy) -> list[_Pair]:
    ours, theirs = a.tasks(by), b.tasks(by)
    if None in ours or None in theirs:
        name = a.name if None in ours else b.name
        raise DataError(f"{name} has episodes without a group. Pair the tasks with --by prompt.")
    pairs = [
        _Pair(episodes[0].group or f"#{place}", episodes, theirs[key])
        for place, (key, episodes) in enumerate(ours.items())
        if key in theirs
    ]
    if not pairs:
        other = "prompt" if by == "group" else "group"
        raise DataError(
            f"{a.name} and {b.name} have no {by} in common. Check the files, or try --by {other}."
        )
    return pairs


def _check_questions(pairs: Sequence[_Pair], a: Run, b: Run) -> None:
    """A task's place in its file pairs it rightly only if both runs read the same file."""
    remedy = "Pair equal prompts with --by prompt, or these all the same with --by group."
    for name, (ours, *_), (theirs, *_) in pairs:
        if not (ours.numbered or theirs.numbered):
            continue
        if ours.question != theirs.question:
            raise DataError(
                f"Task {name} is {ours.question!r:.60} in {a.name}, but {theirs.question!r:.60} in "
                f"{b.name}. {remedy}"
            )
        if ours.images != theirs.images:
            raise DataError(f"Task {name} has other images in {b.name} than in {a.name}. {remedy}")


def _rewards(episodes: Sequence[_Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def _passes(k: int, episodes: Sequence[_Episode]) -> float:
    return pass_at(k, _rewards(episodes))


def _metric(
    pairs: Sequence[_Pair], of_task: Callable[[list[_Episode]], float], is_share: bool = False
) -> Json:
    bounds, spread = ((0, 1), (-1, 1)) if is_share else ((), ())
    try:
        a, b = [of_task(pair.a) for pair in pairs], [of_task(pair.b) for pair in pairs]
        changes = [after - before for before, after in zip(a, b, strict=True)]
        return {"a": estimate(a, *bounds), "b": estimate(b, *bounds), "change": estimate(changes, *spread)}
    except (OverflowError, AttributeError):  # `stdev` raises AttributeError for an infinity.
        raise DataError("The rewards are too large to average. Scale them down.") from None


def _verdict(reward: Json | None, changed_tasks: int) -> str:
    if reward is None:
        return "unscored"
    if reward["change"]["low"] is None:
        return "too_few_tasks"
    if changed_tasks < FEWEST_TASKS:  # Tasks that did not change narrow the interval, but are no evidence.
        return "unclear"
    if reward["change"]["low"] > 0:
        return "better"
    return "worse" if reward["change"]["high"] < 0 else "unclear"


def _change(pair: _Pair) -> Json:
    means = {"a": fmean(_rewards(pair.a)), "b": fmean(_rewards(pair.b))}
    return {"task": pair.name, "question": pair.a[0].question[:200], **means}


def _counts(run: Run, by: PairBy, paired: int) -> Json:
    return {
        "name": run.name,
        "model": run.model,
        "episodes": len(run.episodes),
        "unscored": sum(episode.reward is None for episode in run.episodes.values()),
        "failed": run.failed,
        "unpaired_tasks": len(run.tasks(by)) - paired,
    }


def _equal_seeds(pairs: Sequence[_Pair], top: int) -> Json:
    count, found = 0, []
    for name, ours, theirs in pairs:
        by_seed = defaultdict(list)
        for episode in theirs:
            by_seed[episode.seed].append(episode)
        for episode in ours:
            if episode.seed and (twins := by_seed[episode.seed]):
                count += 1
                if divergence := _divergence(episode.turns, twins.pop(0).turns):
                    found.append({"task": name, "sample_index": episode.seed[1], **divergence._asdict()})
    found.sort(key=lambda divergence: divergence["shared"])
    return {
        "pairs": count,
        "identical": count - len(found),
        "median_shared": median_low(divergence["shared"] for divergence in found) if found else None,
        "earliest": found[:top],
    }


def _divergence(a: Sequence[_Sampled], b: Sequence[_Sampled]) -> _Divergence | None:
    shared = 0
    for turn, (ours, theirs) in enumerate(zip_longest(a, b)):
        if ours is None or theirs is None:
            return _Divergence(turn, "end", shared)
        if ours.prompt != theirs.prompt:
            return _Divergence(turn, "prompt", shared)
        position = shared_length(ours.token_ids.tolist(), theirs.token_ids.tolist())
        shared += position
        ids = [_at(side.token_ids, position) for side in (ours, theirs)]
        if ids != [None, None]:
            before = ours.token_ids[:position][-_SHOWN_BEFORE:].tolist()
            logprobs = [_at(side.logprobs, position) for side in (ours, theirs)]
            return _Divergence(
                turn, "end" if None in ids else "token", shared, position, before, ids, logprobs
            )
    return None


def shared_length(a: Iterable[object], b: Iterable[object]) -> int:
    """The length of the common prefix."""
    return sum(takewhile(bool, map(eq, a, b)))


def _at(values: NDArray[Any], position: int) -> Any:
    """None past the end, and for what JSON cannot hold."""
    return values[position].item() if position < len(values) and np.isfinite(values[position]) else None
