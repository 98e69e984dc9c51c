"""Which distribution a turn's logprobs belong to, and whether the record holds enough to rebuild it."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from trueroll.control.labels import base_label, version_asked_for
from trueroll.core import DataError, Sample, SamplingParams
from trueroll.core.params import refusal
from trueroll.rollouts import Turn
from trueroll.rollouts.arrays import finite_in_float32, float_array, id_array
from trueroll.rollouts.masks import ArrayMask

_NO_FILTER = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
_MOST_MASK_IDS = 2**30  # In one turn. A batch holds them unpacked, at four bytes each.
_NUMBER = re.compile(r"[0-9]{1,15}")  # float64 holds every such number exactly.
_LENIENT = "or pass strict=False and correct the gap with importance_weights"


def turn_of(sample: Sample, params: SamplingParams) -> Turn:
    if not isinstance(sample, Sample):
        raise refusal("samples", sample, "Samples, or a list of Samples per conversation")
    drawn = sample.drawn_logprobs
    if sample.banned_placeholder_ids:
        params = params.banning(sample.banned_placeholder_ids)
    return Turn(
        prompt_token_ids=sample.prompt_token_ids,
        token_ids=sample.token_ids,
        logprobs=sample.logprobs if drawn is None else drawn,
        images=tuple(sample.prompt_images),
        mask=sample.mask,
        routed_experts=sample.routed_experts,
        routing_shape=sample.routing_shape,
        weight_versions=sample.weight_versions,
        lora_name=sample.lora_name,
        dtype=sample.dtype,
        logits_processors=sample.logits_processors,
        stale_kv_start=sample.stale_kv_start,
        params=replace(params, logprobs_mode=sample.logprobs_mode if drawn is None else "processed_logprobs"),
    )


def replayable(turn: Turn, default: SamplingParams | None, knows_eos: bool, strict: bool) -> Turn:
    """The turn with only those settings and masks that shaped its logprobs, as arrays. Errors are clauses."""
    if (params := turn.params or default) is None:
        raise DataError("does not say how it was sampled. Pass params=SamplingParams(...) as it was")
    prompt_ids, token_ids = _ids(turn.prompt_token_ids), _ids(turn.token_ids)
    mode, mask = params.logprobs_mode or "processed_logprobs", turn.mask
    if mode.endswith("_logits"):
        raise DataError(f"holds {mode}, which are not logprobs. Sample with processed_logprobs")
    if mode == "raw_logprobs":
        params, mask = SamplingParams(grammar=params.grammar), None
    elif mode == "unfiltered_logprobs":
        params, mask = replace(params, temperature=params.temperature or 1, **_NO_FILTER), None  # type: ignore[arg-type]
    elif params.greedy and mask is None:
        mask = ArrayMask(np.arange(len(token_ids) + 1), token_ids)
    if strict and (params.extra_args or (turn.logits_processors and mode != "raw_logprobs")):
        raise DataError(
            f"was sampled with logits processors, which cannot be replayed. Sample without them, {_LENIENT}"
        )
    if mask is None and params.min_tokens and not knows_eos:
        raise DataError(
            "was sampled with min_tokens, which bans the EOS ids. "
            "Pass eos_token_ids=engine.info.eos_token_ids"
        )
    if mask is None and not strict:
        params = replace(params, allowed_token_ids=None, grammar=None, **_NO_FILTER)  # type: ignore[arg-type]
    if not _spans_fit(turn):
        if strict:
            raise DataError(
                "has spans of weight versions that overlap or lie outside its output. Leave it out, or pass "
                "strict=False to leave its versions unknown"
            )
        turn = replace(turn, weight_versions=())
    turn = replace(
        turn,
        prompt_token_ids=prompt_ids.data,
        token_ids=token_ids.data,
        logprobs=float_array(turn.logprobs).data,
        params=params,
        mask=mask,
    )
    _check_tokens(turn)
    return turn


def check_mask_recorded(params: SamplingParams, vocab_size: int) -> None:
    """For a turn that has no mask. Only the vocabulary's size tells whether its top_k was a filter."""
    if params.has_filter(vocab_size):
        raise DataError(
            "A turn was drawn from part of the vocabulary (top_k, top_p, min_p, allowed ids or a grammar), "
            f"but has no sampling mask. Sample with masks and processed_logprobs, {_LENIENT}."
        )


def version_number(label: str) -> float:
    """The version that a trainer gave these weights: 7 for "7", "7+1" and "7#2". NaN if it is no number."""
    version = version_asked_for(base_label(label))
    return float(version) if _NUMBER.fullmatch(version) else math.nan


def _spans_fit(turn: Turn) -> bool:
    """Whether the spans give each output token at most one version, and give none to any other token."""
    previous_end = 0
    for start, end in sorted((span.start, span.end) for span in turn.weight_versions):
        if not previous_end <= start <= end:
            return False
        previous_end = end
    return previous_end <= len(turn.token_ids)


def _ids(token_ids: Sequence[int]) -> NDArray[np.int32]:
    if (ids := id_array(token_ids)) is None:
        wrong = next(token for token in token_ids if id_array([token]) is None)
        raise DataError(f"holds the token id {wrong!r:.40}, which no vocabulary has. Leave it out")
    return ids


def _check_tokens(turn: Turn) -> None:
    if not len(turn.prompt_token_ids):
        raise DataError("has an empty prompt, so nothing predicts its first token. Leave it out")
    if turn.output_start is not None and not 1 <= turn.output_start <= len(turn.prompt_token_ids):
        raise DataError(f"has output_start {turn.output_start}, outside its prompt. Leave it out")
    if not finite_in_float32(float_array(turn.logprobs)):
        raise DataError("has a logprob that is NaN or infinite. Leave it out")
    if turn.mask is not None:
        if turn.mask.id_count > _MOST_MASK_IDS:
            raise DataError(f"has masks of more than {_MOST_MASK_IDS} ids in all. Sample with a top_k")
        if len(wrong := np.flatnonzero(turn.mask.occurrences(turn.token_ids) != 1)):
            raise DataError(
                f"has the id {turn.token_ids[wrong[0]]} at output position {wrong[0]}, which its mask "
                "does not name exactly once. Leave it out; `trueroll verify` finds such rows"
            )
