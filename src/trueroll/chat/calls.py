"""The bodies of tool calls whose arguments are JSON. A malformed one raises ValueError."""

import json
import re
from typing import Any, NamedTuple, NoReturn

from trueroll.core.messages import Tools

_SPACE = re.compile(r"\s*")
_NAMED = re.compile(r"\s*([\w.\-]+)\s*(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*")
_LABELLED = re.compile(r"(.+:\d+):call_[0-9a-f]{24}")
_SEPARATOR = re.compile(r"\s*(?:;|,|\[TOOL_CALLS\]|<\|python_tag\|>)?\s*")


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text.
    label: str = ""  # The model's own id for the call, which it expects on the result.


def labelled_id(label: str, unique: str) -> str:
    """Every sample writes the same labels, so a call's id is its label and something more."""
    return f"{label}:{unique}"


def shown_id(call_id: str) -> str:
    """What a template is shown for an id: the label, if it has one."""
    labelled = _LABELLED.fullmatch(call_id)
    return labelled[1] if labelled else call_id


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_no_constant)


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The JSON value that begins at `start`, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def checked_call(name: object, arguments: str) -> Call:
    value, end = json_at(arguments, 0)
    if isinstance(value, str):  # Some models quote the arguments, as the API does.
        arguments = value.strip()
        value, end = json_at(arguments, 0)
    if not (isinstance(name, str) and name and isinstance(value, dict) and end == len(arguments)):
        raise ValueError("not a name with an object of arguments")
    try:  # A client could not send back a lone surrogate, or a number that it reads as infinite.
        json.dumps([name, value], ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("nested too deeply") from None
    return Call(name, arguments)


def json_calls(text: str, tools: Tools = None, *, need_arguments: bool = False) -> list[Call]:
    """Objects with a name and arguments, in a row or in a list; or Mistral's name[ARGS]{...}."""
    text = text.strip()
    if text.startswith("[") and isinstance(json_at(text, 0)[0], list) and text.endswith("]"):
        text = text[1:-1].strip()
    calls: list[Call] = []
    place = 0
    while place < len(text) or not calls:
        if not need_arguments and (named := _NAMED.match(text, place)):
            place = json_at(text, named.end())[1]
            calls.append(checked_call(named[1], text[named.end() : place]))
        else:
            members, place = _raw_members(text, place)
            arguments = members.get("arguments") or members.get("parameters")
            if arguments in (None, "null"):  # A bare name will do, if nothing else could be the arguments.
                arguments = "" if need_arguments or members.keys() - {"name", "arguments"} else "{}"
            calls.append(checked_call(json_at(members.get("name", ""), 0)[0], arguments))
        place = _skip(_SEPARATOR, text, place)
    return calls


def delimited_calls(head: re.Pattern[str], tail: re.Pattern[str], text: str, tools: Tools) -> list[Call]:
    """Arguments between a `head`, with the groups `name` and perhaps `label`, and a `tail`."""
    calls: list[Call] = []
    place = _skip(_SPACE, text, 0)
    while place < len(text) or not calls:
        if not (opened := head.match(text, place)):
            raise ValueError("text outside the calls")
        end = json_at(text, opened.end())[1]
        if not (closed := tail.match(text, end)):
            raise ValueError("text after the arguments")
        call = checked_call(opened["name"], text[opened.end() : end])
        calls.append(call._replace(label=opened.groupdict().get("label", "")))
        place = _skip(_SPACE, text, closed.end())
    return calls


def open_strings(text: str, before: int) -> int:
    """1 if JSON that is cut after `text` is cut in a string. `before` is the answer for what came before."""
    if text.endswith("\n"):  # No string runs over a raw line break.
        return 0
    return (before + re.sub(r"\\.", "", text).count('"')) % 2


def _raw_members(text: str, start: int) -> tuple[dict[str, str], int]:
    """The members of the JSON object at `start`, each value as it is written, and the object's end."""
    value, end = json_at(text, start)
    if not isinstance(value, dict):
        raise ValueError("not an object")
    members, place = {}, start
    while value and place < end - 1:  # `place` is at the brace or at a comma.
        key, place = json_at(text, _skip(_SPACE, text, place + 1))
        begin = _skip(_SPACE, text, _skip(_SPACE, text, place) + 1)
        place = json_at(text, begin)[1]
        members[key] = text[begin:place]
        place = _skip(_SPACE, text, place)
    return members, end


def _skip(pattern: re.Pattern[str], text: str, place: int) -> int:
    found = pattern.match(text, place)
    return found.end() if found else place
