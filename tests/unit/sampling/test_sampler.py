"""The sampler on given logits, against known values and against transformers' own processors."""

import math
from collections import Counter

import numpy as np
import pytest

from tests.support.engines import small_engine
from trueroll import Request, SamplingParams
from trueroll.core import Candidate, RequestError
from trueroll.devices.cpu import Kernels
from trueroll.sampling import score_logits

KERNELS = Kernels(threads=1)


def score(logits, output_ids, prompt_ids=(0,), eos=(), **settings):
    rows = np.broadcast_to(np.float32(logits), (len(output_ids), np.shape(logits)[-1]))
    request = Request(prompt_ids, SamplingParams(**settings))
    return score_logits(KERNELS, [rows[:2], rows[2:]] if len(rows) > 2 else [rows], request, output_ids, eos)


@pytest.mark.parametrize(
    ("mode", "with_top_p", "with_temperature"),
    [
        ("processed_logprobs", -0.9808, -0.1429),
        ("raw_logprobs", -1.2040, -0.4076),
        ("unfiltered_logprobs", -1.2040, -0.1429),
        ("raw_logits", -1.2040, 2),
        ("processed_logits", -1.2040, 4),
    ],
)
def test_each_mode_reports_its_own_distribution(mode, with_top_p, with_temperature):
    first = score(np.log([0.5, 0.3, 0.15, 0.05]), [1], top_p=0.75, logprobs_mode=mode, logprobs=4)
    second = score([2, 1, 0], [0], temperature=0.5, logprobs_mode=mode, logprobs=-1)
    assert (first.sampling_mask, second.sampling_mask, first.logprobs_mode) == ([[0, 1]], None, mode)
    assert first.logprobs + second.logprobs == pytest.approx([with_top_p, with_temperature], abs=1e-4)
    assert first.drawn_logprobs + second.drawn_logprobs == pytest.approx([-0.9808, -0.1429], abs=1e-4)
    assert first.alternatives[0].chosen == first.alternatives[0].top[1] == (1, first.logprobs[0], 2)
    assert second.alternatives[0].chosen == second.alternatives[0].top[0] == (0, second.logprobs[0], 1)
    assert len(first.alternatives[0].top) == (2 if mode.startswith("processed") else 4)
    assert len(second.alternatives[0].top) == 3


def test_ties_go_to_the_lower_id_and_the_mask_is_the_set_drawn_from():
    samples = [score([3, 1, 1, 1, 0], [0], top_k=2, seed=s, return_mask_logprobs=True) for s in range(200)]
    assert {sample.redrawn_ids[0] for sample in samples} == {0, 1}
    assert all(sample.sampling_mask == [[0, 1]] for sample in samples)
    assert np.exp(samples[0].mask.logprobs).sum() == pytest.approx(1, abs=1e-6)


def test_a_wide_mask_is_never_cut():
    assert score(np.zeros(50_001), [0], top_p=0.99).sampling_mask == [list(range(49_501))]


def test_greedy_has_one_token_in_its_mask_at_logprob_zero():
    sample = score([1, 3, 3], [1, 2], temperature=0, logprobs=2)
    assert (sample.sampling_mask, sample.logprobs) == ([[1], [1]], [0, -math.inf])
    assert sample.alternatives[0].top == (Candidate(1, 0, 1),)
    unfiltered = score([1, 3, 3], [1], temperature=0, logprobs_mode="unfiltered_logprobs")
    assert unfiltered.logprobs == score([1, 3, 3], [1]).logprobs


def test_ranks_count_ties_and_named_ids_keep_their_order():
    (found,) = score(
        [0, 2, 2, 2, 5], [0], logprobs_mode="raw_logits", logprobs=3, logprob_token_ids=[3, 0]
    ).alternatives
    assert found == ((0, 0, 5), ((4, 5, 1), (1, 2, 4), (2, 2, 4)), ((3, 2, 4), (0, 0, 5)))
    (masked,) = score([0, 2, 1], [1], top_k=2, logprob_token_ids=[0], return_sampling_mask=False).alternatives
    assert masked.named == ((0, -math.inf, 3),)


def test_the_conventions_filter_in_different_orders():
    logits = np.log([0.4, 0.3, 0.2, 0.1])
    assert score(logits, [0], top_k=2, top_p=0.5).sampling_mask == [[0]]
    assert score(logits, [0], top_k=2, top_p=0.5, convention="sglang").sampling_mask == [[0, 1]]


@pytest.mark.parametrize(
    ("convention", "expected"),
    [
        ("vllm", [8 / 2, (8 + 4) / 2 - 2 * 0.5 - 1, -8 * 2 - 0.5 - 1, 8]),
        ("sglang", [8, (8 - 2 * 0.5 - 1) / 2 + 4, (-8 - 0.5 - 1) * 2, 8]),
    ],
)
def test_the_conventions_penalise_in_different_orders_and_scopes(convention, expected):
    settings = {
        "repetition_penalty": 2,
        "frequency_penalty": 0.5,
        "presence_penalty": 1,
        "logit_bias": {1: 4},
    }
    shown = {"logprobs_mode": "processed_logits", "logprob_token_ids": range(4)}
    sample = score([8, 8, -8, 8], [1, 2, 1, 3], convention=convention, **settings, **shown)
    assert [candidate.logprob for candidate in sample.alternatives[-1].named] == expected


def test_min_tokens_hides_every_stop_id_even_with_ignore_eos():
    sample = score(
        np.zeros(5), [0] * 3, eos=[1, 2], min_tokens=2, stop_token_ids=[4], ignore_eos=True, min_p=0.1
    )
    assert sample.sampling_mask == [[0, 3], [0, 3], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("convention", ["vllm", "sglang"])
def test_a_banned_id_stays_hidden_whatever_its_bias(convention):
    settings = {"logit_bias": {1: 50}, "presence_penalty": -1, "min_p": 0.01, "convention": convention}
    sample = score(np.zeros(4), [0, 1, 0], banned_token_ids=[1, 3], **settings)
    assert sample.sampling_mask == [[0, 2]] * 3
    assert sample.logprobs[1] == -math.inf


def test_masks_and_logprobs_match_transformers_processors():
    torch = pytest.importorskip("torch")
    from transformers.generation import logits_process as hf

    chain = hf.LogitsProcessorList(
        [
            hf.RepetitionPenaltyLogitsProcessor(1.4),
            hf.TemperatureLogitsWarper(0.8),
            hf.MinPLogitsWarper(0.002),
            hf.TopKLogitsWarper(30),
            hf.TopPLogitsWarper(0.93),
        ]
    )
    logits = np.random.RandomState(0).normal(0, 2, (50, 100)).astype(np.float32)
    ids, expected = [3, 4, 5], []
    for row in logits:
        expected.append(chain(torch.tensor([ids]), torch.tensor(row[None]))[0].log_softmax(0).numpy())
        ids.append(int(expected[-1].argmax()))
    settings = {"repetition_penalty": 1.4, "temperature": 0.8, "min_p": 0.002, "top_k": 30, "top_p": 0.93}
    sample = score(logits, ids[3:], ids[:3], **settings)
    assert sample.sampling_mask == [np.flatnonzero(row > -np.inf).tolist() for row in expected]
    assert sample.logprobs == pytest.approx([row.max() for row in expected], abs=1e-5)  # A few float32 steps.


def test_rows_must_match_the_ids():
    for rows in (0, 1, 3):
        with pytest.raises(RequestError, match="rows of logits"):
            score_logits(KERNELS, [np.zeros((1, 4), np.float32)] * rows, Request([0]), [1, 2])


def chi_square_excess(tokens, probabilities):
    """In standard deviations above what chance gives."""
    counts, total = Counter(tokens), len(tokens)
    statistic = sum((counts[token] - total * p) ** 2 / (total * p) for token, p in probabilities.items())
    freedom = len(probabilities) - 1
    return (statistic - freedom) / math.sqrt(2 * freedom)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2.5},
        {"top_k": 20, "top_p": 0.9, "temperature": 0.8},
        {"min_p": 0.05, "logit_bias": {7: 4}},
    ],
    ids=str,
)
def test_draws_follow_the_reported_logprobs(tiny_model, settings):
    def probabilities(**changed):
        params = SamplingParams(**settings | changed, logprobs=-1, max_tokens=1)
        return {
            c.token_id: math.exp(c.logprob) for c in engine.generate([5, 6], params)[0].alternatives[0].top
        }

    with small_engine(tiny_model) as engine:
        reported = probabilities()
        by_index = engine.generate([5, 6], SamplingParams(**settings, n=8000, seed=1, max_tokens=1))
        by_seed = engine.generate(
            [[5, 6]] * 2000, [SamplingParams(**settings, seed=s, max_tokens=1) for s in range(2000)]
        )
    assert sum(reported.values()) == pytest.approx(1, abs=1e-5)
    for samples in (by_index, by_seed):
        assert all(math.exp(sample.logprobs[0]) == reported[sample.token_ids[0]] for sample in samples)
        assert chi_square_excess([sample.token_ids[0] for sample in samples], reported) < 4
    # The control: the same test rejects a temperature that is off by a quarter.
    flatter = {token: p**0.75 / sum(q**0.75 for q in reported.values()) for token, p in reported.items()}
    assert chi_square_excess([sample.token_ids[0] for sample in by_index], flatter) > 8
