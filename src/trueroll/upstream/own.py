"""Our engine as an upstream. It is asked in vLLM's protocol, and in SGLang's for what only that can say."""

from dataclasses import replace
from typing import Any

from trueroll.core import Request, RequestError
from trueroll.upstream.client import Client
from trueroll.upstream.reply import UpstreamReply
from trueroll.upstream.sglang import SglangClient


class _NativeClient(SglangClient):
    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        return super().body(reply) | {"incremental_streaming_output": True}


def client_for(client: Client, request: Request) -> Client:
    """Whatever an engine's flags, its /generate has SGLang's meaning, masks and unfiltered logprobs."""
    params = request.params
    is_native = (params.convention, params.logprobs_mode) == ("sglang", "unfiltered_logprobs")
    if not (is_native and client.profile.is_trueroll and client.kind == "vllm") or _serves(client, request):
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
