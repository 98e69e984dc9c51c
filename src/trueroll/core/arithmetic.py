"""Which bits a model computes. An Arithmetic travels with weights, KV caches and records."""

from typing import NamedTuple

from trueroll.core.params import refusal


class Arithmetic(NamedTuple):
    """A released one never changes: stored rollouts name it, and verify only under it."""

    dtype: str  # As `--dtype` names it.
    version: int  # Names the order of every sum and each fixed formula; see docs/design/exactness.md.

    @staticmethod
    def of(dtype: object) -> "Arithmetic":
        for arithmetic in ARITHMETICS:
            if arithmetic.dtype == dtype:
                return arithmetic
        raise refusal("dtype", dtype, f"one of {', '.join(DTYPES)}")


BFLOAT16 = Arithmetic("bfloat16", 1)
FLOAT32 = Arithmetic("float32", 1)
INT16 = Arithmetic("int16", 2)
ARITHMETICS = (BFLOAT16, FLOAT32, INT16)
DTYPES = tuple(arithmetic.dtype for arithmetic in ARITHMETICS)
