"""Token ids and logprobs as arrays, so that no step makes a Python object for each token.

A `Turn` holds an array as a memoryview, which is a sequence of plain numbers that NumPy reads in place.
"""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FLOAT32_MAX = np.finfo(np.float32).max


def id_array(values: Sequence[Any]) -> NDArray[np.int32] | None:
    """None unless every value is a whole number from 0 to 2**31 - 1."""
    if isinstance(values, memoryview) and values.format == "i":
        ids = np.asarray(values)
        return ids if ids.min(initial=0) >= 0 else None
    try:
        ids = _pack(values, "i")
    except (struct.error, TypeError):
        return None
    suspects = (values[position] for position in (ids <= 1).nonzero()[0].tolist())
    return None if any(isinstance(value, bool) or value < 0 for value in suspects) else ids


def logprob_array(values: list[Any]) -> NDArray[np.float64] | None:
    """None unless every value is a number."""
    try:
        logprobs = _pack(values, "d")
    except struct.error:
        return None
    suspects = map(values.__getitem__, (logprobs >= 0).nonzero()[0].tolist())
    return None if bool in map(type, suspects) else logprobs


def float_array(values: Sequence[float]) -> NDArray[np.floating]:
    return _pack(values, "d") if isinstance(values, list) else np.asarray(values)


def _pack(values: Sequence[Any], code: str) -> NDArray[Any]:
    """Twice as fast as `np.array`, and it takes no text or null. It does take true and false, as 1 and 0."""
    return np.frombuffer(bytearray(struct.Struct(f"{len(values)}{code}").pack(*values)), code)


def finite_in_float32(values: NDArray[np.floating]) -> bool:
    return bool((np.abs(values) <= _FLOAT32_MAX).all())
