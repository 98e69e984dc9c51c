"""Replies of a tokenizer that carries a `response_template`, through transformers' parser.

That parser raises on a malformed call, keeps only the last stretch of content and loses the text of the
arguments. So only its events are used, and whatever follows the opening of a call is judged at the end.
"""

import json
from contextlib import suppress
from typing import Any, Literal

from trueroll.chat.builder import MessageBuilder
from trueroll.chat.calls import Call, checked_call, json_at
from trueroll.chat.tokenizer import Tokenizer
from trueroll.core import ModelError, Request
from trueroll.core.messages import REASONING_KEYS, Tools
from trueroll.core.versions import require_transformers

_PROMPT_TAIL = 2048  # Tokens in which to find the start of the assistant's turn.
_TRIED_BRACES = 64
_PARSER_SINCE = "5.15"  # The first release of transformers whose ResponseParser takes the tools.


class TemplateScanner:
    def __init__(self, builder: MessageBuilder, tokenizer: Tokenizer, request: Request, tools: Tools) -> None:
        require_transformers(
            _PARSER_SINCE,
            f"The response_template of {tokenizer.name!r}",
            "remove it from tokenizer_config.json if trueroll knows the model's notation without it",
        )
        from transformers.utils.chat_parsing import ResponseParser  # A second to import; few models need it.
        from transformers.utils.chat_parsing.response_templates import load_response_template

        self._builder, self._has_tools = builder, bool(tools)
        self._hidden = tokenizer.special_pattern if request.params.skip_special_tokens else None
        try:
            spec = load_response_template(tokenizer.response_template)
        except (ValueError, TypeError, AttributeError) as error:
            raise ModelError(
                f"The response_template of {tokenizer.name!r} is invalid: {error}. Repair or remove it in "
                "tokenizer_config.json."
            ) from None
        self._call_opener = spec.fields["tool_calls"].open_re if "tool_calls" in spec.fields else None
        prefix = tokenizer.decode(request.prompt_ids[-_PROMPT_TAIL:])
        try:
            self._parser = ResponseParser(spec, prefix=prefix, tools=list(tools or ()))
        except Exception:  # A continued message may hold a malformed call of its own.
            self._parser = ResponseParser(spec, prefix="", tools=list(tools or ()))
        self._raw = ""
        self._shown = 0  # How much of the raw text has gone into the reply.
        self._deferred: list[dict[str, Any]] | None = None  # Events since a call opened.
        self._failed = False
        self.thinking = False
        for event in self._parser.initial_events:
            self._note(event)

    def feed(self, text: str) -> None:
        self._raw += text
        if text and not self._failed:
            try:
                self._handle(self._parser.feed(text))
            except Exception:  # Its parsers for JSON, XML and Python each raise their own errors.
                self._failed = True

    def finish(self) -> None:
        try:
            if not self._failed:
                self._handle(self._parser.finalize()[1])
            rest = self._raw[self._shown :]
            parsed = [(event, self._calls(event, rest)) for event in self._deferred or ()]
            if self._deferred is not None and not (self._has_tools and any(calls for _, calls in parsed)):
                self._failed = True
        except Exception:
            self._failed = True
        if self._failed:
            rest = self._raw[self._shown :]
            opening = self._call_opener.search(rest) if self._call_opener else None
            self._add("content", rest[opening.start() :] if opening else rest)
            return
        for event, calls in parsed:
            if calls:
                self._builder.add_calls(calls)
            else:
                self._show(event)

    def _handle(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            self._note(event)
            if self._deferred is None and event["field"] == "tool_calls":
                self._deferred = []
            if self._deferred is None:
                self._show(event)
            else:
                self._deferred.append(event)

    def _note(self, event: dict[str, Any]) -> None:
        self.thinking = event["field"] in REASONING_KEYS and event["type"] != "region_close"

    def _show(self, event: dict[str, Any]) -> None:
        field = event["field"]
        if event["type"] == "region_chunk" and field != "tool_calls":
            self._shown = max(self._raw.find(event["text"], self._shown), self._shown) + len(event["text"])
            self._add("reasoning" if field in REASONING_KEYS else "content", event["text"])
        elif event["type"] == "region_close" and field in REASONING_KEYS:
            self._builder.end_block()

    def _add(self, kind: Literal["content", "reasoning"], text: str) -> None:
        self._builder.add(kind, self._hidden.sub("", text) if self._hidden else text)

    def _calls(self, event: dict[str, Any], written: str) -> list[Call]:
        if (event["type"], event["field"]) != ("region_close", "tool_calls"):
            return []
        values = event["value"] if isinstance(event["value"], list) else [event["value"]]
        described = [value.get("function", value) for value in values]
        return [
            checked_call(call["name"], _as_written(call.get("arguments", {}), written)) for call in described
        ]


def _as_written(arguments: Any, written: str) -> str:
    """The model's own text for these arguments, if it wrote them as JSON."""
    printed = json.dumps(arguments, ensure_ascii=False)
    start = -1
    for _ in range(_TRIED_BRACES):
        if (start := written.find("{", start + 1)) < 0:
            break
        with suppress(ValueError):
            value, end = json_at(written, start)
            if json.dumps(value, ensure_ascii=False) == printed:
                return written[start:end]
    return printed
