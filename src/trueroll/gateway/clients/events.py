"""Parsing an upstream's events for less than whole JSON costs. It is most of a gateway's work for a token.

A decoder keeps only the keys that its client reads. An event of another shape is parsed whole, so that the
client can say what is wrong with it.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Generic, TypedDict, TypeVar

import msgspec
import orjson

from trueroll.gateway.clients.connection import Decode
from trueroll.gateway.clients.reply import FLOAT32_MAX

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Entry(msgspec.Struct, gc=False):
    """One token's logprob, in the shape of vLLM's chat and generate routes."""

    logprob: Any
    token_id: _Count | None = None
    token: str | None = None  # Older servers send "token_id:N" here, in place of token_id.
    rank: _Count | None = None


class TopEntry(Entry, gc=False):
    """There are many of these, so their logprobs are checked as they are parsed."""

    logprob: Annotated[float, msgspec.Meta(le=FLOAT32_MAX)] | None


class EntryWithTop(Entry, gc=False):
    top_logprobs: list[TopEntry] | None = None


_Entry = TypeVar("_Entry", bound=Entry)


class _Logprobs(TypedDict, Generic[_Entry], total=False):
    content: list[_Entry] | None


class _Choice(TypedDict, Generic[_Entry], total=False):
    token_ids: Any
    logprobs: _Logprobs[_Entry] | None
    sampling_mask: Any
    finish_reason: Any
    stop_reason: Any
    weight_versions: Any
    routed_experts: Any
    # From our own server.
    drawn_logprobs: Any
    sampling_mask_logprobs: Any


class _GenerateEvent(TypedDict, Generic[_Entry], total=False):
    choices: list[_Choice[_Entry]]
    prompt_token_ids: Any
    prompt_logprobs: Any
    usage: Any
    error: Any


def _decoder(shape: Any) -> Decode:
    decode_shape = msgspec.json.Decoder(shape).decode

    def decode(payload: bytearray) -> Any:
        try:
            return decode_shape(payload)
        except (msgspec.DecodeError, RecursionError):
            return orjson.loads(payload)

    return decode


# For vLLM's /inference/v1/generate. It repeats each entry as its own top logprob, even if none is asked for.
decode_generate = _decoder(_GenerateEvent[Entry])
decode_generate_with_top = _decoder(_GenerateEvent[EntryWithTop])


class _SglangEvent(TypedDict, total=False):
    output_ids: msgspec.Raw
    prompt_token_ids: msgspec.Raw
    meta_info: dict[str, msgspec.Raw]
    error: Any


_decode_sglang = msgspec.json.Decoder(_SglangEvent).decode


class SglangDecoder:
    """For one stream. By default each of SGLang's events repeats all tokens so far, and they are parsed once.

    If a list's text was "[1,2]" and is now "[1,2,3]", only "[3]" is parsed.
    """

    def __init__(self) -> None:
        self._lists: dict[str, tuple[bytes, Sequence[Any]]] = {}  # The latest text of each, and its value.
        self._has_prompt = False  # Each event repeats the prompt's ids too, if they were asked for.

    def __call__(self, payload: bytearray) -> Any:
        try:
            event: Any = _decode_sglang(payload)
        except (msgspec.DecodeError, RecursionError):
            return orjson.loads(payload)
        if (prompt := event.pop("prompt_token_ids", None)) is not None and not self._has_prompt:
            event["prompt_token_ids"] = orjson.loads(bytes(prompt))
            self._has_prompt = event["prompt_token_ids"] is not None
        if "output_ids" in event:
            event["output_ids"] = self._parse("output_ids", event["output_ids"])
        for name, raw in event.get("meta_info", {}).items():
            event["meta_info"][name] = self._parse(name, raw)
        return event

    def _parse(self, name: str, raw: msgspec.Raw) -> Any:
        text = bytes(raw)
        earlier, known = self._lists.get(name, (b"", ()))
        end = len(earlier) - 1  # Where its closing bracket stood.
        if known and text[end : end + 1] == b"," and text.startswith(memoryview(earlier)[:end]):
            value = [*known, *orjson.loads(b"[" + text[end + 1 :])]
        else:
            value = orjson.loads(text)
        if type(value) is list:
            self._lists[name] = text, value
        return value
