"""The sampling kernel against a reference that sorts the row and uses exact integers."""

import numpy as np
import pytest

from tests.reference import sampler as reference
from trueroll.devices.cpu.kernels import Kernels, available_isas
from trueroll.devices.draws import DRAW

F32 = np.float32


@pytest.fixture(scope="module", params=available_isas())
def kernels(request):
    return Kernels(threads=2, isa=request.param)


def draws(count=1, **fields):
    settings = np.zeros(count, DRAW)
    for name, value in ({"temperature": 1, "top_p": 1, "forced": -1, "want_mask": 1} | fields).items():
        settings[name] = value
    return settings


def masks(result):
    return [row.tolist() for row in np.split(result.mask_ids, result.mask_offsets[1:-1])]


def test_the_generator_is_philox():
    assert reference.philox(0, 0, 0) == 0xE169C58D_6627E8D5  # Random123's known answer for zeros.


@pytest.mark.parametrize("size", [1, 7, 203, 2500])
def test_draws_match_the_reference_for_any_mix_of_filters(kernels, size):
    rng, count = np.random.default_rng(size), 80
    logits = (rng.standard_normal((count, size)) * rng.choice([0, 1, 4, 20], (count, 1))).astype(F32)
    logits[::3] = logits[::3].round()  # Ties.
    logits[::4, 1::2] = -np.inf
    settings = draws(
        count,
        row=np.arange(count),
        temperature=rng.choice([0, 0.01, 0.7, 1, 1, 1.3], count),
        top_k=rng.choice([0, 0, 1, 2, 50, 200, 3000], count),
        top_p=rng.choice([1, 1, 1e-30, 0.5, 0.95, 1 - 1e-12], count),
        min_p=rng.choice([0, 0, 0, 1e-20, 0.05, 1], count),
        sglang=rng.integers(0, 2, count),
        seed=rng.integers(0, 2**64, count, np.uint64),
        sample=rng.integers(0, 2**31, count),
        position=rng.integers(0, 2**20, count),
    )
    result = kernels.sample(logits, settings)
    got = list(zip(result.tokens.tolist(), result.logprobs.tolist(), masks(result), strict=True))
    assert got == [reference.sample(row, draw) for row, draw in zip(logits, settings, strict=True)]

    settings["want_mask"] = 0
    unmasked = kernels.sample(logits, settings)
    settings["forced"] = result.tokens
    for other in (unmasked, kernels.sample(logits, settings)):
        assert other.tokens.tolist() == result.tokens.tolist()
        assert other.logprobs.tobytes() == result.logprobs.tobytes()
        assert len(other.mask_ids) == 0


def test_a_logprob_can_be_replayed_from_the_masked_logits_alone(kernels):
    logits = np.random.default_rng(0).standard_normal((1, 5000)).astype(F32) * F32(3)
    result = kernels.sample(logits, draws(temperature=0.8, top_k=50, top_p=0.9))
    replayed = kernels.log_softmax(logits[:, result.mask_ids[::-1]] / F32(0.8))
    assert replayed[0, ::-1].tobytes() == result.mask_logprobs.tobytes()


def test_vllm_and_sglang_read_the_same_settings_differently(kernels):
    logits = np.log([[0.4, 0.3, 0.2, 0.1]]).astype(F32)
    assert masks(kernels.sample(logits, draws(2, top_k=2, top_p=0.5, sglang=[0, 1]))) == [[0], [0, 1]]
    flat = np.zeros((1, 4), F32)
    assert masks(kernels.sample(flat, draws(2, top_p=0.5, sglang=[0, 1]))) == [[0, 1], [0, 1, 2]]


def test_a_forced_id_outside_the_mask_is_impossible_but_an_unfiltered_one_is_not(kernels):
    result = kernels.sample(np.array([[0, -100]], F32), draws(2, forced=1, top_k=[1, 0]))
    assert result.logprobs.tolist() == [-np.inf, -100]


def test_a_row_without_a_distribution_fails_alone(kernels):
    logits = np.zeros((4, 40), F32)
    logits[0, 37], logits[1, 3], logits[2] = np.nan, np.inf, -np.inf
    assert kernels.sample(logits, draws(4, row=np.arange(4))).ok.tolist() == [False, False, False, True]
    assert np.isnan(kernels.log_softmax(logits)).all(axis=1).tolist() == [True, True, True, False]


@pytest.mark.parametrize("k", [0, 1, 20, 150, 300])
def test_top_ids_break_ties_towards_the_lower_id(kernels, k):
    values = np.random.default_rng(0).integers(-5, 5, (3, 300)).astype(F32)
    values[0, 5:] = -np.inf
    assert kernels.top_ids(values, k).tolist() == np.argsort(-values, kind="stable")[:, :k].tolist()


@pytest.mark.parametrize(
    "bad", [{"row": 1}, {"row": -1}, {"forced": 4}, {"top_p": 0}, {"min_p": np.nan}, {"temperature": -1}]
)
def test_settings_are_checked_at_the_boundary(kernels, bad):
    with pytest.raises(ValueError, match=r"range|vocabulary|not there"):
        kernels.sample(np.zeros((1, 4), F32), draws(**bad))
