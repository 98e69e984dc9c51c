"""Turns as one tree, in which each branches off where its history leaves the earlier ones.

It is the same for tokens and for messages, which are both called atoms here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trueroll.core.items import Json
from trueroll.rollouts.compare import shared_length

_SHOWN = ("atoms", "turn", "sampled", "start", "offset", "fork")


@dataclass(eq=False)
class _Piece:
    """A run of atoms that one turn added, with no branch inside."""

    atoms: Sequence[Any]
    turn: int
    sampled: bool = False
    start: int = 0  # In the turn's history.
    offset: int = 0  # In its output, if sampled.
    fork: str | None = None  # Why the turn begins here, and not at the end of a branch.
    children: list["_Piece"] = field(default_factory=list)
    weight: int = 0  # The turns that end here or further on.

    def split(self, length: int) -> None:
        if length < len(self.atoms):
            start, offset = self.start + length, self.offset + length
            self.children = [replace(self, atoms=self.atoms[length:], start=start, offset=offset, fork=None)]
            self.atoms = self.atoms[:length]


class Tree:
    def __init__(self) -> None:
        self._root = _Piece((), -1)

    def add(
        self, turn: int, history: Sequence[Any], output: Sequence[Any], fork: str | None, parent: int | None
    ) -> None:
        """Turns come in the order in which they were sampled. `fork` is the recorded cause, if any."""
        piece, kept = self._longest_match(tuple(history), parent)
        piece.split(kept - piece.start)
        if fork is None and piece.children:
            fork = f"its history leaves the earlier one at position {kept}"
        context = _Piece(tuple(history[kept:]), turn, start=kept)
        for new in (context, _Piece(tuple(output), turn, sampled=True, start=len(history))):
            if new.atoms:
                new.fork, fork = fork, None
                piece.children.append(new)
                piece = new

    def outline(self) -> list[Json]:
        """The branch with most turns. Each other one stands where it parts, as {"branch": an outline}."""
        order = [self._root]
        for piece in order:
            order += piece.children
        for piece in reversed(order):
            ends_turn = piece.sampled and all(child.turn != piece.turn for child in piece.children)
            piece.weight = ends_turn + sum(child.weight for child in piece.children)
        return _outline(self._root)[1:]

    def _longest_match(self, history: tuple[Any, ...], parent: int | None) -> tuple[_Piece, int]:
        """Samples can be equal, so all matches are followed. The parent's wins, or else the latest."""
        matches, waiting = [], [self._root]
        while waiting:
            piece = waiting.pop()
            theirs = history[piece.start : piece.start + len(piece.atoms)]
            if theirs == piece.atoms:
                matches.append((piece, piece.start + len(theirs)))
                waiting += reversed(piece.children)
            elif shared := shared_length(theirs, piece.atoms):
                matches.append((piece, piece.start + shared))
        return max(matches, key=lambda match: (match[1], match[0].turn == parent, match[0].turn))


def _outline(piece: _Piece) -> list[Json]:
    """A side branch has at most half of the turns, so this nests only a few deep."""
    parts: list[Json] = []
    while True:
        parts.append({key: getattr(piece, key) for key in _SHOWN})
        if not piece.children:
            return parts
        longest = max(piece.children, key=lambda child: child.weight)
        parts += [{"branch": _outline(child)} for child in piece.children if child is not longest]
        piece = longest
