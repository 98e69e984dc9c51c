"""The one message type, and the one reader of OpenAI's chat messages. It keeps what a template may see."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, Literal, NamedTuple

from trueroll.core.errors import RequestError
from trueroll.core.images import Image
from trueroll.core.parts import (
    AS_A_PART,
    IMAGE_KEYS,
    MEDIA_KEYS,
    NO_OTHER_MEDIA,
    ImageReader,
    Part,
    check_no_media,
    data_url,
    embedded_image,
    is_image_part,
    misplaced_image,
    required_source,
    unsupported_part,
)

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = {"thinking": "thinking", "reasoning": "text"}

# Fields that would change the output and that we lack, each with the way out. They are refused unless empty.
MEDIA_FIELDS = {
    **dict.fromkeys(("images", "image_data", "multi_modal_data", "mm_payload"), AS_A_PART),
    **dict.fromkeys(("videos", "audio", "audios", "video_data", "audio_data"), NO_OTHER_MEDIA),
    **dict.fromkeys(("prompt_embeds", "input_embeds"), "send text or token ids"),
}
REFUSED_ON_A_MESSAGE = {
    **MEDIA_FIELDS,
    **dict.fromkeys(MEDIA_KEYS, NO_OTHER_MEDIA),
    **dict.fromkeys(IMAGE_KEYS, AS_A_PART),
    "function_call": "use tool_calls",
    "tools": "list them in the request's tools",
    "task": "write the task's token into the prompt of /v1/completions",
    **dict.fromkeys(("prefix", "partial"), "use continue_final_message"),
    "clear_at": "use /v1/messages, or leave the message out once it is to be cleared",
}
_REFUSED_KEYS = frozenset(REFUSED_ON_A_MESSAGE)
# An agent sends its whole history at each turn. A dict, named first, is told far quicker than any Mapping.
_OBJECT = (dict, Mapping)
_LIST = (list, tuple)

Tools = Sequence[Mapping[str, Any]] | None


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # As written: printing parsed arguments again would change their spacing and literals.

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }

    def parsed_arguments(self) -> Any:
        """The JSON value; the text itself if it is not JSON."""
        try:
            return json.loads(self.arguments.strip() or "{}")
        except (ValueError, RecursionError):
            return self.arguments


class Message(NamedTuple):
    role: str
    parts: tuple[Part, ...] = ()  # The content's texts and images. An assistant's message has no image.
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    listed: bool = False  # Whether the content came as a list of parts, not as a string.

    @property
    def content(self) -> str:
        return "\n".join(self.texts)  # As vLLM joins them.

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def images(self) -> list[Image]:
        return [part for part in self.parts if isinstance(part, Image)]

    def listed_content(self) -> list[dict[str, Any]]:
        """The parts, in chat's form."""
        return [
            text_part(part) if isinstance(part, str) else image_part(data_url(part)) for part in self.parts
        ]

    def continued_by(self, rest: "Message") -> "Message":
        """A prefill and the reply that went on from it, as the one message that they are to a template."""
        parts = ("".join(self.texts) + rest.content,)
        return rest._replace(parts=parts, reasoning=self.reasoning + rest.reasoning, name=self.name)

    def to_json(self) -> dict[str, Any]:
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.to_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        content: Any = self.listed_content() if self.images else self.content
        if not content and (self.tool_calls or self.reasoning):
            content = None
        return {"role": self.role, "content": content} | {
            key: value for key, value in optional.items() if value
        }


class Delta(NamedTuple):
    """What a piece of a stream adds to the assistant's message."""

    kind: Literal["content", "reasoning", "tool_call"]
    text: str = ""
    call: ToolCall | None = None  # A call arrives whole: until its end it may yet prove to be text.


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def image_part(source: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": source}}


def images_of(messages: Sequence[Message]) -> list[Image]:
    return [part for message in messages for part in message.parts if isinstance(part, Image)]


def read_messages(messages: Any, read_image: ImageReader = embedded_image) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    read = [read_message(message, f"messages[{index}]", read_image) for index, message in enumerate(messages)]
    for index, message in enumerate(read):
        if len(message.tool_calls) > 1:
            _order_results(read, index)
    return read


def _order_results(messages: list[Message], index: int) -> None:
    """Most templates show no ids, so the results of the reply at `index` must come in its calls' order."""
    calls = messages[index].tool_calls
    places = {call.id: place for place, call in enumerate(calls)}
    until_reply = takewhile(lambda at: messages[at].role != "assistant", range(index + 1, len(messages)))
    slots = [at for at in until_reply if messages[at].role == "tool"]
    results = [messages[at] for at in slots]
    if len(places) == len(calls) and all(result.tool_call_id in places for result in results):
        for at, result in zip(slots, sorted(results, key=lambda one: places[one.tool_call_id]), strict=True):
            messages[at] = result


def read_message(message: Any, where: str = "message", read_image: ImageReader = embedded_image) -> Message:
    """Null is absent. Unknown keys, such as NeMo Gym's token fields, never reach a template."""
    if isinstance(message, Message):
        return message
    if not isinstance(message, _OBJECT):
        raise _refusal(where, "must be an object with a role and content")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise _refusal(f"{where}.role", f"is {role!r:.40}; it must be one of {', '.join(ROLES)}")
    if len(message) == 2 and type(content) is str:
        return Message(role, (content,))
    check_message_fields(message, where)
    parts, reasoning = _read_content(content, f"{where}.content", None if role == "assistant" else read_image)
    if role != "assistant":
        call_id, name = _call_id(message, "tool_call_id", where), _text(message, "name", where)
        return Message(role, parts, tool_call_id=call_id, name=name, listed=isinstance(content, _LIST))
    for key in REASONING_KEYS:
        reasoning = reasoning or _text(message, key, where)
    calls = message.get("tool_calls") or ()
    if not isinstance(calls, _LIST):
        raise _refusal(f"{where}.tool_calls", "must be a list")
    if not any(parts) and (declined := _text(message, "refusal", where)):
        parts = (declined,)
    read = tuple(_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls))
    return Message(role, parts, reasoning, read, name=_text(message, "name", where))


def check_message_fields(message: Mapping[str, Any], where: str) -> None:
    if _REFUSED_KEYS.isdisjoint(message):
        return
    for key in sorted(_REFUSED_KEYS.intersection(message)):
        if message[key]:
            raise _refusal(f"{where}.{key}", f"is not supported; {REFUSED_ON_A_MESSAGE[key]}")


def check_tools(tools: Any) -> list[Mapping[str, Any]] | None:
    if tools is not None and not (
        isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
    ):
        raise RequestError("tools must be a list of objects, each describing one function.", "tools")
    return list(tools) if tools else None


def _read_content(content: Any, where: str, read_image: ImageReader | None) -> tuple[tuple[Part, ...], str]:
    """The parts and the reasoning. Without `read_image`, images are refused."""
    if content is None or isinstance(content, str):
        return (() if content is None else (content,)), ""
    if not isinstance(content, _LIST):
        raise _refusal(where, "must be a string, a list of parts or null")
    parts: list[Part] = []
    reasoning = ""
    for index, part in enumerate(content):
        place = f"{where}[{index}]"
        if isinstance(part, str):
            parts.append(part)
        elif not isinstance(part, _OBJECT):
            raise _refusal(place, "must be an object with a type and text")
        elif is_image_part(part):
            if read_image is None:
                raise misplaced_image(place, "messages")
            parts.append(read_image(required_source(part, place), place))
        elif (kind := _text(part, "type", place) or ("text" if "text" in part else "")) in _TEXT_PARTS:
            check_no_media(part, place)
            parts.append(_text(part, _TEXT_PARTS[kind], place))
        elif kind in _REASONING_PARTS:
            reasoning += _text(part, _REASONING_PARTS[kind], place)
        else:
            raise unsupported_part(kind, place, "messages")
    return tuple(parts), reasoning


def _read_call(call: Any, where: str) -> ToolCall:
    function = call.get("function") if isinstance(call, _OBJECT) else None
    if not isinstance(function, _OBJECT) or not isinstance(function.get("name"), str):
        raise _refusal(where, "must hold a function with a name")
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        try:
            arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            raise _refusal(f"{where}.function.arguments", "must be JSON") from None
    return ToolCall(_call_id(call, "id", where), function["name"], arguments)


def _call_id(holder: Mapping[str, Any], key: str, where: str) -> str:
    """Some data sets number their calls. Stored rows hold the number 0 as no id."""
    value = holder.get(key)
    return str(value or "") if type(value) in (int, float) else _text(holder, key, where)


def _text(holder: Mapping[str, Any], key: str, where: str) -> str:
    value = holder.get(key)
    if value is not None and not isinstance(value, str):
        raise _refusal(f"{where}.{key}", "must be a string")
    return value or ""


def _refusal(where: str, problem: str) -> RequestError:
    return RequestError(f"{where} {problem}.", "messages")
