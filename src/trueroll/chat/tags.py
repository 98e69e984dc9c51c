"""Arguments that stand between tags, with strings unquoted: Qwen3-Coder's, GLM's and DeepSeek's DSML.

Nothing in a value is escaped, so tags are paired like brackets, and a value may quote a whole call.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trueroll.chat.calls import Call, checked_call, json_at
from trueroll.chat.schemas import Schema, alternatives, argument_alternatives, child, functions
from trueroll.core.items import JSON_TYPES
from trueroll.core.messages import Tools


class Tags:
    def __init__(self, opener: str, closer: str, call_end: str = "", padded: bool = False) -> None:
        """`opener` is a regex with the group `key`, and perhaps `string` for "true" or "false".

        `call_end` follows the last argument. `padded` values have a line break on either side.
        """
        self._call_end, self._padded = call_end, padded
        self._tag = re.compile(f"{opener}|{re.escape(closer)}")
        self._after_value = re.compile(rf"\s*(?:{opener}|{re.escape(call_end) or '(?!)'}|\Z)")

    def open_values(self, text: str, before: int) -> int:
        """How many values are open after `text`, if `before` were open at its start."""
        depth = before
        for tag in self._tag.finditer(text):
            if tag["key"]:
                depth += 1
            elif self._closes(tag, depth):
                depth -= 1
        return depth

    def call(self, name: str, body: str, tools: Tools) -> Call:
        """`body` is what stands between the name and the call's end."""
        parameters = child(functions(tools).get(name), "parameters")
        shapes = alternatives(parameters, parameters)
        declared = {key for shape in shapes for key in child(shape, "properties")}
        members = []
        for opener, value in self._arguments(body, declared):
            if self._padded:
                value = value.removeprefix("\n").removesuffix("\n")
            options = argument_alternatives(parameters, opener["key"])
            typed = _typed(value, options, opener.groupdict().get("string"))
            members.append(f"{json.dumps(opener['key'], ensure_ascii=False)}: {typed}")
        return checked_call(name, "{" + ", ".join(members) + "}")

    def _closes(self, closer: re.Match[str], depth: int) -> bool:
        """A closer in the midst of other text is part of an argument's value."""
        return depth > 1 or (depth == 1 and self._ends_argument(closer))

    def _ends_argument(self, closer: re.Match[str]) -> bool:
        return bool(self._after_value.match(closer.string, closer.end()))

    def _pairs(self, tags: Sequence[re.Match[str]]) -> dict[int, int]:
        """For the index of each opener that is closed, that of its closer."""
        pairs, unclosed = {}, []
        for index, tag in enumerate(tags):
            if tag["key"]:
                unclosed.append(index)
            elif self._closes(tag, len(unclosed)):
                pairs[unclosed.pop()] = index
        return pairs

    def _arguments(self, body: str, declared: set[str]) -> list[tuple[re.Match[str], str]]:
        tags = list(self._tag.finditer(body))
        pairs = self._pairs(tags)
        arguments: list[tuple[re.Match[str], str]] = []
        uses = Counter(tag["key"] for tag in tags)

        def ends_unpaired_value(tag: re.Match[str]) -> bool:
            """Either the value quotes an opener, or its closer was dropped and the next argument begins."""
            if not tag["key"]:
                return self._ends_argument(tag)
            return uses[tag["key"]] == 1 and (tag["key"] in declared or body[tag.start() - 1] == "\n")

        index = place = 0
        while index < len(tags):
            opener = tags[index]
            if not opener["key"] or body[place : opener.start()].strip():
                raise ValueError("text outside the arguments")
            later = range(index + 1, len(tags))
            last = pairs.get(index) or next((at for at in later if ends_unpaired_value(tags[at])), None)
            if last is None:
                if not self._call_end:
                    raise ValueError("a value that may have been cut off")
                return [*arguments, (opener, body[opener.end() :])]
            arguments.append((opener, body[opener.end() : tags[last].start()]))
            index, place = (last, tags[last].start()) if tags[last]["key"] else (last + 1, tags[last].end())
        if body[place:].strip():
            raise ValueError("text outside the arguments")
        return arguments


def _typed(text: str, options: Sequence[Schema], says_string: str | None) -> str:
    """A value as JSON. Where its schema allows both a string and a number or boolean, it is a string."""
    quoted = json.dumps(text, ensure_ascii=False)
    types = [option.get("type") for option in options]
    is_string = any(
        option.get("type") == "string" and option.get("const", text) == text for option in options
    )
    if types and all(name == "string" for name in types):
        return quoted
    if says_string == "true" and (is_string or not any(types)):
        return quoted
    try:
        value, literal = _literal(text.strip())
    except ValueError:
        return quoted
    if says_string == "false":
        return literal
    if is_string:
        name = JSON_TYPES.get(type(value))
        return literal if name in ("null", "array", "object") and name in types else quoted
    return literal if options else quoted


def _literal(text: str) -> tuple[Any, str]:
    """The value that `text` spells, and its JSON. Some templates print values as Python does."""
    with suppress(ValueError):
        value, end = json_at(text, 0)
        if end == len(text):
            return value, text
    if text in ("True", "False", "None") or text.startswith(("[", "{")):
        with suppress(SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(text)
            return value, json.dumps(value, ensure_ascii=False, allow_nan=False)
    raise ValueError("neither JSON nor Python")
