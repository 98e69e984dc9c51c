"""A record's images against a model's processor: finding them among the ids, and checking their pixels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trueroll.core import DataError, Image, Prompt, RequestError
from trueroll.core.items import Json
from trueroll.rollouts.images import held_image, placed_parts
from trueroll.rollouts.reading import Rollout
from trueroll.vision import ImageProcessor


def located(rollout: Rollout, processor: ImageProcessor | None) -> Rollout:
    """Gives spans to the turns of another server's row, if its ids are those that the processor gives."""
    if processor is None or not rollout.has_unplaced_images:
        return rollout
    turns, images = [], list[Image]()
    for turn in rollout.turns:
        try:
            images += _held_images(turn.context)
            spans = turn.images or processor.locate(turn.prompt_token_ids, images).images
        except (DataError, RequestError) as error:
            raise DataError(
                f"In {rollout.name}, {rollout.non_text}, and the images cannot be located among its "
                f"token ids: {_reason(error)}. Give the model that sampled it, or remove that row."
            ) from None
        turns.append(replace(turn, images=spans))
    return replace(rollout, turns=turns)


def _held_images(items: Sequence[Json]) -> list[Image]:
    images = []
    for _, part in placed_parts(items):
        if (image := held_image(part)) is None:
            raise DataError("an image is not a whole data URL, and nothing is fetched for a row")
        images.append(image)
    return images


def _reason(error: Exception) -> str:
    """An error's first sentence, as a clause. Its advice is for a client, not for the reader of a file."""
    sentence = str(error).partition(". ")[0].rstrip(".")
    return sentence[0].lower() + sentence[1:]


class ImageFault(NamedTuple):
    kind: (
        str  # "pixels" if the processor resizes an image otherwise, and "image" if it cannot be used at all.
    )
    detail: str  # A clause.


def image_fault(prompt: Prompt, processor: ImageProcessor, *, pixels: bool = True) -> ImageFault | None:
    """Why this processor would not show a model what the record says that it saw."""
    for span in prompt.images:
        name = f"the image at prompt positions {span.start} to {span.end}"
        try:
            expansion = processor.expansion(span.image)
            is_checked = pixels and span.pixels_digest is not None
            digest = processor.pixels(span.image).digest if is_checked else span.pixels_digest
        except RequestError as error:
            return ImageFault("image", f"{name} cannot be used: {_reason(error)}")
        if len(expansion) != span.end - span.start:
            sizes = f"{span.end - span.start} ids, and this model's processor gives it {len(expansion)}"
            return ImageFault("pixels", f"{name} has {sizes}")
        if tuple(prompt.token_ids[span.start : span.end]) != expansion:
            return ImageFault("pixels", f"{name} has other ids than this model's processor gives it")
        if digest != span.pixels_digest:
            digests = f"their digest is {digest!s:.12}, and the model saw {span.pixels_digest!r:.13}'"
            return ImageFault("pixels", f"{name} is resized to other pixels here: {digests}")
    try:
        processor.collapse(prompt)
    except RequestError:
        return ImageFault("image", "the ids hold an image's placeholder that belongs to no recorded image")
    return None
