"""Claude Code opens its system prompt with a billing line that differs on every call.

The model is not shown it, since it would fork each turn. Claude Code sends it as a block of its own, but a
proxy may join it to the other blocks, with or without a separator, and send them over any chat protocol.
"""

import re
from collections.abc import Sequence
from typing import Any

from trueroll.protocols.wire import Json

_NAME = "x-anthropic-billing-header"
_BILLING_LINE = re.compile(rf"{_NAME}:(?:[ \t]*+[\w-]++=[^;\s]*+;?)++\s*+")


def without_billing_line(messages: Sequence[Json]) -> list[Json]:
    """The messages are in chat's form, and not checked yet. One that held nothing else is left out."""
    kept = []
    for message in messages:
        content = message.get("content")
        if message.get("role") not in ("system", "developer") or not content:
            kept.append(message)
        elif rest := _without_line(content):
            kept.append(message | {"content": rest})
    return kept


def _without_line(content: Any) -> Any:
    """`content` is a string, a list of parts, or one part. It comes back empty if the line was all of it."""
    match content:
        case str():
            return _BILLING_LINE.sub("", content)
        case list():
            cleaned = ((part, _without_line(part)) for part in content)
            return [rest for part, rest in cleaned if rest or not part]
        case {"text": str(text)} if _NAME in text:
            rest = _without_line(text)
            return content | {"text": rest} if rest else None
    return content
