"""Arithmetic 2, `int16`: every long sum is a sum of integers whose magnitudes add up to at most 2**24.

Such a sum has one value in any order, in int32 as in float32, and so on any hardware. All else is a single
IEEE float32 operation, in the order written here, and denormals are kept. `exp`, `swiglu` and `rotate` are
those of arithmetic 1. Inputs here are finite; kernels turn whatever depends on any other value into NaN.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tests.reference.chains import F32, Floats, fused, visible

Integers = NDArray[np.int64]

BLOCK = 128  # Inputs of a matmul that share a step.
PAGE, SEGMENT = 64, 1024  # Keys, counted from a sequence's first token.
# A block is scaled to this length. With the errors of `length` and of rounding, up to 256 integers stay
# shorter than 2**12. So by Cauchy-Schwarz, their products with another such block add up to under 2**24.
RADIUS = 4064
LEVELS = 511  # The largest of attention's weights and values: PAGE * LEVELS**2 < 2**24.
TINY = F32(2.0**-40)  # No vector counts as smaller, so no step is 0.
NO_PEAK = F32(-(2.0**30))  # Of a softmax that has seen no key.
EXP2 = (0.05500893, 0.24221096, 0.69328293, 1.0)  # Within 1.1e-4 of 2**x on [-1/2, 1/2]; x**3 first.


class Scaled(NamedTuple):
    """Stands for integers * step. The step's last axis has length 1."""

    integers: Integers
    step: Floats


def nearest(x: Floats, factor: Any) -> Integers:
    """The integer nearest to the unrounded product, ties to even."""
    return np.rint(x.astype(np.float64) * np.asarray(factor, F32)).astype(np.int64)


def largest(x: Floats, floor: np.float32 = TINY) -> Floats:
    return np.maximum(abs(x).max(-1, keepdims=True), floor)


def length(x: Floats) -> Floats:
    """The Euclidean length along the last axis."""
    top = largest(x)
    squares = (nearest(x, F32(2048) / top) ** 2).sum(-1, keepdims=True)
    return np.maximum(np.sqrt(squares.astype(F32)), F32(2048)) * (top * F32(1 / 2048))


def to_radius(x: Floats, size: Floats) -> Scaled:
    """`size` bounds x's length. Above 2048 the integers are even, so that float16 holds them."""
    integers = nearest(x, F32(RADIUS) / size).astype(np.float16).astype(np.int64)
    return Scaled(integers, size * F32(1 / RADIUS))


def to_levels(x: Floats, floor: np.float32) -> Scaled:
    top = largest(x, floor)
    return Scaled(nearest(x, F32(LEVELS) / top), top * F32(1 / LEVELS))


def blocks(x: Floats) -> Floats:
    """[rows, width] as [rows, blocks, BLOCK], padded with zeros."""
    return np.pad(x, [(0, 0), (0, -x.shape[1] % BLOCK)]).reshape(len(x), -(-x.shape[1] // BLOCK), BLOCK)


def scale_inputs(x: Floats) -> Scaled:
    """A step for each block."""
    return to_radius(blocks(x), length(blocks(x)))


def scale_weights(weights: Floats) -> Scaled:
    """A step for each output: that of its longest block."""
    return to_radius(blocks(weights), length(blocks(weights)).max(1, keepdims=True))


def rounded_weights(weights: Floats) -> Floats:
    """What an embedding looks up, and what the fingerprint is taken of."""
    integers, step = scale_weights(weights)
    return (integers.astype(F32) * step).reshape(len(weights), -1)[:, : weights.shape[1]]


def linear(x: Floats, weights: Floats, bias: Floats | None = None) -> Floats:
    """x @ weights.T + bias. A residual is added after the bias."""
    inputs, packed = scale_inputs(x), scale_weights(weights)
    y = np.zeros((len(x), len(weights)), F32)
    for block in range(inputs.integers.shape[1]):
        y = fused(inputs.integers[:, block] @ packed.integers[:, block].T, inputs.step[:, block], y)
    y = y * packed.step[:, 0, 0]
    return y if bias is None else y + bias


def rms_norm(x: Floats, weight: Floats, eps: float) -> Floats:
    size = length(x)
    scale = np.reciprocal(np.sqrt(size * size / F32(x.shape[-1]) + F32(eps)), dtype=F32)
    return x * scale * weight


def exp2(x: Floats) -> Floats:
    """For x <= 0; exact at integers, and 0 below -40."""
    clipped = np.maximum(x, F32(-41))
    whole = np.rint(clipped)
    power = np.full_like(x, EXP2[0])
    for coefficient in EXP2[1:]:
        power = fused(power, clipped - whole, coefficient)
    return np.where(x < -40, F32(0), np.ldexp(power, whole.astype(np.int32)))


class Softmax(NamedTuple):
    """Attention over some keys, for each query. `mass` and `out` are in units of 2**peak, a whole number."""

    peak: Floats
    mass: Floats
    out: Floats

    @classmethod
    def empty(cls, queries: int, dim: int) -> "Softmax":
        return cls(np.full((queries, 1), NO_PEAK), np.zeros((queries, 1), F32), np.zeros((queries, dim), F32))

    def with_page(self, scores: Floats, values: Scaled) -> "Softmax":
        peak = np.maximum(self.peak, np.ceil(scores.max(1, keepdims=True)))
        weights, shrink = exp2(scores - peak), exp2(self.peak - peak)
        mass = fused(self.mass, shrink, nearest(weights, 2**22).sum(1, keepdims=True))
        scaled = to_levels(weights * values.step.T, F32(2.0**-100))
        return Softmax(peak, mass, fused(scaled.integers @ values.integers, scaled.step, self.out * shrink))

    def with_segment(self, segment: "Softmax") -> "Softmax":
        peak = np.maximum(self.peak, segment.peak)
        old, new = exp2(self.peak - peak), exp2(segment.peak - peak)
        return Softmax(
            peak, fused(segment.mass, new, self.mass * old), fused(segment.out, new, self.out * old)
        )


def attend(
    q: Floats, k: Floats, v: Floats, window: int = 0, divisor: float | None = None, causal: bool = True
) -> Floats:
    """One head of a sequence: [tokens, dim] each. Segments are independent, and can run side by side."""
    tokens, dim = q.shape
    queries, keys, values = to_radius(q, length(q)), to_radius(k, length(k)), to_levels(v, TINY)
    scale = F32(math.log2(math.e) / (divisor or math.sqrt(dim)))  # Scores are in bits.
    scores = (queries.integers @ keys.integers.T).astype(F32) * keys.step.T * (queries.step * scale)
    scores = np.where(visible(tokens, window, causal), scores, F32(-np.inf))

    total = Softmax.empty(tokens, dim)
    for first in range(0, tokens, SEGMENT):
        segment = Softmax.empty(tokens, dim)
        for start in range(first, min(first + SEGMENT, tokens), PAGE):
            page = slice(start, start + PAGE)
            segment = segment.with_page(scores[:, page], Scaled(values.integers[page], values.step[page]))
        total = total.with_segment(segment)
    return total.out * (F32(2**22) / total.mass)
