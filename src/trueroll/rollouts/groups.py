"""Episodes, and groups of them: several rows may be one attempt, and several attempts one task's."""

from collections.abc import Hashable, Sequence
from math import comb

from trueroll.rollouts.reading import Rollout


class EpisodeNumbers:
    """Numbers the episodes of some rollouts from 0, so that an episode with many branches counts once."""

    def __init__(self) -> None:
        self._count = 0
        self._latest: dict[Hashable, tuple[int, set[int]]] = {}  # By name: a number, and the branches seen.

    def of(self, rollout: Rollout) -> int:
        name = rollout.group, rollout.episode, rollout.rollout_index
        branch = set() if _outlived_episode(rollout) else {rollout.branch}
        # A branch that was seen before belongs to another episode: one without a name, or of the same name.
        if name not in self._latest or branch & self._latest[name][1]:
            self._latest[name] = self._count, set()
            self._count += 1
        number, branches = self._latest[name]
        branches |= branch
        return number


def _outlived_episode(rollout: Rollout) -> bool:
    return bool(rollout.turns) and rollout.turns[0].fork == "closed"


def opens_episode(rollout: Rollout) -> bool:
    """Whether its input is the task. The first branch's may be a sub-agent's, since that ends earlier."""
    return bool(rollout.turns) and rollout.turns[0].id == 0 and not _outlived_episode(rollout)


def reported_ks(n: int) -> list[int]:
    return sorted({1, min(4, n), n})


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these attempts include one with a reward of 1 or more."""
    wrong = sum(reward < 1 for reward in rewards)
    return 1 - comb(wrong, k) / comb(len(rewards), k)
