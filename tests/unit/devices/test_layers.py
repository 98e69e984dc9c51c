"""Gates, experts, Gated DeltaNet and attention's settings: the reference's bits on each instruction set."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest

from tests.reference import chains, delta, exact_sums, experts
from tests.support.arrays import apart, attention_shape, by_head, normal, same_bits, tree_attention
from trueroll.core.arithmetic import FLOAT32, INT16
from trueroll.devices.cpu import Kernels, available_isas, layers
from trueroll.models import DeltaSpec, ExpertsSpec

F32 = np.float32
FAULTS = [np.nan, np.inf, -np.inf]
LINEAR = {INT16: exact_sums.linear, FLOAT32: partial(chains.linear, arithmetic=FLOAT32)}
ATTEND = {INT16: exact_sums.attend, FLOAT32: partial(chains.attend, arithmetic=FLOAT32)}
RMS_NORM = {INT16: exact_sums.rms_norm, FLOAT32: chains.rms_norm}
RATES = np.array([1, 0.3, 0.1, 0.03, 0.01, 0.003], F32)
CONFIG, ATTENTION = attention_shape(4, 2, RATES)


@pytest.fixture(scope="module", params=available_isas())
def kernels(request):
    return Kernels(threads=3, isa=request.param)


@pytest.fixture(params=[INT16, FLOAT32], ids=lambda arithmetic: arithmetic.dtype)
def arithmetic(request):
    return request.param


def test_gelu_and_gates_match_the_reference(kernels, arithmetic):
    x, t = normal(0, 9, 37), normal(1, 9, 37) * np.exp(normal(2, 9, 37) * 2)
    assert same_bits(kernels.swiglu(np.hstack([t, x]), "gelu", arithmetic), chains.swiglu(t, x, "gelu"))
    for gates in (t, t[:, :1].copy()):
        assert same_bits(kernels.gate(x, gates, arithmetic), chains.times_sigmoid(x, gates))
    assert np.isnan(kernels.gate(x[:1, :3].copy(), np.array([FAULTS], F32), arithmetic)).all()


@pytest.mark.parametrize(("pairs", "factor", "divisor"), [(0, 1, 64), (2, 1.2, 3.3), (6, 0.7, 0.9)])
def test_attention_takes_any_rotation_and_divisor(kernels, arithmetic, pairs, factor, divisor):
    qkv, rates = normal(0, 19, 8, 12), RATES[:pairs]
    spec = replace(ATTENTION, rope_frequencies=rates.tolist(), rope_factor=factor, score_divisor=divisor)

    def head(q, k, v):
        return ATTEND[arithmetic](*(chains.rotate(x, rates, factor) for x in (q, k)), v, divisor=divisor)

    got = tree_attention(kernels, qkv.reshape(19, -1), apart(19), CONFIG, spec, (), arithmetic)
    assert same_bits(got, by_head(head, qkv, [19], 4))


# ---- Experts ----

SOFTMAX = ExpertsSpec(count=12, per_token=3, intermediate_size=21, renormalize=True)
SIGMOID = replace(SOFTMAX, sigmoid=True, groups=4, groups_per_token=2, scaling=2.5)
ROUTERS = [
    SOFTMAX,
    SIGMOID,
    replace(SOFTMAX, count=37, renormalize=False),
    replace(SIGMOID, renormalize=False, groups=12, groups_per_token=5),
    replace(SOFTMAX, count=1, per_token=1),
]


@pytest.mark.parametrize("spec", ROUTERS)
def test_routes_match_the_reference_ties_included(kernels, arithmetic, spec):
    logits = normal(0, 60, spec.count) * F32(3)
    logits[20:] = np.rint(logits[20:] / 3)
    logits[50:] *= 100
    for bias in (None, np.rint(normal(1, spec.count)) / 4):
        ids, weights = kernels.route(logits, spec, bias if spec.sigmoid else None, arithmetic)
        expected = experts.route(logits, spec, bias)
        assert (ids == expected[0]).all()
        assert same_bits(weights, expected[1])


@pytest.mark.parametrize("spec", [SOFTMAX, SIGMOID])
def test_a_fault_in_any_logit_gives_real_experts_and_weights_of_nan(kernels, arithmetic, spec):
    logits = normal(0, 37, 12)
    logits[np.arange(36), np.arange(36) // 3] = FAULTS * 12
    ids, weights = kernels.route(logits, spec, None, arithmetic)
    assert (ids[:36] == [0, 1, 2]).all()
    assert np.isnan(weights[:36]).all()
    assert same_bits(weights[36:], experts.route(logits[36:], spec)[1])


@cache
def mixture(arithmetic):
    """One expert has every token, which is more than a band of rows, and one has none."""
    logits = normal(0, 70, 12)
    logits[:, 4], logits[:, 7] = 4, -50
    ids, weights = experts.route(logits, SOFTMAX)
    inputs = (
        normal(1, 70, 133),
        ids.astype(np.int32),
        weights,
        normal(2, 12, 42, 133),
        normal(3, 12, 133, 21),
    )
    return inputs, experts.mix(*inputs, LINEAR[arithmetic])


def test_experts_match_the_reference_for_any_number_of_tokens(kernels, arithmetic):
    (x, ids, weights, *matrices), expected = mixture(arithmetic)
    for n in (0, 1, 2, 9, 30, 70):
        assert same_bits(kernels.experts(x[:n], ids[:n], weights[:n], *matrices, arithmetic), expected[:n])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_token_spoils_no_other_token_of_its_experts(kernels, arithmetic, fault):
    (x, *rest), expected = mixture(arithmetic)
    x = x.copy()
    x[0, 130] = fault
    y = kernels.experts(x, *rest, arithmetic)
    assert not np.isfinite(y[0]).any()
    assert same_bits(y[1:], expected[1:])


@pytest.mark.parametrize("ids", [[-1, 0, 1], [0, 1, 12], [1, 0, 2], [0, 0, 1]])
def test_routes_are_checked_at_the_boundary(ids):
    (x, _, weights, *matrices), _ = mixture(INT16)
    with pytest.raises(ValueError, match=r"no such expert|order of their ids"):
        Kernels(1).experts(x[:1], np.array([ids], np.int32), weights[:1], *matrices, INT16)


# ---- Gated DeltaNet ----

DELTAS = [
    DeltaSpec(key_heads=2, value_heads=4, key_dim=32, value_dim=19, conv_size=4),
    DeltaSpec(key_heads=1, value_heads=1, key_dim=128, value_dim=32, conv_size=2),
    DeltaSpec(key_heads=3, value_heads=3, key_dim=4, value_dim=3, conv_size=1),
]
LENGTHS = [13, 1, 2]


@cache
def recurrence(spec, arithmetic):
    heads = spec.value_heads
    x = normal(0, sum(LENGTHS), spec.conv_width + spec.output_width + 2 * heads) * F32(2)
    conv = normal(1, spec.conv_width, 1, spec.conv_size)
    weights = delta.DeltaWeights(conv, normal(2, heads), normal(3, heads), normal(4, spec.value_dim))
    norm = partial(RMS_NORM[arithmetic], eps=CONFIG.rms_norm_eps)
    sequences = np.split(x, np.cumsum(LENGTHS)[:-1])
    return x, weights, np.vstack([delta.gated_delta(rows, spec, weights, norm) for rows in sequences])


@pytest.mark.parametrize("spec", DELTAS)
def test_gated_delta_matches_the_reference(kernels, arithmetic, spec):
    x, weights, expected = recurrence(spec, arithmetic)
    assert same_bits(kernels.gated_delta(x, apart(*LENGTHS), CONFIG, spec, weights, arithmetic), expected)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_any_input_of_gated_delta_shows_and_stays_in_its_sequence(kernels, arithmetic, fault):
    spec = DELTAS[2]
    sound, weights, expected = recurrence(spec, arithmetic)
    for column in range(sound.shape[1]):
        x = sound.copy()
        x[5, column] = fault
        y = kernels.gated_delta(x, apart(*LENGTHS), CONFIG, spec, weights, arithmetic)
        assert not np.isfinite(y[5]).all()
        assert same_bits(y[np.r_[:5, 13:16]], expected[np.r_[:5, 13:16]])


def feed(kernels, states, x, starts, counts, slots):
    spec = DELTAS[0]
    layer = layers.delta(CONFIG, spec, 1, recurrence(spec, INT16)[1])
    y = np.empty((len(x), spec.output_width), F32)
    sequences = (np.array(values, np.int32) for values in (starts, counts, slots))
    kernels.context.gated_delta(layers.native_dtype(INT16), x, *sequences, states, layer, y)
    return y


@pytest.fixture
def states():
    return layers.native.States(2, 2, layers.delta_shape(DELTAS[0]).state_floats)


def test_chunks_copies_and_a_slots_last_owner_leave_no_trace(kernels, states):
    x, _, expected = recurrence(DELTAS[0], INT16)
    feed(kernels, states, np.full_like(x, np.nan), [0, 0], [8, 8], [0, 1])
    for turn, (start, end) in enumerate([(0, 1), (1, 2), (2, 4), (4, 5), (5, 11), (11, 13)]):
        y = feed(kernels, states, x[start:end], [start], [end - start], [turn % 2])
        assert same_bits(y, expected[start:end])
        states.copy(turn % 2, 1 - turn % 2)


@pytest.mark.parametrize("slots", [[0], [0, 0], [0, 2], [-1, 0]])
def test_slots_are_checked_at_the_boundary(states, slots):
    with pytest.raises(ValueError, match="slot"):
        feed(Kernels(1), states, recurrence(DELTAS[0], INT16)[0], [0, 0], [8, 8], slots)
