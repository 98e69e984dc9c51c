"""What differs between models: how an image is cut up, and which ids stand for it.

transformers' Pillow back end does the resizing. Its torchvision back end gives other pixels, which also vary
with the CPU. An image's grid follows from its size, so ids are found without resizing anything.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import tokenizers
from numpy.typing import NDArray

from trueroll.core import ModelError, Prompt
from trueroll.core.errors import needs_extra
from trueroll.host.model_files import ModelFiles, read_text
from trueroll.vision.pixels import Pixels

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

Grid = tuple[int, int]
Arrays = dict[str, NDArray[Any]]


class Family(ABC):
    """Making one imports transformers, so it waits for the first image."""

    module_name: ClassVar[str]
    class_name: ClassVar[str]

    def __init__(self, files: ModelFiles, placeholder_id: int) -> None:
        with needs_extra("An image", "vision"):
            import PIL.Image  # noqa: F401

        nested = files.read_json("processor_config.json").get("image_processor")
        settings = nested or files.read_json("preprocessor_config.json", required=True)
        self.key = json.dumps([self.class_name, settings], sort_keys=True)  # Equal keys give equal pixels.
        self._placeholder_id = placeholder_id
        self._module = import_module(f"transformers.models.{self.module_name}")
        try:
            self._processor = getattr(self._module, self.class_name).from_dict(settings)
            self._levels = self._normalised_levels()
            with suppress(ValueError):  # A missing size fails here, and not as some image's fault.
                self.grid(64, 64)
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(
                f"Cannot read the image settings of {files.name!r}: {error}. Repair its "
                "preprocessor_config.json."
            ) from None

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid:
        """Raises ValueError for a shape that the model cannot take."""

    @abstractmethod
    def expansion(self, grid: Grid) -> tuple[int, ...]: ...

    @abstractmethod
    def model_inputs(self, prompts: Sequence[Prompt], pixels: Sequence[Sequence[Pixels]]) -> Arrays: ...

    @abstractmethod
    def _resize(self, picture: "Picture") -> tuple[NDArray[Any], Grid]: ...

    def pixels(self, picture: "Picture") -> Pixels:
        resized, grid = self._resize(picture)
        if grid != self.grid(*picture.size):
            raise ModelError(
                f"This release of transformers cuts an image of {picture.size} into a grid of {grid}, where "
                f"trueroll expects {self.grid(*picture.size)}. Install another release, and report this."
            )
        resized = np.ascontiguousarray(resized, np.uint8)
        resized.flags.writeable = False  # The cache hands one array to every caller.
        return Pixels(resized, grid, self._levels)

    def _normalised_levels(self) -> NDArray[np.float32]:
        """Rescaling and normalising treat each byte alone, so a table of transformers' results is exact."""
        processor = self._processor
        levels = np.tile(np.arange(256, dtype=np.uint8), (3, 1, 1))
        if processor.do_rescale:
            levels = processor.rescale(levels, processor.rescale_factor)
        if processor.do_normalize:
            levels = processor.normalize(levels, processor.image_mean, processor.image_std)
        return levels[:, 0].astype(np.float32)


class Tiles(Family):
    """SmolVLM and Idefics3 see square tiles, row by row, and then the whole picture as one more tile."""

    module_name = "idefics3.image_processing_pil_idefics3"
    class_name = "Idefics3ImageProcessorPil"

    def __init__(self, files: ModelFiles, placeholder_id: int) -> None:
        super().__init__(files, placeholder_id)
        config = files.of_base().read_json("config.json")
        tower = config["vision_config"]
        patches_per_side = self._processor.max_image_size["longest_edge"] // tower.get("patch_size", 32)
        self._ids_per_tile = (patches_per_side // config.get("scale_factor", 2)) ** 2
        self._tokenizer = tokenizers.Tokenizer.from_str(read_text(files.require("tokenizer.json")))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def grid(self, width: int, height: int) -> Grid:
        processor, size = self._processor, self._processor.size
        if not processor.do_image_splitting:
            return 0, 0
        if processor.do_resize and size.longest_edge:
            shape_only = np.broadcast_to(0, (height, width))
            height, width = self._module.get_resize_output_image_size(shape_only, size.longest_edge)
        elif processor.do_resize:
            height, width = size.height, size.width
        # The longer side grows to whole tiles. The shorter follows it, and then grows to whole tiles too.
        side, aspect = processor.max_image_size["longest_edge"], width / height
        if width >= height:
            columns = math.ceil(width / side)
            rows = math.ceil(int(columns * side / aspect) / side)
        else:
            rows = math.ceil(height / side)
            columns = math.ceil(int(rows * side * aspect) / side)
        if not rows or not columns:
            raise ValueError("it is too narrow")
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def expansion(self, grid: Grid) -> tuple[int, ...]:
        rows, columns = grid
        edge = "<fake_token_around_image>"
        tile = [self._placeholder_id] * self._ids_per_tile
        ids: list[int] = []
        line_break = ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                ids += self._encode(f"{line_break}{edge}<row_{row}_col_{column}>") + tile
                line_break = "\n" if column == columns else ""
        return (*ids, *self._encode(f"{line_break * 2}{edge}<global-img>"), *tile, *self._encode(edge))

    def model_inputs(self, prompts: Sequence[Prompt], pixels: Sequence[Sequence[Pixels]]) -> Arrays:
        """Each prompt's tiles are padded with tiles of zeros, which the model leaves out."""
        counts = [sum(len(image.resized) for image in row) for row in pixels]
        side = self._processor.max_image_size["longest_edge"]
        values = np.zeros((len(pixels), max(counts), 3, side, side), np.float32)
        mask = np.zeros((len(pixels), max(counts), side, side), np.int64)
        for index, (row, count) in enumerate(zip(pixels, counts, strict=True)):
            if row:
                values[index, :count] = np.concatenate([image.pixel_values for image in row])
                mask[index, :count] = 1
        return {"pixel_values": values, "pixel_attention_mask": mask}

    def _resize(self, picture: "Picture") -> tuple[NDArray[Any], Grid]:
        output = self._processor(
            [[picture]], do_rescale=False, do_normalize=False, do_pad=False, return_row_col_info=True
        )
        return np.stack(output["pixel_values"][0]), (output["rows"][0][0], output["cols"][0][0])

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids


class Patches(Family):
    """The Qwen models see the whole picture as patches, and a square of merged patches is one id."""

    module_name = "qwen2_vl.image_processing_pil_qwen2_vl"
    class_name = "Qwen2VLImageProcessorPil"

    def grid(self, width: int, height: int) -> Grid:
        processor, size = self._processor, self._processor.size
        merged_side = processor.patch_size * processor.merge_size
        if processor.do_resize:
            height, width = self._module.smart_resize(
                height, width, merged_side, size.shortest_edge, size.longest_edge
            )
        if height % merged_side or width % merged_side:
            raise ValueError(f"the model resizes nothing, so each side must be a multiple of {merged_side}")
        return height // processor.patch_size, width // processor.patch_size

    def expansion(self, grid: Grid) -> tuple[int, ...]:
        return (self._placeholder_id,) * (math.prod(grid) // self._processor.merge_size**2)

    def model_inputs(self, prompts: Sequence[Prompt], pixels: Sequence[Sequence[Pixels]]) -> Arrays:
        token_types = np.zeros((len(prompts), max(len(prompt.token_ids) for prompt in prompts)), np.int64)
        for row, prompt in zip(token_types, prompts, strict=True):
            for span in prompt.images:
                row[span.start : span.end] = 1
        images = [image for row in pixels for image in row]
        return {
            "pixel_values": np.concatenate([image.pixel_values for image in images]),
            "image_grid_thw": np.array([(1, *image.grid) for image in images], np.int64),
            "mm_token_type_ids": token_types,
        }

    def _resize(self, picture: "Picture") -> tuple[NDArray[Any], Grid]:
        output = self._processor([picture], do_rescale=False, do_normalize=False)
        _, rows, columns = output["image_grid_thw"][0].tolist()
        return output["pixel_values"], (rows, columns)


# By the model_type of config.json.
FAMILIES: dict[str, type[Family]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), Tiles),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Patches
    ),
}
