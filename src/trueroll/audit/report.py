"""What `trueroll verify` has found so far, in a fixed amount of memory."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.audit.structure import Problem
from trueroll.core.errors import printable

Verdict = Literal["exact", "well_formed", "rounding_only", "unverified", "no_token_ids", "empty", "failed"]
_NO_FAULT = ("rounding_only", "stale_kv")  # Causes of a gap that an honest record can have.
_PROBLEMS_KEPT = 5
_VERSIONS_KEPT = 20
_FIXES = {
    "rounding_only": "None is needed. For a ratio of exactly 1, sample with trueroll's engine.",
    "temperature_left_out": "Record the temperature, and apply it to both sides' logprobs.",
    "truncation_not_replayed": "Record the sampling masks, and renormalise both sides' logprobs over them.",
    "unrecorded_penalty": "Record each penalty, and apply it on both sides. See also `trueroll audit`.",
    "shifted_by_one": "Entry t of generation_log_probs must belong to entry t of generation_token_ids.",
    "retokenised": "Keep the ids that the server sampled, and build each later prompt from them.",
    "other_weights": "Give each version's checkpoint as --model VERSION=PATH. A quantised copy differs too.",
    "other_pixels": "Use the sampler's image settings, and its releases of Pillow and transformers.",
    "unknown_pixels": "Give the server the model's image settings. Check the weights on rows of text.",
    "stale_kv": "Update weights with the mode recompute, wait or abort, not keep; or correct for the gap.",
    "processors_not_loaded": "If you trust them, give each as --logits-processors.",
    "unexplained": "Look at the tokens: trueroll view FILE --model MODEL colours them by gap.",
}


class Cause(NamedTuple):
    name: str
    evidence: str


@dataclass
class Gap:
    """Running figures of recomputed less recorded logprobs: the log of a trainer's importance ratio."""

    tokens: int = 0
    equal: int = 0
    impossible: int = 0  # Outside the replay's filter. Their ratio is 0, and the other figures omit them.
    far: int = 0  # With a ratio outside 0.9 to 1.1.
    total: float = 0.0
    largest: float = 0.0
    divergence: float = 0.0

    def add(self, gaps: NDArray[np.float64]) -> None:
        finite = gaps[np.isfinite(gaps)].clip(-1e30, 1e30)
        excess = np.expm1(finite.clip(max=80))
        self.tokens += len(gaps)
        self.equal += int((gaps == 0).sum())
        self.impossible += len(gaps) - len(finite)
        self.far += len(gaps) - int((np.abs(excess) <= 0.1).sum())
        self.total += float(np.abs(finite).sum())
        self.largest = max(self.largest, float(np.abs(finite).max(initial=0)))
        self.divergence += float((excess - finite).sum())  # ratio - 1 - log(ratio), never negative.

    def to_json(self) -> dict[str, float]:
        possible = max(self.tokens - self.impossible, 1)
        return {
            "tokens": self.tokens,
            "equal": self.equal,
            "impossible": self.impossible,
            "mean": self.total / possible,
            "max": self.largest,
            "kl": self.divergence / possible,
            "share_outside": self.far / self.tokens,
        }


@dataclass
class VerifyReport:
    with_model: bool
    rows: int = 0
    turns: int = 0
    tokens: int = 0
    masks_checked: int = 0
    draws_checked: int = 0
    routing_checked: int = 0  # Positions, those of prompts too.
    routing_differing: int = 0
    stale_tokens: int = 0  # Scored, but sampled on KV of other weights: their gap proves nothing.
    gap: Gap = field(default_factory=Gap)
    unverified: Counter[str] = field(default_factory=Counter)  # Tokens, by weight version.
    problem_counts: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)  # The first few.
    first_difference: Problem | None = None
    causes: list[Cause] = field(default_factory=list)
    scorers: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)

    def add(self, problem: Problem) -> None:
        self.problem_counts[problem.kind] += 1
        self.problems = sorted([*self.problems, problem], key=Problem.order)[:_PROBLEMS_KEPT]

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < _PROBLEMS_KEPT:
            self.notes.append(text)

    @property
    def _unchecked(self) -> int:
        return self.tokens - self.gap.tokens + self.stale_tokens

    @property
    def verdict(self) -> Verdict:
        if not self.rows:
            return "empty"
        if not self.tokens and self.problem_counts.keys() <= {"no_token_ids"}:
            return "no_token_ids"
        if self.problems or any(cause.name not in _NO_FAULT for cause in self.causes):
            return "failed"
        if not self.with_model:
            return "well_formed"
        if self._unchecked:
            return "unverified"
        if self.gap.equal == self.tokens:
            return "exact"
        return "rounding_only" if self.causes else "failed"

    def to_json(self) -> dict[str, Any]:
        counts = ("rows", "turns", "tokens", "masks_checked", "draws_checked", "stale_tokens")
        routing = {"positions": self.routing_checked, "differing": self.routing_differing}
        return {
            "verdict": self.verdict,
            **{name: getattr(self, name) for name in counts},
            "scorers": sorted(self.scorers),
            "gap": self.gap.to_json() if self.gap.tokens else None,
            "routing": routing if self.routing_checked else None,
            "first_difference": self.first_difference and self.first_difference._asdict(),
            "causes": [cause._asdict() | {"fix": _FIXES[cause.name]} for cause in self.causes],
            "problems": [problem._asdict() for problem in self.problems],
            "problem_counts": dict(self.problem_counts),
            "unverified": dict(self.unverified),
            "notes": self.notes,
        }

    def __str__(self) -> str:
        entries = [("Read", f"{self.rows:,} rows, {self.turns:,} turns, {self.tokens:,} sampled tokens")]
        entries += [("Note", note) for note in self.notes]
        if self.gap.tokens:
            entries.append(("Scored", f"with {' and '.join(sorted(self.scorers))}"))
        if self.gap.equal < self.gap.tokens:
            entries.append(("Gap", self._gap()))
        if self.routing_differing:
            counts = f"{self.routing_differing:,} of {self.routing_checked:,} positions"
            entries.append(("Routing", f"{counts} go to another expert in some layer"))
        if self.first_difference not in (None, *self.problems):
            entries.append(("First", str(self.first_difference)))
        if self.verdict != "no_token_ids":
            entries += [("Problem", str(problem)) for problem in self.problems]
            if more := self.problem_counts.total() - len(self.problems):
                entries.append(("", f"and {more:,} more"))
        for version, count in list(self.unverified.items())[:_VERSIONS_KEPT]:
            entries.append(("Missing", f"the weights of {count:,} tokens: add --model {version!r}=PATH"))
        for cause in self.causes:
            name = cause.name.replace("_", " ")
            entries += [("Cause", f"{name}. {cause.evidence}"), ("Fix", _FIXES[cause.name])]
        lines = [
            f"{label:<9}" + f"\n{'':9}".join(textwrap.wrap(printable(text), 101, break_on_hyphens=False))
            for label, text in entries
        ]
        return "\n".join([*lines, self._conclusion()])

    def _gap(self) -> str:
        text = "mean {mean:.3g}, maximum {max:.3g}, KL {kl:.3g}; {share_outside:.1%} of ratios "
        text += "outside 0.9 to 1.1"
        impossible = f"; {self.gap.impossible:,} tokens cannot be drawn" if self.gap.impossible else ""
        return text.format(**self.gap.to_json()) + impossible

    def _conclusion(self) -> str:
        proved = [f"{self.tokens:,} logprobs"]
        proved += [f"{self.masks_checked:,} masks"] if self.masks_checked else []
        proved += [f"{self.draws_checked:,} seeded draws"] if self.draws_checked else []
        if self.routing_checked and not self.routing_differing:
            proved.append(f"{self.routing_checked:,} routed positions")
        return {
            "exact": f"EXACT: every bit agrees ({', '.join(proved)}).",
            "well_formed": "WELL FORMED: lengths and contiguity hold. Add --model to check the logprobs.",
            "rounding_only": "NOT BIT-EXACT: the logprobs differ by rounding only.",
            "unverified": f"UNVERIFIED: {self._unchecked:,} tokens could not be checked.",
            "no_token_ids": "NO TOKEN IDS: nothing to check. NeMo Gym needs return_token_id_information.",
            "empty": "EMPTY: the file holds no rollouts.",
            "failed": "FAILED: the file does not hold what a replay gives.",
        }[self.verdict]
