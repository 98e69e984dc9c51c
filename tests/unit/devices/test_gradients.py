"""The CPU's backward kernels against the slopes of their definitions, in every instruction set."""

import numpy as np
import pytest

from tests.support.arrays import attention_shape, normal
from tests.support.trees import random_tree
from trueroll.core.arithmetic import FLOAT32
from trueroll.devices.cpu.kernels import Kernels, available_isas
from trueroll.devices.cpu.layers import native
from trueroll.devices.cpu.tree_attention import CpuTreeAttention
from trueroll.devices.prefix_tree import PrefixTree


@pytest.fixture(scope="module", params=available_isas())
def kernels(request):
    return Kernels(3, request.param)


def assert_close(ours, wanted):
    """`wanted` is in float64. A float32 sum of a thousand terms is off by some tens of roundoffs."""
    assert np.linalg.norm(ours - wanted) <= 2**-24 * 50 * np.linalg.norm(wanted)


def slope(function, x, direction):
    """The derivative along a direction, by central differences in float64."""
    x = x.astype(np.float64)
    return (function(x + 1e-5 * direction) - function(x - 1e-5 * direction)) / 2e-5


def assert_gradient(gradient, function, x):
    for seed in range(3):
        direction = normal(100 + seed, *x.shape).astype(np.float64)
        error = (gradient * direction).sum() - slope(function, x, direction)
        assert abs(error) <= 2**-24 * 200 * np.linalg.norm(gradient)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("across", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (13, 1, 33), (1, 70, 5), (200, 1100, 70), (5, 0, 3), (0, 4, 3)], ids=str
)
def test_a_product_of_any_shape_and_strides(kernels, shape, across, add):
    rows, depth, columns = shape
    a = normal(0, depth, rows + 2)[:, 2:].T if across else normal(0, rows, depth + 2)[:, 2:]
    b, c = normal(1, depth, columns + 1)[:, 1:], normal(2, rows, columns)
    wanted = a.astype(np.float64) @ b + c * add
    kernels.context.product(a, b, add, c)
    assert_close(c, wanted)


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_swiglus_gradient(kernels, activation):
    x, d_y, d_x = 3 * normal(0, 5, 74), normal(1, 5, 37), np.empty((5, 74), np.float32)

    def loss(x):
        gate, up = np.split(x, 2, 1)
        inner = gate / 2 if activation == "silu" else (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
        return (gate * (1 + np.tanh(inner)) / 2 * up * d_y).sum()

    kernels.context.swiglu_gradient(native.Activation[activation], x, d_y, d_x)
    assert_gradient(d_x, loss, x)


def test_a_norms_gradients(kernels):
    x, weight, d_y = normal(0, 130, 37), normal(1, 37), normal(2, 130, 37)
    d_x, d_weight = np.empty_like(x), np.empty_like(weight)

    def loss(x, weight):
        return (x / np.sqrt((x.astype(np.float64) ** 2).mean(1, keepdims=True) + 0.1) * weight * d_y).sum()

    kernels.context.rms_norm_gradients(x, weight, 0.1, d_y, d_x, d_weight)
    assert_gradient(d_x, lambda x: loss(x, weight), x)
    assert_gradient(d_weight, lambda weight: loss(x, weight), weight)


def test_logprobs_have_the_samplers_bits_and_their_gradient(kernels):
    logits, temperatures = 3 * normal(0, 3, 1100), np.float32([1, 0.7, 2])
    columns, d_logprobs, d_entropy = np.array([[5, 5], [0, 1099], [7, 8]]), normal(1, 3, 2), normal(2, 3)
    logprobs, entropy, d_logits = np.empty((3, 2), np.float32), np.empty(3, np.float32), np.empty_like(logits)

    def scores(logits):
        z = logits / temperatures[:, None]
        logs = z - np.log(np.exp(z).sum(1, keepdims=True))
        return np.take_along_axis(logs, columns, 1), -(np.exp(logs) * logs).sum(1)

    kernels.context.logprobs(logits, temperatures, columns, logprobs, entropy)
    assert (
        logprobs == np.take_along_axis(kernels.log_softmax(logits / temperatures[:, None]), columns, 1)
    ).all()
    assert_close(entropy, scores(logits.astype(np.float64))[1])
    kernels.context.logit_gradient(logits, temperatures, columns, d_logprobs, d_entropy, d_logits)
    assert_gradient(d_logits, lambda x: (scores(x)[0] * d_logprobs).sum() + scores(x)[1] @ d_entropy, logits)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"), [(7, 1, 6, 0), (2, 2, 40, 9), (4, 2, 2, 210)]
)
def test_attentions_gradient_over_a_tree(kernels, heads, kv_heads, dim, window):
    tree = PrefixTree([np.array(ids) for ids in random_tree(dim, 4, 200)])
    rates = np.float32(0.5) ** np.arange(1, dim // 2 + 1, dtype=np.float32)
    config, spec = attention_shape(heads, kv_heads, rates, window)
    qkv, d_y = normal(0, len(tree), (heads + 2 * kv_heads) * dim), normal(1, len(tree), heads * dim)

    def loss(qkv):
        q, k, v = np.split(qkv.reshape(len(tree), -1, dim).swapaxes(0, 1), [heads, heads + kv_heads])
        turn = np.exp(1j * tree.positions[:, None] * rates.astype(np.float64))
        q, k = ((x[..., : dim // 2] + 1j * x[..., dim // 2 :]) * turn for x in (q, k))
        k, v = (x.repeat(heads // kv_heads, 0) for x in (k, v))
        total = 0
        for start, path in tree.branches:
            distance = np.arange(start, len(path))[:, None] - np.arange(len(path))
            scores = (q[:, path[start:]] @ k[:, path].conj().swapaxes(1, 2)).real / spec.score_divisor
            weights = np.exp(scores) * ((distance >= 0) & (distance < (window or len(path))))
            y = weights / weights.sum(2, keepdims=True) @ v[:, path]
            total += (y.swapaxes(0, 1).reshape(-1, heads * dim) * d_y[path[start:]]).sum()
        return total

    assert_gradient(CpuTreeAttention(kernels, FLOAT32, config, tree).gradient(qkv, spec, d_y), loss, qkv)
