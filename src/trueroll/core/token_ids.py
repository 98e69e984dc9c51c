"""A long prompt's ids, without a Python object for each."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np
import orjson
from numpy.typing import NDArray


class TokenIds(Sequence[int]):
    """It reads and compares as a tuple of ints, and its slices are tuples.

    A turn looks only at the end of its prompt. To make, write and free a tuple of 30,000 ids would take
    longer than the splice.
    """

    def __init__(self, array: NDArray[np.int32]) -> None:
        self.array = np.ascontiguousarray(array)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[int]:
        return iter(self.array.tolist())

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[int, ...]: ...
    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        return tuple(self.array[index].tolist()) if isinstance(index, slice) else int(self.array[index])

    def __add__(self, more: tuple[int, ...]) -> "TokenIds":
        return TokenIds(np.concatenate([self.array, np.array(more, np.int32)]))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | TokenIds) and len(self) == len(other) and self[:] == other[:]

    def __repr__(self) -> str:
        return repr(self[:])


PromptIds = tuple[int, ...] | TokenIds


def json_with_ids(value: Any) -> bytes:
    """JSON for a value that may hold TokenIds and NumPy arrays."""
    return orjson.dumps(value, default=_array_of, option=orjson.OPT_SERIALIZE_NUMPY)


def _array_of(value: object) -> NDArray[np.int32]:
    if not isinstance(value, TokenIds):
        raise TypeError
    return value.array
