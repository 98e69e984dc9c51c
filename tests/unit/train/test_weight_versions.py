"""Each token of a batch has the version of the weights that sampled it, whatever the batch was made from."""

import asyncio
import math

import pytest
import torch

from tests.support.engines import Hold
from tests.support.rows import gym_row
from tests.support.training import LAYOUTS, NUCLEUS, load, start, with_lora
from trueroll import Request, SamplingParams
from trueroll.core import DataError, WeightSpan
from trueroll.rollouts import Recorder, Rollout, Turn, episode_rows, read_rollouts
from trueroll.rollouts.parquet import write_parquet
from trueroll.train import ExactPolicy, RolloutBatch


@pytest.fixture(scope="module")
def run(tiny_model):
    """Two conversations. Version 4 replaces version 3 after five tokens of the first one's first turn."""
    policy = ExactPolicy(with_lora(load(tiny_model)), threads=1)

    async def across_an_update(engine):
        hold = Hold.after_tokens(engine, 5)
        task = asyncio.create_task(engine.complete(Request([5, 6, 7], NUCLEUS)))
        await hold.wait()
        await asyncio.to_thread(policy.sync, engine, version="4")
        return await task

    with start(tiny_model, weight_version="3", speculative_tokens=0) as engine:
        (short,) = engine.generate([[9]], NUCLEUS)
        (first,) = asyncio.run(across_an_update(engine))
        (second,) = engine.generate([[5, 6, 7, *first.token_ids, 8, 8]], NUCLEUS)
        return policy, [[first, second], [short]], engine.info


def batch_from(source, conversations, info, folder, **options):
    if source == "samples":
        return RolloutBatch.from_samples(conversations, NUCLEUS, **options)
    with Recorder(store := folder / "run.db") as recorder:
        rows = []
        for name, samples in zip("ab", conversations, strict=True):
            turns = [
                Turn.of(sample, NUCLEUS, info, id=place, parent=place - 1 if place else None)
                for place, sample in enumerate(samples)
            ]
            rows += episode_rows(turns, episode=name)
            for turn in turns:
                recorder.add_turn(name, turn)
            recorder.finish(name)
    if source == "parquet":
        write_parquet(map(Rollout.from_row, rows), folder / "run.parquet")
        return RolloutBatch.from_parquet(folder / "run.parquet", **options)
    return RolloutBatch.from_rollouts(rows if source == "rows" else read_rollouts(store), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("source", ["samples", "rows", "store", "parquet"])
def test_a_sample_that_spans_an_update_is_split_at_the_right_token(run, source, layout, tmp_path):
    policy, conversations, info = run
    batch = batch_from(source, conversations, info, tmp_path, **LAYOUTS[layout])
    sampled = batch.loss_mask
    assert batch.weight_versions[sampled].tolist() == [3] * 5 + [4] * (7 + 12) + [3] * 12
    assert batch.weight_labels == ("3", "4")
    assert torch.equal(batch.weight_label_ids, torch.where(sampled, batch.weight_versions - 3, -1).long())
    assert batch.weight_versions[~sampled].isnan().all()
    with torch.no_grad():
        is_exact = policy(batch).logprobs == batch.logprobs
    assert torch.equal(is_exact & sampled, 4 - batch.weight_versions == 0)


def rollout(*spans):
    turn = Turn(
        prompt_token_ids=[1],
        token_ids=[2, 3],
        logprobs=[-1, -1],
        params=SamplingParams(),
        weight_versions=spans,
    )
    return Rollout(row={}, turns=[turn], input=[], output=[], reward=None)


@pytest.mark.parametrize(
    ("label", "number"),
    [("0", 0), ("7+1", 7), ("7#2", 7), ("7+3#2", 7), ("9" * 15, 10**15 - 1)]
    + [(label, math.nan) for label in ("default", "default+1", "step_7", "1.5", "-1", "", "9" * 16)],
)
def test_a_label_gives_the_number_that_the_trainer_sent_and_no_other(label, number):
    batch = RolloutBatch.from_rollouts([rollout(WeightSpan(label, 1, 2))])
    assert batch.weight_versions[0].tolist() == pytest.approx([math.nan, math.nan, number], 0, nan_ok=True)
    assert (batch.weight_labels, batch.weight_label_ids.tolist()) == ((label,), [[-1, -1, 0]])


def test_a_row_that_records_no_version_has_none():
    batch = RolloutBatch.from_rollouts([gym_row(([1], [2], [-1.0]))], params=SamplingParams())
    assert batch.weight_versions.isnan().all() and batch.weight_labels == ()


@pytest.mark.parametrize("spans", [[(0, 3)], [(-1, 2)], [(0, 2), (1, 2)]])
def test_spans_that_do_not_fit_their_turn_label_no_token(spans):
    rollouts = [rollout(*(WeightSpan("1", *span) for span in spans)), rollout()]
    with pytest.raises(DataError, match="overlap or lie outside its output"):
        RolloutBatch.from_rollouts(rollouts)
    assert RolloutBatch.from_rollouts(rollouts, packed=True, strict=False).weight_versions.isnan().all()
