"""How a run samples: its own settings, over those that a task's request names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import ValidationError

from trueroll.core import RequestError, SamplingParams
from trueroll.core.call import ModelCall
from trueroll.core.items import Json, extra_body_of, json_object
from trueroll.core.params import check_choice, is_integer, refusal
from trueroll.protocols.responses import ResponsesRequest
from trueroll.protocols.sampling import SamplingFields
from trueroll.protocols.wire import schema_refusal
from trueroll.vision import ImageLimits

# From a setting's name in a Responses request to its name in SamplingParams.
REQUEST_SETTINGS = {"max_output_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}
# Fields that the server has no need to refuse, and that a rollout would not follow.
_REFUSED = {
    "max_tool_calls": "use --max-turns",
    "required_prefix_token_ids": "put the whole conversation in `input`",
}


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    n: int = 1
    seed: int | None = None  # None: that of the run being resumed, else a random one.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # SamplingParams fields; they beat a task's.
    max_turns: int | None = None
    reasoning: Literal["keep", "fork"] = "keep"
    routed_experts: bool = False  # Ask for each turn's routing.

    # These never change a row.
    concurrency: int | None = None  # Rollouts in flight. None: four times what the backend runs at once.
    retries: int = 2
    image_limits: ImageLimits = field(default_factory=ImageLimits)
    timeout: float = 600  # In seconds, for each call of an environment or a reward.

    def __post_init__(self) -> None:
        SamplingParams(n=self.n, seed=self.seed, **self.sampling)
        check_choice("reasoning_history", self.reasoning, Literal["keep", "fork"])
        for name, least in (("max_turns", 1), ("concurrency", 1), ("retries", 0)):
            value = getattr(self, name)
            if value is not None and not (is_integer(value) and value >= least):
                raise refusal(name, value, f"a whole number from {least}")
        if not self.timeout > 0:
            raise refusal("--timeout", self.timeout, "a number of seconds above 0")


@dataclass(frozen=True)
class TaskOptions:
    """What a task's request asks for, as /v1/responses reads it."""

    params: SamplingParams
    call: ModelCall

    @classmethod
    def of(cls, request: Json) -> Self:
        for name in sorted(_REFUSED.keys() & request.keys()):
            raise RequestError(f"{name} is not supported; {_REFUSED[name]}.", name)
        try:
            body = ResponsesRequest.model_validate(_with_metadata_lifted(request))
        except ValidationError as error:
            raise schema_refusal(error.errors()) from None
        call = body.to_call()
        if call.tool_names is not None:
            call.forced_tools()  # Refuses a name that none of the task's tools has.
        overrides = call.overrides | {"logprobs": None}  # A row has no place for the alternatives.
        return cls(body.to_params(return_sampling_mask=True, **overrides), call)


def _with_metadata_lifted(request: Json) -> Json:
    """NeMo Gym keeps vLLM's fields in `metadata`, and its model server moves them to the top of the body."""
    metadata, extra_body = json_object("metadata", request.get("metadata")), extra_body_of(request)
    variables = (
        json_object("metadata.extra_body.chat_template_kwargs", extra_body.pop("chat_template_kwargs", None))
        | json_object("metadata.chat_template_kwargs", metadata.get("chat_template_kwargs"))
        | json_object("chat_template_kwargs", request.get("chat_template_kwargs"))
    )
    for name in sorted(extra_body.keys() - SamplingFields.model_fields.keys()):
        remedy = SamplingFields.refused.get(name, "remove it")
        raise RequestError(f"metadata.extra_body.{name} is not supported; {remedy}.", name)
    return extra_body | request | {"metadata": metadata, "chat_template_kwargs": variables}
