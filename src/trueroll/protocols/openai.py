"""What the text routes share: vLLM's token extensions, response formats, and lists of choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from trueroll.core import Grammar, Request, RequestError, Sample
from trueroll.core.messages import Delta
from trueroll.protocols import vllm
from trueroll.protocols.dynamo import Nvext
from trueroll.protocols.routing import sglang_experts, vllm_experts
from trueroll.protocols.sampling import (
    USE_A_PROCESSOR,
    SamplingFields,
    StreamOptions,
    joined_salt,
    json_grammar,
)
from trueroll.protocols.wire import Fault, Json, Name, Wire


class JsonSchema(Wire, alias_generator=lambda name: name.removesuffix("_")):
    schema_: Json | None = None


class ResponseFormat(JsonSchema):
    """Chat nests the schema under `json_schema`; Responses and Anthropic do not."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def to_grammar(self) -> Grammar | None:
        if self.type != "json_schema":
            return None if self.type == "text" else json_grammar({"type": "object"})
        if (schema := (self.json_schema or self).schema_) is None:
            raise RequestError("The format json_schema has no schema; give one.", "response_format")
        return json_grammar(schema)


class TextRequest(SamplingFields):
    """The fields of every route that answers in text."""

    model: Name | None = None
    stream: bool = False
    request_id: Name | None = None
    session_id: Name | None = None  # Wins over the X-Session-ID header, as in vLLM.
    cache_salt: Name | None = None
    rid: Name | None = None  # SGLang's request id, by which its /abort_request finds the request.
    extra_key: Name | None = None  # SGLang's second cache salt.
    priority: int = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False
    return_routed_experts: bool = False

    named_events: ClassVar[bool] = False  # Whether a stream names each event, and so needs no [DONE].
    refused: ClassVar = {
        "return_prompt_text": "use return_token_ids and /detokenize",
        # SGLang's additions to these routes.
        **dict.fromkeys(("regex", "ebnf", "json_schema"), "use structured_outputs"),
        **dict.fromkeys(("input_ids", "stop_regex", "no_stop_trim", "lora_path"), "use /generate"),
        **dict.fromkeys(
            ("return_sampling_mask", "sampling_logprobs_mode", "return_meta_info"), "use /generate"
        ),
        "return_flat_raw_output_top_logprobs": "read the nested top logprobs",
        **dict.fromkeys(
            ("return_prompt_token_ids", "return_input_ids_in_sglext", "return_output_ids_in_sglext"),
            "use return_token_ids",
        ),
        **dict.fromkeys(("return_hidden_states", "routed_experts_start_len"), "leave it out"),
        "session_params": "send the whole prompt; its prefix is cached",
        "watermark": USE_A_PROCESSOR,
        "custom_params": "use vllm_xargs",
        "custom_logit_processor": "a request cannot name code: start the server with --logits-processors",
    }

    @property
    def wants_ids(self) -> bool:
        return self.return_token_ids or self.return_tokens_as_token_ids

    def request_options(self) -> Json:
        """Keyword arguments of Request."""
        return {
            "cache_salt": joined_salt(self.cache_salt, self.extra_key),
            "priority": self.priority,
            "return_routed_experts": self.return_routed_experts,
        }

    def ending(self, whole: Sample) -> Json:
        """What a finished sample adds to any protocol's reply."""
        fields = {"seed": whole.seed, "logprobs_mode": whole.logprobs_mode}
        if self.return_weight_versions:
            return fields | {"weight_versions": vllm.weight_spans(whole.weight_versions)}
        return fields


class ChoicesRequest(TextRequest):
    """The further fields of completions and chat."""

    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    nvext: Nvext = Nvext()

    @property
    def wants_ids(self) -> bool:
        return super().wants_ids or self.nvext.wants_ids

    def request_options(self) -> Json:
        return super().request_options() | {
            "cache_salt": joined_salt(self.nvext.cache_salt or self.cache_salt, self.extra_key),
            "return_routed_experts": self.return_routed_experts
            or "routed_experts" in self.nvext.extra_fields,
        }

    def overrides(self, alternatives: int | None) -> Json:
        """Arguments of `to_params`."""
        return {
            "temperature": 0.0 if self.nvext.greed_sampling else self.temperature,
            "logprobs": 0 if alternatives is None and self.logprob_token_ids else alternatives,
        }


class ParsedPiece(NamedTuple):
    """A piece of one sample with what was read from it. A plain reply has one for each sample."""

    position: int  # Of its request, in a batch of prompts.
    piece: Sample
    whole: Sample | None  # With a sample's last piece.
    deltas: Sequence[Delta] = ()  # On the chat routes.
    # With the last piece, on the chat routes.
    message: Json | None = None
    episode: Json | None = None
    reasoning_tokens: int = 0


@dataclass(frozen=True)
class Context:
    """What a reply is written from, besides the body and the samples."""

    requests: Sequence[Request]
    model: str
    max_model_len: int
    token_bytes: Callable[[int], bytes] | None  # None without a tokenizer.
    token_text: Callable[[int], str] | None
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def id(self) -> str:
        return self.requests[0].request_id


class Writer(ABC):
    """Turns one call's pieces into a reply, or into the events of a stream."""

    @abstractmethod
    def reply(self, samples: Sequence[ParsedPiece]) -> Json: ...

    @abstractmethod
    def events(self, parsed: ParsedPiece) -> Iterator[Json]: ...

    def error_event(self, fault: Fault) -> Json:
        return vllm.error_body(fault)


@dataclass
class ChoicesWriter(Writer):
    """The envelope and the usage of completions and chat."""

    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    body: ChoicesRequest
    context: Context
    _finished_samples: int = 0
    _generated: int = 0
    _cached: dict[int, int] = field(default_factory=dict)

    @abstractmethod
    def choice(self, parsed: ParsedPiece, streaming: bool) -> Json: ...

    def top_level(self, parsed: ParsedPiece, streaming: bool) -> Json:
        body, whole = self.body, parsed.whole
        fields = body.nvext.reply_fields(parsed.piece, whole, body.routed_experts_prompt_start)
        # The field is SGLang's, whose clients read the first sample's experts here.
        if body.return_routed_experts and whole and parsed.position == whole.index == 0:
            fields["sglext"] = {"routed_experts": sglang_experts(whole, 0)}
        return fields

    def reply(self, samples: Sequence[ParsedPiece]) -> Json:
        choices = [self._counted_choice(parsed, streaming=False) for parsed in samples]
        return (
            self.envelope(self.reply_object, choices)
            | {"usage": self._usage()}
            | dict.fromkeys(("service_tier", "system_fingerprint", "kv_transfer_params"))
            | self.top_level(samples[0], streaming=False)
        )

    def events(self, parsed: ParsedPiece) -> Iterator[Json]:
        options = self.body.stream_options
        chunk = self.envelope(self.chunk_object, [self._counted_choice(parsed, streaming=True)])
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        yield chunk | self.top_level(parsed, streaming=True)
        if options.include_usage and self._finished_samples == len(self.context.requests) * self.body.n:
            yield self.envelope(self.chunk_object, []) | {"usage": self._usage()}

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        context = self.context
        head = {"id": context.id, "object": kind, "created": context.created, "model": context.model}
        return head | {"choices": choices}

    def _counted_choice(self, parsed: ParsedPiece, streaming: bool) -> Json:
        body, piece = self.body, parsed.piece
        self._generated += len(piece.token_ids)
        self._finished_samples += parsed.whole is not None
        if piece.index == 0:  # A prompt counts once, however many samples it has.
            self._cached[parsed.position] = max(self._cached.get(parsed.position, 0), piece.cached_tokens)
        return {
            "index": parsed.position * body.n + piece.index,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
            "token_ids": piece.token_ids if body.return_token_ids else None,
            "routed_experts": vllm_experts(parsed.whole or piece, body.routed_experts_prompt_start),
            **(body.ending(parsed.whole) if parsed.whole else {}),
            **self.choice(parsed, streaming),
        }

    def _usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt_ids) for request in self.context.requests)
        return vllm.usage(prompt_tokens, self._generated, sum(self._cached.values()))
