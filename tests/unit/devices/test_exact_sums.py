"""Arithmetic 2: every instruction set gives the reference's bits, and no sum can pass 2**24."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.reference import chains
from tests.reference import exact_sums as reference
from tests.support.arrays import apart, attention_shape, by_head, normal, same_bits, tree_attention
from trueroll.core.arithmetic import INT16
from trueroll.devices.cpu import Kernels, available_isas

F32 = np.float32


@pytest.fixture(scope="module", params=available_isas())
def kernels(request):
    return Kernels(threads=3, isa=request.param)


def uneven(seed, rows, width):
    """Rows with outliers, which give integers above 2048; and rows of zeros, denormals and huge values."""
    x = normal(seed, rows, width) * np.exp(normal(seed + 100, rows, width) * F32(1.5))
    for row, scale in zip(range(2, rows), (0, 1e-42, 1e-15, 1e12), strict=False):
        x[row] *= F32(scale)
    return x


@pytest.mark.parametrize("stored", [F32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (64, 128), (75, 301)])
def test_linear_matches_the_reference_for_any_number_of_rows(kernels, stored, outputs, inputs):
    x, weights, bias = uneven(0, 101, inputs), uneven(1, outputs, inputs).astype(stored), normal(2, outputs)
    matrix, unbiased = kernels.pack([weights], INT16, [bias]), kernels.pack([weights], INT16)
    expected = reference.linear(x, weights.astype(F32), bias)
    for rows in [*range(27), 48, 49, 101]:
        assert same_bits(kernels.linear(x[:rows], matrix), expected[:rows])
    assert same_bits(kernels.linear(x, unbiased), reference.linear(x, weights.astype(F32)))
    assert same_bits(kernels.rounded(weights, INT16), reference.rounded_weights(weights.astype(F32)))


def test_denormals_are_kept(kernels):
    x, weight = normal(0, 3, 40), normal(1, 40) * F32(1e-40)
    y = kernels.rms_norm(x, weight, 1e-6, INT16)
    assert same_bits(y, reference.rms_norm(x, weight, 1e-6))
    assert 0 < abs(y).max() < 2.0**-126


@pytest.mark.parametrize("width", [1, 15, 16, 100, 5000])
def test_row_kernels_match_the_reference(kernels, width):
    x, weight = np.vstack([uneven(0, 20, width), np.ones((1, width), F32)]), normal(1, width)
    assert same_bits(kernels.rms_norm(x, weight, 1e-5, INT16), reference.rms_norm(x, weight, 1e-5))
    assert same_bits(kernels.swiglu(np.hstack([x, x[::-1]]), "silu", INT16), chains.swiglu(x, x[::-1]))


@pytest.mark.parametrize(
    ("lengths", "dim", "window", "normed"),
    [
        ([67, 1, 18], 2, 0, False),
        ([150, 33], 12, 9, True),
        ([130], 80, 70, False),
        ([70], 256, 0, True),
        ([1100], 4, 0, False),
        ([1100], 4, 50, False),
    ],
)
def test_attention_matches_the_reference(kernels, lengths, dim, window, normed):
    heads, kv_heads = (4, 2) if max(lengths) < 1000 else (1, 1)
    qkv = normal(0, sum(lengths), heads + 2 * kv_heads, dim) * np.exp(normal(3, sum(lengths), 1, dim))
    rates, norms = (0.6 ** np.arange(dim // 2)).astype(F32), (normal(1, dim), normal(2, dim))

    def head(q, k, v):
        if normed:
            q, k = reference.rms_norm(q, norms[0], 1e-6), reference.rms_norm(k, norms[1], 1e-6)
        return reference.attend(chains.rotate(q, rates), chains.rotate(k, rates), v, window)

    shape = attention_shape(heads, kv_heads, rates, window)
    got = tree_attention(
        kernels, qkv.reshape(len(qkv), -1), apart(*lengths), *shape, norms if normed else (), INT16
    )
    assert same_bits(got, by_head(head, qkv, lengths, heads))


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("column", [0, 130, 299])
def test_a_fault_in_an_input_spoils_its_whole_row_and_no_other(kernels, fault, column):
    x, matrix, weight = normal(0, 9, 300), kernels.pack([normal(1, 40, 300)], INT16), normal(2, 300)
    for kernel in (lambda: kernels.linear(x, matrix), lambda: kernels.rms_norm(x, weight, 1e-6, INT16)):
        x[4, column] = 1
        clean = kernel()
        x[4, column] = fault
        assert np.isnan(kernel()[4]).all()
        assert same_bits(np.delete(kernel(), 4, 0), np.delete(clean, 4, 0))


@pytest.mark.parametrize("fault", [np.nan, np.inf, 3e38])
def test_weights_with_no_finite_step_are_reported(kernels, fault):
    weights = normal(0, 3, 300)
    weights[1, 140:150] = fault
    assert kernels.pack([normal(1, 3, 300), weights], INT16).finite == [True, False]


# ---- The bound ----


def hostile_vectors(width):
    """Any floats; and few distinct magnitudes, for which the roundings of all entries go the same way."""
    top = float(F32(1e36))
    anything = arrays(F32, width, elements=st.floats(-top, top, width=32))
    levels = st.tuples(st.integers(0, width), st.floats(0, 1, width=32), st.integers(-140, 100))
    stepped = levels.map(lambda c: np.ldexp(np.where(np.arange(width) < c[0], 1, c[1]), c[2]).astype(F32))
    return anything | stepped


def squared_length(x):
    return int((reference.to_radius(x, reference.length(x)).integers ** 2).sum(-1).max())


@given(st.sampled_from([1, 2, 128, 256]).flatmap(hostile_vectors))
def test_no_vector_scales_to_a_length_past_the_bound(x):
    """By Cauchy-Schwarz, the magnitudes of two vectors' products then add up to at most 2**24."""
    assert squared_length(x) <= 2**24


def worst_cases(width):
    """Some entries at the top, and the rest just below a half step of `length`, which reads them short."""
    rests = (np.arange(0, 2048, 3) + 0.499) / 2048
    rows = [np.where(np.arange(width) < tops, 1, rests[:, None]) for tops in (1, 2, 3, 4, 16, width)]
    return np.vstack(rows).astype(F32)


def test_the_bound_holds_where_every_rounding_goes_against_it_and_is_nearly_reached():
    assert 0.985 * 2**24 < squared_length(worst_cases(256)) <= 2**24
    assert reference.PAGE * reference.LEVELS**2 <= 2**24


def test_control_a_larger_radius_passes_the_bound(monkeypatch):
    monkeypatch.setattr(reference, "RADIUS", 4095)
    assert squared_length(worst_cases(256)) > 2**24


@given(hostile_vectors(64))
def test_no_weight_or_value_of_attention_passes_its_levels(x):
    assert abs(reference.to_levels(x, reference.TINY).integers).max() <= reference.LEVELS


def test_the_kernels_are_exact_at_the_bound(kernels):
    x = worst_cases(128)[::40]
    assert same_bits(kernels.linear(x, kernels.pack([-x], INT16)), reference.linear(x, -x))


def test_the_reference_is_near_real_numbers():
    x, weights = normal(0, 8, 500), normal(1, 32, 500)
    # A step is about sqrt(128) / 4064, so each factor's rounding error has a deviation of 0.0008.
    assert abs(reference.linear(x, weights) - x @ weights.T).max() < 6 * 0.0008 * math.sqrt(2 * 500)
