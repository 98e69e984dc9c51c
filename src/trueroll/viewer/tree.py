"""Turns as one tree, in which each branches off where its history leaves the earlier ones.

It is the same for tokens and for messages, which are both called atoms here.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from trueroll.core.items import Json
from trueroll.rollouts.compare import shared_length

_SHOWN = ("atoms", "turn", "sampled", "start", "offset", "fork", "ends_turn")
_UNRECORDED = "unrecorded"  # The cause of a fork that the rows do not explain. episode.js knows it too.
_DEEPEST = 6  # Below so many boxes, the branch with most turns goes on, which halves what is left to nest.


class Place(NamedTuple):
    """Where a turn stands in its episode."""

    turn: int
    parent: int | None = None
    fork: str | None = None  # The recorded cause.
    unused: bool = False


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
    latest: tuple[bool, int] = (False, -1)  # The greatest `_rank` of a turn here or further on.

    @property
    def ends_turn(self) -> bool:
        return self.sampled and all(child.turn != self.turn for child in self.children)

    def split(self, length: int) -> None:
        if length < len(self.atoms):
            start, offset = self.start + length, self.offset + length
            self.children = [replace(self, atoms=self.atoms[length:], start=start, offset=offset, fork=None)]
            self.atoms = self.atoms[:length]


class Tree:
    """A sub-agent's conversation has a root of its own, so it shares no piece with its caller's."""

    def __init__(self) -> None:
        self._main = _Piece((), -1)
        self._roots: dict[int, _Piece] = {}  # By turn.
        self._latest_main_turn = -1
        self._sub_agents: dict[int, list[_Piece]] = defaultdict(list)  # By the main turn that came before.
        self._unused: set[int] = set()

    def add(self, place: Place, history: Sequence[Any], output: Sequence[Any]) -> None:
        """Turns come in the order in which they were sampled."""
        turn, fork, history = place.turn, place.fork, tuple(history)
        root = self._roots[turn] = self._root_of(place, history)
        if root is self._main:
            self._latest_main_turn = turn
        if place.unused:
            self._unused.add(turn)
        piece, kept = _longest_match(root, history, place.parent)
        piece.split(kept - piece.start)
        if fork is None and piece.children:
            fork = _UNRECORDED
        context = _Piece(history[kept:], turn, start=kept)
        for new in (context, _Piece(tuple(output), turn, sampled=True, start=len(history))):
            if new.atoms:
                new.fork, fork = fork, None
                piece.children.append(new)
                piece = new

    def outline(self) -> list[Json]:
        """The branch that the agent went on with last.

        Each other one stands where it parts, as {"branch": an outline}. A sub-agent's conversation stands
        after the turn that came before it, and also has "sub_agent": true.
        """
        order = list(dict.fromkeys(self._roots.values()))
        for piece in order:
            order += piece.children
        for piece in reversed(order):
            piece.weight = piece.ends_turn + sum(child.weight for child in piece.children)
            piece.latest = max([self._rank(piece.turn), *(child.latest for child in piece.children)])
        waiting = dict(self._sub_agents)
        parts = _outline(self._main, waiting, 0)[1:]
        return parts + [_sub_agent(root) for roots in waiting.values() for root in roots]

    def _rank(self, turn: int) -> tuple[bool, int]:
        return turn not in self._unused, turn

    def _root_of(self, place: Place, history: tuple[Any, ...]) -> _Piece:
        if place.parent in self._roots:
            return self._roots[place.parent]
        if not self._roots:
            return self._main
        if place.fork != "sub_agent":
            # Only the first call of a sub-agent is recorded as one. A later call is most like that one.
            latest_first = [*dict.fromkeys(reversed(self._roots.values()))]
            roots = latest_first if place.fork == "retry" else [self._main, *latest_first]
            closest = max(roots, key=lambda root: _longest_match(root, history, None)[1])
            if closest is self._main or place.fork == "retry":
                return closest
        self._sub_agents[self._latest_main_turn].append(root := _Piece((), -1))
        return root


def _longest_match(root: _Piece, history: tuple[Any, ...], parent: int | None) -> tuple[_Piece, int]:
    """Samples can be equal, so all matches are followed. The parent's wins, or else the latest."""
    matches, waiting = [], [root]
    while waiting:
        piece = waiting.pop()
        theirs = history[piece.start : piece.start + len(piece.atoms)]
        if theirs == piece.atoms:
            matches.append((piece, piece.start + len(theirs)))
            waiting += reversed(piece.children)
        elif shared := shared_length(theirs, piece.atoms):
            matches.append((piece, piece.start + shared))
    return max(matches, key=lambda match: (match[1], match[0].turn == parent, match[0].turn))


def _outline(piece: _Piece, sub_agents: dict[int, list[_Piece]], depth: int) -> list[Json]:
    """It takes the sub-agents that it places out of `sub_agents`."""
    parts: list[Json] = []
    while True:
        parts.append({key: getattr(piece, key) for key in _SHOWN})
        if piece.ends_turn:
            parts += map(_sub_agent, sub_agents.pop(piece.turn, ()))
        if not piece.children:
            return parts
        chosen = max(piece.children, key=attrgetter("latest" if depth < _DEEPEST else "weight"))
        others = (child for child in piece.children if child is not chosen)
        parts += [{"branch": _outline(child, sub_agents, depth + 1)} for child in others]
        piece = chosen


def _sub_agent(root: _Piece) -> Json:
    return {"branch": _outline(root, {}, 1)[1:], "sub_agent": True}
