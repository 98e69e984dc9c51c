"""Routed experts in a reply. A client that has those of earlier turns may ask only for the rest."""

from typing import Any

from trueroll.core import Routing, Sample
from trueroll.core.params import refusal
from trueroll.core.routing import RoutingEncoding


def vllm_experts(sample: Sample, start: int) -> Any:
    """prime-rl's build of vLLM sends an object instead, and its client reads only that."""
    return _experts_from(sample, "routed_experts_prompt_start", start, "npy", "object")


def dynamo_experts(sample: Sample, start: int) -> Any:
    """Dynamo's vLLM workers send the first, and its SGLang workers the second."""
    return _experts_from(sample, "routed_experts_prompt_start", start, "object", "int32")


def gym_experts(sample: Sample, start: int) -> Any:
    return _experts_from(sample, "routed_experts_prompt_start", start, "npy", "nrlre1", "lists")


def sglang_experts(sample: Sample, start: int) -> Any:
    """-1 is the prompt's last token."""
    start = len(sample.prompt_token_ids) - 1 if start == -1 else start
    return _experts_from(sample, "routed_experts_start_len", start, "int32")


def _experts_from(sample: Sample, field: str, start: int, *encodings: RoutingEncoding) -> Any:
    """Clients send `field` to any model, so it is checked only where there are experts."""
    if not start or sample.routed_experts is None:
        return sample.routed_experts_as(*encodings)
    if (routing := sample.routing) is None:
        raise refusal(field, start, "0, since the upstream's routed experts cannot be decoded and cut")
    length = len(sample.prompt_token_ids)
    if not routing.start <= start <= length:
        raise refusal(field, start, f"a position from {routing.start} to the prompt's length, {length}")
    encoding = routing.encoding if routing.encoding in encodings else encodings[0]
    rest = routing.ids[start - routing.start :]
    return Routing(rest, start if encoding == "object" else 0).encode(encoding)
