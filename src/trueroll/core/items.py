"""OpenAI Responses items and chat messages, in both directions, grouped as NeMo Gym groups them.

A null field is an absent field. Reasoning travels in a chat message's `reasoning_content`. Token fields on
an item move to its message. Responses has no field for a message's `name`, so it travels as an extra key.
An item holds an image as an `input_image` part with a data URL, so items are always plain JSON.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trueroll.core.messages import Message, ToolCall, image_part, read_message, text_part
from trueroll.core.params import refusal
from trueroll.core.parts import (
    Part,
    check_no_media,
    data_url,
    is_image_part,
    media_key,
    misplaced_image,
    required_source,
    unsupported_part,
)

Json = dict[str, Any]
# JSON Schema's names for the types that `json.loads` gives.
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}

TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")
ALL_TOKEN_FIELDS = (*TOKEN_FIELDS, "sampling_mask", "routed_experts")
_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_MEDIA_WORDS = ("image", "audio", "video", "file", "screenshot")


def to_messages(items: object, instructions: object = None) -> list[Json]:
    """A request's `input` as chat messages. Adjacent reasoning, text and calls are one assistant message."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    messages: list[Json] = []
    reply: Json | None = None  # The assistant message that is still taking items.
    for name, item in _objects("input", items):
        kind = item.get("type") or "message"
        check_no_media(item, name)
        if kind == "function_call_output":
            content = _content(f"{name}.output", item.get("output"))
            call_id = _string(name, item, "call_id")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content, **_name(item)})
            reply = None
        elif kind == "message" and item.get("role") != "assistant":
            if item.get("role") not in _ROLES:
                raise refusal(f"{name}.role", item.get("role"), f"one of {', '.join(_ROLES)}")
            content = _content(f"{name}.content", item.get("content"))
            messages.append({"role": item["role"], "content": content, **_name(item)})
            reply = None
        else:
            if reply is None:
                messages.append(reply := {"role": "assistant", "content": None})
            _add_to_reply(reply, name, kind, item)
            if tokens := {key: item[key] for key in TOKEN_FIELDS if item.get(key) is not None}:
                reply.update(tokens)
                reply = None  # Token fields sit on the last item of a model call.
    return messages if instructions in (None, "") else _with_instructions(messages, instructions)


def _add_to_reply(reply: Json, name: str, kind: object, item: Mapping[str, Any]) -> None:
    if kind == "message":
        reply["content"] = (reply["content"] or "") + _only_text(item.get("content"), f"{name}.content")
        reply.update(_name(item))
    elif kind == "reasoning":
        key = "content" if item.get("content") else "summary"
        if text := _only_text(item.get(key), f"{name}.{key}"):
            reply["reasoning_content"] = reply.get("reasoning_content", "") + text
    elif kind == "function_call":
        call = ToolCall(*(_string(name, item, key) for key in ("call_id", "name", "arguments")))
        reply.setdefault("tool_calls", []).append(call.to_json())
    else:
        raise refusal(f"{name}.type", kind, "message, reasoning, function_call or function_call_output")


def _with_instructions(messages: list[Json], instructions: object) -> list[Json]:
    if not isinstance(instructions, str):
        raise refusal("instructions", instructions, "a string")
    parts = [text_part(instructions)]
    while messages and messages[0]["role"] in ("system", "developer"):
        content = messages.pop(0)["content"]
        parts += [text_part("\n\n"), *([text_part(content)] if isinstance(content, str) else content)]
    joined = parts if any(map(is_image_part, parts)) else text_of(parts)
    return [{"role": "system", "content": joined}, *messages]


def extra_body_of(request: Json) -> Json:
    """vLLM's sampling fields, which NeMo Gym keeps in a request's `metadata`."""
    metadata = json_object("metadata", request.get("metadata"))
    return json_object("metadata.extra_body", metadata.get("extra_body"))


def json_object(name: str, value: object) -> Json:
    """Gym's metadata holds objects as JSON text."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else {} if value is None else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise refusal(name, value, "a JSON object")
    return {key: entry for key, entry in parsed.items() if entry is not None}


def to_items(messages: Sequence[Message | Mapping[str, Any]]) -> list[Json]:
    """Chat messages as items, without token fields and without item ids: `with_ids` adds those."""
    items: list[Json] = []
    for place, given in enumerate(messages):
        message = read_message(given, f"messages[{place}]")
        items += _reply_items(message) if message.role == "assistant" else [_input_item(message)]
    return items


def _input_item(message: Message) -> Json:
    content = list(map(_input_part, message.parts)) if message.listed or message.images else message.content
    name = {"name": message.name} if message.name else {}
    if message.role == "tool":
        return {"type": "function_call_output", "call_id": message.tool_call_id, "output": content, **name}
    return {"type": "message", "role": message.role, "content": content, **name}


def _input_part(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}


def _reply_items(message: Message) -> list[Json]:
    items: list[Json] = []
    if message.reasoning:
        items.append({"type": "reasoning", "summary": [{"type": "summary_text", "text": message.reasoning}]})
    text = "".join(message.texts)  # As Responses joins them.
    if text or message.name or not (message.reasoning or message.tool_calls):
        part = {"type": "output_text", "text": text, "annotations": []}
        items.append({"type": "message", "role": "assistant", "status": "completed", "content": [part]})
        if message.name:
            items[-1]["name"] = message.name
    for call in message.tool_calls:
        function = {"call_id": call.id, "name": call.name, "arguments": call.arguments}
        items.append({"type": "function_call", **function, "status": "completed"})
    return items


def with_ids(items: Sequence[Json], stem: str) -> list[Json]:
    """Copies in which each item of the assistant's has the `id` that OpenAI's and Gym's types demand."""
    prefixes = {"reasoning": "rs", "function_call": "fc"}
    named = []
    for place, item in enumerate(items):
        prefix = "msg" if item.get("role") == "assistant" else prefixes.get(item.get("type", ""))
        named.append({"id": f"{prefix}_{stem}_{place}"} | item if prefix else dict(item))
    return named


def to_chat_tools(tools: object) -> list[Json]:
    """Function tools, flat or nested, in the nested form of chat. `strict` never reaches a template."""
    return [{"type": "function", "function": function} for function in _functions(tools)]


def to_flat_tools(tools: object) -> list[Json]:
    """Function tools, flat or nested, in the flat form of Responses, with the keys that it requires."""
    return [
        {"type": "function", **function, "parameters": function.get("parameters"), "strict": None}
        for function in _functions(tools)
    ]


def function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Chat nests a tool's name and parameters under `function`, and Responses does not."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def _functions(tools: object) -> list[Json]:
    functions = []
    for name, tool in _objects("tools", tools or []):
        if (tool.get("type") or "function") != "function":
            raise refusal(f"{name}.type", tool["type"], "function: no other kind of tool is supported")
        function = function_of(tool)
        _string(name, function, "name")
        # Templates print the keys in their order, and NeMo Gym and vLLM both put these first.
        ordered = dict.fromkeys(("name", "description", "parameters")) | dict(function)
        kept = (key for key, value in ordered.items() if value is not None)
        functions.append({key: ordered[key] for key in kept if key not in ("type", "strict")})
    return functions


def text_of(content: object, name: str = "content") -> str:
    """A string, or the text of a list of parts, joined with nothing between. Images are left out."""
    if isinstance(content, str):
        return content
    parts = _objects(name, content or [])
    return "".join(_text(place, part) for place, part in parts if not is_image_part(part))


def _only_text(content: object, name: str) -> str:
    for place, part in () if isinstance(content, str) else _objects(name, content or []):
        if is_image_part(part):
            raise misplaced_image(place, place)
    return text_of(content, name)


def image_parts(name: str, items: Sequence[Json]) -> list[tuple[str, Json]]:
    """Each image part with its path, in order. These are the items' own objects, not copies."""
    return [
        (where, part) for where, part, is_item in _holders(name, items) if not is_item and is_image_part(part)
    ]


def non_text(name: str, items: Sequence[Json], *, skip_images: bool = False) -> str | None:
    """A clause that names the first image, file, sound or other content that token ids cannot stand for."""
    for where, holder, is_item in _holders(name, items):
        if skip_images and not is_item and is_image_part(holder):
            continue
        kind = holder.get("type")
        if kind is not None and not _is_text_type(str(kind), is_item):
            return f"{where} has the type {kind!r:.40}"
        if media := media_key(holder):
            return f"{where} has {media!r}"
    return None


def _holders(name: str, items: Sequence[Json]) -> Iterator[tuple[str, Json, bool]]:
    """Each item and each of its parts, with its path and whether it is an item."""
    for place, item in enumerate(items):
        if not isinstance(item, dict):
            continue
        yield f"{name}[{place}]", item, True
        for key in ("content", "output", "outputs"):
            if isinstance(parts := item.get(key), dict):
                yield f"{name}[{place}].{key}", parts, False
            for index, part in enumerate(parts if isinstance(parts, list) else ()):
                if isinstance(part, dict):
                    yield f"{name}[{place}].{key}[{index}]", part, False


def _is_text_type(kind: str, is_item: bool) -> bool:
    """Items of many types hold only text, as a search's call does. Few types of part do."""
    if is_item:
        return kind == "file_search_call" or not any(word in kind for word in _MEDIA_WORDS)
    return kind in (*_TEXT_PARTS, "thinking", "reasoning", "logs")


def _content(name: str, content: object) -> str | list[Json]:
    if content is None or isinstance(content, str):
        return content or ""
    return [
        image_part(required_source(part, place)) if is_image_part(part) else text_part(_text(place, part))
        for place, part in _objects(name, content)
    ]


def _text(place: str, part: Mapping[str, Any]) -> str:
    kind = part.get("type") or "text"
    if kind not in _TEXT_PARTS:
        raise unsupported_part(kind, place, place)
    check_no_media(part, place)
    return _string(place, part, "refusal" if kind == "refusal" else "text")


def _name(holder: Mapping[str, Any]) -> Json:
    name = holder.get("name")
    return {"name": name} if name and isinstance(name, str) else {}


def _objects(name: str, values: object) -> list[tuple[str, Mapping[str, Any]]]:
    """Each entry with its path, for errors."""
    if not isinstance(values, list | tuple):
        raise refusal(name, values, "a list of objects")
    for place, value in enumerate(values):
        if not isinstance(value, Mapping):
            raise refusal(f"{name}[{place}]", value, "an object")
    return [(f"{name}[{place}]", value) for place, value in enumerate(values)]


def _string(name: str, item: Mapping[str, Any], key: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise refusal(f"{name}.{key}", value, "a string")
    return value
