"""The micro-batches of verl's exact actor. This needs no verl."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trueroll.core import RequestError
from trueroll.verl.micro_batches import split_by_rows, split_by_tokens, split_further
from trueroll.verl.settings import check_loss_ignores_split

RESPONSES = st.lists(st.integers(0, 1), min_size=1, max_size=4)
SAMPLES = st.lists(st.tuples(st.sampled_from([[5], [6, 5], [7, 7, 7]]), RESPONSES), min_size=1, max_size=20)


def test_a_fixed_number_of_rows_gathers_the_samples_of_each_prompt():
    assert split_by_rows([[5, 1], [6, 1], [5, 0], [6, 2]], rows=2) == [[2, 0], [1, 3]]


@given(SAMPLES, st.integers(7, 40), st.data())
def test_every_row_runs_once_within_the_limit_and_a_group_that_fits_stays_whole(samples, limit, data):
    prompts = [prompt for prompt, _ in samples]
    sequences = [prompt + response for prompt, response in samples]
    batches = split_by_tokens(sequences, prompts, limit)
    for prompt in prompts:
        group = {row for row, other in enumerate(prompts) if other == prompt}
        if sum(len(sequences[row]) for row in group) <= limit:
            assert any(group <= set(batch) for batch in batches)

    count = data.draw(st.integers(len(batches), len(samples)))  # What another rank needs.
    batches = split_further(batches, count)
    assert len(batches) == count
    assert sorted(row for batch in batches for row in batch) == list(range(len(samples)))
    assert all(0 < sum(len(sequences[row]) for row in batch) <= limit for batch in batches)


def test_a_sequence_over_the_limit_is_refused():
    with pytest.raises(RequestError, match="max_token_len_per_gpu is 2; set it to at least 3"):
        split_by_tokens([[5, 6, 7]], [[5]], 2)


def test_a_loss_that_is_normalised_by_its_micro_batch_is_refused():
    def check(loss_mode="vanilla", **settings):
        defaults = {"loss_agg_mode": "token-mean", "loss_scale_factor": None, "use_dynamic_bsz": True}
        policy_loss = SimpleNamespace(loss_mode=loss_mode)
        check_loss_ignores_split(SimpleNamespace(policy_loss=policy_loss, **defaults | settings))

    check()
    check("geo_mean", use_dynamic_bsz=False)
    check(loss_agg_mode="seq-mean-token-sum-norm", loss_scale_factor=512)
    with pytest.raises(RequestError, match="use_dynamic_bsz is"):
        check("geo_mean")
    with pytest.raises(RequestError, match="loss_scale_factor is"):
        check(loss_agg_mode="seq-mean-token-sum-norm")
