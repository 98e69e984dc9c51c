"""The views that each sequence shows to the tower: from recorded images, or from `pixel_values`."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueroll.core import ImageSpan, Prompt, RequestError
from trueroll.models import TowerSpec
from trueroll.models.prompt_images import PromptImages
from trueroll.models.views import View, views_of
from trueroll.train.targets import holds_integers, misshapen
from trueroll.vision import ImageProcessor


class ShownView(NamedTuple):
    key: Hashable  # Equal keys mean equal patches, in the same grid.
    tokens: NDArray[np.integer[Any]]  # Where its placeholders are in its sequence.
    grid: tuple[int, int]  # Its rows and columns of patches. Only M-RoPE reads it.
    load: Callable[[], View]


def recorded_views(
    spec: TowerSpec, processor: ImageProcessor, ids: NDArray[np.int64], spans: tuple[ImageSpan, ...]
) -> list[ShownView]:
    """Those of one sequence."""
    if not spans:
        return []
    return [
        ShownView(placed.key, placed.tokens, placed.pixels.grid, partial(placed.view, spec))
        for placed in PromptImages(spec, processor, Prompt(ids.tolist(), spans)).views
    ]


class PixelInputs(NamedTuple):
    """What transformers' processors give beside the ids."""

    pixel_values: Tensor | None
    image_grid_thw: Tensor | None
    pixel_attention_mask: Tensor | None

    def shown_in(self, spec: TowerSpec, sequences: Sequence[NDArray[np.int64]]) -> list[list[ShownView]]:
        """As in transformers, the views fill the sequences' placeholders in order."""
        views = self._images(spec) if spec.kind == "qwen" else self._tiles(spec)
        counts = [len(view.patches) // spec.merge**2 for view in views]
        places = [np.flatnonzero(ids == spec.placeholder_id) for ids in sequences]
        if (placeholders := sum(map(len, places))) != sum(counts):
            raise RequestError(
                f"pixel_values give {sum(counts)} features, and input_ids hold {placeholders} placeholders "
                f"(id {spec.placeholder_id}). Give the expanded ids, and each sequence's images in order.",
                "pixel_values",
            )
        shown: list[list[ShownView]] = [[] for _ in sequences]
        owners = np.repeat(np.arange(len(sequences)), [len(own) for own in places])
        all_places, first = np.concatenate(places), 0
        for number, (view, count) in enumerate(zip(views, counts, strict=True)):
            tokens, owner = all_places[first : first + count], owners[first]
            if owners[first + count - 1] != owner or tokens[-1] - tokens[0] != count - 1:
                raise RequestError(
                    f"Image or tile {number} of pixel_values needs {count} placeholders in a row, and "
                    f"sequence {owner} has fewer from its token {tokens[0]} on. Give the images in order.",
                    "pixel_values",
                )
            shown[owner].append(_shown(view, tokens))
            first += count
        return shown

    def _images(self, spec: TowerSpec) -> list[View]:
        values, grids = self._values(2, "[patches, values]"), self.image_grid_thw
        if grids is None or not holds_integers(grids) or grids.shape[1:] != (3,):
            raise misshapen("image_grid_thw", grids, "integers of shape [images, 3]")
        sizes = grids.prod(1).tolist()
        if (grids[:, 0] != 1).any() or (grids < 1).any() or sum(sizes) != len(values):
            raise RequestError(
                f"image_grid_thw does not describe the {len(values)} patches of pixel_values as still "
                "images. Give (1, rows, columns) for each image.",
                "image_grid_thw",
            )
        images = zip(values.split(sizes), grids.tolist(), strict=True)
        return [view for patches, grid in images for view in views_of(spec, patches.numpy(), grid)]

    def _tiles(self, spec: TowerSpec) -> list[View]:
        values = self._values(5, "[rows, tiles, 3, height, width]")
        is_real = values.flatten(2).any(2)  # As in transformers, a tile of zeros is padding.
        if (mask := self.pixel_attention_mask) is not None:
            if not isinstance(mask, Tensor) or mask.shape[:2] != values.shape[:2]:
                raise misshapen("pixel_attention_mask", mask, "[rows, tiles, height, width]")
            if not mask.cpu()[is_real].all():
                raise RequestError(
                    "pixel_attention_mask hides a part of a tile, which the engine never does. Use the "
                    "processor's settings from the checkpoint.",
                    "pixel_attention_mask",
                )
        return views_of(spec, values[is_real].numpy()) if is_real.any() else []

    def _values(self, axes: int, layout: str) -> Tensor:
        values = self.pixel_values
        if not isinstance(values, Tensor) or values.dtype != torch.float32 or values.ndim != axes:
            raise misshapen("pixel_values", values, f"{layout} in float32, as the processor does")
        return values.detach().cpu()


def _shown(view: View, tokens: NDArray[np.int64]) -> ShownView:
    grid = view.rows, view.columns
    return ShownView((hashlib.sha256(view.patches.data).digest(), grid), tokens, grid, lambda: view)
