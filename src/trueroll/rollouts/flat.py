"""A rollout as a trainer wants it: one token sequence, with everything aligned to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError, Mask, WeightSpan
from trueroll.core.mask import PackedRow
from trueroll.core.routing import UNROUTED
from trueroll.rollouts.reading import Rollout
from trueroll.rollouts.turn import Turn

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, kw_only=True, eq=False)
class FlatRow:
    """Entry t describes token t itself; the logits that predict it are those of position t - 1."""

    token_ids: NDArray[np.int64]
    loss_mask: NDArray[np.bool_]  # True for sampled tokens.
    logprobs: NDArray[np.float32]  # 0 for context.
    mask: Mask  # A row per token. It is empty for context, and where no mask was recorded.
    weight_versions: list[WeightSpan]  # Over positions in this sequence.
    reward: float | None
    turns: Sequence[Turn]  # For their settings. A turn's output starts at len(turn.prompt_token_ids).
    # [tokens, layers, k]: the experts that token t went through as an input; -1 where none are recorded.
    routed_experts: NDArray[np.int16] | None = None

    @property
    def lost_routing(self) -> bool:
        """Whether the turns hold routed experts that could not be aligned with the tokens."""
        return self.routed_experts is None and any(turn.routed_experts is not None for turn in self.turns)


def flatten(rollout: Rollout) -> list[FlatRow]:
    """One sequence per run of contiguous turns: one for a row of ours, none for a row without token ids."""
    rollout.require_text()
    for turn in rollout.turns:
        if not all(abs(logprob) <= _FLOAT32_MAX for logprob in turn.logprobs):
            raise DataError(
                f"The rollout on line {rollout.line} has a logprob that is not finite. Remove it."
            )
    cuts = [0, *rollout.breaks, len(rollout.turns)]
    return [_flat(rollout.turns[a:b], rollout.reward) for a, b in pairwise(cuts) if a < b]


def _flat(turns: Sequence[Turn], reward: float | None) -> FlatRow:
    token_ids = np.array([*turns[-1].prompt_token_ids, *turns[-1].token_ids], np.int64)
    loss_mask = np.zeros(len(token_ids), np.bool_)
    logprobs = np.zeros(len(token_ids), np.float32)
    mask_rows: list[PackedRow] = [b""] * len(token_ids)
    spans = []
    for turn in turns:
        start = len(turn.prompt_token_ids)
        sampled = slice(start, start + len(turn.token_ids))
        loss_mask[sampled], logprobs[sampled] = True, turn.logprobs
        if turn.mask is not None:
            mask_rows[sampled] = turn.mask.packed_rows
        spans += [
            span._replace(start=start + span.start, end=start + span.end) for span in turn.weight_versions
        ]
    return FlatRow(
        token_ids=token_ids,
        loss_mask=loss_mask,
        logprobs=logprobs,
        mask=Mask.from_packed(mask_rows),
        weight_versions=spans,
        reward=reward,
        turns=turns,
        routed_experts=_routed_experts(turns, len(token_ids)),
    )


def _routed_experts(turns: Sequence[Turn], length: int) -> NDArray[np.int16] | None:
    """A later turn routes its prompt again, perhaps otherwise. The pass that sampled a token counts."""
    recorded = [turn.routing for turn in turns if turn.routed_experts is not None]
    routings = [routing for routing in recorded if routing is not None]
    shapes = {routing.ids.shape[1:] for routing in routings}
    if len(routings) < len(recorded) or len(shapes) != 1:
        return None
    experts = np.full((length, *shapes.pop()), UNROUTED, np.int16)
    for routing in reversed(routings):
        experts[routing.start : routing.end] = routing.ids
    return experts
