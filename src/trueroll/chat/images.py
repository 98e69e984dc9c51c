"""The images of a conversation: read from what a client sent, and put where a template will show them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from trueroll.core import Image
from trueroll.core.messages import Message, read_messages
from trueroll.vision import ImageLimits, wait_for_images

STAND_IN = Image(b"")  # A template is told only that an image stands in a place.


def outline_messages(messages: Any) -> tuple[list[Message], list[tuple[object, str]]]:
    """The messages with a stand-in for each image, and the images' sources with their places."""
    sources: list[tuple[object, str]] = []

    def note(source: object, where: str) -> Image:
        sources.append((source, where))
        return STAND_IN

    return read_messages(messages, note), sources


def messages_with_images(
    messages: Any, sources: Sequence[tuple[object, str]], limits: ImageLimits
) -> list[Message]:
    """`sources` are those of `outline_messages`. This blocks while it fetches and decodes them."""
    images = iter(wait_for_images(sources, limits))
    return read_messages(messages, lambda source, where: next(images))


def move_result_images(messages: Sequence[Message]) -> list[Message]:
    """The images of tools' results go into a user message, as in vLLM.

    That message follows the last of the adjacent results, since templates group them.
    """
    moved: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        images: list[Image] = []
        for message in run:
            if is_result and message.images:
                images += message.images
                message = message._replace(parts=tuple(message.texts))
            moved.append(message)
        if images:
            moved.append(Message("user", tuple(images)))
    return moved
