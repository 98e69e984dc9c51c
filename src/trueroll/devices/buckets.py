"""Runs of rows that are of like length, padded so that torch takes them in one call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

# Runs are padded together if they are at least this share of the longest among them.
_LIKE_LENGTH = 0.75


def by_length(items: Iterable[T], length: Callable[[T], int], most_rows: int | None = None) -> list[list[T]]:
    """Buckets, the longest first. Padded, one of several items has at most `most_rows` rows."""
    buckets: list[list[T]] = []
    for item in sorted(items, key=length, reverse=True):
        longest = length(buckets[-1][0]) if buckets else 0
        is_alike = buckets and length(item) >= _LIKE_LENGTH * longest
        if is_alike and (most_rows is None or (len(buckets[-1]) + 1) * longest <= most_rows):
            buckets[-1].append(item)
        else:
            buckets.append([item])
    return buckets


def padded(runs: Sequence[Any]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """[runs, longest]: the rows, where padding repeats a run's last row, and which of them are real."""
    lengths = np.array([len(run) for run in runs])[:, None]
    places = np.arange(lengths.max())
    firsts = lengths.cumsum(0) - lengths
    return np.concatenate(runs)[firsts + np.minimum(places, lengths - 1)], places < lengths
