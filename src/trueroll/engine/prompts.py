"""What `Engine.generate` accepts, as Requests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trueroll.chat import Tokenizer
from trueroll.core import Prompt, Request, RequestError, SamplingParams
from trueroll.core.errors import needs_tokenizer
from trueroll.core.params import refusal
from trueroll.vision import ImageLimits

PromptType = str | Sequence[int] | Sequence[Mapping[str, Any]] | Prompt | Request
Prompts = PromptType | Iterable[PromptType]
Params = SamplingParams | Sequence[SamplingParams] | None


def to_requests(
    prompts: Any,
    params: Params,
    tokenizer: Tokenizer | None,
    lora_name: str | None = None,
    image_limits: ImageLimits | None = None,
) -> list[Request]:
    prompts = _listed(prompts)
    is_batch = isinstance(prompts, list) and (not prompts or _is_prompt(prompts[0]))
    batch = [_listed(prompt) for prompt in prompts] if is_batch else [prompts]
    if not batch:
        raise RequestError("The prompt is empty; give it at least one token.", "prompt")
    each = list(params) if isinstance(params, list | tuple) else [params] * len(batch)
    if len(each) != len(batch):
        raise RequestError(
            f"There are {len(batch)} prompts and {len(each)} params; give one each, or one for all."
        )
    requests = [
        _to_request(prompt, own, tokenizer, image_limits) for prompt, own in zip(batch, each, strict=True)
    ]
    if lora_name is None:
        return requests
    if any(request.lora_name not in (None, lora_name) for request in requests):
        raise RequestError("A Request names another adapter; leave lora_name out.", "lora_name")
    return [replace(request, lora_name=lora_name) for request in requests]


def request_of(
    prompt: Sequence[int] | Prompt, params: SamplingParams, lora_name: str | None = None
) -> Request:
    token_ids, images = prompt if isinstance(prompt, Prompt) else (prompt, ())
    return Request(token_ids, params, images=images, lora_name=lora_name)


def has_images(prompts: Any) -> bool:
    """Whether `to_requests` may have to read an image: whether any message has parts."""
    if isinstance(prompts, Mapping):
        return not isinstance(prompts.get("content"), str | None)
    is_nested = (
        isinstance(prompts, list | tuple)
        and bool(prompts)
        and isinstance(prompts[0], list | tuple | Mapping | str)
    )
    return is_nested and any(map(has_images, prompts))


def _listed(value: Any) -> Any:
    if isinstance(value, Prompt):  # It is a tuple, but no list of prompts.
        return value
    if hasattr(value, "tolist"):  # A NumPy array or a torch tensor.
        return value.tolist()
    return (
        list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value
    )


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str | Sequence | Request) or getattr(value, "ndim", 0) > 0


def _to_request(
    prompt: Any, params: Any, tokenizer: Tokenizer | None, image_limits: ImageLimits | None
) -> Request:
    if isinstance(prompt, Request):
        if params is not None:
            raise RequestError("A Request carries its own params; leave the second argument out.", "params")
        return prompt
    if not isinstance(prompt, str | list | Prompt):
        raise refusal("prompt", prompt, "text, a list of token ids or a list of chat messages")
    if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Mapping)):
        if tokenizer is None:
            raise needs_tokenizer("A prompt of text or messages", "prompt")
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt)
        else:
            prompt = tokenizer.prompt(prompt, image_limits=image_limits)
    return request_of(prompt, SamplingParams() if params is None else params)
