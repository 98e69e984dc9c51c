"""Responses items as the messages that the page shows."""

import json
from collections.abc import Iterable, Iterator
from typing import cast

from trueroll.core.items import Json
from trueroll.core.parts import image_source, is_image_part
from trueroll.rollouts.images import held_image, placed_parts
from trueroll.viewer.gallery import Numbering

_SOURCE_CHARS, _CALL_CHARS = 160, 60
# Its label, its text, whether the model wrote it, and if it has images, its texts and their numbers in order.
Message = tuple[str, str, bool] | tuple[str, str, bool, tuple[str | int, ...]]


def messages(items: Iterable[Json], number_of: Numbering) -> Iterator[Message]:
    """A tool's result is labelled with its call."""
    calls: dict[str, str] = {}  # By id.
    for item in items:
        message, call_id = _message(item, number_of), str(item.get("call_id"))
        if item.get("type") == "function_call":
            calls[call_id] = shortened(message[1], _CALL_CHARS)
        elif item.get("type") == "function_call_output" and call_id in calls:
            message = cast(Message, (f"tool result of {calls[call_id]}", *message[1:]))
        yield message


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "…"


def _message(item: Json, number_of: Numbering) -> Message:
    """Any item can be shown."""
    if found := next(placed_parts([item]), None):
        (_, key, _), _ = found
        parts = tuple(
            _part(part, number_of) for part in (item[key] if isinstance(item[key], list) else [item[key]])
        )
        label = plain_text(item.get("role")) if key == "content" else "tool result"
        return label, "".join(part for part in parts if isinstance(part, str)), label == "assistant", parts
    match item.get("type") or "message":
        case "message":
            role = plain_text(item.get("role"))
            return role, plain_text(item.get("content")), role == "assistant"
        case "reasoning":
            return "reasoning", plain_text(item.get("content") or item.get("summary")), True
        case "function_call":
            return "tool call", f"{plain_text(item.get('name'))}({plain_text(item.get('arguments'))})", True
        case "function_call_output":
            return "tool result", plain_text(item.get("output")), False
        case other:
            return plain_text(other), plain_text(item), False


def _part(part: Json, number_of: Numbering) -> str | int:
    if not is_image_part(part):
        return plain_text(part, 1)
    if image := held_image(part):
        return number_of(image)
    source = str(image_source(part) or part.get("file_id"))
    return f"[an image that the row does not hold: {source[:_SOURCE_CHARS]}]"


def plain_text(content: object, depth: int = 0) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and not depth:
        return "".join(plain_text(part, 1) for part in content)
    if isinstance(content, dict) and depth:
        text = content.get("text", content.get("refusal"))
        return text if isinstance(text, str) else f"[{content.get('type')}]"
    return json.dumps(content, ensure_ascii=False)
