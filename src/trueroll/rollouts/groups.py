"""Episodes, and groups of them: several rows may be one attempt, and several attempts one task's."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import comb

from trueroll.rollouts.reading import Rollout


class EpisodeNumbers:
    """Numbers the episodes of some rollouts from 0, so that an episode with many branches counts once."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._seen: Counter[Hashable] = Counter()

    def of(self, rollout: Rollout) -> int:
        name = rollout.group, rollout.episode, rollout.rollout_index
        outlived_episode = bool(rollout.turns) and rollout.turns[0].fork == "closed"
        # A branch that was seen before belongs to another episode: one without a name, or of the same name.
        self._seen[name, rollout.branch] += not outlived_episode
        return self._numbers.setdefault((name, max(self._seen[name, rollout.branch], 1)), len(self._numbers))


def reported_ks(n: int) -> list[int]:
    return sorted({1, min(4, n), n})


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these attempts include one with a reward of 1 or more."""
    wrong = sum(reward < 1 for reward in rewards)
    return 1 - comb(wrong, k) / comb(len(rewards), k)
