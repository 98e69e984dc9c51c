"""Gated DeltaNet gives the reference's bits, however a sequence is cut into steps."""

from functools import partial

import numpy as np
import pytest

from tests.cuda.arrays import same
from tests.cuda.gpus import tiles_of
from tests.reference import delta as reference
from tests.reference import exact_sums
from tests.support.arrays import apart, normal
from tests.support.tiny import tiny_config
from trueroll.devices import Batch
from trueroll.devices.cuda.cache import States
from trueroll.devices.cuda.delta import cached_delta, gated_delta
from trueroll.devices.cuda.layout import Layout, Padding, lay_out
from trueroll.models import DeltaSpec, ModelConfig

CONFIG = ModelConfig.from_dict(tiny_config())


def spec_of(key_heads, value_heads, key_dim, value_dim, conv_size):
    return DeltaSpec(**locals())


def inputs(spec, tokens):
    """Some gates are far out in softplus's and the sigmoid's tails."""
    heads = spec.value_heads
    x = normal(0, tokens, spec.conv_width + spec.output_width + 2 * heads)
    x[::3, -2 * heads :] *= 40
    conv = normal(1, spec.conv_width, 1, spec.conv_size)
    return x, reference.DeltaWeights(conv, normal(2, heads), normal(3, heads), normal(4, spec.value_dim))


def wanted(x, spec, weights):
    return reference.gated_delta(x, spec, weights, partial(exact_sums.rms_norm, eps=CONFIG.rms_norm_eps))


@pytest.mark.parametrize("sizes", [(1, 2, 128, 128, 4), (2, 6, 8, 5, 2), (3, 3, 1, 16, 1)], ids=str)
def test_whole_sequences(put, sizes):
    spec = spec_of(*sizes)
    x, weights = inputs(spec, 9)
    ours = gated_delta(put(x), apart(6, 1, 2), CONFIG, spec, [*map(put, weights)])
    assert same(ours, np.vstack([wanted(part, spec, weights) for part in np.split(x, [6, 7])]))


@pytest.mark.parametrize("value_dim", [8, 6])
def test_steps_go_on_from_a_slot_under_a_gpus_tiles(device, put, gpus, value_dim):
    spec = spec_of(1, 2, 4, value_dim, 4)
    x, weights = inputs(spec, 10)
    whole, held = wanted(x, spec, weights), [*map(put, weights)]
    states = States([spec], 2, device.torch_device)
    for tensor in states.layers[0]:
        tensor.fill_(np.nan)  # What a faulty sequence leaves in a slot.

    for start, count, slot in ((0, 1, 1), (1, 2, 1), (3, 5, 1), (8, 1, 0), (9, 1, 0)):
        if start == 8:
            states.copy(1, 0)
        columns = np.int32([[start], [count], [1]])
        batch = Batch(np.zeros(count, np.int32), *columns, np.int32([[0]]), slots=np.int32([slot]))
        padded = Padding(
            count + 1, 2, is_decode=count == 1
        )  # Padding names slot 0 too, and must leave it alone.
        layout = Layout.on_device(*lay_out(batch, CONFIG, gpus[0], padded), device.torch_device)
        rows = put(np.resize(x[start : start + count], (layout.shape.tokens, x.shape[1])))
        with tiles_of(gpus[0]):
            y = cached_delta(rows, layout, *states.layers, spec, held, CONFIG.rms_norm_eps)
        assert same(y[:count], whole[start : start + count]), start


@pytest.mark.parametrize("column", [4, 8, -3, -1], ids=["key", "value", "b", "a"])
def test_a_fault_reaches_only_its_sequences_later_tokens(put, column):
    spec = spec_of(1, 2, 4, 8, 4)
    x, weights = inputs(spec, 5)
    x[1, column] = np.inf
    y = gated_delta(put(x), apart(3, 2), CONFIG, spec, [*map(put, weights)])
    assert y.isnan().any(1).tolist() == [False, True, True, False, False]
