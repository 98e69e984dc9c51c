"""A rollout as a trainer wants it: one token sequence, with everything aligned to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError, ImageSpan, Mask, WeightSpan
from trueroll.core.mask import PackedRow
from trueroll.core.routing import UNROUTED
from trueroll.rollouts.arrays import finite_in_float32, float_array
from trueroll.rollouts.masks import ArrayMask
from trueroll.rollouts.reading import Rollout
from trueroll.rollouts.turn import Turn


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
    def images(self) -> tuple[ImageSpan, ...]:
        """Over positions in this sequence."""
        return self.turns[-1].images

    @property
    def lost_routing(self) -> bool:
        """Whether the turns hold routed experts that could not be aligned with the tokens."""
        return self.routed_experts is None and any(turn.routed_experts is not None for turn in self.turns)


def flatten(rollout: Rollout) -> list[FlatRow]:
    """One sequence per run of contiguous turns: one for a row of ours, none for a row without token ids."""
    rollout.require_whole()
    for turn in rollout.turns:
        if not finite_in_float32(float_array(turn.logprobs)):
            raise DataError(
                f"The rollout on line {rollout.line} has a logprob that is not finite. Remove it."
            )
    cuts = [0, *rollout.breaks, len(rollout.turns)]
    return [_flat(rollout.turns[a:b], rollout.reward) for a, b in pairwise(cuts) if a < b]


def _flat(turns: Sequence[Turn], reward: float | None) -> FlatRow:
    last = turns[-1]
    token_ids = np.concatenate([np.asarray(ids, np.int64) for ids in (last.prompt_token_ids, last.token_ids)])
    loss_mask = np.zeros(len(token_ids), np.bool_)
    logprobs = np.zeros(len(token_ids), np.float32)
    spans = []
    for turn in turns:
        sampled = _sampled(turn)
        start = sampled.start
        loss_mask[sampled], logprobs[sampled] = True, turn.logprobs
        spans += [
            span._replace(start=start + span.start, end=start + span.end) for span in turn.weight_versions
        ]
    return FlatRow(
        token_ids=token_ids,
        loss_mask=loss_mask,
        logprobs=logprobs,
        mask=_mask(turns, len(token_ids)),
        weight_versions=spans,
        reward=reward,
        turns=turns,
        routed_experts=_routed_experts(turns, len(token_ids)),
    )


def _sampled(turn: Turn) -> slice:
    return slice(len(turn.prompt_token_ids), len(turn.prompt_token_ids) + len(turn.token_ids))


def _mask(turns: Sequence[Turn], length: int) -> Mask:
    masks = [(_sampled(turn), turn.mask) for turn in turns if turn.mask is not None]
    if not masks:
        return ArrayMask(np.zeros(length + 1, np.int64), np.empty(0, np.int32))
    if all(isinstance(mask, ArrayMask) for _, mask in masks):
        offsets = np.zeros(length + 1, np.int64)
        for sampled, mask in masks:
            offsets[1:][sampled] = np.diff(mask.offsets)
        ids = np.concatenate([mask.ids for _, mask in masks])
        return ArrayMask(offsets.cumsum(), ids)
    rows: list[PackedRow] = [b""] * length  # Wide rows stay compressed.
    for sampled, mask in masks:
        rows[sampled] = mask.packed_rows
    return Mask.from_packed(rows)


def _routed_experts(turns: Sequence[Turn], length: int) -> NDArray[np.int16] | None:
    """A later turn routes its prompt again, perhaps otherwise. The pass that sampled a token counts."""
    experts = None
    # Each turn's routing covers its whole prompt, so only one is decoded at a time.
    for routing in (turn.routing for turn in reversed(turns) if turn.routed_experts is not None):
        if routing is None:
            return None
        if experts is None:
            experts = np.full((length, *routing.ids.shape[1:]), UNROUTED, np.int16)
        if routing.ids.shape[1:] != experts.shape[1:]:
            return None
        experts[routing.start : routing.end] = routing.ids
    return experts
