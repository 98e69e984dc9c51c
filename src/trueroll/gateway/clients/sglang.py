"""SGLang's /generate, and its control routes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from trueroll.core import (
    Alternatives,
    Grammar,
    LogprobsMode,
    PauseMode,
    Request,
    RequestError,
    SamplingParams,
)
from trueroll.core.parts import data_url
from trueroll.gateway.clients.base import Client, edits_logits, given
from trueroll.gateway.clients.connection import Decode
from trueroll.gateway.clients.dialects import SGLANG
from trueroll.gateway.clients.events import SglangDecoder
from trueroll.gateway.clients.reply import MalformedError, UpstreamReply, candidate, ranked
from trueroll.gateway.clients.structural_tag import structural_tag
from trueroll.vision import flattened

_PER_TOKEN = (
    *("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs"),
    *("output_token_sampling_mask", "output_token_sampling_logprobs"),
)


class SglangClient(Client):
    kind = "sglang"
    dialect = SGLANG
    max_stop_strings = 32
    # What turns our priority, where lower goes first, into this server's. None if it does not schedule by
    # priority: it may then refuse a request that has one.
    priority_sign: int | None = None

    def unsupported(self, request: Request) -> Iterable[tuple[str, Any]]:
        params = request.params
        yield "allowed_token_ids", params.allowed_token_ids
        yield "extra_args", params.extra_args  # Only a pickled processor would read them.
        yield "grammar", is_lark(params.grammar) and not self._grammar(params.grammar)
        yield "stop_token_ids", params.ignore_eos and params.stop_token_ids  # Its ignore_eos turns them off.
        yield "return_mask_logprobs", params.return_mask_logprobs and not self._can_mask(params)
        if request.images and params.prompt_logprobs is not None:  # It names no ids where an image lies.
            yield "prompt_logprobs", _logprob_start(request) < request.images[-1].end
        # Only the drawn token's processed logprob comes with the mask.
        by_mask = self._by_mask(params)
        yield "logprobs", by_mask and params.logprobs
        yield "logprob_token_ids", by_mask and params.logprob_token_ids

    def offers(self, mode: LogprobsMode) -> bool:
        return super().offers(mode) or (mode == "processed_logprobs" and self.profile.returns_masks)

    def gives(self, mode: LogprobsMode, params: SamplingParams) -> bool:
        if mode == self.profile.logprobs_mode == "raw_logprobs":  # Its "original" ones follow the penalties.
            return not edits_logits(params)
        return super().gives(mode, params) or (mode == "processed_logprobs" and self._can_mask(params))

    def remedy(self, mode: LogprobsMode) -> str:
        return (
            "SGLang gives unfiltered_logprobs; processed_logprobs under a filter only with top_k up to "
            f"{self.profile.largest_masked_top_k} (its --sampling-mask-max-tokens); and raw_logprobs only "
            "with SGLANG_RETURN_ORIGINAL_LOGPROB=1 and no penalty or bias. "
            "Start the gateway with a --logprobs-mode that fits."
        )

    def wants_mask(self, params: SamplingParams) -> bool:
        return self._can_mask(params) and (params.return_sampling_mask or self._by_mask(params))

    def _can_mask(self, params: SamplingParams) -> bool:
        bounded = params.greedy or 0 < self.top_k(params) <= self.profile.largest_masked_top_k
        filtered = params.has_filter(self.profile.vocab_size)
        return self.profile.returns_masks and filtered and (bounded or not self.profile.masks_need_top_k)

    def _by_mask(self, params: SamplingParams) -> bool:
        """Whether the logprobs that were asked for are the mask's."""
        return params.logprobs_mode == "processed_logprobs" and self._can_mask(params)

    def _grammar(self, grammar: Grammar | None) -> dict[str, str]:
        """Empty if there is none, or if it cannot be written for this server."""
        if grammar is None:
            return {}
        if grammar.kind == "choice":
            return {"regex": grammar.choice_regex()}
        if not is_lark(grammar) or self.profile.grammar_backend == "llguidance":
            return {"ebnf" if grammar.kind == "lark" else grammar.kind: grammar.spec}
        is_xgrammar = self.profile.grammar_backend == "xgrammar"
        return given(structural_tag=structural_tag(grammar.spec)) if is_xgrammar else {}

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        request, params = reply.request, reply.request.params
        counts = (params.logprobs or 0, params.prompt_logprobs or 0)
        top_logprobs = self.profile.vocab_size if -1 in counts else max(counts)
        body = self.dialect.body(
            self.short_ids(request), self.settings(reply) | self._grammar(params.grammar), top_logprobs
        )
        body |= {"stream": True, "return_sampling_mask": reply.masked, "logprob_start_len": -1}
        if params.prompt_logprobs is not None:
            body["logprob_start_len"] = _logprob_start(request)
        if request.images:
            body["image_data"] = [data_url(flattened(span.image)) for span in request.images]
            body["return_prompt_token_ids"] = True
        if self.priority_sign is not None:  # Also for 0: SGLang puts a request that has none last.
            body["priority"] = self.priority_sign * request.priority
        return body | given(
            token_ids_logprob=params.logprob_token_ids,
            sampling_logprobs_mode="support" if params.return_mask_logprobs else None,
            return_routed_experts=request.return_routed_experts or None,
            cache_salt=request.cache_salt,
            lora_path=request.lora_name,
        )

    def decoder(self, reply: UpstreamReply) -> Decode:
        return SglangDecoder()

    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        meta = event["meta_info"]
        ending = meta.get("finish_reason")
        if ending and (status := ending.get("status_code")):
            raise self.connection.error(status, ending)
        reply.check_prompt(event.get("prompt_token_ids"))
        ids, count = event.get("output_ids") or [], meta.get("completion_tokens", 0)
        # Events hold all tokens so far or only the new ones, and nothing but the count tells which. An
        # abort may repeat the last id.
        fresh = count - len(reply.ids)
        if not ending and len(ids) > count:
            # A cumulative event holds lists that have grown since it was counted. The next has the rest.
            ids = ids[:count]
            meta = meta | {name: meta[name][:count] for name in _PER_TOKEN if meta.get(name)}
        if fresh > 0:
            if len(ids) not in (fresh, count) or (len(ids) > fresh and ids[:-fresh] != reply.ids):
                raise MalformedError(f"counts {count} tokens, which its output ids do not add up to")
            self._add(reply, ids, meta, len(ids) - fresh)
            if reply.stream_interval == 1:  # Tokens that were held back may be older than their event.
                _note_version(reply, meta.get("weight_version"), count - fresh, count)
        elif not (ending and ending["type"] == "abort") and ids not in ([], reply.ids):
            raise MalformedError("has output ids that its completion_tokens does not count")
        scores_prompt = reply.request.params.prompt_logprobs is not None
        if scores_prompt and meta.get("input_token_logprobs"):
            reply.prompt_logprobs = _prompt_logprobs(reply, meta)
        if ending:
            if scores_prompt and reply.prompt_logprobs is None and reply.ids:
                raise MalformedError("lacks the prompt logprobs that were asked for")
            spans = meta.get("weight_versions") or reply.event_spans
            reply.set_spans(spans if reply.ids and fresh >= 0 else None)
            reply.routed_experts = meta.get("routed_experts")
            reply.finish(ending["type"], ending.get("matched"))
            reply.check_usage(meta)

    def _add(self, reply: UpstreamReply, ids: list[int], meta: Mapping[str, Any], start: int) -> None:
        def new(name: str) -> Any:
            values = meta.get(name) or []
            if len(values) != len(ids):
                raise MalformedError(f"has {len(ids)} token ids but {len(values)} entries in {name}")
            return values[start:]

        params, triples = reply.request.params, new("output_token_logprobs")
        if [triple[1] for triple in triples] != ids[start:]:
            raise MalformedError("has logprobs for other tokens than its output ids")
        logprobs, rows = [triple[0] for triple in triples], None
        if reply.masked:
            rows, drawn = new("output_token_sampling_mask"), new("output_token_sampling_logprobs")
            if params.return_mask_logprobs:
                reply.add_mask_logprobs(rows, drawn)
                scored = zip(ids[start:], rows, drawn, strict=True)
                drawn = [scores[row.index(token)] for token, row, scores in scored]
            reply.check_logprobs(drawn)
            reply.drawn += drawn
            logprobs = drawn if self._by_mask(params) else logprobs
        reply.add(ids[start:], logprobs, rows, by_probability=True)
        if reply.wants_other_ids:
            tops = new("output_top_logprobs") if params.logprobs else [()] * len(triples)
            named = new("output_token_ids_logprobs") if params.logprob_token_ids else [()] * len(triples)
            for entries in zip(zip(logprobs, ids[start:], strict=True), tops, named, strict=True):
                reply.alternatives.append(_position(*entries, params.logprobs or 0))

    async def pause(self, mode: PauseMode) -> None:
        # Never in_place: requests that hold their KV keep SGLang from flushing its cache at an update.
        await self.control("/pause_generation", mode="abort" if mode == "abort" else "retract")

    async def resume(self) -> None:
        """Only a flush drops SGLang's embeddings of images, and a trainer's update need not ask for one."""
        if self.profile.image_processor and not self.profile.is_trueroll:
            with suppress(RequestError):  # It refuses only while it samples, so we had not paused it.
                await self.control("/flush_cache")
        await self.control("/continue_generation")

    async def reset_prefix_cache(self, *, running: bool, external: bool) -> None:
        # SGLang's flush leaves no KV at all, since it fails while a request holds any.
        await self.control("/flush_cache")

    async def unload_adapter(self, name: str) -> None:
        await self.control("/unload_lora_adapter", lora_name=name)


class SglangRouterClient(SglangClient):
    """SGLang's router writes each request anew, without the fields that it does not know."""

    kind = "sglang-router"
    lacks_images = "SGLang's router cannot ban a placeholder id, so give its workers as the upstreams"

    def unsupported(self, request: Request) -> Iterable[tuple[str, Any]]:
        yield from super().unsupported(request)
        yield "logit_bias", request.params.logit_bias
        yield "banned_token_ids", request.params.banned_token_ids
        yield "cache_salt", request.cache_salt
        yield "return_routed_experts", request.return_routed_experts


def _note_version(reply: UpstreamReply, version: Any, start: int, end: int) -> None:
    """Older servers give no spans, only the version at the time of each event."""
    spans = reply.event_spans
    if version is not None:
        if spans and spans[-1]["version"] == version:
            start = spans.pop()["start"]
        spans.append({"version": version, "start": start if spans else 0, "end": end})


def is_lark(grammar: Grammar | None) -> bool:
    """A grammar of the kind "lark" may also be written in GBNF, which every grammar backend reads."""
    return grammar is not None and grammar.notation == "lark"


def _position(chosen: Any, top: Any, named: Any, count: int) -> Alternatives:
    """From entries that open with the logprob and the id."""
    first, *others = (candidate(entry[1], entry[0]) for entry in (chosen, *(top or ())))
    return ranked(first, others, count)._replace(
        named=tuple(candidate(entry[1], entry[0]) for entry in named or ())
    )


def _logprob_start(request: Request) -> int:
    return min(request.params.prompt_logprobs_start, len(request.prompt_ids) - 1)


def _prompt_logprobs(reply: UpstreamReply, meta: Mapping[str, Any]) -> list[Alternatives | None]:
    """The lists start at logprob_start_len, with an entry that has no value."""
    prompt, params = reply.request.prompt_ids, reply.request.params
    triples = meta["input_token_logprobs"]
    start = _logprob_start(reply.request)
    if tuple(triple[1] for triple in triples) != prompt[start:]:
        raise MalformedError("is for another prompt than the one that was sent")
    tops = meta["input_top_logprobs"] if params.prompt_logprobs else [()] * len(triples)
    named = meta["input_token_ids_logprobs"] if params.logprob_token_ids else [()] * len(triples)
    count = params.prompt_logprobs or 0
    scored = [_position(*entries, count) for entries in zip(triples, tops, named, strict=True)]
    return [*[None] * (start + 1), *scored[1:]]
