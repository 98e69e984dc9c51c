"""NVIDIA Dynamo's front end: /v1/completions with a token array, and the ids in `nvext`.

Ids and logprobs come from `nvext.engine_data`. Where a worker or a stop string leaves none there, they come
from `nvext.completion_token_ids` and the reply's logprobs. The front end accepts `logit_bias` and drops it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from trueroll.core import Request
from trueroll.gateway.clients.base import given
from trueroll.gateway.clients.connection import UnavailableError
from trueroll.gateway.clients.dialects import COMPLETIONS
from trueroll.gateway.clients.reply import MalformedError, UpstreamReply, token_ids
from trueroll.gateway.clients.sglang import is_lark
from trueroll.gateway.clients.vllm import VllmClient, add_completion, streamed, structured_output

_EXTRA_FIELDS = ("completion_token_ids", "prompt_token_ids", "engine_data", "stop_reason")


class EngineData(NamedTuple):
    prompt_token_ids: list[int]
    completion_token_ids: list[int]
    completion_logprobs: list[float]


class DynamoClient(VllmClient):
    kind = "dynamo"
    dialect = COMPLETIONS
    lacks_images = "Dynamo cannot ban a placeholder id, so use vLLM or SGLang directly"

    def unsupported(self, request: Request) -> Iterable[tuple[str, Any]]:
        yield from super().unsupported(request)
        params = request.params
        yield "logit_bias", params.logit_bias  # The front end accepts it, and hands it to no worker.
        yield "banned_token_ids", params.banned_token_ids  # A ban would be sent as a bias.
        yield "extra_args", params.extra_args
        yield "prompt_logprobs", params.prompt_logprobs is not None
        if self.profile.convention == "sglang":
            yield "allowed_token_ids", params.allowed_token_ids
            yield "grammar", is_lark(params.grammar)
            yield "min_tokens", params.min_tokens  # A worker with no tokenizer leaves EOS in, and samples on.
            yield "stop_token_ids", params.ignore_eos and params.stop_token_ids

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        request, params = reply.request, reply.request.params
        guided = structured_output(params.grammar) if params.grammar else {}
        settings = self.settings(reply) | {f"guided_{kind}": spec for kind, spec in guided.items()}
        fields = [*_EXTRA_FIELDS, "routed_experts"] if request.return_routed_experts else list(_EXTRA_FIELDS)
        envelope = {
            "model": request.lora_name or self.profile.model,
            "return_tokens_as_token_ids": True,
            "nvext": {"extra_fields": fields} | given(cache_salt=request.cache_salt),
        }
        return (
            self.dialect.body(request.prompt_ids, settings, params.logprobs or 0)
            | envelope
            | streamed(params)
        )

    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        nvext = event.get("nvext") or {}
        reply.check_prompt(nvext.get("prompt_token_ids"))
        whole = engine_data(nvext, reply)
        choice = event["choices"][0] if event["choices"] else {}
        scores = choice.get("logprobs") or {}
        reply.has_text |= bool(choice.get("text"))
        if (ids := nvext.get("completion_token_ids")) is not None:  # In a stream, this event's only.
            if reply.unscored or not scores.get("token_logprobs"):
                reply.unscored += token_ids("completion_token_ids", ids, reply.vocab_size)
            else:
                known = len(reply.ids)
                add_completion(reply, ids, scores)
                # It prints a float32 with the fewest digits, which are another number as a float64.
                reply.logprobs[known:] = np.asarray(reply.logprobs[known:], np.float32).tolist()
        if whole:
            reply.check_prompt(whole.prompt_token_ids)
            settle(reply, whole)
        reply.routed_experts = routed_experts(nvext) or reply.routed_experts
        if reason := choice.get("finish_reason"):
            if reason == "error":
                raise UnavailableError(f"A worker behind the upstream {self.url} failed.")
            if reply.unscored:
                raise MalformedError("has token ids but no logprobs")
            if not reply.ids and (reply.has_text or reason == "length"):
                raise MalformedError("has no token ids, in nvext.engine_data or nvext.completion_token_ids")
            cancelled = reason == "stop" and not self._stopped(reply, nvext.get("stop_reason"))
            reply.finish("abort" if cancelled else reason, nvext.get("stop_reason"))
        reply.check_usage(event.get("usage"))

    def _stopped(self, reply: UpstreamReply, stop_reason: Any) -> bool:
        """The front end says "stop" also for a sample that a worker cancelled, so look for the cause."""
        eos_ids = self.profile.eos_token_ids
        if not reply.ids or stop_reason is not None or not eos_ids:
            return bool(reply.ids)
        return reply.ids[-1] in (*eos_ids, *reply.request.params.stop_token_ids)

    async def tokenize(self, text: str) -> Any:
        """There is no /tokenize, but a reply to a text prompt echoes its ids."""
        nvext = {"extra_fields": ["prompt_token_ids", "engine_data"]}
        body = {"model": self.profile.model, "prompt": text, "max_tokens": 1, "nvext": nvext}
        echo = (await self.connection.call(self.dialect.path, body)).get("nvext") or {}
        return echo.get("prompt_token_ids") or (echo.get("engine_data") or {}).get("prompt_token_ids")


def engine_data(nvext: dict[str, Any], reply: UpstreamReply) -> EngineData | None:
    """A vLLM worker's three lists. Other workers use the field for other things, and send none of them."""
    if (data := nvext.get("engine_data")) is None:
        return None
    if type(data) is not dict:
        raise MalformedError("has an nvext.engine_data that is not an object")
    if not data.keys() & {"finished", *EngineData._fields}:
        return None
    if data.get("finished", True) is not True:
        raise MalformedError("has an nvext.engine_data that is marked as unfinished")
    if type(prompt := data.get("prompt_token_ids")) is not list or set(map(type, prompt)) != {int}:
        raise MalformedError("has no list of whole numbers in engine_data.prompt_token_ids")
    ids = token_ids("engine_data.completion_token_ids", data.get("completion_token_ids"), reply.vocab_size)
    # A worker leaves the logprobs out of a sample that was cancelled before its first token.
    if type(logprobs := data.get("completion_logprobs", None if ids else [])) is not list:
        raise MalformedError("has no list of engine_data.completion_logprobs")
    if len(ids) != len(logprobs):
        raise MalformedError(f"has {len(ids)} token ids but {len(logprobs)} logprobs in nvext.engine_data")
    reply.check_logprobs(logprobs)
    return EngineData(prompt, ids, logprobs)


def settle(reply: UpstreamReply, whole: EngineData) -> None:
    """Take the output from engine_data, which must agree with what the front end has sent."""
    ids, logprobs, known = whole.completion_token_ids, whole.completion_logprobs, len(reply.ids)
    if (sent := reply.ids + reply.unscored) and sent != ids:
        raise MalformedError("has other output ids in nvext.engine_data than outside it")
    if not np.array_equal(np.float32(reply.logprobs), np.float32(logprobs[:known])):  # type: ignore[arg-type]
        raise MalformedError("has other logprobs in nvext.engine_data than outside it")
    reply.logprobs[:] = map(float, logprobs[:known])  # The front end's have passed through float32.
    reply.add(ids[known:], logprobs[known:])
    reply.unscored.clear()
    if reply.wants_other_ids and ids[known:]:
        raise MalformedError("lacks the alternatives that were asked for")


def routed_experts(nvext: dict[str, Any]) -> Any:
    return nvext.get("routed_experts") or (nvext.get("engine_data") or {}).get("routed_experts")
