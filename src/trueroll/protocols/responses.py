"""OpenAI's /v1/responses. Nothing is stored under a response's id: each request brings its whole input."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import ClassVar, Literal

from trueroll.core import Sample
from trueroll.core.call import ModelCall
from trueroll.core.items import to_flat_tools, to_messages
from trueroll.protocols.billing import without_billing_line
from trueroll.protocols.chat_completions import ToolFields
from trueroll.protocols.conversation import ConversationRequest
from trueroll.protocols.openai import Context, ParsedPiece, ResponseFormat, Writer
from trueroll.protocols.responses_tools import Toolbox
from trueroll.protocols.wire import Fault, Json, MessageList, Wire

_SEND_IT_ALL = "send the whole conversation in input"
_ECHOED = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p")


class _Reasoning(Wire):
    effort: str | None = None
    context: Literal["auto", "all_turns"] = "auto"  # Earlier reasoning follows --reasoning-history.
    mode: Literal["standard"] = "standard"

    refused: ClassVar = {"experimental": "leave it out"}


class _PromptCacheOptions(Wire):
    refused: ClassVar = {"prewarm": "ask for one token; the prompt is then cached"}


class _TextOptions(Wire):
    format: ResponseFormat = ResponseFormat(type="text")
    verbosity: str | None = None


class ResponsesRequest(ConversationRequest, ToolFields):
    input: str | MessageList[Json] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    top_logprobs: int | None = None
    include: list[str] = []
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    truncation: Literal["disabled"] = "disabled"
    metadata: Json = {}
    prompt_cache_options: _PromptCacheOptions | None = None

    id_prefix: ClassVar = "resp_"
    history_field: ClassVar = "input"
    named_events: ClassVar = True
    refused: ClassVar = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), _SEND_IT_ALL),
        "previous_input_messages": _SEND_IT_ALL,
        "background": "wait for the reply, or stream it",
        "context_management": "shorten the input before sending it",
        "enable_response_messages": "use return_token_ids",
        "nvext": "use /v1/chat/completions",
        "response_format": "use text.format",
    }

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.input)

    def to_call(self) -> ModelCall:
        self.require_one_sample()
        scored = self.top_logprobs or self.logprob_token_ids or "message.output_text.logprobs" in self.include
        return ModelCall(
            messages=without_billing_line(to_messages(self.toolbox.items, self.instructions)),
            **self.tool_options(self.toolbox.functions),
            warnings=sorted(self.toolbox.warnings),
            answer_format=self.text.format.to_grammar(),
            template_variables=self.template_variables(self.reasoning.effort, verbosity=self.text.verbosity),
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
            include_reasoning=self.include_reasoning,
            overrides={
                "max_tokens": self.output_limit("max_output_tokens", self.max_output_tokens),
                "logprobs": (self.top_logprobs or 0) if scored else None,
            },
        )

    def writer(self, context: Context) -> "ResponsesWriter":
        return ResponsesWriter(self, context)


class _Item:
    """An output item as it grows, and the events that tell of it."""

    def __init__(self, kind: str, place: int, stem: str, call: Json | None = None) -> None:
        """`call` is the whole item of a tool call."""
        self.kind, self._place, self._call = kind, place, call
        custom = call is not None and call["type"] == "custom_tool_call"
        self.call_key = "input" if custom else "arguments"
        self._id = f"{ {'content': 'msg', 'reasoning': 'rs', 'tool_call': 'fc'}[kind] }_{stem}_{place}"
        self._texts: list[str] = []
        self._logprobs: list[Json] = []
        self._events, self._part_events, slot = {
            "content": ("output_text", "content_part", {"content_index": 0}),
            "reasoning": ("reasoning_summary_text", "reasoning_summary_part", {"summary_index": 0}),
            "tool_call": ("custom_tool_call_input" if custom else "function_call_arguments", None, {}),
        }[kind]
        self._where = {"item_id": self._id, "output_index": place} | slot

    def open(self) -> Iterator[tuple[str, Json]]:
        yield "output_item.added", {"output_index": self._place, "item": self._json("in_progress", [])}
        if self._part_events:
            yield f"{self._part_events}.added", self._where | {"part": self._part()}

    def add(self, text: str, logprobs: Sequence[Json] = ()) -> tuple[str, Json]:
        self._texts.append(text)
        self._logprobs += logprobs
        scores = {"logprobs": logprobs} if self.kind == "content" else {}
        return f"{self._events}.delta", self._where | {"delta": text} | scores

    def close(self, status: str, extra: Json) -> Iterator[tuple[str, Json]]:
        """Leaves the finished item in `done`."""
        part = self._part()
        self.done = self._json(status, [part]) | extra
        keys = ("name", self.call_key, "text", "logprobs")
        whole = self._call or part
        yield f"{self._events}.done", self._where | {key: whole[key] for key in keys if key in whole}
        if self._part_events:
            yield f"{self._part_events}.done", self._where | {"part": part}
        yield "output_item.done", {"output_index": self._place, "item": self.done}

    def _part(self) -> Json:
        text = "".join(self._texts)
        if self.kind == "content":
            return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self._logprobs)}
        return {"type": "summary_text", "text": text}

    def _json(self, status: str, parts: list[Json]) -> Json:
        own: Json
        if self._call:
            own = self._call | {self.call_key: "".join(self._texts)}
        elif self.kind == "content":
            own = {"type": "message", "role": "assistant", "content": parts}
        else:
            return {"id": self._id, "type": "reasoning", "summary": parts}
        return {"id": self._id, "status": status} | own


class ResponsesWriter(Writer):
    """Items come in the order in which the model wrote them. The plain reply is the stream's last event."""

    def __init__(self, body: ResponsesRequest, context: Context) -> None:
        self._body, self._context = body, context
        self._numbers = count()
        self._begun = False
        self._items: list[_Item] = []
        self._closed = 0
        self._scored = context.requests[0].params.logprobs is not None
        self._unsent: list[Json] = []  # Logprobs. Those of all ids, text or not, go on the first message.

    def reply(self, samples: Sequence[ParsedPiece]) -> Json:
        *_, last = self.events(samples[0])
        return last["response"]

    def events(self, parsed: ParsedPiece) -> Iterator[Json]:
        for name, fields in self._changes(parsed):
            yield {"type": f"response.{name}", "sequence_number": next(self._numbers)} | fields

    def error_event(self, fault: Fault) -> Json:
        error = {
            "code": "server_error" if fault.status >= 500 else "invalid_prompt",
            "message": fault.message,
        }
        head = {"type": "error", "sequence_number": next(self._numbers), "param": fault.param}
        return head | error | super().error_event(fault)  # OpenAI's client raises on the nested form.

    def _changes(self, parsed: ParsedPiece) -> Iterator[tuple[str, Json]]:
        if not self._begun:
            self._begun = True
            for name in ("created", "in_progress"):
                yield name, {"response": self._response()}
        if self._scored:
            self._unsent += self._body.logprob_entries(parsed.piece, self._context)
        for kind, text, call in parsed.deltas:
            item = call and self._body.toolbox.call_item(call)
            if item or not self._items or self._items[-1].kind != kind:
                yield from self._open(kind, item)
            yield self._add(self._items[-1], item[self._items[-1].call_key] if item else text)
        if parsed.whole:
            yield from self._finish(parsed, parsed.whole)

    def _open(self, kind: str, call: Json | None = None) -> Iterator[tuple[str, Json]]:
        if not self._scored:  # Otherwise a message has logprobs coming until the end.
            yield from self._close(len(self._items))
        stem = self._context.id.removeprefix(self._body.id_prefix)
        self._items.append(_Item(kind, len(self._items), stem, call))
        yield from self._items[-1].open()

    def _first_message(self) -> _Item | None:
        return next((item for item in self._items if item.kind == "content"), None)

    def _add(self, item: _Item, text: str) -> tuple[str, Json]:
        if not (self._unsent and item is self._first_message()):
            return item.add(text)
        logprobs, self._unsent = self._unsent, []
        return item.add(text, logprobs)

    def _close(self, end: int) -> Iterator[tuple[str, Json]]:
        for item in self._items[self._closed : end]:
            yield from item.close("completed", {})
        self._closed = end

    def _finish(self, parsed: ParsedPiece, whole: Sample) -> Iterator[tuple[str, Json]]:
        if not self._items or (self._unsent and not self._first_message()):
            yield from self._open("content")
        if self._unsent and (message := self._first_message()):
            yield self._add(message, "")
        status = "completed" if whole.finish_reason == "stop" else "incomplete"
        yield from self._close(len(self._items) - 1)
        last = self._items[-1]  # A call is parsed only once it is whole.
        yield from last.close(
            "completed" if last.kind == "tool_call" else status, self._body.token_fields(whole)
        )
        read, written = len(whole.prompt_token_ids), len(whole.token_ids)
        ending = {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if whole.finish_reason == "length"
            else None,
            "output": [item.done for item in self._items],
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": whole.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": parsed.reasoning_tokens},
                "total_tokens": read + written,
            },
            "stop_reason": "abort" if whole.finish_reason == "abort" else whole.stop_reason,
            "episode": parsed.episode,
        }
        yield status, {"response": self._response() | ending | self._body.ending(whole)}

    def _response(self) -> Json:
        body, context = self._body, self._context
        choice = body.tool_choice
        return {
            "id": context.id,
            "object": "response",
            "created_at": context.created,
            "model": context.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(body, name) for name in _ECHOED},
            "tools": to_flat_tools(body.toolbox.functions),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        }
