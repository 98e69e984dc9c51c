"""From an image file's bytes to RGB pixels, as transformers and vLLM read them.

The picture is turned as its EXIF orientation says, and laid on white where it is transparent. Grey, palette
and CMYK pictures become RGB. An animation gives its first frame.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trueroll.core import Image, RequestError, TruerollError
from trueroll.core.errors import needs_extra
from trueroll.core.parts import file_format
from trueroll.vision.cache import BoundedCache
from trueroll.vision.limits import WIDEST_LIMITS, ImageLimits

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

_EXIF_ORIENTATION = 274
_SIZES: BoundedCache[tuple[int, int]] = BoundedCache(2**16)
# None stands for a file that needs no change, and costs about as much as its key.
_FLATTENED: BoundedCache[Image | None] = BoundedCache(
    2**27, lambda image: len(image.data) if image else 2**11
)


def media_type(image: Image, where: str = "the prompt") -> str:
    """Such as image/png."""
    if name := file_format(image):
        return f"image/{name}"
    raise RequestError(
        f"The image in {where} is not a PNG, JPEG, WebP or GIF file. Convert it to PNG.", where
    )


def decode(image: Image, where: str = "the prompt", limits: ImageLimits | None = None) -> "Picture":
    """The upright RGB picture. The limit on pixels is checked against the header, before any are decoded."""
    return upright_rgb(_open(image, where), where, limits)


def size_of(image: Image, where: str = "the prompt", limits: ImageLimits | None = None) -> tuple[int, int]:
    """The upright width and height. The first call decodes the whole file, which finds any damage."""
    return _SIZES.get(image.digest, lambda: decode(image, where, limits).size)


def flattened(image: Image) -> Image:
    """A file in which any server sees the pixels that `decode` gives. Most files are that already.

    SGLang lays a transparent picture on dark or light grey, and older servers ignore the EXIF orientation.
    """
    return _FLATTENED.get(image.digest, lambda: _flatten(image)) or image


def _flatten(image: Image) -> Image | None:
    picture, where = _open(image, "the prompt"), "the prompt"
    with _refusing_damage(where):
        is_opaque = picture.mode in ("RGB", "L") and not picture.has_transparency_data
        if picture.mode == "RGBA":  # Screenshots often have an alpha channel that they do not use.
            is_opaque = picture.getchannel("A").getextrema() == (255, 255)
        is_upright = picture.getexif().get(_EXIF_ORIENTATION, 1) == 1
        is_still = not getattr(picture, "is_animated", False)
    return None if is_opaque and is_upright and is_still else as_png(picture, where, None)


def as_png(picture: "Picture", where: str, limits: ImageLimits | None) -> Image:
    """The upright RGB pixels, and none of the picture's metadata."""
    pixels, file = upright_rgb(picture, where, limits), io.BytesIO()
    pixels.info = {}
    pixels.save(file, "PNG")
    return Image(file.getvalue())


def _open(image: Image, where: str) -> "Picture":
    """This reads only the header."""
    name = media_type(image, where).removeprefix("image/").upper()
    with needs_extra("An image", "vision"):
        import PIL.Image

    with _refusing_damage(where):
        return PIL.Image.open(io.BytesIO(image.data), formats=[name])


def upright_rgb(picture: "Picture", where: str, limits: ImageLimits | None) -> "Picture":
    import PIL.Image
    import PIL.ImageOps

    (limits or WIDEST_LIMITS).check_pixels(*picture.size, where)
    if picture.mode.startswith(("I", "F")):
        raise RequestError(
            f"The image in {where} is grey with 16 or more bits to a pixel, which Pillow would clip to "
            "white. Convert it to 8 bits.",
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
