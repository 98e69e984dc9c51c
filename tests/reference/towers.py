"""The ops that a vision tower adds. Its matmuls and attention are the arithmetic's own."""

from collections.abc import Callable, Sequence

import numpy as np

from tests.reference.chains import F32, Floats, fused, times_sigmoid, tree_sum

Norm = Callable[[Floats, Floats, float], Floats]


def layer_norm(x: Floats, weight: Floats, bias: Floats, eps: float, rms_norm: Norm) -> Floats:
    """`rms_norm` is that of the arithmetic."""
    return rms_norm(x - tree_sum(x) / F32(x.shape[1]), weight, eps) + bias


def gelu(x: Floats, polynomial: Sequence[float]) -> Floats:
    """With one of `GELU_POLYNOMIALS`, by Horner's rule. That for tanh gives the bits of `swiglu`'s GELU."""
    total = np.full_like(x, polynomial[0])
    for coefficient in polynomial[1:]:
        total = fused(x * x, total, coefficient)
    return times_sigmoid(x, x * total)
