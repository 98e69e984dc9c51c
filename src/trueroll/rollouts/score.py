"""What a client says about an episode, and where that goes in the episode's rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from trueroll.core.items import Json
from trueroll.rollouts.turn import typed

FORMAT_KEYS = ("responses_create_params", "response", "reward", "trueroll")


@dataclass(frozen=True)
class Score:
    """None stands for what has not been said."""

    reward: float | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)  # Further keys for the rows.
    group: str | None = None  # Episodes of one group are attempts at one task.
    turn_rewards: Mapping[int, float] = field(default_factory=dict)  # By turn id.

    @property
    def measured_reward(self) -> float | None:
        """None also for a reward that the client has marked as no measurement."""
        return None if self.extra.get("mask_sample") is True else self.reward

    def updated(self, later: "Score") -> "Score":
        return Score(
            self.reward if later.reward is None else later.reward,
            {**self.extra, **later.extra},
            self.group if later.group is None else later.group,
            {**self.turn_rewards, **later.turn_rewards},
        )

    def apply(self, row: Json) -> None:
        """Enter it in one row of the episode, over whatever was entered before."""
        header = row.pop("trueroll")
        if self.reward is not None:
            if row.get("reward") is None:
                row.pop("mask_sample", None)
            row["reward"] = self.reward
        row |= {key: value for key, value in self.extra.items() if key not in FORMAT_KEYS}
        if header.get("unused"):
            row["reward"] = None  # A reply that the agent threw away did not earn the episode's reward.
        if row.setdefault("reward", None) is None:
            row["mask_sample"] = True  # Gym's word for a reward that is no measurement.
        header["scored"] = row.get("mask_sample") is not True
        if self.group is not None:
            header["group"] = self.group
        for turn in header["turns"]:
            # A turn that outlived its episode is numbered from 0 again.
            if turn["id"] in self.turn_rewards and turn["fork"] != "closed":
                turn["reward"] = self.turn_rewards[turn["id"]]
        row["trueroll"] = header

    def to_json(self) -> Json:
        turn_rewards = {str(turn): reward for turn, reward in self.turn_rewards.items()}
        optional = {"group": self.group, "turn_rewards": turn_rewards}
        said = {key: value for key, value in optional.items() if value}
        return {"reward": self.reward, "extra": dict(self.extra), **said}

    @classmethod
    def from_json(cls, entry: Json) -> Self:
        turn_rewards = typed(entry, "turn_rewards", dict) or {}
        return cls(
            typed(entry, "reward", float, int, bool),
            dict(entry["extra"]),
            typed(entry, "group", str),
            {int(turn): typed(turn_rewards, turn, float, int) for turn in turn_rewards},
        )
