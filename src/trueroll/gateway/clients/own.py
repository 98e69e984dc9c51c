"""Our engine as an upstream. It is asked in vLLM's protocol, with the fields that we add to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trueroll.core import Image, LogprobsMode, Request, SamplingParams
from trueroll.core.parts import data_url
from trueroll.gateway.clients.base import given
from trueroll.gateway.clients.reply import MalformedError, UpstreamReply
from trueroll.gateway.clients.vllm import VllmClient


class TruerollClient(VllmClient):
    """Each request names its logprobs mode and asks for masks, so the server's own flags do not matter."""

    kind = "trueroll"
    returns_mask_logprobs = True

    def check(self, request: Request) -> None:
        """The engine honours every setting, and has both conventions. `body` names the request's."""

    def offers(self, mode: LogprobsMode) -> bool:
        return True

    def gives(self, mode: LogprobsMode, params: SamplingParams) -> bool:
        return True

    def expect(self, request: Request, max_model_len: int | None = None) -> UpstreamReply:
        return replace(super().expect(request, max_model_len), is_drawn=False)  # `read` gets those apart.

    def logit_bias(self, params: SamplingParams) -> Mapping[int, float]:
        return params.logit_bias  # `body` names the banned ids.

    def image_part(self, image: Image, reply: UpstreamReply) -> dict[str, Any]:
        """The engine decodes a file as we do, and drops its features at an update."""
        return {"type": "image_url", "url": data_url(image)}

    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        body, params = super().body(reply), reply.request.params
        body["sampling_params"]["logprob_token_ids"] = params.logprob_token_ids
        body["sampling_params"] |= given(banned_token_ids=params.banned_token_ids)
        return body | {
            "logprobs_mode": reply.logprobs_mode,
            "convention": params.convention,
            "sample_index": reply.request.sample_index,
            "return_sampling_mask": reply.masked,
            "return_mask_logprobs": reply.masked and params.return_mask_logprobs,
            "return_drawn_logprobs": True,
        }

    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        for choice in event["choices"]:
            drawn = choice["drawn_logprobs"] or []
            if len(drawn) != len(choice["token_ids"]):
                raise MalformedError("does not have one drawn logprob for each token")
            reply.check_logprobs(drawn)
            reply.drawn += drawn
            if reply.masked and reply.request.params.return_mask_logprobs and drawn:
                reply.add_mask_logprobs(choice["sampling_mask"], choice["sampling_mask_logprobs"])
        super().read(event, reply)
