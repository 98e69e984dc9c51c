"""A batch's images as the arguments of a transformers model."""

import math
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueroll.chat.local import local_tokenizer
from trueroll.core import ImageSpan, Prompt, RequestError
from trueroll.core.params import refusal
from trueroll.host.model_files import ModelFiles
from trueroll.models.views import rotary_positions
from trueroll.vision import ImageProcessor

ProcessorSource = ImageProcessor | str | PathLike[str]


def given_processor(source: ProcessorSource | None) -> ImageProcessor | None:
    if source is None or isinstance(source, ImageProcessor):
        return source
    if not isinstance(source, str | PathLike) or not (processor := _processor_of(fspath(source))):
        raise refusal("image_processor", source, "the name or the folder of a model that takes images")
    return processor


def found_processor(model: Any, sampler_name: str | None) -> ImageProcessor:
    """That of the transformers model, or else of the model that the rows name, if it is on this machine."""
    name = getattr(getattr(model, "module", model), "name_or_path", None)
    processor = _processor_of(name) if name else None
    if processor is None and (tokenizer := local_tokenizer(sampler_name)):
        processor = tokenizer.image_processor
    if processor is None:
        raise RequestError(
            "The batch has images, and nothing says how to resize them. Pass a model that was loaded with "
            "its preprocessor_config.json beside it, or make the batch with image_processor=MODEL."
        )
    return processor


@lru_cache(maxsize=4)
def _processor_of(model: str) -> ImageProcessor | None:
    files = ModelFiles(model).of_base()
    has_settings = files.find("preprocessor_config.json") or files.find("processor_config.json")
    return ImageProcessor.load(files) if has_settings else None


def image_inputs(
    processor: ImageProcessor,
    images: Sequence[Sequence[ImageSpan]],
    input_ids: Tensor,
    position_ids: Tensor,
    starts: Sequence[int],
) -> dict[str, Tensor]:
    """`images` are each sequence's, and `starts` are the sequences' places in the flattened batch."""
    width = input_ids.shape[1]
    rows: list[list[ImageSpan]] = [[] for _ in input_ids]
    for spans, start in zip(images, starts, strict=True):
        row, column = divmod(start, width)
        rows[row] += [span._replace(start=column + span.start, end=column + span.end) for span in spans]
    prompts = [Prompt(ids, tuple(spans)) for ids, spans in zip(input_ids.tolist(), rows, strict=True)]
    arrays = processor.model_inputs(prompts)
    if "image_grid_thw" in arrays:
        indices = position_ids.flatten().cpu().numpy()
        rotary = np.tile(indices, (3, 1))
        for spans, start, end in zip(images, starts, [*starts[1:], len(indices)], strict=True):
            grids = [_token_grid(span, processor) for span in spans]
            rotary[:, start:end] = rotary_positions(end - start, grids).T
        # transformers tells packed sequences apart by the first of these four, and rotates by the others.
        arrays["position_ids"] = np.vstack([indices, rotary]).reshape(4, -1, width)
    return {name: torch.from_numpy(array).to(input_ids.device) for name, array in arrays.items()}


def _token_grid(span: ImageSpan, processor: ImageProcessor) -> tuple[int, int, int]:
    """The image's first token, and its rows and columns of tokens. Each token is a square of patches."""
    rows, columns = processor.grid(span.image)
    side = math.isqrt(rows * columns // (span.end - span.start))
    return span.start, rows // side, columns // side
