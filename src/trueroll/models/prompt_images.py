"""A prompt's images, resized, with the tokens that take their features: for the engine and the trainer."""

from bisect import bisect_right
from dataclasses import dataclass, replace

import numpy as np

from trueroll.core import ModelError, Prompt, RequestError
from trueroll.models.specs import TowerSpec
from trueroll.models.views import Ints, View, token_positions, views_of
from trueroll.vision import ImageProcessor, Pixels


@dataclass(frozen=True, eq=False)
class PlacedView:
    """Its patches are made only if the tower has to run, as they are four times the size of its pixels."""

    pixels: Pixels
    number: int  # Among its image's views.
    tokens: Ints  # Where its placeholders are in the prompt: one for each row of its features.

    @property
    def key(self) -> tuple[str, int]:
        """Under one tower, equal keys mean equal features."""
        return self.pixels.digest, self.number

    def view(self, spec: TowerSpec) -> View:
        pixels = self.pixels
        if spec.kind == "siglip":
            pixels = replace(pixels, resized=pixels.resized[self.number : self.number + 1])
        return views_of(spec, pixels.pixel_values, (1, *pixels.grid))[0]


class PromptImages:
    """Making one decodes and resizes each image, and checks each span against the processor."""

    def __init__(self, spec: TowerSpec, processor: ImageProcessor, prompt: Prompt) -> None:
        _check_spans(processor, prompt)
        pixels = [processor.pixels(span.image) for span in prompt.images]
        self.spans = tuple(
            span._replace(pixels_digest=own.digest) for span, own in zip(prompt.images, pixels, strict=True)
        )
        ids = np.asarray(prompt.token_ids)
        self.views: list[PlacedView] = []  # In the prompt's order.
        for span, own in zip(self.spans, pixels, strict=True):
            placeholders = span.start + np.flatnonzero(ids[span.start : span.end] == spec.placeholder_id)
            self.views += _placed(spec, own, placeholders.astype(np.int32))
        self._view_ends = [int(view.tokens[-1]) + 1 for view in self.views]

        # How far M-RoPE's position lags behind the index, for the text after the last image.
        self.position_lag = 0
        self._positions: Ints | None = None
        if spec.decoder_rope_axes:
            grids = [(span.start, *own.grid) for span, own in zip(self.spans, pixels, strict=True)]
            self._positions = token_positions(spec, self.end + 1, grids)
            self.position_lag = self.end - int(self._positions[-1, 0])

    @property
    def end(self) -> int:
        """From this index on, all is text."""
        return self.spans[-1].end

    def views_within(self, start: int, end: int) -> list[PlacedView]:
        """Those with a placeholder among the tokens [start, end)."""
        later = self.views[bisect_right(self._view_ends, start) :]
        return [view for view in later if view.tokens[0] < end]

    def positions(self, start: int, end: int) -> Ints:
        """`Batch.positions` for the tokens [start, end), which may go on past the prompt."""
        positions = np.repeat(np.arange(start, end, dtype=np.int32)[:, None] - self.position_lag, 3, axis=1)
        if self._positions is not None:
            among_images = self._positions[start:end]
            positions[: len(among_images)] = among_images
        return positions


def _check_spans(processor: ImageProcessor, prompt: Prompt) -> None:
    located = processor.locate(prompt.token_ids, [span.image for span in prompt.images])
    for number, (given, found) in enumerate(zip(prompt.images, located.images, strict=True)):
        if (given.start, given.end) != (found.start, found.end):
            raise RequestError(
                f"Image {number} has the span [{given.start}, {given.end}), but its ids are at "
                f"[{found.start}, {found.end}). Make the prompt with this model's tokenizer.",
                "images",
            )


def _placed(spec: TowerSpec, pixels: Pixels, placeholders: Ints) -> list[PlacedView]:
    if spec.kind == "siglip":
        views, patches = len(pixels.resized), spec.table_side**2
    else:
        views, patches = 1, len(pixels.resized)
    if len(placeholders) * spec.merge**2 != views * patches:
        raise ModelError(
            f"The image processor gives an image {len(placeholders)} placeholders, but the vision tower "
            f"gives it {views * patches // spec.merge**2} features. preprocessor_config.json and config.json "
            "must come from the same model."
        )
    return [PlacedView(pixels, number, tokens) for number, tokens in enumerate(np.split(placeholders, views))]
