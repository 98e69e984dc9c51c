"""Anthropic's /v1/messages and its token count."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import Field

from trueroll.core import RequestError, Sample
from trueroll.core.call import ModelCall, ToolMode
from trueroll.core.items import TOKEN_FIELDS
from trueroll.core.messages import REFUSED_ON_A_MESSAGE, ToolCall, image_part, text_part
from trueroll.core.params import refusal
from trueroll.protocols.billing import without_billing_line
from trueroll.protocols.conversation import ConversationRequest, check_callers
from trueroll.protocols.openai import Context, ParsedPiece, ResponseFormat, Writer
from trueroll.protocols.wire import Fault, Json, MessageList, Wire

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_SIGNATURE = "unsigned"  # Clients drop a thinking block whose signature is empty.


def error_body(fault: Fault) -> Json:
    message = fault.message
    if overflow := fault.overflow:  # Coding agents compact their history when they read this.
        message = f"prompt is too long: {overflow.length} tokens > {overflow.limit - 1} maximum. {message}"
    kind = _ERROR_TYPES.get(fault.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class _Text(Wire):
    type: Literal["text"]
    text: str

    def to_chat(self) -> Json:
        return text_part(self.text)


class _Base64Source(Wire):
    type: Literal["base64"]
    data: str
    media_type: str = ""  # The bytes tell the format.


class _UrlSource(Wire):
    type: Literal["url"]
    url: str


class _FileSource(Wire):
    type: Literal["file"]


class _Image(Wire):
    type: Literal["image"]
    source: Annotated[_Base64Source | _UrlSource | _FileSource, Field(discriminator="type")]

    def to_chat(self) -> Json:
        source = self.source
        if isinstance(source, _FileSource):
            raise RequestError(
                "An image names a file, and this server stores none. Send it as base64.", "messages"
            )
        return image_part(source.url if isinstance(source, _UrlSource) else f"data:;base64,{source.data}")


class _Thinking(Wire):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Wire):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}

    def to_chat(self) -> Json:
        return ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False)).to_json()


class _ToolReference(Wire):
    type: Literal["tool_reference"]
    tool_name: str


class _ToolResult(Wire):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[_Text | _Image | _ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def failed(self) -> bool:
        return self.is_error or self.status == "failed"

    def to_chat(self, tools: Mapping[str, Json]) -> Json:
        """A reference to a tool stands for its definition, so that loading one changes no earlier prompt."""

        def shown(block: _Text | _Image | _ToolReference) -> _Text | _Image:
            if not isinstance(block, _ToolReference):
                return block
            if block.tool_name not in tools:
                raise refusal("tool_reference.tool_name", block.tool_name, "the name of one of the tools")
            return _Text(type="text", text=json.dumps(tools[block.tool_name], ensure_ascii=False))

        content = self.content if isinstance(self.content, str) else list(map(shown, self.content))
        if self.failed and not content:  # No template has a place for the flag, and silence reads as success.
            content = "Error"
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": _chat_content(content)}


def _chat_content(content: str | Sequence[_Text | _Image]) -> str | list[Json]:
    return content if isinstance(content, str) else [block.to_chat() for block in content]


class _OutputConfig(Wire):
    effort: str | None = None
    format: ResponseFormat | None = None

    refused: ClassVar = {"task_budget": "state the budget in the system prompt"}


_Block = Annotated[_Text | _Image | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]


class _Message(Wire):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] = []
    # These two are for a system message.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _OutputConfig | None = None
    prompt_token_ids: Any = None
    generation_token_ids: Any = None
    generation_log_probs: Any = None

    refused: ClassVar = REFUSED_ON_A_MESSAGE | {"clear_at": ""}

    def check(self) -> None:
        if self.role != "system" and (self.clear_at != "never" or self.output_config):
            raise RequestError("Only a system message takes clear_at and output_config.", "messages")
        if self.output_config and self.output_config.format:
            raise RequestError("A message takes no format; use the request's output_config.", "messages")
        if "content" not in self.model_fields_set and not self.output_config:
            raise RequestError(f"A {self.role} message has no content; give it some.", "messages")

    @property
    def blocks(self) -> list[Any]:
        return [_Text(type="text", text=self.content)] if isinstance(self.content, str) else self.content


def _chat_messages(messages: Iterable[_Message], tools: Mapping[str, Json]) -> Iterator[Json]:
    """As in Anthropic's API, neighbouring messages of one role are one turn."""
    for role, group in groupby(messages, lambda message: message.role):
        turn = list(group)
        blocks = [block for message in turn for block in message.blocks]
        allowed = (_Text, _Thinking, _ToolUse) if role == "assistant" else (_Text, _Image, _ToolResult)
        if misplaced := [block.type for block in blocks if not isinstance(block, allowed)]:
            raise RequestError(f"A {role} message cannot hold a {misplaced[0]} block.", "messages")
        if role == "assistant":
            yield _reply(blocks, turn[-1])
        elif not blocks:
            yield {"role": role, "content": ""}
        else:
            for are_results, run in groupby(blocks, lambda block: isinstance(block, _ToolResult)):
                if are_results:
                    yield from (result.to_chat(tools) for result in run)
                else:
                    yield {"role": role, "content": _chat_content(list(run))}


def _reply(blocks: Sequence[Any], last: _Message) -> Json:
    # Joined with nothing between, which gives back the text that a reply's blocks were cut from.
    return {
        "role": "assistant",
        "content": "".join(block.text for block in blocks if isinstance(block, _Text)),
        "reasoning_content": "".join(block.thinking for block in blocks if isinstance(block, _Thinking)),
        "tool_calls": [block.to_chat() for block in blocks if isinstance(block, _ToolUse)],
    } | {name: value for name in TOKEN_FIELDS if (value := getattr(last, name)) is not None}


def _shown(messages: Sequence[_Message]) -> Iterator[_Message]:
    """Without the system messages that a later user message has cleared, or that only set the effort."""
    last_user = max((place for place, message in enumerate(messages) if message.role == "user"), default=-1)
    for place, message in enumerate(messages):
        is_cleared = message.clear_at == "next_user_message" and place < last_user
        only_sets_effort = message.output_config is not None and not message.content
        if not (is_cleared or only_sets_effort):
            yield message


class _Tool(Wire):
    type: Literal["custom"] = "custom"  # The other kinds run on Anthropic's servers or have hidden schemas.
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False
    defer_loading: bool = False
    input_examples: list[Json] = []
    allowed_callers: list[str] | None = None

    def to_chat(self) -> Json:
        check_callers(self.allowed_callers)
        function = self.model_dump(include={"name", "description"}, exclude_none=True)
        if self.input_examples:  # Every template that shows tools shows their descriptions.
            examples = f"Example inputs: {json.dumps(self.input_examples, ensure_ascii=False)}"
            function["description"] = f"{self.description}\n\n{examples}" if self.description else examples
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class _ToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Wire):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"  # It does not bear on sampling, and all but "omitted" show the reasoning.


class _Resumption(Wire):
    type: Literal["disabled"] = "disabled"


class _ContextEdit(Wire):
    type: str
    keep: Any = None

    def changes_nothing(self) -> bool:
        """Claude Code sends such an edit with every call."""
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class _ContextManagement(Wire):
    edits: list[_ContextEdit] = []


class MessagesRequest(ConversationRequest):
    messages: MessageList[_Message] = Field(min_length=1)
    system: str | list[_Text] = []
    stop_sequences: list[str] = []
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: ResponseFormat | None = None
    context_management: _ContextManagement = _ContextManagement()
    resumption: _Resumption | None = None

    id_prefix: ClassVar = "msg_"
    named_events: ClassVar = True
    refused: ClassVar = {
        "thread": "send the whole conversation in messages",
        "compaction": "summarise the messages yourself",
        **dict.fromkeys(("container", "mcp_servers"), "run the tools yourself and declare them in tools"),
        **dict.fromkeys(
            ("nvext", "response_format", "logprobs", "logprob_token_ids"), "use /v1/chat/completions"
        ),
    }

    def to_call(self) -> ModelCall:
        self.require_one_sample()
        for message in self.messages:
            message.check()
        for edit in self.context_management.edits:
            if not edit.changes_nothing():
                raise refusal("context_management", edit.type, "null, and edit the messages yourself")
        thinking, choice = self.thinking, self.tool_choice
        budget = thinking.budget_tokens if thinking else None
        answer_format = self.output_config.format or self.output_format
        tools = [tool.to_chat() for tool in self.tools]
        by_name = {tool["function"]["name"]: tool for tool in tools}
        messages = [{"role": "system", "content": _chat_content(self.system)}] if self.system else []
        messages += _chat_messages(_shown(self.messages), by_name)
        blocks = (block for message in self.messages for block in message.blocks)
        has_failure = any(isinstance(block, _ToolResult) and block.failed for block in blocks)
        return ModelCall(
            messages=without_billing_line(messages),
            warnings=["is_error_not_shown"] if has_failure else [],
            tools=tools,
            deferred_tools={tool.name for tool in self.tools if tool.defer_loading},
            strict_tools=any(tool.strict for tool in self.tools),
            tool_mode=_TOOL_MODES[choice.type],
            tool_names=[choice.name] if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
            answer_format=answer_format.to_grammar() if answer_format else None,
            template_variables=self.template_variables(
                self._effort(),
                enable_thinking=thinking and thinking.type != "disabled",
                thinking_budget=budget,
            ),
            # A last message of the assistant's is the start of its reply.
            continue_final_message=self.continue_final_message
            or (self.messages[-1].role == "assistant" and not self.add_generation_prompt),
            add_generation_prompt=self.add_generation_prompt,
            include_reasoning=self.include_reasoning and not (thinking and thinking.display == "omitted"),
            thinking_budget=budget,
            overrides={
                "max_tokens": self.output_limit("max_tokens", self.max_tokens),
                "stop": self.stop_sequences + ([self.stop] if isinstance(self.stop, str) else self.stop),
            },
        )

    def _effort(self) -> str | None:
        """The latest system message that sets one overrules the request's."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return next((config.effort for config in reversed(configs) if config and config.effort), None)

    def writer(self, context: Context) -> "MessagesWriter":
        return MessagesWriter(self, context)


class MessagesWriter(Writer):
    """Blocks come in the order in which the model wrote them."""

    def __init__(self, body: MessagesRequest, context: Context) -> None:
        self._body, self._context = body, context
        self._blocks: list[Json] = []
        self._message: Json = {}  # The reply as it stands, without its blocks.

    def reply(self, samples: Sequence[ParsedPiece]) -> Json:
        for _ in self.events(samples[0]):
            pass
        return self._message | {"content": self._blocks}

    def events(self, parsed: ParsedPiece) -> Iterator[Json]:
        if not self._message:
            self._message = self._empty_message(parsed.piece)
            yield {"type": "message_start", "message": self._message}
        for kind, text, call in parsed.deltas:
            yield from self._tool_use(call) if call else self._text(kind, text)
        if whole := parsed.whole:
            yield from self._close()
            stop = self._stop(whole)
            usage = {"input_tokens": len(whole.prompt_token_ids), "output_tokens": len(whole.token_ids)}
            ending = {"usage": usage, "episode": parsed.episode}
            ending |= self._body.ending(whole) | self._body.token_fields(whole)
            self._message = self._message | stop | ending
            yield {"type": "message_delta", "delta": stop} | ending
            yield {"type": "message_stop"}

    def error_event(self, fault: Fault) -> Json:
        return error_body(fault)

    def _text(self, kind: str, text: str) -> Iterator[Json]:
        key = "text" if kind == "content" else "thinking"
        if not self._blocks or self._blocks[-1]["type"] != key:
            yield from self._open({"type": key, key: ""} | ({"signature": ""} if key == "thinking" else {}))
        self._blocks[-1][key] += text
        yield self._delta({"type": f"{key}_delta", key: text})

    def _tool_use(self, call: ToolCall) -> Iterator[Json]:
        yield from self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = orjson.Fragment(call.arguments)  # As written, with numbers of any size.
        yield self._delta({"type": "input_json_delta", "partial_json": call.arguments})

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(dict(block))
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._blocks:
            if self._blocks[-1]["type"] == "thinking":
                self._blocks[-1]["signature"] = _SIGNATURE
                yield self._delta({"type": "signature_delta", "signature": _SIGNATURE})
            yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _empty_message(self, piece: Sample) -> Json:
        return {
            "id": self._context.id,
            "type": "message",
            "role": "assistant",
            "model": self._context.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": len(piece.prompt_token_ids), "output_tokens": 0},
        }

    def _stop(self, whole: Sample) -> Json:
        sequence = whole.stop_reason if isinstance(whole.stop_reason, str) else None
        if whole.finish_reason == "abort":
            reason = "pause_turn"  # Sent back as the last message, the reply is continued.
        elif whole.finish_reason == "length":
            full = len(whole.prompt_token_ids) + len(whole.token_ids) >= self._context.max_model_len
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif any(block["type"] == "tool_use" for block in self._blocks):
            reason, sequence = "tool_use", None
        else:
            reason = "stop_sequence" if sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}
