"""A turn's recorded routing, against a replay's."""

import numpy as np

from trueroll.audit.report import VerifyReport
from trueroll.audit.scorers import Span
from trueroll.core import Routing
from trueroll.core.routing import UNROUTED

# Another server's rounding flips a few close choices. Routing that is misaligned, or another's, flips most.
_MOST_FLIPPED = 1 / 3
_FEWEST_POSITIONS = 16


def check_routing(span: Span, replayed: Routing | None, exact: bool, report: VerifyReport) -> None:
    """Over the positions that were fed for the span's tokens: for a turn's first span, the prompt too."""
    recorded, prompt_length = span.turn.routing, len(span.turn.prompt_token_ids)

    def fail(detail: str, position: int = 0) -> None:
        report.add(span.problem("routed_experts", detail, token=max(position + 1 - prompt_length, 0)))

    if recorded is None or replayed is None or recorded.ids.shape[1:] != replayed.ids.shape[1:]:
        if exact:
            fail("the routed experts do not fit this model")
        else:
            report.note("Routed experts are checked only by the engine, and where they have its shape.")
        return
    first = max(recorded.start, span.weights.start and prompt_length + span.weights.start - 1)
    ours = replayed.ids[first:]
    theirs = recorded.ids[first - recorded.start :][: len(ours)]
    if exact:
        flipped = theirs != ours
    else:  # Servers order a layer's experts as they like.
        flipped = (theirs[..., None] != ours[..., None, :]).all(-1) & (theirs != UNROUTED)
    differing = flipped.any((1, 2))
    with_experts = ours.any((0, 2))  # A dense layer has zeros.
    report.routing_checked += len(ours)
    report.routing_differing += int(differing.sum())
    if exact and differing.any():
        at, layer, _ = np.argwhere(flipped)[0].tolist()
        experts = f"{theirs[at, layer].tolist()}, recomputed {ours[at, layer].tolist()}"
        fail(f"position {first + at} has in layer {layer} the experts {experts}", first + at)
    elif len(ours) >= _FEWEST_POSITIONS and (share := flipped[:, with_experts].mean()) > _MOST_FLIPPED:
        fail(f"{share:.0%} of the routed experts are not the replay's, too many for rounding", first)
