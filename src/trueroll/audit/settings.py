"""The settings to replay a turn with: its own, or else what its request and the user say."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trueroll.core import SamplingParams
from trueroll.core.items import extra_body_of
from trueroll.core.params import refusal
from trueroll.rollouts import Rollout, Turn

FILTERS_OFF: dict[str, Any] = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
PENALTIES_OFF = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_REQUESTED = ("temperature", *FILTERS_OFF, *PENALTIES_OFF, "logit_bias", "allowed_token_ids", "min_tokens")


def parse_assumed(pairs: Iterable[str]) -> dict[str, Any]:
    """From `temperature=0.7`, `logprobs_mode=raw_logprobs` and the like."""
    assumed = {}
    for pair in pairs:
        name, found, text = pair.partition("=")
        if not found:
            raise refusal("--assume", pair, "SETTING=VALUE, such as temperature=0.7")
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        assumed[name.strip().replace("-", "_")] = value
    SamplingParams.from_json(assumed)
    return assumed


def replay_settings(rollout: Rollout, turn: Turn, assumed: dict[str, Any]) -> SamplingParams:
    """Unlabelled logprobs are taken for those of the distribution drawn from, as a trainer takes them."""
    if turn.params is not None and (turn.from_engine or not assumed):
        params = turn.params
    else:
        stated = _requested(rollout) if turn.params is None else turn.params.to_json()
        params = SamplingParams.from_json(stated | assumed)
    if params.logprobs_mode is None:
        return replace(params, logprobs_mode="raw_logprobs" if params.greedy else "processed_logprobs")
    if params.greedy and params.logprobs_mode == "processed_logprobs" and any(turn.logprobs):
        # vLLM and SGLang score a greedy token at temperature 1, where our engine reports 0.
        return params if turn.from_engine else replace(params, temperature=1.0, **FILTERS_OFF)
    return params


def _requested(rollout: Rollout) -> dict[str, Any]:
    """NeMo Gym keeps temperature and top_p in the request, and the other settings in its metadata."""
    request = rollout.row.get("responses_create_params") or {}
    sources = [extra_body_of(request), request]
    return {name: source[name] for source in sources for name in _REQUESTED if source.get(name) is not None}
