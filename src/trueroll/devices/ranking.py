"""Top alternatives, named ids and ranks at one position."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.core import Alternatives, Candidate
from trueroll.devices.draws import HostKernels, Report

_SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


class RankQuery(NamedTuple):
    """A draw's token, scored in a row of logits. It asks for the token's alternatives."""

    row: int
    temperature: float
    token_id: int
    value: float  # The token's, as reported.
    normaliser: Sequence[float]  # The row's peak and log_total. Without them, values stay as they are.
    report: Report


class RankedRow(NamedTuple):
    """One row's values, on the host. Only the few that are reported need to become logprobs."""

    values: NDArray[np.float32]
    vocab_size: int
    ids: NDArray[np.int32] | None = None  # Ascending. None: the whole vocabulary. Other ids are at -inf.
    normaliser: Sequence[float] = ()  # As in RankQuery.

    def alternatives(self, kernels: HostKernels, query: RankQuery) -> Alternatives:
        """Ids at -inf are never on top."""
        chosen, report = self._candidate(query.token_id)._replace(logprob=query.value), query.report
        count = len(self.values) if report.top_count == -1 else min(report.top_count or 0, len(self.values))
        named = tuple(map(self._candidate, report.named_ids))
        return Alternatives(chosen, self._top(kernels, count) if count else (), named)

    def _reported(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if not self.normaliser:
            return values
        peak, log_total = self.normaliser
        if not log_total:  # Beside any other, a denormal is lost in the rounding.
            values = _flushed(values)
        return ((values - np.float32(peak)).astype(np.float64) - log_total).astype(np.float32)

    def _rank(self, value: float | np.float32) -> int:
        """Denormals tie with zero, as they do in a draw."""
        is_zero = abs(float(value)) < _SMALLEST_NORMAL
        return int(np.count_nonzero(self.values > -_SMALLEST_NORMAL if is_zero else self.values >= value))

    def _candidate(self, token: int) -> Candidate:
        at = token if self.ids is None else int(self.ids.searchsorted(token))
        if self.ids is not None and (at == len(self.ids) or self.ids[at] != token):
            return Candidate(token, -np.inf, self.vocab_size)
        return Candidate(token, float(self._reported(self.values[at])), self._rank(self.values[at]))

    def _top(self, kernels: HostKernels, count: int) -> tuple[Candidate, ...]:
        best = kernels.top_ids(self.values[None], count)[0]
        best = best[self.values[best] > -np.inf]
        values = self.values[best]
        levels = _flushed(values)
        ranks = np.searchsorted(-levels, -levels, side="right")
        ranks[levels == levels[-1]] = self._rank(values[-1])  # The last tie may reach past the cut.
        ids = best if self.ids is None else self.ids[best]
        return tuple(map(Candidate, ids.tolist(), self._reported(values).tolist(), ranks.tolist()))


def _flushed(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.where(np.abs(values) < _SMALLEST_NORMAL, np.float32(0), values)
