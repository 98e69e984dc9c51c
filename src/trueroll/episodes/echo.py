"""Whether a message that differs from a sampled reply is still that reply, as an agent sends it back.

Agents tidy a call before they store it, and add to a reply's text. Neither changes what the model said.
docs/multi-turn.md states these rules; anything else is an edit.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from trueroll.chat.prefix_check import gist
from trueroll.core.items import function_of
from trueroll.core.messages import Message, ToolCall, Tools

_CHANGE_OF_FOLDER = re.compile(r"""cd\s+(?:"[^"]*"|'[^']*'|\S+)\s*&&\s*""")
_EMPTY: tuple[Any, ...] = (None, False, "", [], {})


def addition(
    sampled: Message,
    echoed: Message,
    *,
    stop: str | None,
    ended: bool,
    tools: Tools,
    marks: tuple[str, str] | None,
) -> str | None:
    """The text that the agent has added to the reply, often none. None if it is another reply.

    `stop` is the stop string that cut the reply, and `ended` says that the model ended it itself.
    """
    said, shown = (gist(message, marks)[0][1] for message in (sampled, echoed))
    if sampled.tool_calls and not echoed.tool_calls:
        return "" if shown.startswith(said) and _retells(shown[len(said) :], sampled.tool_calls) else None
    if echoed.tool_calls:
        calls = sampled.tool_calls, echoed.tool_calls
        same = len(calls[0]) == len(calls[1]) and all(
            _same_call(*pair, tools) for pair in zip(*calls, strict=True)
        )
        return "" if same and _lines(said) == _lines(shown) else None
    if not said or not shown.startswith(said):
        return None
    added = shown[len(said) :]
    if stop and stop.strip() and added.lstrip().startswith(stop.strip()):
        return added.lstrip().removeprefix(stop.strip())  # The sampled ids hold it already.
    # After an ended reply only a new line or a closing tag is an addition: "4" is not extended by "2".
    return added if not ended or added.lstrip(" ").startswith(("\n", "</")) else None


def _retells(text: str, calls: tuple[ToolCall, ...]) -> bool:
    """Whether it gives each call in words, with its id and its arguments as JSON or as Python prints them."""

    def spellings(call: ToolCall) -> tuple[str, ...]:
        arguments = call.parsed_arguments()
        return call.arguments, repr(call.arguments), repr(arguments), json.dumps(arguments)

    return all(
        call.id in text and call.name in text and any(one in text for one in spellings(call))
        for call in calls
    )


def _same_call(sampled: ToolCall, echoed: ToolCall, tools: Tools) -> bool:
    """Only a call that comes back under the id that we gave it may have been tidied."""
    if (sampled.id, sampled.name) != (echoed.id, echoed.name):
        return False
    function = next((one for one in map(function_of, tools or ()) if one.get("name") == sampled.name), {})
    try:
        return _same_value(sampled.parsed_arguments(), echoed.parsed_arguments(), function.get("parameters"))
    except RecursionError:
        return False


def _same_value(sampled: Any, echoed: Any, schema: Any) -> bool:
    schema = schema if isinstance(schema, Mapping) else {}
    match sampled, echoed:
        case dict(), dict():
            return all(_same_field(key, sampled, echoed, schema) for key in sampled.keys() | echoed.keys())
        case list(), list():
            pairs = zip(sampled, echoed, strict=False)
            return len(sampled) == len(echoed) and all(
                _same_value(*two, schema.get("items")) for two in pairs
            )
        case str(), str():
            return _same_text(sampled, echoed)
        case str(), _:  # "5" for 5, or a list that the model wrote as text.
            try:
                return _same_value(json.loads(sampled), echoed, schema)
            except ValueError:
                return False
    return bool(sampled == echoed) and isinstance(sampled, bool) == isinstance(echoed, bool)


def _same_field(key: str, sampled: dict[str, Any], echoed: dict[str, Any], schema: Mapping[str, Any]) -> bool:
    declared = schema.get("properties")
    own = declared.get(key) if isinstance(declared, Mapping) else None
    if key in sampled and key in echoed:
        return _same_value(sampled[key], echoed[key], own)
    if key in sampled and isinstance(declared, Mapping) and key not in declared:
        return True  # The tool has no such parameter.
    value = sampled[key] if key in sampled else echoed[key]
    defaults = (None, own["default"]) if isinstance(own, Mapping) and "default" in own else _EMPTY
    return any(_same_value(default, value, own) for default in defaults)


def _same_text(sampled: str, echoed: str) -> bool:
    said, shown = _lines(sampled), _lines(echoed)
    if said == shown:
        return True
    if (change := _CHANGE_OF_FOLDER.match(said)) and said[change.end() :] == shown:
        return True
    relative = said.removeprefix("./")  # A path that was made absolute.
    return bool(relative) and "\n" not in shown and shown.startswith("/") and shown.endswith(f"/{relative}")


def _lines(text: str) -> str:
    """Without the whitespace at the ends of its lines and at its own end."""
    return "\n".join(line.rstrip() for line in text.rstrip().split("\n"))
