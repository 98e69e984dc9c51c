"""An image as a client sent it, and its place among a prompt's ids.

A chat template writes one placeholder for each image. The model's processor expands that into all the ids
that stand for the image. Inside trueroll, ids are always the expanded ones, which the model reads.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

_TOWER_TENSOR = re.compile(r"(^|\.)(visual|vision_model|vision_tower|connector|multi_modal_projector)\.")


def is_tower_tensor(name: str) -> bool:
    """Whether only images go through the tensor of this name, in a checkpoint or a trainer's model."""
    return _TOWER_TENSOR.search(name) is not None


@dataclass(frozen=True)
class Image:
    """The bytes of an image file. They are never encoded again, so every reader decodes the same pixels."""

    data: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the bytes, in hex."""
        return hashlib.sha256(self.data).hexdigest()


class ImageSpan(NamedTuple):
    """Ids [start, end) are the expansion of this image's placeholder, with any markers between its tiles."""

    image: Image
    start: int
    end: int
    # Of the resized pixels that the model saw. None if an upstream resized them.
    pixels_digest: str | None = None


class Prompt(NamedTuple):
    """All that a model reads. The spans are in order, and do not overlap."""

    token_ids: Sequence[int]
    images: tuple[ImageSpan, ...] = ()
