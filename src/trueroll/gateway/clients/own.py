"""Our engine as an upstream. It is asked in vLLM's protocol, and in SGLang's for what only that can say."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trueroll.core import BackendError, LogprobsMode, Request, RequestError, SamplingParams
from trueroll.gateway.clients.base import Client
from trueroll.gateway.clients.reply import MalformedError, UpstreamReply
from trueroll.gateway.clients.sglang import SglangClient
from trueroll.gateway.clients.vllm import VllmClient


class TruerollClient(VllmClient):
    """Each request names its logprobs mode and asks for masks, so the server's own flags do not matter."""

    kind = "trueroll"

    def unsupported(self, request: Request) -> Iterable[tuple[str, Any]]:
        yield "logprob_token_ids", request.params.logprob_token_ids
        yield "return_mask_logprobs", request.params.return_mask_logprobs

    def check(self, request: Request) -> None:
        # The engine has both conventions, and `body` names the request's.
        params = replace(request.params, convention=self.profile.convention)
        super().check(replace(request, params=params))

    def offers(self, mode: LogprobsMode) -> bool:
        return True

    def gives(self, mode: LogprobsMode, params: SamplingParams) -> bool:
        return True

    def expect(self, request: Request, max_model_len: int | None = None) -> UpstreamReply:
        return replace(super().expect(request, max_model_len), is_drawn=False)  # `read` gets those apart.

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        return super().body(reply) | {
            "logprobs_mode": reply.logprobs_mode,
            "convention": reply.request.params.convention,
            "sample_index": reply.request.sample_index,
            "return_sampling_mask": reply.masked,
            "return_drawn_logprobs": True,
        }

    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        for choice in event["choices"]:
            if "drawn_logprobs" not in choice:
                raise BackendError(
                    f"The upstream {self.url} runs an older trueroll, which ignores the logprobs mode of a "
                    "request. Upgrade it, or give --upstream-kind vllm."
                )
            drawn = choice["drawn_logprobs"] or []
            if len(drawn) != len(choice["token_ids"]):
                raise MalformedError("does not have one drawn logprob for each token")
            reply.check_logprobs(drawn)
            reply.drawn += drawn
        super().read(event, reply)


class _NativeClient(SglangClient):
    priority_sign = -1

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        return super().body(reply) | {"incremental_streaming_output": True}


def client_for(client: Client, request: Request) -> Client:
    """Whatever an engine's flags, its /generate has SGLang's meaning, masks and unfiltered logprobs."""
    params = request.params
    is_native = (params.convention, params.logprobs_mode) == ("sglang", "unfiltered_logprobs")
    is_vllm_route = client.kind in ("trueroll", "vllm")
    if not (is_native and client.profile.is_trueroll and is_vllm_route) or _serves(client, request):
        return client
    profile = replace(
        client.profile,
        convention="sglang",
        logprobs_mode="unfiltered_logprobs",
        returns_masks=True,
        masks_need_top_k=False,
        grammar_backend="llguidance",
    )
    return _NativeClient(client.connection, profile)


def _serves(client: Client, request: Request) -> bool:
    try:
        client.check(request)
    except RequestError:
        return False
    needs_masks = request.params.return_sampling_mask and request.params.has_filter(client.profile.vocab_size)
    return client.profile.returns_masks or not needs_masks
