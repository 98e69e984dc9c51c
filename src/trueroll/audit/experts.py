"""A turn's recorded routing, against a replay's."""

from typing import NamedTuple

import numpy as np

from trueroll.audit.scorers import Span
from trueroll.audit.structure import Problem
from trueroll.core import Routing
from trueroll.core.routing import UNROUTED

# Another server's rounding flips a few close choices. Routing that is misaligned, or another's, flips most.
_MOST_FLIPPED = 1 / 3
_FEWEST_POSITIONS = 16


class Comparison(NamedTuple):
    positions: int = 0
    differing: int = 0  # Positions with another expert in some layer.
    problem: Problem | None = None


def compare_routing(span: Span, replayed: Routing | None, exact: bool) -> Comparison:
    """Over the positions that were fed for the span's tokens: for a turn's first span, the prompt too."""
    recorded, prompt_length = span.turn.routing, len(span.turn.prompt_token_ids)

    def problem(text: str, position: int = 0) -> Problem:
        token = max(position + 1 - prompt_length, 0)
        return Problem("routed_experts", text, span.line, span.place, token)

    if recorded is None or replayed is None or recorded.ids.shape[1:] != replayed.ids.shape[1:]:
        return Comparison(problem=problem("the routed experts do not fit this model") if exact else None)
    first = max(recorded.start, span.weights.start and prompt_length + span.weights.start - 1)
    ours = replayed.ids[first:]
    theirs = recorded.ids[first - recorded.start :][: len(ours)]
    if exact:
        flipped = theirs != ours
    else:  # Servers order a layer's experts as they like.
        flipped = (theirs[..., None] != ours[..., None, :]).all(-1) & (theirs != UNROUTED)
    differing = flipped.any((1, 2))
    with_experts = ours.any((0, 2))  # A dense layer has zeros.
    found = None
    if exact and differing.any():
        at, layer, _ = np.argwhere(flipped)[0].tolist()
        experts = f"{theirs[at, layer].tolist()}, recomputed {ours[at, layer].tolist()}"
        found = problem(f"position {first + at} has in layer {layer} the experts {experts}", first + at)
    elif len(ours) >= _FEWEST_POSITIONS and (share := flipped[:, with_experts].mean()) > _MOST_FLIPPED:
        found = problem(
            f"{share:.0%} of the routed experts are not the replay's, too many for rounding", first
        )
    return Comparison(len(ours), int(differing.sum()), found)
