"""The distinct prefixes of some sequences, so that a pass computes each of them once.

Each prefix is a row. Rows lie branch by branch, where a branch is what one sequence adds to those before it:

    sequences   a b c d    a b c    a b e f        rows       0 1 2 3 4 5
                                                   token_ids  a b e f c d
    paths       0 1 4 5    0 1 4    0 1 2 3        positions  0 1 2 3 2 3

A token's bits depend on its prefix alone, so sharing changes none of them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.devices.base import Ints

Rows = NDArray[np.int64]


class Branch(NamedTuple):
    start: int  # The position of its first own token. It shares the earlier ones with the branch before it.
    path: Rows  # The row at each position, from 0.


class Segment(NamedTuple):
    """Consecutive rows, from which a branch leaves only after the last."""

    number: int
    parent: int  # The number of the segment that it goes on from, or -1.
    start: int  # The position of its first token.
    rows: range


class PagedTree(NamedTuple):
    """The branches as an engine's sequences, which share the full pages of their prefixes.

    A page has one owner, so a branch that starts inside a page feeds that page's earlier tokens again.
    """

    rows: Rows  # The row of each token that is fed.
    starts: Ints
    counts: Ints
    outputs: Ints  # How many of each sequence's last tokens are its own.
    pages: Ints

    @property
    def page_count(self) -> int:
        return int(self.pages.max()) + 1


class PrefixTree:
    def __init__(self, sequences: Sequence[NDArray[Any]], rope_positions: Sequence[Ints] = ()) -> None:
        """No sequence may be empty. `rope_positions` are M-RoPE's for each, and must follow from the ids."""
        # In this order, a sequence shares the most with the one before it, and comes after its extensions.
        order = sorted(
            range(len(sequences)), key=lambda n: sequences[n].astype(">u4").tobytes(), reverse=True
        )
        self.branches: list[Branch] = []
        paths: dict[int, Rows] = {}
        own_ids, row_count = [], 0
        last_ids = last_path = np.zeros(0, np.int64)
        for number in order:
            ids = sequences[number]
            start = shared_length(ids, last_ids)
            paths[number] = np.concatenate([last_path[:start], row_count + np.arange(len(ids) - start)])
            if start < len(ids):
                self.branches.append(Branch(start, paths[number]))
                own_ids.append(ids[start:])
                row_count += len(ids) - start
                last_ids, last_path = ids, paths[number]
        self.paths = [paths[number] for number in range(len(sequences))]
        self.token_ids: Rows = np.concatenate(own_ids).astype(np.int64)
        self.positions: Rows = np.concatenate([np.arange(start, len(path)) for start, path in self.branches])
        self.rope_positions: Ints | None = None  # [rows, 3], as `Batch.positions`.
        if rope_positions:
            self.rope_positions = np.empty((row_count, 3), np.int32)
            self.rope_positions[np.concatenate(self.paths)] = np.concatenate(rope_positions)

    def __len__(self) -> int:
        return len(self.token_ids)

    def levels(self, longest: int | None = None) -> list[list[Segment]]:
        """Segments of at most `longest` rows, by depth: a parent is in the level before its child's."""
        is_fork = np.zeros(len(self), np.bool_)  # Whether a branch leaves after this row.
        is_fork[[path[start - 1] for start, path in self.branches if start]] = True
        levels: dict[int, list[Segment]] = defaultdict(list)
        ending_at: dict[int, tuple[int, int]] = {}  # By a segment's last row: its number and its depth.
        for start, path in self.branches:
            first, end = int(path[start]), int(path[-1]) + 1
            parent, depth = ending_at[int(path[start - 1])] if start else (-1, -1)
            after_forks = first + 1 + np.flatnonzero(is_fork[first:end])
            full_lengths = range(first + longest, end, longest) if longest else ()
            for stop in sorted({*after_forks.tolist(), *full_lengths, end}):
                number, depth = len(ending_at), depth + 1
                levels[depth].append(Segment(number, parent, int(self.positions[first]), range(first, stop)))
                ending_at[stop - 1] = number, depth
                parent, first = number, stop
        return [levels[depth] for depth in range(len(levels))]

    def paged(self, page_size: int) -> PagedTree:
        lengths = np.array([len(path) for _, path in self.branches], np.int32)
        own_starts = np.array([start for start, _ in self.branches], np.int32)
        shared_pages, used_pages = own_starts // page_size, -(-lengths // page_size)
        pages = np.zeros((len(lengths), used_pages.max()), np.int32)
        page_count = 0
        for number, (shared, used) in enumerate(zip(shared_pages, used_pages, strict=True)):
            pages[number, :shared] = pages[number - 1, :shared]
            pages[number, shared:used] = page_count + np.arange(used - shared)
            page_count += used - shared
        starts = shared_pages * page_size
        rows = np.concatenate([path[start:] for start, (_, path) in zip(starts, self.branches, strict=True)])
        return PagedTree(rows, starts, lengths - starts, lengths - own_starts, pages)


def begin_level(
    level: Sequence[Segment], copy_state: Callable[[int, int], None]
) -> tuple[Rows, Ints, Ints, Ints]:
    """Gives each segment its parent's state, in the slot of its own number.

    Returns the level as a step's sequences: their rows end to end, and each one's start, count and slot.
    """
    for segment in level:
        if segment.parent >= 0:
            copy_state(segment.parent, segment.number)
    rows = np.concatenate([np.arange(segment.rows.start, segment.rows.stop) for segment in level])
    columns = [(segment.start, len(segment.rows), segment.number) for segment in level]
    starts, counts, slots = np.array(columns, np.int32).T.copy()
    return rows, starts, counts, slots


def shared_length(ids: NDArray[Any], others: NDArray[Any]) -> int:
    length = min(len(ids), len(others))
    differences = np.flatnonzero(ids[:length] != others[:length])
    return int(differences[0]) if len(differences) else length
