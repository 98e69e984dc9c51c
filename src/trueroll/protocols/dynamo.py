"""Dynamo's `nvext`, which rides on the completions and chat routes."""

from typing import Any, ClassVar

from pydantic import ConfigDict

from trueroll.core import RequestError, Sample
from trueroll.protocols.routing import dynamo_experts
from trueroll.protocols.sampling import RefusedBudget
from trueroll.protocols.wire import Json, Name, Wire, wire_logprob

_ID_FIELDS = ("completion_token_ids", "prompt_token_ids", "engine_data")


class Nvext(Wire):
    model_config = ConfigDict(extra="forbid")  # As in Dynamo.

    token_data: list[int] | None = None  # The prompt, in place of the template's or the tokenizer's.
    extra_fields: list[str] = []  # An unknown name is ignored, as in Dynamo.
    cache_salt: Name | None = None
    greed_sampling: bool = False
    max_thinking_tokens: RefusedBudget = None

    # These choose among Dynamo's workers or annotate its logs. None changes the output.
    backend_instance_id: Any = None
    decode_worker_id: Any = None
    prefill_worker_id: Any = None
    dp_rank: Any = None
    prefill_dp_rank: Any = None
    annotations: Any = None
    agent_hints: Any = None
    request_timestamp_ms: Any = None
    routing_constraints: Any = None
    router: Any = None

    # Refused below, but declared, so that the refusal gives its reason.
    use_raw_prompt: bool = False
    metadata_upload: Any = None
    refused: ClassVar = {
        "use_raw_prompt": "send the text to /v1/completions, or its ids in nvext.token_data",
        "metadata_upload": "name the fields in nvext.extra_fields",
    }

    @property
    def wants_ids(self) -> bool:
        return any(name in self.extra_fields for name in _ID_FIELDS)

    def check(self, choices: int) -> None:
        if self.wants_ids and choices > 1:
            raise RequestError(
                "Token ids in nvext.extra_fields require exactly one generated choice. Set n to 1 and send "
                "one prompt, or use return_token_ids.",
                "nvext.extra_fields",
            )

    def reply_fields(self, piece: Sample, whole: Sample | None, experts_start: int) -> Json:
        """For the top level of a reply or chunk. Only completion_token_ids is a delta."""
        if not self.extra_fields:
            return {}
        fields: Json = {"completion_token_ids": piece.token_ids}
        if whole is not None:
            fields |= {
                "prompt_token_ids": whole.prompt_token_ids,
                "engine_data": {
                    "prompt_token_ids": whole.prompt_token_ids,
                    "completion_token_ids": whole.token_ids,
                    "completion_logprobs": list(map(wire_logprob, whole.logprobs)),
                    "finished": True,  # False would mean an error, and those are not replies here.
                },
                "stop_reason": whole.stop_reason,
                "routed_experts": dynamo_experts(whole, experts_start),
            }
        asked = {name: fields[name] for name in self.extra_fields if fields.get(name) is not None}
        return {"nvext": asked} if asked else {}
