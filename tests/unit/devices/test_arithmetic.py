"""Every instruction set gives the bits of the plain reference, and the reference is close to real numbers."""

import ml_dtypes
import numpy as np
import pytest

from tests.reference import chains as reference
from tests.support.arrays import apart, attention_shape, by_head, normal, same_bits, tree_attention
from trueroll.core.arithmetic import ARITHMETICS, BFLOAT16, FLOAT32
from trueroll.devices.cpu import Kernels, available_isas

F32 = np.float32


@pytest.fixture(scope="module", params=available_isas())
def kernels(request):
    return Kernels(threads=3, isa=request.param)


@pytest.mark.parametrize(
    ("arithmetic", "stored"), [(BFLOAT16, F32), (FLOAT32, F32), (FLOAT32, ml_dtypes.bfloat16)]
)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (64, 48), (75, 101)])
def test_linear_follows_the_stated_order_for_any_number_of_rows(kernels, arithmetic, stored, outputs, inputs):
    x, weights, bias = normal(0, 27, inputs), normal(1, outputs, inputs).astype(stored), normal(2, outputs)
    expected = reference.linear(x, weights.astype(F32), arithmetic, bias)
    matrix = kernels.pack([weights], arithmetic, [bias])
    for rows in range(len(x) + 1):
        assert same_bits(kernels.linear(x[:rows], matrix), expected[:rows])


def test_a_tall_input_is_cut_into_bands_without_a_trace(kernels):
    x, matrix = normal(0, 230, 2100), kernels.pack([normal(1, 40, 2100)], BFLOAT16)
    assert same_bits(
        kernels.linear(x, matrix), np.concatenate([kernels.linear(row[None], matrix) for row in x])
    )


def test_control_another_order_gives_other_bits(kernels):
    x, weights = normal(0, 8, 100), normal(1, 32, 100)
    backwards = reference.linear(x[:, ::-1], weights[:, ::-1], FLOAT32)
    assert not same_bits(kernels.linear(x, kernels.pack([weights], FLOAT32)), backwards)


def test_the_reference_is_within_the_error_bound_of_a_float32_chain():
    x, weights = normal(0, 8, 500), normal(1, 32, 500)
    bound = 500 * 2.0**-24 * (abs(x) @ abs(weights).T)
    assert (abs(reference.chain(x, weights) - x.astype(float) @ weights.T.astype(float)) <= bound).all()


def test_exp_is_within_three_ulps_and_ends_at_minus_forty():
    x = np.linspace(-40, 0, 100_001, dtype=F32)
    assert abs(reference.exp(x) / np.exp(x.astype(float)) - 1).max() < 3 * 2.0**-23
    assert reference.exp(np.array([0, np.nextafter(F32(-40), -F32(41)), -np.inf], F32)).tolist() == [1, 0, 0]


def test_bfloat16_products_stay_clear_of_the_denormals(kernels):
    scales = F32(2) ** np.array([-149, -127, -126, -70, -63, -51, -50, -49, -48, -45], F32)[:, None]
    x, weights = normal(0, 10, 64) * scales, normal(1, 10, 64) * scales
    y = kernels.linear(x, kernels.pack([weights], BFLOAT16))
    assert same_bits(y, reference.linear(x, weights, BFLOAT16))
    assert 2.0**-114 <= abs(y[y != 0]).min() < 2.0**-95


def test_float32_flushes_denormals_and_gives_the_thread_its_mode_back(kernels):
    tiny = np.array([[2.0**-127], [2.0**-126], [2.0**-125]], F32)
    y = kernels.linear(tiny, kernels.pack([np.array([[0.5], [4]], F32)], FLOAT32))
    assert y.tolist() == [[0, 0], [0, 2.0**-124], [2.0**-126, 2.0**-123]]
    assert (tiny * F32(0.5) > 0).all()


@pytest.mark.parametrize("width", [1, 15, 16, 100])
def test_row_kernels_match_the_reference(kernels, width):
    x, weight = normal(0, 90, width) * F32(20), normal(1, width)
    assert same_bits(kernels.rms_norm(x, weight, 1e-5, FLOAT32), reference.rms_norm(x, weight, 1e-5))
    assert same_bits(kernels.swiglu(np.hstack([x, x[::-1]]), "silu", FLOAT32), reference.swiglu(x, x[::-1]))
    assert same_bits(kernels.rounded(x, BFLOAT16), reference.round_bf16(x))


@pytest.mark.parametrize("arithmetic", [BFLOAT16, FLOAT32])
@pytest.mark.parametrize(("dim", "window", "normed"), [(2, 0, False), (12, 9, True), (48, 0, False)])
def test_attention_matches_the_reference(kernels, arithmetic, dim, window, normed):
    lengths, heads, kv_heads = [67, 1, 18], 4, 2
    qkv = normal(0, sum(lengths), heads + 2 * kv_heads, dim) * F32(3)
    rates, norms = (0.6 ** np.arange(dim // 2)).astype(F32), (normal(1, dim), normal(2, dim))

    def prepared(x, norm):
        return reference.rotate(reference.rms_norm(x, norm, 1e-6) if normed else x, rates)

    def head(q, k, v):
        return reference.attend(prepared(q, norms[0]), prepared(k, norms[1]), v, arithmetic, window)

    shape = attention_shape(heads, kv_heads, rates, window)
    got = tree_attention(
        kernels, qkv.reshape(len(qkv), -1), apart(*lengths), *shape, norms if normed else (), arithmetic
    )
    norms = [kernels.vector(norm, arithmetic) for norm in norms]  # As a model holds them.
    assert same_bits(got, by_head(head, qkv, lengths, heads))


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("column", [16, 32], ids=["key", "value"])
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_reaches_later_tokens_only(kernels, arithmetic, column, fault):
    shape = *attention_shape(1, 1, np.ones(8, F32)), (), arithmetic
    qkv = normal(0, 10, 48)
    clean = tree_attention(kernels, qkv, apart(10), *shape)
    qkv[5, column : column + 16] = fault
    faulty = tree_attention(kernels, qkv, apart(10), *shape)
    assert same_bits(faulty[:5], clean[:5])
    assert np.isnan(faulty[5:]).all()


def test_lora_is_merged_before_rounding(kernels):
    weight, a, b = normal(0, 40, 24), normal(1, 3, 24), normal(2, 40, 3)
    assert same_bits(kernels.merge_lora(weight, a, b, 0.3), weight + reference.chain(b, a.T) * F32(0.3))
