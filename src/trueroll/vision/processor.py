"""A model's images: the ids that stand for each, and the pixels that its tower reads.

Short ids hold one placeholder for each image, as a chat template writes them. Expanded ids are what the model
reads. With a placeholder P, and an image that expands to `< P P >`:

    short      a P b
    expanded   a < P P > b      with the span [1, 5)
"""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from trueroll.core import Image, ImageSpan, Prompt, RequestError
from trueroll.core.token_ids import TokenIds
from trueroll.host.model_files import ModelFiles
from trueroll.vision.cache import BoundedCache
from trueroll.vision.decoding import decode, size_of
from trueroll.vision.families import FAMILIES, Arrays, Family
from trueroll.vision.pixels import Pixels

# A server's tokenizer and its engine each have a processor, so the caches belong to the process.
_PIXELS: BoundedCache[Pixels] = BoundedCache(256 * 2**20, lambda pixels: pixels.resized.nbytes)
_IMPORTING = threading.Lock()  # transformers' lazy modules fail if two threads import them at once.


def takes_no_images(model: str, where: str | None = None) -> RequestError:
    """The refusal for a model that has no `ImageProcessor`."""
    return RequestError(
        f"The model {model!r} takes no images here. trueroll reads images for SmolVLM, Idefics3, Qwen2-VL, "
        "Qwen2.5-VL, Qwen3-VL and Qwen3.5. Send only text, or serve one of those.",
        where,
    )


class ImageProcessor:
    """Thread-safe. Whatever takes an image may decode it, so an event loop calls it in a thread."""

    def __init__(self, files: ModelFiles, family: type[Family], placeholder_ids: tuple[int, ...]) -> None:
        self._files, self._family_type = files, family
        self.placeholder_id = placeholder_ids[0]
        self.placeholder_ids = placeholder_ids  # With that of a video. None of them may be sampled.

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle leaves out `_family`, which holds a module. The copy reads the model's files again."""
        return type(self), (self._files, self._family_type, self.placeholder_ids)

    @classmethod
    def load(cls, files: ModelFiles) -> Self | None:
        """None unless the model is of a known family and has a tower. This reads config.json and no more."""
        base = files.of_base()
        config = base.read_json("config.json")
        family = FAMILIES.get(str(config.get("model_type")))
        image_id, video_id = config.get("image_token_id"), config.get("video_token_id")
        if family is None or not isinstance(config.get("vision_config"), dict) or type(image_id) is not int:
            return None
        return cls(base, family, (image_id, video_id) if type(video_id) is int else (image_id,))

    def expansion(self, image: Image) -> tuple[int, ...]:
        """The ids that take the place of this image's placeholder."""
        return self._family.expansion(self.grid(image))

    def grid(self, image: Image) -> tuple[int, int]:
        """The `grid` of this image's `Pixels`, without resizing it."""
        family, (width, height) = self._family, size_of(image)
        try:
            return family.grid(width, height)
        except ValueError as error:
            raise RequestError(
                f"The model cannot take an image of {width} x {height} pixels: {error}. Crop or pad it.",
                "images",
            ) from None

    def pixels(self, image: Image) -> Pixels:
        self.grid(image)  # This refuses a shape that the model cannot take.
        return _PIXELS.get((self._family.key, image.digest), lambda: self._family.pixels(decode(image)))

    def expand(self, short_ids: Sequence[int], images: Sequence[Image], offset: int = 0) -> Prompt:
        """`offset` is added to the spans, for ids that will follow that many others."""
        places = self._places(short_ids)
        if len(places) != len(images):
            raise self._miscounted(len(places), len(images), "one for each image")
        ids: list[int] = []
        spans, copied = [], 0
        for place, image in zip(places, images, strict=True):
            ids += short_ids[copied:place]
            start = offset + len(ids)
            ids += self.expansion(image)
            spans.append(ImageSpan(image, start, offset + len(ids)))
            copied = place + 1
        return Prompt((*ids, *short_ids[copied:]), tuple(spans))

    def locate(self, expanded_ids: Sequence[int], images: Sequence[Image]) -> Prompt:
        """Find each image's span. Every placeholder must be part of exactly its image's expansion."""
        places = self._places(expanded_ids)
        expansions = [self.expansion(image) for image in images]
        counts = [expansion.count(self.placeholder_id) for expansion in expansions]
        if len(places) != sum(counts):
            raise self._miscounted(len(places), len(images), f"the {sum(counts)} that they expand to")
        spans, used, end = [], 0, 0
        for number, (image, expansion, count) in enumerate(zip(images, expansions, counts, strict=True)):
            start = places[used] - expansion.index(self.placeholder_id)
            if start < end or tuple(expanded_ids[start : start + len(expansion)]) != expansion:
                raise RequestError(
                    f"The ids around position {places[used]} are not those that this model's processor gives "
                    f"image {number}. Send one placeholder for each image, and the images in order.",
                    "images",
                )
            used, end = used + count, start + len(expansion)
            spans.append(ImageSpan(image, start, end))
        return Prompt(expanded_ids, tuple(spans))

    def place(self, ids: Sequence[int], images: Sequence[Image]) -> Prompt:
        """Take a client's ids, short or expanded, and expand them only if they are short."""
        if len(self._places(ids)) != len(images):
            return self.locate(ids, images)
        try:
            return self.locate(ids, images)  # An expansion may itself hold a single placeholder.
        except RequestError:
            return self.expand(ids, images)

    def collapse(self, prompt: Prompt) -> list[int]:
        """The short ids. A placeholder outside the spans is refused, since it would be expanded too."""
        ids: list[int] = []
        copied = 0
        for span in prompt.images:
            ids += (*prompt.token_ids[copied : span.start], self.placeholder_id)
            copied = span.end
        ids += prompt.token_ids[copied:]
        if (count := ids.count(self.placeholder_id)) != len(prompt.images):
            raise self._miscounted(count, len(prompt.images), "one for each image")
        return ids

    def model_inputs(self, prompts: Sequence[Prompt]) -> Arrays:
        """What transformers' model takes besides `input_ids` and `attention_mask`. Empty with no images.

        Each prompt is one row of the batch. Short rows count as padded on the right.
        """
        if not any(prompt.images for prompt in prompts):
            return {}
        pixels = [[self.pixels(span.image) for span in prompt.images] for prompt in prompts]
        return self._family.model_inputs(prompts, pixels)

    @cached_property
    def _family(self) -> Family:
        with _IMPORTING:
            return self._family_type(self._files, self.placeholder_id)

    def _places(self, ids: Sequence[int]) -> list[int]:
        array = ids.array if isinstance(ids, TokenIds) else np.asarray(ids)
        return np.flatnonzero(array == self.placeholder_id).tolist()

    def _miscounted(self, placeholders: int, images: int, expected: str) -> RequestError:
        return RequestError(
            f"The prompt has {images} image(s) and {placeholders} image placeholder(s) (id "
            f"{self.placeholder_id}), instead of {expected}. Give each image one placeholder, and write that "
            "id nowhere else.",
            "images",
        )
