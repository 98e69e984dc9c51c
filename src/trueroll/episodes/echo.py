"""Whether a message that differs from a sampled reply is still that reply, as an agent sends it back.

Agents tidy a call before they store it, and add to a reply's text. Neither changes what the model said.
docs/reference/agents.md states these rules; anything else is an edit.
"""

import json
import posixpath
import re
from collections.abc import Sequence
from typing import Any

from trueroll.chat.prefix_check import gist
from trueroll.chat.schemas import Schema, alternatives, child, functions
from trueroll.core.items import Json
from trueroll.core.messages import Message, ToolCall, Tools
from trueroll.episodes.node import Node

# As Claude Code states it. It is the only agent that was seen to rewrite commands and paths.
# After a `cd` it states the new one, followed by " (was /the/old/one)".
_WORKING_DIRECTORY = re.compile(r"^[ -]*Primary working directory: (/.*?)(?: \(was /.*)?$", re.MULTILINE)
_PATH_ARGUMENTS = ("file_path", "notebook_path")
_EMPTY: tuple[Any, ...] = (None, False, "", [], {})


def _working_directory(messages: Sequence[Message]) -> str | None:
    """The last one that the agent states. What the model or a tool has written does not count."""
    for message in reversed(messages):
        if message.role not in ("assistant", "tool") and (
            stated := _WORKING_DIRECTORY.findall(message.content)
        ):
            return str(stated[-1]).rstrip()
    return None


def addition(
    node: Node, tools: Tools, echoed: Message, earlier: Sequence[Message], marks: tuple[str, str] | None
) -> str | None:
    """The text that the agent has added to this turn's reply, often none. None if it is another reply.

    `tools` are those that the turn was sampled with, and `earlier` are the messages before `echoed`.
    """
    sampled, stop = node.reply, node.stop
    said, shown = (gist(message, marks)[0][1] for message in (sampled, echoed))
    if sampled.tool_calls and not echoed.tool_calls:
        return "" if shown.startswith(said) and _retells(shown[len(said) :], sampled.tool_calls) else None
    if echoed.tool_calls:
        directory = _working_directory(earlier)
        calls = sampled.tool_calls, echoed.tool_calls
        same = len(calls[0]) == len(calls[1]) and all(
            _same_call(*pair, tools, directory) for pair in zip(*calls, strict=True)
        )
        return "" if same and _lines(said) == _lines(shown) else None
    if not said or not shown.startswith(said):
        return None
    added = shown[len(said) :]
    if stop and stop.strip() and added.lstrip().startswith(stop.strip()):
        return added.lstrip().removeprefix(stop.strip())  # The sampled ids hold it already.
    # After an ended reply only a new line or a closing tag is an addition: "4" is not extended by "2".
    return added if not node.ended or added.lstrip(" ").startswith(("\n", "</")) else None


def _retells(text: str, calls: tuple[ToolCall, ...]) -> bool:
    """Whether it gives each call in words, with its id and its arguments as JSON or as Python prints them.

    No word may follow, such as a call's result: the model would never see it.
    """
    end = 0
    for call in calls:
        arguments = call.parsed_arguments()
        as_text = call.arguments, repr(call.arguments), repr(arguments), json.dumps(arguments)
        for spellings in ((call.id,), (call.name,), as_text):
            if not (ends := [text.rindex(one) + len(one) for one in spellings if one in text]):
                return False
            end = max(end, *ends)
    return not any(map(str.isalnum, text[end:]))


def _same_call(sampled: ToolCall, echoed: ToolCall, tools: Tools, directory: str | None) -> bool:
    """Only a call that comes back under the id that we gave it may have been tidied."""
    if (sampled.id, sampled.name) != (echoed.id, echoed.name):
        return False
    parameters = child(functions(tools).get(sampled.name), "parameters")
    said, shown = sampled.parsed_arguments(), echoed.parsed_arguments()
    forms = [said]
    if directory is not None and isinstance(said, dict):
        forms.append(_as_run_in(directory, said))
    try:
        return any(_same_value(form, shown, parameters, parameters) for form in forms)
    except RecursionError:
        return False


def _as_run_in(directory: str, arguments: Json) -> Json:
    """The arguments with absolute paths, and with no `cd` to the directory that a command runs in anyway."""
    resolved = dict(arguments)
    if isinstance(command := arguments.get("command"), str):
        spellings = "|".join(re.escape(f"{quote}{directory}{quote}") for quote in ("", '"', "'"))
        resolved["command"] = re.sub(rf"\Acd (?:{spellings}) && ", "", command)
    for name in _PATH_ARGUMENTS:
        if isinstance(path := arguments.get(name), str):
            resolved[name] = posixpath.normpath(posixpath.join(directory, path))
    return resolved


def _same_value(sampled: Any, echoed: Any, schema: Schema, root: Schema) -> bool:
    """`root` is the tool's whole schema, into which references point."""
    match sampled, echoed:
        case dict(), dict():
            shape, keys = _shape(schema, root, "object"), sampled.keys() | echoed.keys()
            return all(_same_field(key, sampled, echoed, shape, root) for key in keys)
        case list(), list():
            items, pairs = child(_shape(schema, root, "array"), "items"), zip(sampled, echoed, strict=False)
            return len(sampled) == len(echoed) and all(_same_value(*two, items, root) for two in pairs)
        case str(), str():
            return _lines(sampled) == _lines(echoed)
        case str(), _:  # "5" for 5, or a list that the model wrote as text.
            try:
                return _same_value(json.loads(sampled), echoed, schema, root)
            except ValueError:
                return False
    return bool(sampled == echoed) and isinstance(sampled, bool) == isinstance(echoed, bool)


def _shape(schema: Schema, root: Schema, kind: str) -> Schema:
    """What the schema says of a value of this type. Nothing, if it offers several such."""
    fitting = [option for option in alternatives(schema, root) if option.get("type", kind) == kind]
    return fitting[0] if len(fitting) == 1 else {}


def _same_field(key: str, sampled: Json, echoed: Json, shape: Schema, root: Schema) -> bool:
    declared = child(shape, "properties")
    own = child(declared, key)
    if key in sampled and key in echoed:
        return _same_value(sampled[key], echoed[key], own, root)
    takes_others = shape.get("additionalProperties", False) is not False or "patternProperties" in shape
    if key in sampled and "properties" in shape and key not in declared and not takes_others:
        return True  # The tool has no such parameter.
    value = sampled[key] if key in sampled else echoed[key]
    defaults = (None, own["default"]) if "default" in own else _EMPTY
    return any(_same_value(default, value, own, root) for default in defaults)


def _lines(text: str) -> str:
    """Without the whitespace at the ends of its lines and at its own end."""
    return "\n".join(line.rstrip() for line in text.rstrip().split("\n"))
