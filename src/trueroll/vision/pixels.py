"""An image as a vision tower reads it."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Pixels:
    """`resized` has the layout of transformers' `pixel_values` for one image.

    SmolVLM: [tiles, 3, side, side], with the whole picture as the last tile. No tile is padded.
    `grid` is the rows and columns of the other tiles, and (0, 0) if there are none.
    Qwen: [patches, 3 * frames * side * side]. `grid` is the rows and columns of patches.
    """

    resized: NDArray[np.uint8]
    grid: tuple[int, int]
    levels: NDArray[np.float32]  # [3, 256]: each byte of each channel, rescaled and normalised.

    @cached_property
    def digest(self) -> str:
        """Equal digests mean equal `pixel_values`, in the same grid."""
        digest = hashlib.sha256(repr((self.grid, self.resized.shape)).encode())
        digest.update(self.levels.astype("<f4").tobytes())
        digest.update(self.resized.data)
        return digest.hexdigest()

    @property
    def pixel_values(self) -> NDArray[np.float32]:
        """A new array at each call, since it is four times the size of what the cache keeps."""
        by_channel = self.resized.reshape(len(self.resized), 3, -1)
        values = np.empty(by_channel.shape, np.float32)
        for channel, levels in enumerate(self.levels):
            values[:, channel] = levels[by_channel[:, channel]]
        return values.reshape(self.resized.shape)
