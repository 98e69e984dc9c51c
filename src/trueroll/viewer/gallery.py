"""The page's images. Each is written once, however many turns, episodes and runs show it."""

from collections.abc import Callable
from typing import BinaryIO

from trueroll.core import Image, RequestError
from trueroll.rollouts.images import encoded
from trueroll.vision import media_type

# Gives the number by which the page knows an image. Equal images have equal numbers.
Numbering = Callable[[Image], int]


def raster_type(image: Image) -> str | None:
    """The bytes decide the type. Anything but a raster image, such as SVG, is left out of the page."""
    try:
        return media_type(image)
    except RequestError:
        return None


class Gallery:
    """It writes an image at once, so the page has it before any episode that shows it."""

    def __init__(self, page: BinaryIO) -> None:
        self._page = page
        self._numbers: dict[str, int] = {}  # By digest.

    def number(self, image: Image) -> int:
        if image.digest not in self._numbers:
            self._numbers[image.digest] = len(self._numbers)
            self._write(image)
        return self._numbers[image.digest]

    def _write(self, image: Image) -> None:
        if (kind := raster_type(image)) is None:
            return
        attributes = (
            f'type="application/octet-stream" id="image-{self._numbers[image.digest]}" data-type="{kind}"'
        )
        self._page.write(f"<script {attributes}>{encoded(image)}</script>\n".encode())
