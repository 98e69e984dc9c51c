"""The parts of a message's content, which chat messages and Responses items hold alike: texts and images."""

import base64
import re
from collections.abc import Callable, Mapping
from typing import Any

from trueroll.core.errors import RequestError
from trueroll.core.images import Image

Part = str | Image
# Given what a part holds, such as a URL, and the part's place for errors.
ImageReader = Callable[[Any, str], Image]

# Keys under which clients attach media to a message, or to a part that has no type.
IMAGE_KEYS = ("image", "images", "image_url")
MEDIA_KEYS = (*IMAGE_KEYS, "audio", "audios", "input_audio", "video", "videos", "video_url")
AS_A_PART = "send each image as a part of a message's content"
NO_OTHER_MEDIA = "only text and images are taken"

_MEDIA_KEY_SET = frozenset(MEDIA_KEYS)
_IMAGE_TYPES = ("image_url", "input_image", "computer_screenshot", "image", "image_pil")
_SOURCE_KEYS = ("image_url", "image", "image_pil", "url", "path", "base64", "data")
# These are the formats of OpenAI's and Anthropic's APIs. Pillow's other decoders never see a client's bytes.
_SIGNATURES = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "gif": re.compile(rb"GIF8[79]a"),
}


def is_image_part(part: object) -> bool:
    """In the form of chat, Responses, MCP or transformers. As in vLLM, its type may be left out."""
    if not isinstance(part, (dict, Mapping)):  # A dict, named first, is told far quicker.
        return False
    if kind := part.get("type"):
        return kind in _IMAGE_TYPES
    return not part.get("text") and any(part.get(key) is not None for key in ("image_url", "image"))


def holds_image(message: Mapping[str, Any]) -> bool:
    """For a chat message that has not been read yet."""
    content = message.get("content")
    return isinstance(content, list | tuple) and any(map(is_image_part, content))


def image_source(part: Mapping[str, Any]) -> Any:
    """What an image part holds: a URL, base64 or an image object. None if it only marks an image's place."""
    source = next((part[key] for key in _SOURCE_KEYS if part.get(key) is not None), None)
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def required_source(part: Mapping[str, Any], where: str) -> Any:
    if (source := image_source(part)) is None:
        problem = "names a file_id, and this server stores no files" if part.get("file_id") else "is empty"
        raise RequestError(f"The image at {where} {problem}. Send it as a data URL in image_url.", where)
    return source


def media_key(holder: Mapping[str, Any]) -> str | None:
    if _MEDIA_KEY_SET.isdisjoint(holder):
        return None
    return next((key for key in MEDIA_KEYS if holder.get(key)), None)


def check_no_media(holder: Mapping[str, Any], where: str) -> None:
    """For an item, or a part that is not an image."""
    if key := media_key(holder):
        remedy = f"{AS_A_PART}, apart from the text" if key in IMAGE_KEYS else NO_OTHER_MEDIA
        raise RequestError(f"{where} has {key!r}, which is not supported; {remedy}.", where)


def unsupported_part(kind: object, where: str, param: str) -> RequestError:
    return RequestError(
        f"{where} has the type {kind!r:.40}, which is not supported; {NO_OTHER_MEDIA}.", param
    )


def misplaced_image(where: str, param: str) -> RequestError:
    return RequestError(
        f"{where} is an image, and only text can stand there. Send it in a user message or a tool's result.",
        param,
    )


def file_format(image: Image) -> str | None:
    """Such as png, or None if it is not taken. The bytes decide, since clients often state the wrong type."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(image.data)), None)


def data_url(image: Image) -> str:
    return f"data:image/{file_format(image) or 'png'};base64,{base64.b64encode(image.data).decode()}"


def embedded_image(source: Any, where: str) -> Image:
    """The inverse of `data_url`. It checks no limit: what clients send goes through trueroll.vision."""
    if isinstance(source, Image):
        return source
    header, _, payload = source.partition(",") if isinstance(source, str) else ("", "", "")
    if header.startswith("data:") and header.endswith(";base64"):
        try:
            return Image(base64.b64decode(payload))
        except ValueError:
            pass
    raise RequestError(f"The image at {where} is not a data URL in base64; send it as one.", where)
