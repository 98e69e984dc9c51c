"""The C++ core and its NumPy face. Every kernel gives the same bits on any CPU, thread count and batch."""

from trueroll.kernels.api import (
    ARITHMETIC,
    DRAW,
    PAGE_SIZE,
    Batch,
    Draws,
    Kernels,
    Matrix,
    available_isas,
)

__all__ = ["ARITHMETIC", "DRAW", "PAGE_SIZE", "Batch", "Draws", "Kernels", "Matrix", "available_isas"]
