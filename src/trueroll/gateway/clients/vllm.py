"""vLLM's two routes for token ids: /inference/v1/generate, and /v1/completions where that is off."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import orjson

from trueroll.core import Alternatives, Candidate, Grammar, Image, Request, RequestError, SamplingParams
from trueroll.core.parts import data_url
from trueroll.gateway.clients.base import Client, given
from trueroll.gateway.clients.connection import Decode, NoRouteError
from trueroll.gateway.clients.dialects import COMPLETIONS, GENERATE, RETURN_IDS
from trueroll.gateway.clients.events import (
    Entry,
    EntryWithTop,
    TopEntry,
    decode_generate,
    decode_generate_with_top,
)
from trueroll.gateway.clients.reply import (
    MalformedError,
    UpstreamReply,
    candidate,
    checked_candidate,
    named_id,
    ranked,
)
from trueroll.vision import flattened

_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this.
_LARGEST_BIAS = 100  # Its OpenAI routes clamp a larger one.


class VllmClient(Client):
    kind = "vllm"
    dialect = GENERATE

    def unsupported(self, request: Request) -> Iterable[tuple[str, Any]]:
        params = request.params
        yield "temperature", 0 < params.temperature < _LOWEST_TEMPERATURE
        yield "logprob_token_ids", params.logprob_token_ids  # Its replies cut that list short.
        yield "return_mask_logprobs", params.return_mask_logprobs

    def check(self, request: Request) -> None:
        super().check(request)
        if self.profile.masks_need_top_k and not request.params.has_filter(self.profile.vocab_size):
            raise RequestError(
                "The upstream runs with --return-sampling-mask, and with no filter each mask would be the "
                "whole vocabulary. Set top_k or top_p, or start the upstream without that flag.",
                "top_k",
            )

    def settings(self, reply: UpstreamReply) -> dict[str, Any]:
        params = reply.request.params
        settings = super().settings(reply) | given(allowed_token_ids=_allowed_ids(params))
        if self.profile.masks_need_top_k:  # Such a server refuses "greedy" and "off", but not their equals.
            settings["top_k"] = self.top_k(params) or self.profile.vocab_size
            if params.greedy:
                settings |= {"temperature": 1.0, "top_k": 1}
        return settings

    def envelope(self, request: Request) -> dict[str, Any]:
        """The top-level fields that all of vLLM's routes share."""
        return {"model": request.lora_name or self.profile.model} | given(
            cache_salt=request.cache_salt, priority=request.priority or None
        )

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        request, params = reply.request, reply.request.params
        settings = self.settings(reply) | vllm_extras(params, "extra_args")
        body = self.dialect.body(self.short_ids(request), settings, params.logprobs or 0)
        if request.images:
            parts = [self.image_part(span.image, reply) for span in request.images]
            body |= {"content_parts": parts, "return_token_ids": True}
        return body | self.envelope(request) | streamed(params)

    def image_part(self, image: Image, reply: UpstreamReply) -> dict[str, Any]:
        """vLLM keeps an image's embeddings through weight updates, under its `uuid`.

        So that names the weights too. The salt tells the loads of an adapter apart.
        """
        key = orjson.dumps([image.digest, reply.weights_label, reply.request.cache_salt])
        return {
            "type": "image_url",
            "url": data_url(flattened(image)),
            "uuid": hashlib.sha256(key).hexdigest(),
        }

    async def resume(self) -> None:
        """Requests that have waited through an update still name their images by the old weights."""
        if self.profile.image_processor and not self.profile.is_trueroll:
            with suppress(NoRouteError):
                await self.control("/reset_encoder_cache")
        await super().resume()

    def decoder(self, reply: UpstreamReply) -> Decode:
        if self.dialect is not GENERATE:
            return super().decoder(reply)
        return decode_generate_with_top if reply.wants_other_ids else decode_generate

    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        reply.check_prompt(event.get("prompt_token_ids"))
        for choice in event["choices"]:
            entries = (choice.get("logprobs") or {}).get("content") or []
            add_entries(reply, choice.get("token_ids") or [], entries, choice.get("sampling_mask"))
            read_ending(reply, choice, event)
        reply.check_usage(event.get("usage"))


class CompletionsClient(VllmClient):
    dialect = COMPLETIONS
    banning_bias = -_LARGEST_BIAS  # It leaves an id e^-100 of its odds. A reply with such an id is refused.
    lacks_images: ClassVar[str | None] = "/v1/completions takes none, so start vLLM with --enable-scale-out"

    def unsupported(self, request: Request) -> Iterable[tuple[str, Any]]:
        yield from super().unsupported(request)
        yield "logit_bias", any(abs(bias) > _LARGEST_BIAS for bias in request.params.logit_bias.values())

    def envelope(self, request: Request) -> dict[str, Any]:
        return super().envelope(request) | RETURN_IDS | {"return_weight_versions": True}

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        request, params = reply.request, reply.request.params
        settings = self.settings(reply) | vllm_extras(params, "vllm_xargs")
        body = self.dialect.body(request.prompt_ids, settings, params.logprobs or 0)
        # This route's streams lack routed experts.
        return body | self.envelope(request) | streamed(params, whole=request.return_routed_experts)

    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        for choice in event["choices"]:
            reply.check_prompt(choice.get("prompt_token_ids"))
            scores = choice.get("logprobs") or {}
            ids = choice.get("token_ids")
            if ids is None:  # Before return_token_ids, vLLM named ids only here.
                ids = [named_id(token) for token in scores.get("tokens") or ()]
            add_completion(reply, ids, scores)
            read_ending(reply, choice, choice)
        reply.check_usage(event.get("usage"))


def _allowed_ids(params: SamplingParams) -> list[int] | None:
    """A biased logit is still finite, so a banned id that was also allowed would be in vLLM's masks."""
    if params.allowed_token_ids is None:
        return None
    banned = set(params.banned_token_ids)
    if allowed := [token for token in params.allowed_token_ids if token not in banned]:
        return allowed
    raise RequestError("Every one of allowed_token_ids is banned. Allow another id.", "allowed_token_ids")


def streamed(params: SamplingParams, *, whole: bool = False) -> dict[str, Any]:
    """Streams save the ids so far when an upstream dies, but carry no prompt logprobs."""
    if whole or params.prompt_logprobs is not None:
        return {"stream": False}
    return {"stream": True, "stream_options": {"include_usage": True}}


def vllm_extras(params: SamplingParams, name_of_extra_args: str) -> dict[str, Any]:
    return given(
        prompt_logprobs=params.prompt_logprobs,
        structured_outputs=params.grammar and structured_output(params.grammar),
        **{name_of_extra_args: dict(params.extra_args or {})},
    )


def structured_output(grammar: Grammar) -> dict[str, Any]:
    if grammar.kind in ("regex", "lark"):
        return {"regex" if grammar.kind == "regex" else "grammar": grammar.spec}
    try:
        return {"choice" if grammar.kind == "choice" else "json": orjson.loads(grammar.spec)}
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The {grammar.kind} grammar is not JSON: {error}.", "grammar") from None


def as_entries(entries: Any) -> list[Any]:
    """The generate route's decoder has made them already. Other events hold plain JSON."""
    return (
        entries if entries and isinstance(entries[0], Entry) else msgspec.convert(entries, list[EntryWithTop])
    )


def add_entries(reply: UpstreamReply, ids: Any, entries: Any, rows: Any = None) -> None:
    """Tokens with logprobs in the shape of the chat and generate routes."""
    entries = as_entries(entries)
    if [entry.token_id for entry in entries] != ids:
        for token, entry in zip(ids, entries, strict=False):
            if _has_id(entry) and entry_id(entry) != token:
                raise MalformedError("has logprobs for other tokens than its output ids")
    reply.add(ids, [entry.logprob for entry in entries], rows)
    reply.ranks += [entry.rank for entry in entries]
    if not reply.wants_other_ids:
        return
    params = reply.request.params
    for token, entry in zip(ids, entries, strict=True):
        others = [_top_candidate(other) for other in entry.top_logprobs or ()]
        chosen = checked_candidate(token, entry.logprob, entry.rank)
        reply.alternatives.append(ranked(chosen, others, params.logprobs or 0, params.logprob_token_ids))


def add_completion(reply: UpstreamReply, ids: Any, scores: Mapping[str, Any]) -> None:
    """Tokens with logprobs in the shape of /v1/completions."""
    logprobs = scores.get("token_logprobs") or []
    reply.add(ids, logprobs)
    if count := reply.request.params.logprobs:
        for position, (token, logprob) in enumerate(zip(ids, logprobs, strict=True)):
            top = scores["top_logprobs"][position]
            others = [candidate(named_id(name), value) for name, value in top.items()]
            reply.alternatives.append(ranked(candidate(token, logprob), others, count))


def read_ending(reply: UpstreamReply, choice: Mapping[str, Any], prompt_scores: Mapping[str, Any]) -> None:
    if not (reason := choice.get("finish_reason")):
        return
    if reply.request.params.prompt_logprobs is not None and reason != "abort":
        reply.prompt_logprobs = _prompt_logprobs(reply, prompt_scores["prompt_logprobs"])
    reply.set_spans(choice.get("weight_versions"))
    reply.routed_experts = choice.get("routed_experts")
    reply.finish(reason, choice.get("stop_reason"))


def entry_id(entry: Entry) -> int:
    return named_id(entry.token or "") if entry.token_id is None else entry.token_id


def _top_candidate(entry: TopEntry) -> Candidate:
    if entry.token_id is None:
        return candidate(entry_id(entry), entry.logprob, entry.rank)
    return checked_candidate(entry.token_id, entry.logprob, entry.rank)


def _has_id(entry: Entry) -> bool:
    return entry.token_id is not None or (entry.token or "").startswith("token_id:")


def _candidate(token: int, scores: Mapping[str, Any]) -> Candidate:
    return candidate(token, scores["logprob"], scores.get("rank"))


def _prompt_logprobs(reply: UpstreamReply, positions: Any) -> list[Alternatives | None]:
    params, prompt = reply.request.params, reply.prompt_ids or reply.request.prompt_ids

    def scored(token: int, scores: Mapping[str, Any]) -> Alternatives:
        others = [_candidate(int(name), other) for name, other in scores.items()]
        chosen = _candidate(token, scores[str(token)])
        return ranked(chosen, others, params.prompt_logprobs or 0, params.logprob_token_ids)

    return [
        scored(token, scores) if position > params.prompt_logprobs_start else None
        for position, (token, scores) in enumerate(zip(prompt, positions, strict=True))
    ]
