"""Arithmetic 1: chains of fused multiply-adds. The kernels equal it bit for bit, away from the denormals."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from trueroll.core.arithmetic import BFLOAT16, Arithmetic

F32 = np.float32
Floats = NDArray[np.float32]

# GELU by tanh is x * sigmoid(x * (a * x * x + b)), with b = sqrt(8 / pi) and a = 0.044715 * b.
GELU = (0.07135481627, 1.595769122)


def fused(a: Any, b: Any, c: Any) -> Floats:
    """a * b + c with one rounding: rounding the sum to odd in double makes the second one harmless."""
    a, b, addend = (np.asarray(each, F32).astype(np.float64) for each in (a, b, c))
    product = a * b
    total = np.asarray(product + addend)
    part = total - product
    error = (product - (total - part)) + (addend - part)
    inexact_and_even = (error != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, error)), total).astype(F32)


def round_bf16(x: Floats) -> Floats:
    return np.where(abs(x) < 2.0**-50, F32(0), x).astype(ml_dtypes.bfloat16).astype(F32)


def chain(x: Floats, weights: Floats) -> Floats:
    """x @ weights.T, in pairs with the odd index first."""
    y = np.zeros((len(x), len(weights)), F32)
    for k in sorted(range(x.shape[1]), key=lambda k: k ^ 1):
        y = fused(x[:, k, None], weights[None, :, k], y)
    return y


def linear(x: Floats, weights: Floats, arithmetic: Arithmetic, bias: Floats | None = None) -> Floats:
    y = chain(round_bf16(x), round_bf16(weights)) if arithmetic == BFLOAT16 else chain(x, weights)
    return y if bias is None else y + bias


def row_dot(a: Floats, b: Floats) -> Floats:
    """The sum of a * b along each row: 16 lanes by index, then a tree."""
    lanes = np.zeros((len(a), 16), F32)
    for i in range(a.shape[1]):
        lanes[:, i % 16] = fused(a[:, i], b[:, i], lanes[:, i % 16])
    for half in (8, 4, 2, 1):
        lanes = lanes[:, :half] + lanes[:, half:]
    return lanes


def exp(x: Floats) -> Floats:
    """For x <= 0."""
    shifter, clipped = F32(1.5 * 2**23), np.maximum(x, F32(-41))
    n = fused(clipped, 1 / math.log(2), shifter) - shifter
    ln2_high = float.fromhex("0x1.62e4p-1")
    r = fused(n, ln2_high - math.log(2), fused(n, -ln2_high, clipped))
    p = np.full_like(x, 1 / 720)
    for degree in range(5, -1, -1):
        p = fused(p, r, 1 / math.factorial(degree))
    return np.where(x < -40, F32(0), np.ldexp(p, n.astype(np.int32)))


def rms_norm(x: Floats, weight: Floats, eps: float) -> Floats:
    scale = np.reciprocal(np.sqrt(row_dot(x, x) / F32(x.shape[1]) + F32(eps)), dtype=F32)
    return x * scale * weight


def times_sigmoid(x: Any, t: Floats) -> Floats:
    """x * sigmoid(t): the op `gate`. SiLU, GELU and the sigmoid itself are cases of it."""
    e = exp(-abs(t))
    return np.where(t < 0, x * e, x) / (F32(1) + e)


def swiglu(gate: Floats, up: Floats, activation: str = "silu") -> Floats:
    t = gate if activation == "silu" else gate * fused(gate * gate, *GELU)
    return times_sigmoid(gate, t) * up


def tree_sum(x: Floats) -> Floats:
    """Along the last axis, padded with zeros to a power of two: add the two halves, and again."""
    width = 1 << (x.shape[-1] - 1).bit_length()
    x = np.concatenate([x, np.zeros((*x.shape[:-1], width - x.shape[-1]), F32)], -1)
    while (width := width // 2) > 0:
        x = x[..., :width] + x[..., width:]
    return x


def rotate(x: Floats, frequencies: Floats, factor: float = 1, positions: Any = None) -> Floats:
    """One head of a sequence: [tokens, dim]. The kernel's series and libm agree once rounded to float32.

    `positions` has each token's on the axis of each frequency. Without them, a token's position is its index.
    """
    positions = np.arange(len(x))[:, None] if positions is None else positions
    angles = (positions.astype(F32) * frequencies).astype(np.float64)
    cos, sin = np.cos(angles).astype(F32) * F32(factor), np.sin(angles).astype(F32) * F32(factor)
    a, b, rest = np.split(x, [len(frequencies), 2 * len(frequencies)], axis=1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=1)


def visible(tokens: int, window: int, causal: bool) -> NDArray[np.bool_]:
    """Which keys each query sees. In a tower, attention is not causal, and a query sees them all."""
    back = np.arange(tokens)[:, None] - np.arange(tokens)
    return (back >= 0) & (back < (window or tokens)) if causal else np.ones((tokens, tokens), bool)


def attend(
    q: Floats,
    k: Floats,
    v: Floats,
    arithmetic: Arithmetic,
    window: int = 0,
    divisor: float | None = None,
    causal: bool = True,
) -> Floats:
    """One head of a sequence: [tokens, dim] each. Scores are divided by `divisor`, or by sqrt(dim)."""
    scores = np.where(visible(len(q), window, causal), linear(q, k, arithmetic), F32(-np.inf))
    weights = exp((scores - scores.max(1, keepdims=True)) * (F32(1) / F32(divisor or math.sqrt(q.shape[1]))))
    rounded = weights.astype(ml_dtypes.bfloat16).astype(F32)
    sums = chain(rounded, round_bf16(v).T) if arithmetic == BFLOAT16 else chain(weights, v.T)
    return sums / row_dot(weights, np.ones_like(weights)) + F32(0)
