"""Which micro-batches share one pass of the policy.

The policy computes a shared prefix once in a pass, so a pass costs as much as its distinct tokens. A pass is
a run of whole micro-batches, and may hold as many tokens as one micro-batch of the longest row would.

Take eight samples of 64 tokens for a prompt of 256. Micro-batches of four rows allow 4 * 320 = 1280 tokens,
and the group has 256 + 8 * 64 = 768, so it is one pass. Micro-batches of two allow 640, so it takes two.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from accelerate.utils import gather_object

from trueroll.devices.prefix_tree import shared_length

_COST_WITH_BACKWARD = 3  # In forward passes.


class Pass(NamedTuple):
    micro_batches: range
    needs_gradient: bool


class _Plan(NamedTuple):
    cost: int
    pass_count: int
    last_pass: Pass


class PrefixCounter:
    """Counts the tokens in the prefix tree of any of these rows.

    In lexicographic order, a row adds the tokens that it does not share with the row before it.
    """

    def __init__(self, rows: Sequence[Sequence[int]]) -> None:
        arrays = [np.asarray(row, np.int32) for row in rows]
        order = sorted(range(len(rows)), key=lambda index: arrays[index].tobytes())
        self._places = np.argsort(order)
        self._lengths = np.array([len(row) for row in rows])
        followers = [*(arrays[index] for index in order[1:]), np.empty(0, np.int32)]
        self._shared_with_next = np.array(
            [shared_length(arrays[index], after) for index, after in zip(order, followers, strict=True)]
        )

    def tokens(self, start: int, stop: int) -> int:
        # Two rows share as much as the least of the neighbouring pairs between them. The last result runs to
        # the end of the order, where nothing is shared.
        shared = np.minimum.reduceat(self._shared_with_next, np.sort(self._places[start:stop]))
        return int(self._lengths[start:stop].sum() - shared.sum())


def plan_passes(rows: Sequence[Sequence[int]], size: int, needs_gradient: Sequence[bool]) -> list[Pass]:
    """The cheapest passes over micro-batches of `size` rows. `needs_gradient` has an entry for each of those.

    Every rank must call it, and gets the same plan, since ranks reduce gradients and gather shards together.
    """
    count = len(needs_gradient)
    ranks = gather_object([(_runs_that_fit(rows, size, count), list(needs_gradient))])
    # `best[stop]` is the cheapest plan for the micro-batches before `stop`.
    best = [_Plan(0, 0, Pass(range(0), False))]
    for stop in range(1, count + 1):
        choices, backward = [], False
        for start in reversed(range(stop)):
            run, before = range(start, stop), best[start]
            if not all(run in tokens for tokens, _ in ranks):
                break  # No longer run fits either.
            backward = backward or any(needed[start] for _, needed in ranks)
            slowest = max(tokens[run] for tokens, _ in ranks) * (_COST_WITH_BACKWARD if backward else 1)
            choices.append(_Plan(before.cost + slowest, before.pass_count + 1, Pass(run, backward)))
        best.append(min(reversed(choices), key=lambda plan: (plan.cost, plan.pass_count)))
    passes, stop = [], count
    while stop:
        passes.append(best[stop].last_pass)
        stop = passes[-1].micro_batches.start
    return passes[::-1]


def _runs_that_fit(rows: Sequence[Sequence[int]], size: int, count: int) -> dict[range, int]:
    """Each run of micro-batches that may be a pass, with its distinct tokens. A single one always fits."""
    counter, limit = PrefixCounter(rows), size * max(map(len, rows))
    runs = {}
    for start in range(count):
        for stop in range(start + 1, count + 1):
            if (tokens := counter.tokens(start * size, stop * size)) > limit:
                break
            runs[range(start, stop)] = tokens
    return runs
