"""The forms in which a client gives an image: data, or a URL or a path where a flag allows it."""

import asyncio
import base64
import os
import re
import sys
from collections.abc import Sequence
from weakref import WeakValueDictionary

from trueroll.core import Image, RequestError
from trueroll.host.threads import DaemonThreads
from trueroll.vision.decoding import as_png, size_of
from trueroll.vision.fetching import download, read_file
from trueroll.vision.limits import ImageLimits

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\s]*")
_LONGEST_PATH = 4096
_DEFAULTS = ImageLimits()
# Few threads decode, since each may hold a picture of the largest size. Other work has threads of its own.
_READERS = DaemonThreads(4, "trueroll-images")
# By digest. Each turn of a conversation brings all its images again, and must not keep copies of its own.
_IN_USE: WeakValueDictionary[str, Image] = WeakValueDictionary()


def read_image(source: object, limits: ImageLimits = _DEFAULTS, where: str = "the request") -> Image:
    """A whole image within the limits, or a RequestError that names `where`.

    `source` is a data URL, base64, bytes, an `Image`, a PIL image, an http(s) or file URL, or a path.
    This blocks while it fetches and decodes, so an event loop awaits `read_images` instead.
    """
    if isinstance(source, str) and _WEB_URL.match(source):
        return wait_for_images([(source, where)], limits)[0]
    image = source if isinstance(source, Image) else Image(_bytes_of(source, limits, where))
    limits.check_bytes(len(image.data), where)
    # The size may come from the cache, where a reader with other limits has put it.
    limits.check_pixels(*size_of(image, where, limits), where)
    return _IN_USE.setdefault(image.digest, image)


async def read_images(sources: Sequence[tuple[object, str]], limits: ImageLimits) -> list[Image]:
    """One prompt's images, from pairs of a source and its place in the request."""
    limits.check_count(len(sources), "The request")
    images, total_bytes = [], 0
    for source, where in sources:
        if isinstance(source, str) and _WEB_URL.match(source):
            source = await download(source, limits, where)
        images.append(await asyncio.wrap_future(_READERS.submit(read_image, source, limits, where)))
        total_bytes += len(images[-1].data)
        limits.check_total_bytes(total_bytes, where)
    return images


def wait_for_images(sources: Sequence[tuple[object, str]], limits: ImageLimits) -> list[Image]:
    """`read_images` for a caller that blocks. Its thread may be running an event loop already."""
    return DaemonThreads(1, "trueroll-fetch").submit(asyncio.run, read_images(sources, limits)).result()


def _bytes_of(source: object, limits: ImageLimits, where: str) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, os.PathLike):
        return read_file(os.fspath(source), limits, where)
    if isinstance(source, str):
        if header := _DATA_URL.match(source):
            return _from_base64(source[header.end() :], limits, where)
        if source[:5].lower() == "data:":
            raise RequestError(f"The data URL in {where} must begin as data:image/png;base64, does.", where)
        # A JPEG's base64 begins with a slash, as a path does. A file's name has a dot, which base64 lacks.
        if len(source) > _LONGEST_PATH or _BASE64.fullmatch(source):
            return _from_base64(source, limits, where)
        return read_file(source, limits, where)
    pillow = sys.modules.get("PIL.Image")  # A caller that has a PIL image has imported it.
    if pillow and isinstance(source, pillow.Image):
        return as_png(source, where, limits).data
    raise RequestError(
        f"The image in {where} must be a data URL or base64, not {type(source).__name__}.", where
    )


def _from_base64(text: str, limits: ImageLimits, where: str) -> bytes:
    limits.check_bytes(len(text) // 2, where)  # Line breaks and padding never take up a third of base64.
    text = "".join(text.split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise RequestError(
            f"The image in {where} is not valid base64. Encode the whole file.", where
        ) from None
