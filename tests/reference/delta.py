"""Gated DeltaNet, in either arithmetic: all but the last norm are single float32 operations.

It is the recurrence, token by token. A chunked form would make the bits depend on the chunks.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.reference.chains import F32, Floats, exp, fused, swiglu, times_sigmoid, tree_sum
from trueroll.models import DeltaSpec


class DeltaWeights(NamedTuple):
    conv: Floats  # [conv_width, 1, conv_size]
    a_log: Floats  # [value_heads]
    dt_bias: Floats  # [value_heads]
    norm: Floats  # [value_dim]


def softplus(x: Floats) -> Floats:
    """log(1 + e) = 2 * atanh(e / (2 + e)), by its series."""
    e = exp(-abs(x))
    s = e / (F32(2) + e)
    series = np.full_like(x, 2 / 13)
    for odd in (11, 9, 7, 5, 3, 1):
        series = fused(series, s * s, 2 / odd)
    return fused(series, s, np.maximum(x, F32(0)))


def decays(a: Floats, a_log: Floats, dt_bias: Floats) -> Floats:
    """exp(-exp(a_log) * softplus(a + dt_bias))"""
    e = exp(-abs(a_log))
    rate = np.divide(F32(1), e, out=e, where=a_log > 0)
    return exp(-(rate * softplus(a + dt_bias)))


def convolve(x: Floats, weight: Floats) -> Floats:
    """SiLU of a causal convolution of each column. Zeros come before a sequence; the oldest tap is first."""
    taps = weight.shape[-1]
    padded, y = np.pad(x, [(taps - 1, 0), (0, 0)]), np.zeros_like(x)
    for tap in range(taps):
        y = fused(padded[tap : tap + len(x)], weight[:, 0, tap], y)
    return times_sigmoid(y, y)


def unit(x: Floats) -> Floats:
    return x * (F32(1) / np.sqrt(tree_sum(x * x) + F32(1e-6)))


def recur(q: Floats, k: Floats, v: Floats, decay: Floats, beta: Floats) -> Floats:
    """q and k are [tokens, heads, key_dim], v is [tokens, heads, value_dim], the rest [tokens, heads]."""
    state, y = np.zeros((*v.shape[1:], k.shape[-1]), F32), np.empty_like(v)  # [heads, value_dim, key_dim]
    for t in range(len(v)):
        key, query = k[t, :, None], q[t, :, None]
        state = state * decay[t, :, None, None]
        delta = (v[t, :, :, None] - tree_sum(state * key)) * beta[t, :, None, None]
        state = fused(delta, key, state)
        y[t] = tree_sum(state * query)[..., 0]
    return y


def gated_delta(
    x: Floats, spec: DeltaSpec, weights: DeltaWeights, rms_norm: Callable[[Floats, Floats], Floats]
) -> Floats:
    """One whole sequence. Each row of x is q, k, v, z, b and a."""
    tokens, keys, heads = len(x), spec.key_heads * spec.key_dim, spec.value_heads
    qkv, z, b, a = np.split(x, np.cumsum([spec.conv_width, spec.output_width, heads]), axis=1)
    q, k, v = np.split(convolve(qkv, weights.conv), [keys, 2 * keys], axis=1)
    q, k = (
        unit(part.reshape(tokens, spec.key_heads, -1)).repeat(heads // spec.key_heads, 1) for part in (q, k)
    )
    q = q * F32(1 / math.sqrt(spec.key_dim))
    decay, beta = decays(a, weights.a_log, weights.dt_bias), times_sigmoid(F32(1), b)
    y = recur(q, k, v.reshape(tokens, heads, -1), decay, beta)
    return swiglu(z, rms_norm(y.reshape(-1, spec.value_dim), weights.norm).reshape(tokens, -1))
