"""How a run samples: its own settings, over those that a task's request names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from trueroll.core import Grammar, RequestError, SamplingParams
from trueroll.core.call import ModelCall
from trueroll.core.items import Json, to_chat_tools
from trueroll.core.params import is_integer, refusal

# A request's name for a setting: ours.
REQUEST_SETTINGS = {"max_output_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}
_NEEDS_STORED_STATE = (
    "previous_response_id",
    "conversation",
    "prompt",
    "context_management",
    "max_tool_calls",
)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    n: int = 1
    seed: int | None = None  # None: that of the run being resumed, else a random one.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # SamplingParams fields; they beat a task's.
    max_turns: int | None = None
    reasoning: Any = "keep"  # Or "fork".
    routed_experts: bool = False  # Ask for each turn's routing.

    # These never change a row.
    concurrency: int | None = None  # Rollouts in flight. None: four times what the backend runs at once.
    retries: int = 2
    retry_delay: float = 0.5  # In seconds, doubled each time.
    timeout: float = 600  # In seconds, for each call of an environment or a reward.

    def __post_init__(self) -> None:
        SamplingParams(n=self.n, seed=self.seed, **self.sampling)
        for name, value, low in (
            ("--max-tokens", self.sampling.get("max_tokens"), 1),
            ("--max-turns", self.max_turns, 1),
            ("--concurrency", self.concurrency, 1),
            ("--retries", self.retries, 0),
        ):
            if value is not None and not (is_integer(value) and value >= low):
                raise refusal(name, value, f"a whole number from {low}")
        if not self.timeout > 0:
            raise refusal("--timeout", self.timeout, "a number of seconds above 0")
        if self.reasoning not in ("keep", "fork"):
            raise refusal("--reasoning-history", self.reasoning, "keep or fork")


@dataclass(frozen=True)
class TaskOptions:
    """What a Responses request asks for, read as NeMo Gym's model server reads it."""

    params: SamplingParams
    call: ModelCall  # Without messages and tools.

    @classmethod
    def of(cls, request: Json) -> Self:
        if name := next((name for name in _NEEDS_STORED_STATE if name in request), None):
            raise RequestError(f"{name} is not supported; put the whole conversation in `input`.", name)
        metadata = json_object("metadata", request.get("metadata"))
        body = json_object("metadata.extra_body", metadata.get("extra_body"))
        kwargs = json_object("metadata.chat_template_kwargs", metadata.get("chat_template_kwargs"))
        kwargs = json_object("chat_template_kwargs", body.pop("chat_template_kwargs", None)) | kwargs
        if effort := json_object("reasoning", request.get("reasoning")).get("effort"):
            kwargs.setdefault("reasoning_effort", effort)
        named = {ours: request[theirs] for theirs, ours in REQUEST_SETTINGS.items() if theirs in request}
        call = ModelCall(
            messages=(),
            template_variables=kwargs,
            parallel_tool_calls=request.get("parallel_tool_calls") is not False,
        )
        choice = request.get("tool_choice", "auto")
        if choice in ("auto", "none", "required"):
            call = replace(call, tool_mode=choice)
        elif isinstance(choice, dict) and choice.get("name") in _names(request):
            call = replace(call, tool_mode="required", tool_names=[choice["name"]])
        else:
            raise refusal("tool_choice", choice, "auto, none, required or one of the task's functions")
        text = json_object("text", request.get("text"))
        grammar = _grammar(json_object("text.format", text.get("format")))
        if grammar and call.tool_mode != "required":
            # Not the call's answer_format, which would allow tool calls too: seeded rollouts keep their bits.
            named["grammar"] = grammar
        return cls(replace(_extra_body(body), **named) if named or body else _NEUTRAL, call)


_NEUTRAL = SamplingParams()


def _names(request: Json) -> list[str]:
    return [tool["function"]["name"] for tool in to_chat_tools(request.get("tools"))]


def json_object(name: str, value: object) -> Json:
    """Gym's metadata holds objects as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else {} if value is None else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise refusal(name, value, "a JSON object")
    return {key: entry for key, entry in parsed.items() if entry is not None}


def _grammar(wanted: Json) -> Grammar | None:
    kind = wanted.get("type", "text")
    if kind not in ("text", "json_object", "json_schema"):
        raise refusal("text.format.type", kind, "text, json_object or json_schema")
    schema = json_object("text.format.schema", wanted.get("schema")) or {"type": "object"}
    return None if kind == "text" else Grammar("json_schema", json.dumps(schema))


def _extra_body(body: Json) -> SamplingParams:
    if not body:
        return _NEUTRAL
    from pydantic import ValidationError  # Slow to import, and seldom needed.

    from trueroll.protocols.sampling import SamplingFields

    for name in sorted(body.keys() - SamplingFields.model_fields.keys()):
        remedy = SamplingFields.refused.get(name, "remove it")
        raise RequestError(f"metadata.extra_body.{name} is not supported; {remedy}.", name)
    try:
        return SamplingFields.model_validate(body).to_params(return_sampling_mask=True)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise RequestError(
            f"{'.'.join(['metadata.extra_body', *map(str, first['loc'])])}: {reason}."
        ) from None
