"""Hard inputs for the kernels, and how their results are compared."""

import numpy as np

from tests.support.arrays import normal, same_bits

F32 = np.float32


def uneven(seed, rows, width):
    """Rows with outliers, which give integers above 2048; and rows of zeros, denormals and huge values."""
    x = normal(seed, rows, width) * np.exp(normal(seed + 100, rows, width) * F32(1.5))
    x[2:6] *= F32([[0], [1e-42], [1e-15], [1e12]])
    return x


def with_faults(x):
    x[6, 0], x[7, -1] = np.nan, -np.inf
    return x


def same(tensor, array):
    """Which NaN it is differs from machine to machine."""
    return same_bits(*(np.where(np.isnan(one), F32(np.nan), one) for one in (tensor.cpu().numpy(), array)))
