"""From an image file's bytes to RGB pixels, as transformers and vLLM read them.

The picture is turned as its EXIF orientation says, and laid on white where it is transparent. Grey, palette and
CMYK pictures become RGB. An animation gives its first frame.
"""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trueroll.core import Image, RequestError, TruerollError
from trueroll.core.errors import needs_extra
from trueroll.vision.cache import BoundedCache
from trueroll.vision.limits import ImageLimits

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

# These are the formats of OpenAI's and Anthropic's APIs. Pillow's other decoders never see a client's bytes.
_SIGNATURES = {
    "png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "jpeg": re.compile(rb"\xff\xd8\xff"),
    "webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "gif": re.compile(rb"GIF8[79]a"),
}
_SIZES: BoundedCache[tuple[int, int]] = BoundedCache(2**16)


def media_type(image: Image, where: str = "the prompt") -> str:
    """Such as image/png. The bytes decide, since clients often state the wrong type."""
    for name, signature in _SIGNATURES.items():
        if signature.match(image.data):
            return f"image/{name}"
    raise RequestError(
        f"The image in {where} is not a PNG, JPEG, WebP or GIF file. Convert it to PNG.", where
    )


def data_url(image: Image) -> str:
    return f"data:{media_type(image)};base64,{base64.b64encode(image.data).decode()}"


def decode(image: Image, where: str = "the prompt", limits: ImageLimits | None = None) -> "Picture":
    """The upright RGB picture. The limit on pixels is checked against the header, before any are decoded."""
    file_format = media_type(image, where).removeprefix("image/").upper()
    with needs_extra("An image", "vision"):
        import PIL.Image

    with _refusing_damage(where):
        picture = PIL.Image.open(io.BytesIO(image.data), formats=[file_format])
    return upright_rgb(picture, where, limits)


def size_of(image: Image, where: str = "the prompt", limits: ImageLimits | None = None) -> tuple[int, int]:
    """The upright width and height. The first call decodes the whole file, which finds any damage."""
    return _SIZES.get(image.digest, lambda: decode(image, where, limits).size)


def upright_rgb(picture: "Picture", where: str, limits: ImageLimits | None) -> "Picture":
    import PIL.Image
    import PIL.ImageOps

    if limits:
        limits.check_pixels(*picture.size, where)
    if picture.mode.startswith(("I", "F")):
        raise RequestError(
            f"The image in {where} is grey with 16 or more bits to a pixel, which Pillow would clip to white. "
            "Convert it to 8 bits.",
            where,
        )
    with _refusing_damage(where):
        picture = PIL.ImageOps.exif_transpose(picture)
        if picture.has_transparency_data:
            white = PIL.Image.new("RGBA", picture.size, "white")
            picture = PIL.Image.alpha_composite(white, picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")


@contextmanager
def _refusing_damage(where: str) -> Iterator[None]:
    from PIL import UnidentifiedImageError

    try:
        yield
    except (TruerollError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise OSError, SyntaxError, struct.error and others.
        reason = "its header is damaged" if isinstance(error, UnidentifiedImageError) else str(error)[:200]
        raise RequestError(
            f"The image in {where} cannot be decoded: {reason.rstrip('.')}. Send a whole, valid file.", where
        ) from None
