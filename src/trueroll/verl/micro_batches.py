"""Which rows of a mini-batch go through the model together.

The exact policy computes a prefix once for all the rows of a call that share it. verl deals rows out by
their arrival or their length, which parts a prompt's samples. Its losses are normalised over the whole
mini-batch, so any other split of the same rows gives the same gradient, to float32's rounding. The two that
are normalised by the micro-batch are refused in `settings.check_loss_ignores_split`.
"""

from collections.abc import Sequence
from itertools import groupby

from trueroll.core.params import refusal

Ids = Sequence[int]


def split_by_rows(sequences: Sequence[Ids], rows: int) -> list[list[int]]:
    """The indices of each micro-batch's `rows` sequences."""
    order = _prefix_order(sequences)
    return [order[start : start + rows] for start in range(0, len(order), rows)]


def split_by_tokens(sequences: Sequence[Ids], prompts: Sequence[Ids], max_tokens: int) -> list[list[int]]:
    """A prompt's samples are parted only if they have more than `max_tokens` by themselves."""
    batches: list[list[int]] = []
    room = 0
    for _, rows in groupby(_prefix_order(sequences), key=prompts.__getitem__):
        group = list(rows)
        if sum(len(sequences[row]) for row in group) > room:
            room = 0  # The group begins a new micro-batch.
        for row in group:
            length = len(sequences[row])
            if length > max_tokens:
                raise refusal("max_token_len_per_gpu", max_tokens, f"at least {length}, a sequence's length")
            if length > room:
                batches.append([])
                room = max_tokens
            batches[-1].append(row)
            room -= length
    return batches


def split_further(batches: list[list[int]], count: int) -> list[list[int]]:
    """Halves the largest until there are `count`, since every rank must make as many passes."""
    batches = list(batches)
    while len(batches) < count:
        largest = max(batches, key=len)
        at, half = batches.index(largest), len(largest) // 2
        batches[at : at + 1] = largest[:half], largest[half:]
    return batches


def _prefix_order(sequences: Sequence[Ids]) -> list[int]:
    """Sorting by ids puts the sequences that share a prefix next to each other."""
    return sorted(range(len(sequences)), key=lambda row: tuple(sequences[row]))
