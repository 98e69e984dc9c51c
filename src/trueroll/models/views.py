"""What the host prepares for a vision tower and for the decoder after it: patches, and where each thing lies.

Patches always go token by token: the merge x merge patches of the first token, row by row, then those of the
second. That is Qwen's order already. SmolVLM's pixel shuffle is then a reshape too.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.core import ModelError
from trueroll.models.specs import TowerSpec

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


class View(NamedTuple):
    """The patches that attend to each other: one tile, or one whole image."""

    patches: Floats  # [rows * columns, the values of a patch]
    rows: int
    columns: int


class Tap(NamedTuple):
    """For each patch, one row of the table of learned positions, and its weight."""

    ids: Ints
    weights: Floats


def views_of(spec: TowerSpec, pixel_values: Floats, grid: Sequence[int] = ()) -> list[View]:
    """The views of one image, from what transformers' processor gives for it.

    SmolVLM's `pixel_values` are [tiles, 3, height, width]. Qwen's are patches, of a `grid` that is
    (1, rows, columns).
    """
    if spec.kind == "qwen":
        _, rows, columns = map(int, grid)
        fits = pixel_values.shape == (rows * columns, np.prod(spec.patch_shape))
        if not fits or rows % spec.merge or columns % spec.merge:
            raise _unfit(pixel_values)
        return [View(np.ascontiguousarray(pixel_values, np.float32), rows, columns)]
    size, side = spec.patch_shape[-1], spec.table_side
    _, channels, height, width = pixel_values.shape
    if (channels, height // size, width // size) != (3, side, side):
        raise _unfit(pixel_values)
    along_a_side = (side // spec.merge, spec.merge, size)
    tiles = pixel_values[:, :, : side * size, : side * size].reshape(-1, 3, *along_a_side, *along_a_side)
    # The axes become: the tile, the token's row and column, the patch's, the channel, and the pixel's.
    patches = tiles.transpose(0, 2, 5, 3, 6, 1, 4, 7).reshape(len(tiles), side * side, -1)
    return [View(np.ascontiguousarray(tile, np.float32), side, side) for tile in patches]


def patch_positions(spec: TowerSpec, rows: int, columns: int) -> Ints:
    """[patches, 3]: a time of 0, and the row and the column of each patch."""
    squares = np.indices((1, rows, columns), np.int32).reshape(
        3, -1, spec.merge, columns // spec.merge, spec.merge
    )
    return np.ascontiguousarray(squares.transpose(1, 3, 2, 4, 0).reshape(-1, 3))


def table_taps(spec: TowerSpec, rows: int, columns: int) -> list[Tap]:
    """The table is stretched over the view, corner to corner, and read by bilinear interpolation."""
    _, patch_rows, patch_columns = patch_positions(spec, rows, columns).T
    return [
        Tap(row.ids * spec.table_side + column.ids, row.weights * column.weights)
        for row in _taps_along_an_axis(patch_rows, rows, spec.table_side)
        for column in _taps_along_an_axis(patch_columns, columns, spec.table_side)
    ]


def token_positions(spec: TowerSpec, length: int, images: Iterable[tuple[int, int, int]]) -> Ints:
    """`rotary_positions`, for images whose rows and columns are counted in patches."""
    merge = spec.merge
    return rotary_positions(
        length, ((first, rows // merge, columns // merge) for first, rows, columns in images)
    )


def rotary_positions(length: int, images: Iterable[tuple[int, int, int]]) -> Ints:
    """M-RoPE's time, row and column for each of a sequence's tokens: [length, 3].

    Each image is the index of its first placeholder, and its rows and columns of tokens. Text counts up on
    all three axes. An image keeps the time at which it starts, and counts its rows and columns from there.
    Text then goes on from the largest of those, plus one.
    """
    positions = np.repeat(np.arange(length, dtype=np.int32)[:, None], 3, axis=1)
    for first, rows, columns in images:
        end = first + rows * columns
        within_image = np.indices((1, rows, columns)).reshape(3, -1).T
        positions[first:end] = positions[first, 0] + within_image[: length - first]
        positions[end:] -= rows * columns - max(rows, columns)
    return positions


def _taps_along_an_axis(indices: Ints, size: int, table_side: int) -> list[Tap]:
    if size == table_side:
        return [Tap(indices, np.ones(len(indices), np.float32))]
    steps = max(size - 1, 1)
    below, remainders = np.divmod(indices * (table_side - 1), steps)
    share = remainders.astype(np.float32) / np.float32(steps)
    return [Tap(below, 1 - share), Tap(np.minimum(below + 1, table_side - 1), share)]


def _unfit(pixel_values: Floats) -> ModelError:
    return ModelError(
        f"The image processor gives pixel_values of shape {list(pixel_values.shape)}, which do not fit the "
        "vision tower. preprocessor_config.json and config.json must come from the same model."
    )
