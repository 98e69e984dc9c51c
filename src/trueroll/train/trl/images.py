"""TRL's ids and pictures as the engine's prompts.

Only ids come from TRL's processor. Its pixels may be torchvision's, so the engine and the policy each resize
the picture themselves, with the settings in the model's checkpoint.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from transformers.image_utils import is_pil_image, load_image

from trueroll.core import Image, Prompt, RequestError
from trueroll.core.params import refusal
from trueroll.train.image_inputs import found_processor
from trueroll.vision import ImageProcessor
from trueroll.vision.cache import BoundedCache
from trueroll.vision.decoding import as_png, upright_rgb

_KEPT_BYTES = 2**27
_WHERE = "a prompt"


class ImagePrompts:
    def __init__(self, model: Any) -> None:
        self._model = model
        # By their pixels. TRL has a copy of a picture for each sample, and gives it again at each turn.
        self._files: BoundedCache[Image] = BoundedCache(_KEPT_BYTES, lambda image: len(image.data))

    def expanded(self, ids: Sequence[int], pictures: Sequence[Any] | None) -> list[int]:
        """A processor has expanded the placeholders already, and a tokenizer has not."""
        return list(self._prompt(ids, pictures, may_expand=True).token_ids if pictures else ids)

    def located(self, ids: Sequence[int], pictures: Sequence[Any] | None) -> Prompt | Sequence[int]:
        """The ids stay as they are, since TRL's own rows hold them."""
        return self._prompt(ids, pictures, may_expand=False) if pictures else ids

    @cached_property
    def _processor(self) -> ImageProcessor:
        return found_processor(self._model, None)

    def _prompt(self, ids: Sequence[int], pictures: Sequence[Any], *, may_expand: bool) -> Prompt:
        processor, images = self._processor, [self._file(picture) for picture in pictures]
        for image in images:
            processor.grid(image)  # A shape that the model cannot take has an error of its own.
        try:
            return processor.place(ids, images) if may_expand else processor.locate(ids, images)
        except RequestError as error:
            raise RequestError(
                "The processing_class gives a prompt's images other ids than the image settings of "
                f"{self._model.name_or_path!r} do. To change those settings, save the model and the "
                f"processor in one folder, and load both from there. {error}",
                "processing_class",
            ) from None

    def _file(self, picture: Any) -> Image:
        if isinstance(picture, str):  # A path or a URL, which TRL's processor reads in the same way.
            picture = load_image(picture)
        if not is_pil_image(picture):
            raise refusal("image", type(picture).__name__, "a PIL image, a path or a URL")
        pixels = upright_rgb(picture, _WHERE, None)
        key = pixels.size, hashlib.sha256(pixels.tobytes()).digest()
        return self._files.get(key, lambda: as_png(pixels, _WHERE, None))
