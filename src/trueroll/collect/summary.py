"""The figures of a run, kept as sums so that they take no memory."""

from dataclasses import dataclass, field

from trueroll.core.items import Json
from trueroll.rollouts.groups import pass_at, reported_ks

_ASK_FOR_MARKS = r"ask for \boxed{} or Answer:"


@dataclass
class Summary:
    n: int
    rollouts: int = 0
    resumed: int = 0  # Rollouts that were in the file before this run.
    failed: int = 0
    scored: int = 0
    reward_sum: float = 0
    unmarked: int = 0  # Replies that the default reward judged without a marked answer.
    truncated: int = 0
    forked: int = 0
    tokens: int = 0  # Sampled in this run, and written.
    seconds: float = 0
    groups: int = 0  # Tasks with all n rollouts scored.
    flat_groups: int = 0
    _passes: dict[int, float] = field(default_factory=dict)
    _open: dict[int, list[float | None]] = field(default_factory=dict)

    def add(self, rows: list[Json], resumed: bool = False) -> None:
        """One rollout's rows."""
        last, reward = rows[-1], rows[-1]["reward"]
        self.rollouts += 1
        self.resumed += resumed
        self.truncated += last["trueroll"]["end"] in ("length", "context")
        self.forked += len(rows) > 1
        self.tokens += 0 if resumed else sum(row["response"]["usage"]["output_tokens"] for row in rows)
        if reward is not None:
            self.scored += 1
            self.reward_sum += reward
            self.unmarked += last.get("reward_extra_info") == {"unmarked": True}
        group = self._open.setdefault(last["_ng_task_index"], [])
        group.append(reward)
        if len(group) == self.n:
            del self._open[last["_ng_task_index"]]
            if len(rewards := [value for value in group if value is not None]) == self.n:
                self._add_group(rewards)

    def _add_group(self, rewards: list[float]) -> None:
        self.groups += 1
        self.flat_groups += len(set(rewards)) == 1
        for k in reported_ks(self.n):
            self._passes[k] = self._passes.get(k, 0) + pass_at(k, rewards)

    @property
    def mean_reward(self) -> float | None:
        return self.reward_sum / self.scored if self.scored else None

    def lines(self) -> list[tuple[str, str]]:
        unscored = self.rollouts - self.scored
        shown = [
            ("rollouts", f"{self.rollouts:,}" + f" ({self.resumed:,} from before)" * bool(self.resumed)),
            ("failed", self.failed and f"{self.failed:,}"),
            ("unscored", unscored and f"{unscored:,} (no answer, --reward or --env gave a reward)"),
            ("mean reward", self.scored and f"{self.mean_reward:.3f}"),
            *((f"pass@{k}", f"{total / self.groups:.3f}") for k, total in self._passes.items()),
            (
                "unmarked",
                self.unmarked and f"{self.unmarked:,} of {self.scored:,} replies ({_ASK_FOR_MARKS})",
            ),
            ("truncated", self.rollouts and f"{self.truncated / self.rollouts:.1%}"),
            ("forked", self.forked and f"{self.forked:,}"),
            ("no variance", self.n > 1 and self.groups and f"{self.flat_groups:,} of {self.groups:,} groups"),
            ("tokens", self.tokens and f"{self.tokens:,} in {self.seconds:.1f} s"),
            ("tokens/s", self.tokens and f"{self.tokens / self.seconds:,.0f}"),
        ]
        return [(name, str(value)) for name, value in shown if value]
