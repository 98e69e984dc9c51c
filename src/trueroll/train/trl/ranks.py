"""Seeds for one rank's prompts, the same as one process would give them with all ranks' prompts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from accelerate.utils import gather_object


class GroupPart(NamedTuple):
    """This rank's samples of a run of equal prompts."""

    prompt: Any
    seed: int
    sample_index: int
    n: int


class Ranks:
    def __init__(self, rank: int) -> None:
        self._rank, self._together = rank, False

    @contextmanager
    def together(self, seeds: np.random.Generator) -> Iterator[None]:
        """All ranks enter. Inside, their k-th calls of `split` count as one; some may make fewer."""
        if self._together:  # Nested: the outer block waits for the other ranks.
            yield
            return
        self._together = True
        try:
            yield
            while (asked := gather_object([None])) != [None] * len(asked):
                self._own_parts(asked, self._rank, seeds)  # Keeps this rank's seeds in step.
        finally:
            self._together = False

    def split(self, prompts: Sequence[Any], seeds: np.random.Generator) -> list[GroupPart]:
        if self._together:
            return self._own_parts(gather_object([list(prompts)]), self._rank, seeds)
        return self._own_parts([prompts], 0, seeds)

    @staticmethod
    def _own_parts(asked: Sequence[Any], rank: int, seeds: np.random.Generator) -> list[GroupPart]:
        """`asked` holds each rank's prompts, or None for a rank that has finished."""
        rows = [(prompt, owner) for owner, prompts in enumerate(asked) for prompt in prompts or ()]
        parts = []
        for prompt, group in groupby(rows, key=lambda row: row[0]):
            owners, seed = [owner for _, owner in group], int(seeds.integers(2**63))
            if rank in owners:
                parts.append(GroupPart(prompt, seed, owners.index(rank), owners.count(rank)))
        return parts
