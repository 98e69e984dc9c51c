"""Seeds for one rank's prompts, the same as one process would give them with all ranks' prompts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist


class GroupPart(NamedTuple):
    """This rank's samples of a run of equal prompts."""

    prompt: Any
    seed: int
    sample_index: int
    n: int


class Ranks:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size, self._together = rank, size, False

    @contextmanager
    def together(self, seeds: np.random.Generator) -> Iterator[None]:
        """All ranks enter. Inside, their k-th calls of `split` count as one; some may make fewer."""
        if self._together:  # Nested: the outer block waits for the other ranks.
            yield
            return
        self._together = self._size > 1
        try:
            yield
            while self._together and (asked := self._gather(None)) != [None] * self._size:
                self._own_parts(asked, self._rank, seeds)  # Keeps this rank's seeds in step.
        finally:
            self._together = False

    def split(self, prompts: Sequence[Any], seeds: np.random.Generator) -> list[GroupPart]:
        if self._together:
            return self._own_parts(self._gather(list(prompts)), self._rank, seeds)
        return self._own_parts([prompts], 0, seeds)

    def from_first(self, value: Any) -> Any:
        """The first rank's value. All ranks call it, and wait for each other."""
        return self._gather(value)[0] if self._size > 1 else value

    def _gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self._size
        dist.all_gather_object(values, value)
        return values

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
