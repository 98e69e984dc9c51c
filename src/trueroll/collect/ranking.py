"""Finds a batch reward that compares completions with one another.

collect gives such a function one completion at a time, so its rewards would mean nothing. A few pairs of a
task's rollouts are therefore also scored as one batch, where each must get the reward that it got alone.
"""

import math
from collections.abc import Awaitable, Callable

from trueroll.collect.conventions import Attempt, Verdict
from trueroll.core import RequestError

Rewards = list[float | None]
Scorer = Callable[[list[Attempt]], Awaitable[list[Verdict]]]

_PAIRS = 8
_REPEATS = 3  # A difference must repeat, so that a judge's chance does not pass for ranking.
_TOLERANCE = 0.05  # A reward model's rounding changes with its batch.


class RankingRewardError(RequestError):
    """It stops the run, since no rollout can be scored rightly."""


class RankingCheck:
    def __init__(self, name: str) -> None:
        self._name = name
        self._first_of_task: dict[int, tuple[Attempt, float | None]] = {}
        self._paired_tasks: set[int] = set()

    async def observe(self, attempt: Attempt, reward: float | None, score_batch: Scorer) -> None:
        """Take note of a reward that was given alone, and test it if its task now has a pair."""
        task = attempt.task["_ng_task_index"]
        if len(self._paired_tasks) == _PAIRS or task in self._paired_tasks:
            return
        first, first_reward = self._first_of_task.setdefault(task, (attempt, reward))
        if len(self._first_of_task) > 1024:  # With -n 1, no task ever has a pair.
            del self._first_of_task[next(iter(self._first_of_task))]
        if first.completion_ids == attempt.completion_ids:
            return
        self._paired_tasks.add(task)
        alone = [first_reward, reward]
        try:
            together = await _repeatable_other_rewards([first, attempt], alone, score_batch)
        except Exception:  # A function that cannot take two completions does not rank them.
            return
        if together is not None:
            raise RankingRewardError(
                f"--reward {self._name} compares completions: it pays {alone} for two rollouts alone, and "
                f"{together} as a batch. collect scores each rollout alone, so discard this run's rewards. "
                "Give a reward that judges one completion, and rank the groups afterwards."
            )


async def _repeatable_other_rewards(
    pair: list[Attempt], alone: Rewards, score_batch: Scorer
) -> Rewards | None:
    async def rewards(attempts: list[Attempt]) -> Rewards:
        return [reward for reward, _ in await score_batch(attempts)]

    together = await rewards(pair)
    if all(map(_close, alone, together)):
        return None
    for _ in range(_REPEATS):
        alone_again = [*await rewards(pair[:1]), *await rewards(pair[1:])]
        if alone_again != alone or await rewards(pair) != together:
            return None
    return together


def _close(alone: float | None, together: float | None) -> bool:
    if alone is None or together is None:
        return alone is together
    return math.isclose(alone, together, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
