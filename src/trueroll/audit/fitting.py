"""Which change of settings makes a replay agree with the recorded logprobs?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.audit.scorers import Scorer, Span
from trueroll.core import BackendError, RequestError

Changes = dict[str, Any]


def _steps(first: float, last: float, step: float) -> list[float]:
    return [round(first + step * index, 2) for index in range(round((last - first) / step) + 1)]


_PENALTIES = [-2, -1, -0.5, -0.2, -0.1, *_steps(0, 0.5, 0.05), *_steps(0.6, 2, 0.1)]
_REPETITION = [0.8, 0.9, *_steps(1, 1.2, 0.01), *_steps(1.25, 1.5, 0.05), 1.6, 1.8, 2]
_GRIDS: dict[str, Sequence[Any]] = {
    "temperature": _steps(0.1, 2, 0.05),
    "top_k": [1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 16, 20, 25, 30, 32, 40, 50, 64, 100, 200, 500, 1000, 0],
    "top_p": [*_steps(0.1, 0.9, 0.05), *_steps(0.91, 1, 0.01)],
    "min_p": [0, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3],
    "repetition_penalty": _REPETITION,
    "frequency_penalty": _PENALTIES,
    "presence_penalty": _PENALTIES,
}
_MODES = ("raw_logprobs", "unfiltered_logprobs", "processed_logprobs")
_WORTH_A_CHANGE = 0.85  # Each changed setting must cut the error to this share: noise alone does not.
_WORTH_A_DETOUR = 0.93  # Guesses come simplest first, and a later one must be clearly better.
_ROUNDS = 6


def error(gaps: NDArray[np.float64]) -> float:
    """The mean gap. No one token counts for much: rounding can move it across a filter's edge."""
    return float(np.where(np.isfinite(gaps), np.abs(gaps).clip(max=3), 0.5).mean())


class Bench:
    """Holds a few spans' logits, so that each guess costs a pass of the sampler and none of the model."""

    def __init__(self, scorer: Scorer, spans: Sequence[Span]) -> None:
        self.scorer = scorer
        self.spans = spans
        self.logits = [np.concatenate([chunk.copy() for chunk in scorer.logits(span)]) for span in spans]
        self._errors: dict[frozenset[tuple[str, Any]], float] = {}

    def gaps(self, changes: Changes) -> list[NDArray[np.float64]]:
        pairs = zip(self.spans, self.logits, strict=True)
        return [span.gaps(self.scorer.replay(span.with_settings(**changes), [rows])) for span, rows in pairs]

    def error(self, changes: Changes) -> float:
        if (key := frozenset(changes.items())) not in self._errors:
            try:
                self._errors[key] = error(np.concatenate(self.gaps(changes)))
            except (RequestError, BackendError):  # These settings leave nothing to draw.
                self._errors[key] = math.inf
        return self._errors[key]

    def fit(self) -> Changes:
        """Changes one setting at a time while that helps, then drops the changes that have become idle."""
        changes: Changes = {}
        for _ in range(_ROUNDS):
            best = changes
            for move in self._moves(changes):
                if self.error(move) < _WORTH_A_DETOUR * self.error(best):
                    best = move
                if self.error(best) == 0:
                    break
            added = best.keys() != changes.keys()
            if self.error(best) >= self.error(changes) * (_WORTH_A_CHANGE if added else 1):
                break
            changes = best
        for name in list(changes):
            without = {other: value for other, value in changes.items() if other != name}
            if self.error(without) * _WORTH_A_CHANGE <= self.error(changes):
                changes = without
        return changes

    def _moves(self, changes: Changes) -> Iterator[Changes]:
        if self.error(changes) == 0:
            return
        yield from (changes | {"logprobs_mode": mode} for mode in _MODES)
        params = replace(self.spans[0].params, **changes)
        # A setting can show only in logprobs that were taken after it.
        base = changes | ({"logprobs_mode": _MODES[2]} if params.logprobs_mode == _MODES[0] else {})
        for name, grid in _GRIDS.items():
            yield self._best([base | {name: value} for value in grid])
        if "temperature" in changes:  # A lower temperature can stand in for a filter, so fit them together.
            for cut in ({"top_p": 0.95}, {"top_p": 0.9}, {"top_p": 0.8}, {"top_k": 20}):
                yield self._best([base | cut | {"temperature": value} for value in _GRIDS["temperature"]])
        other = {"convention": "sglang" if params.convention == "vllm" else "vllm"}
        yield self._best([base | other | {"repetition_penalty": value} for value in _REPETITION])

    def _best(self, line: list[Changes]) -> Changes:
        """A coarse search along one setting's values, then a fine one."""
        stride = math.isqrt(len(line))
        place = min([*range(0, len(line), stride), len(line) - 1], key=lambda index: self.error(line[index]))
        while stride > 1:
            stride = (stride + 1) // 2
            near = (index for index in (place, place - stride, place + stride) if 0 <= index < len(line))
            place = min(near, key=lambda index: self.error(line[index]))
        return line[place]
