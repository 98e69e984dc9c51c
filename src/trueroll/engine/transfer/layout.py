"""Where a bucket's tensors lie in one buffer, and which spans of it the trainer broadcasts.

The sender never says, so both sides must work out the same spans from the same announcement.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trueroll.control.operations import TensorSpec
from trueroll.core import ModelError

_ALIGNMENT = 16
# More than a model may hold: a bucket is received before it is refused, or its sender would wait for ever.
_DTYPES = {
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")},
    **{name: np.dtype(name) for name in ("float16", "float32", "float64", "bool", "uint8")},
    **{name: np.dtype(name) for name in ("int8", "int16", "int32", "int64")},
}


def _as_array(raw: NDArray[np.uint8], tensor: TensorSpec) -> NDArray[Any]:
    return np.require(raw.view(_dtype(tensor)).reshape(tensor.shape), requirements="A")


class Layout(NamedTuple):
    tensors: Sequence[TensorSpec]
    offsets: list[int]  # Of each tensor, and last the buffer's size.
    broadcasts: list[tuple[int, int]]  # Each one's start and end.

    @property
    def size(self) -> int:
        return self.offsets[-1]

    def unpack(self, buffer: Any, view: Callable[[Any, TensorSpec], Any] = _as_array) -> dict[str, Any]:
        """`view` makes a tensor of its bytes. The default is for a NumPy buffer."""
        arrays = {}
        for tensor, start in zip(self.tensors, self.offsets, strict=False):
            if tensor.name in arrays:
                raise ModelError(f"The bucket has {tensor.name} twice. Send each tensor once.")
            arrays[tensor.name] = view(buffer[start : start + _size(tensor)], tensor)
        return arrays


def separate(tensors: Sequence[TensorSpec]) -> Layout:
    """One broadcast for each tensor: SGLang's default, and vLLM's without `packed`."""
    offsets = _aligned_offsets(tensors)
    return Layout(tensors, offsets, _spans(tensors, offsets))


def concatenated(tensors: Sequence[TensorSpec], limit: float = math.inf) -> Layout:
    """Whole tensors, end to end. A broadcast ends with the one that takes it over `limit` bytes.

    vLLM's `packed` when each update says so; with no limit, SGLang's `flattened_bucket` and prime-rl's.
    """
    offsets = [0, *accumulate(map(_size, tensors))]
    cuts = [0]
    for end in offsets[1:]:
        if end - cuts[-1] > limit:
            cuts.append(end)
    if cuts[-1] < offsets[-1]:
        cuts.append(offsets[-1])
    return Layout(tensors, offsets, list(pairwise(cuts)))


def chunked(tensors: Sequence[TensorSpec], chunk_bytes: int) -> Layout:
    """Aligned tensors, cut every `chunk_bytes`; padding at a chunk's end is not sent.

    vLLM's `packed` when the group was made with it.
    """
    capacity = chunk_bytes - chunk_bytes % _ALIGNMENT
    offsets = _aligned_offsets(tensors)
    ends: dict[int, int] = {}  # By the chunk's start.
    for start, end in _spans(tensors, offsets):
        if start < end:
            for chunk in range(start - start % capacity, end, capacity):
                ends[chunk] = min(end, chunk + capacity)
    return Layout(tensors, offsets, list(ends.items()))


def total_bytes(tensors: Sequence[TensorSpec]) -> int:
    return _aligned_offsets(tensors)[-1]


def _spans(tensors: Sequence[TensorSpec], offsets: list[int]) -> list[tuple[int, int]]:
    return [(start, start + _size(tensor)) for tensor, start in zip(tensors, offsets, strict=False)]


def _aligned_offsets(tensors: Sequence[TensorSpec]) -> list[int]:
    return [0, *accumulate(-(-_size(tensor) // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)]


def _size(tensor: TensorSpec) -> int:
    return math.prod(tensor.shape) * _dtype(tensor).itemsize


def _dtype(tensor: TensorSpec) -> np.dtype[Any]:
    if (dtype := _DTYPES.get(tensor.dtype.removeprefix("torch."))) is None:
        raise ModelError(f"{tensor.name} is in {tensor.dtype!r}. Send it in bfloat16, float16 or float32.")
    return dtype
