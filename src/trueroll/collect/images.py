"""The images of tasks and of environments. Each is read once, and travels as a data URL from then on."""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trueroll.collect.columns import Cell, column_key, decoded, is_missing
from trueroll.core import DataError, Image
from trueroll.core.items import Json, image_parts
from trueroll.core.messages import image_part, text_part
from trueroll.core.parts import (
    NO_OTHER_MEDIA,
    data_url,
    holds_image,
    image_source,
    is_image_part,
    required_source,
)
from trueroll.vision import ImageLimits, read_image, read_images

_IMAGE_COLUMN = re.compile(r"(image|img)(_url|_path|_file|_base64|_b64)?s?")
# The model is probably meant to see these, but nothing says where. MMMU numbers its columns.
_UNPLACED_COLUMN = re.compile(r"(image|img)_?[0-9]+|decoded_image|screenshots?")
# A data URL, a file's name, or an image as Hugging Face's datasets store it.
_SPELLS_IMAGE = re.compile(r"data:image/|\.(png|jpe?g|webp|gif)\b|'bytes':", re.IGNORECASE)
_OTHER_MEDIA_COLUMN = re.compile(r"(video|audio)(_url|_path|_file)?s?|multi_modal_(data|inputs)")
_URL = re.compile(r"data:|(https?|file)://", re.IGNORECASE)
_MARKER = "<image>"  # verl's and LLaVA's data sets write it in the text, whatever the model's placeholder is.


class TaskImages:
    """Reads the images of one task file. Paths are relative to its folder, whose files may always be read."""

    def __init__(self, task_file: Path, limits: ImageLimits) -> None:
        self._folder, self._limits = task_file.absolute().parent, limits

    def read(self, source: Any, where: str) -> Image:
        if isinstance(source, Mapping):  # As Hugging Face's datasets and verl store an image.
            source = source.get("bytes") or image_source(source)
        limits = self._limits
        if isinstance(source, str) and not _URL.match(source) and "." in source:  # Base64 has no dot.
            source = self._folder / source.strip()
            is_beside = "\0" not in str(source) and source.resolve().is_relative_to(self._folder.resolve())
            if is_beside:
                limits = replace(limits, allowed_local_media_path=self._folder)
        return read_image(source, limits, where)

    def take_column(self, row: Json) -> tuple[str, list[Image]] | None:
        """Removes a plain row's column of images, and returns its name and its images."""
        filled = [name for name, value in row.items() if value and not is_missing(value)]
        for name in filled:
            if _OTHER_MEDIA_COLUMN.fullmatch(column_key(name)):
                raise DataError(f"it has {name!r}, and {NO_OTHER_MEDIA}")
        names = [name for name in filled if _IMAGE_COLUMN.fullmatch(column_key(name))]
        if len(names) > 1:
            raise DataError(f"both {names[0]!r} and {names[1]!r} could hold its images")
        if not names:
            suspects = (name for name in filled if _UNPLACED_COLUMN.fullmatch(column_key(name)))
            if unplaced := [name for name in suspects if _SPELLS_IMAGE.search(str(row[name]))]:
                raise DataError(
                    f"the model would not see its column {unplaced[0]!r}; put images in a column named "
                    "`images`, or give this one another name if it is not for the model"
                )
            return None
        [name] = names
        value = decoded(Cell(name, row.pop(name)))  # A CSV file holds a list as text.
        sources = value if isinstance(value, list) else [value]
        self._limits.check_count(len(sources), f"the column {name!r}")
        return name, [self.read(source, f"the column {name!r}") for source in sources]

    def embed(self, items: Sequence[Json]) -> None:
        """Makes each image part of a Gym request's input hold its image's bytes."""
        parts = image_parts("input", items)
        self._limits.check_count(len(parts), "the input")
        for where, part in parts:
            url = data_url(self.read(required_source(part, where), where))
            detail = part.get("detail") or "auto"
            part.clear()
            part.update(type="input_image", image_url=url, detail=detail)


def with_images(messages: list[Any], column: str, images: Sequence[Image]) -> list[Any]:
    """The messages with a column's images in their places.

    Those are the image parts that hold nothing, as in TRL's data sets, or else each <image> in a user's text,
    as in verl's. With neither, the images open the first user message.
    """
    listed = [_with_listed_content(message) for message in messages]
    contents = [message["content"] for message in listed if _has_parts(message)]
    if not any(_is_slot(part) for parts in contents for part in parts):
        users = [
            message["content"] for message in listed if _has_parts(message) and message.get("role") == "user"
        ]
        for parts in users:
            parts[:] = [piece for part in parts for piece in _split_at_markers(part)]
        if users and not any(_is_slot(part) for parts in users for part in parts):
            users[0][:0] = [{"type": "image"} for _ in images]
    slots = [(parts, index) for parts in contents for index, part in enumerate(parts) if _is_slot(part)]
    if len(slots) != len(images):
        raise DataError(
            f"the column {column!r} has {len(images)} image(s), and the prompt has places for {len(slots)}"
        )
    for (parts, index), image in zip(slots, images, strict=True):
        parts[index] = image_part(image)
    # A message that got no image stays as it was written.
    got_one = (isinstance(message, dict) and holds_image(message) for message in listed)
    return [new if changed else old for old, new, changed in zip(messages, listed, got_one, strict=True)]


def _with_listed_content(message: Any) -> Any:
    """A copy. Whatever is no message is left for `read_messages` to refuse."""
    content = message.get("content") if isinstance(message, dict) else None
    if isinstance(content, str):
        return message | {"content": [text_part(content)]}
    return message | {"content": list(content)} if isinstance(content, list) else message


def _has_parts(message: Any) -> bool:
    return isinstance(message, dict) and isinstance(message.get("content"), list)


def _is_slot(part: Any) -> bool:
    return is_image_part(part) and image_source(part) is None


def _split_at_markers(part: Any) -> Iterator[Any]:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str) or _MARKER not in text:
        yield part
        return
    for index, piece in enumerate(text.split(_MARKER)):
        if index:
            yield {"type": "image"}
        if piece:
            yield text_part(piece)


def shows_images(result: object) -> bool:
    """Whether what a tool or a step returned is an image, or a list with one. Any other result is data."""
    return any(map(_is_image, result if isinstance(result, list | tuple) else [result]))


async def content_with_images(result: Any, limits: ImageLimits, where: str) -> list[Json]:
    """A result that `shows_images`, as chat's parts."""
    parts = list(result) if isinstance(result, list | tuple) else [result]
    places = [index for index, part in enumerate(parts) if _is_image_object(part) or is_image_part(part)]
    sources = (parts[index] for index in places)
    found = [required_source(source, where) if is_image_part(source) else source for source in sources]
    images = await read_images([(source, where) for source in found], limits)
    for index, image in zip(places, images, strict=True):
        parts[index] = image_part(data_url(image))
    return [part if isinstance(part, dict) and "type" in part else _as_text(part) for part in parts]


def _as_text(value: Any) -> Json:
    return text_part(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _is_image(value: Any) -> bool:
    """A search's hit may have the type "image" and a `url`, or no type and an `image`. It stays data."""
    if not isinstance(value, Mapping):
        return _is_image_object(value)
    holds_one = any(value.get(key) for key in ("image_url", "image", "data"))
    return "type" in value and is_image_part(value) and holds_one


def _is_image_object(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # Code that returns a PIL image has imported it.
    return isinstance(value, Image | bytes | os.PathLike) or bool(pillow and isinstance(value, pillow.Image))
