"""Advantages by group, and batches from what `export` wrote."""

from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.random_rows import random_rows
from tests.support.rows import gym_row
from trueroll.core import DataError, Mask, Routing, SamplingParams
from trueroll.rollouts import Rollout, RolloutWriter, Turn, episode_rows, read_exported, read_rollouts
from trueroll.rollouts.parquet import write_parquet
from trueroll.train import RolloutBatch

STORED = Path(__file__).parents[1] / "rollouts"


def turn(prompt, output, **more):
    more = {"params": SamplingParams(), "items": [{"type": "message", "role": "assistant"}]} | more
    return Turn(prompt_token_ids=prompt, token_ids=output, logprobs=[-0.1] * len(output), **more)


def episode(name, group, reward, turns=None, **more):
    return episode_rows(turns or [turn([1], [2])], episode=name, group=group, reward=reward, **more)


def test_an_episode_counts_once_and_a_dropped_reply_not_at_all():
    forked = [
        turn([1], [2]),
        turn([1], [3], id=1, fork="retry"),
        turn([1, 3, 4], [5], id=2, parent=1),
        turn([9], [9], id=3, fork="sub_agent"),
    ]
    rows = [*episode("a", "x", 1.0, forked), *episode("b", "x", 0.0), *episode("c", "x", None)]
    rows += [*episode("a", "y", 0.1), *episode("a", "y", 0.1), *episode("a", "y", 0.1)]
    batch = RolloutBatch.from_rollouts(rows)
    assert batch.advantages().tolist() == [0.5, 0.5, 0, -0.5, 0, 0, 0, 0]
    assert batch.advantages(normalize=True)[:4].tolist() == pytest.approx(
        [0.70711, 0.70711, 0, -0.70711], 1e-4
    )
    assert (batch.groups, batch.episode_ids.tolist()) == (("x", "y"), [0, 0, -1, 1, 2, 3, 4, 5])


def test_an_id_that_is_used_again_keeps_its_further_branches():
    forked = [turn([1], [2]), turn([9], [9], id=1, fork="sub_agent")]
    batch = RolloutBatch.from_rollouts(episode("a", "x", 0.0) + episode("a", "x", 1.0, forked))
    assert (batch.episode_ids.tolist(), batch.advantages().tolist()) == ([0, 1, 1], [-0.5, 0.5, 0.5])


def test_the_turns_before_a_dropped_reply_keep_their_advantage_when_the_next_turn_forks():
    result, error = ({"type": "message", "role": "user", "content": text} for text in ("Result.", "Error."))
    turns = [
        turn([1], [2]),
        turn([1, 2, 3], [4], id=1, parent=0, context=[result]),
        turn([1, 3, 5], [6], id=2, parent=0, context=[result, error], fork="reasoning_dropped"),
    ]
    batch = RolloutBatch.from_rollouts(
        episode("a", "x", 1.0, turns) + episode("b", "x", 0.0, [turn([1], [7])])
    )
    per_token = batch.advantages()[batch.sequence_ids][batch.loss_mask]
    assert sorted(zip(batch.input_ids[batch.loss_mask].tolist(), per_token.tolist(), strict=True)) == [
        (2, 0.5),
        (4, 0),
        (6, 0.5),
        (7, -0.5),
    ]


@pytest.mark.parametrize(("group", "reward", "cause"), [(None, 1.0, "no group"), ("x", None, "has a reward")])
def test_advantages_are_never_guessed(group, reward, cause):
    with pytest.raises(DataError, match=cause):
        RolloutBatch.from_rollouts(episode("a", group, reward)).advantages()


def assert_same(one, other):
    for spec in fields(one):
        ours, theirs = getattr(one, spec.name), getattr(other, spec.name)
        if isinstance(ours, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True, msg=spec.name)
        elif spec.name == "_turns":
            assert [t._replace(params=replace(t.params, seed=None)) for t in ours] == theirs
        elif spec.name != "_edits":
            assert ours == theirs, spec.name


def test_an_export_gives_the_batch_of_its_rollouts_and_keeps_their_own_keys(tmp_path):
    def routed(length):
        return Routing(np.arange(length * 4, dtype=np.uint8).reshape(length, 2, 2)).encode()

    top_k, mask = SamplingParams(top_k=2000), Mask.from_rows([range(2000), [3, 4]])
    first = turn([1], [2, 3], params=top_k, mask=mask, routed_experts=routed(2), stale_kv_start=1)
    second = turn([1, 2, 3, 4], [5], id=1, parent=0, routed_experts=routed(4), output_start=3)
    own = {"answer": 12, "tags": ["é", None]}
    rows = episode("a", "x", 1.0, [first, second], extra=own, turn_rewards={1: -2.0}) + episode("b", "x", 0.0)
    rollouts = [*map(Rollout.from_row, rows), *read_rollouts(STORED / "format-1-int16.jsonl")]
    write_parquet(rollouts, out := tmp_path / "out.parquet")

    options = {"eos_token_ids": [2], "strict": False}
    direct = RolloutBatch.from_rollouts(rollouts, **options)
    assert direct.turn_rewards[0, :5].nan_to_num(9).tolist() == [9, 9, 9, 9, -2]
    assert_same(direct, RolloutBatch.from_parquet(out, **options))
    assert_same(direct, RolloutBatch.from_rollouts(pq.read_table(out).to_pylist(), **options))
    assert next(read_exported(out)).row == own


def test_the_parts_of_a_broken_gym_row_stay_one_episode_in_an_export(tmp_path):
    broken = gym_row(([1], [2], [-1.0]), ([7], [8], [-1.0])) | {"_ng_task_index": 0, "_ng_rollout_index": 0}
    whole = gym_row(([1], [2], [-1.0]), reward=0.0) | {"_ng_task_index": 0, "_ng_rollout_index": 1}
    write_parquet(map(Rollout.from_row, [broken, whole]), out := tmp_path / "out.parquet")
    assert RolloutBatch.from_parquet(out, params=SamplingParams()).advantages().tolist() == [0.5, 0.5, -0.5]


def test_an_export_of_the_first_release_reads_and_other_files_are_refused(tmp_path):
    write_parquet(read_rollouts(STORED / "format-1.jsonl"), out := tmp_path / "out.parquet")
    records = pq.read_table(out).drop_columns(["group", "part", "extra"]).to_pylist()
    for entry in (entry for record in records for entry in record["turns"]):
        for key in ("id", "fork", "reward", "logits_processors"):
            del entry[key]
    assert len(RolloutBatch.from_rollouts(records, strict=False, eos_token_ids=[2])) == len(records)
    pq.write_table(
        pq.read_table(out).drop_columns(["loss_mask", "turns"]), other := tmp_path / "other.parquet"
    )
    for path, cause in ((other, "'turns' is missing"), (STORED / "format-1.jsonl", "Cannot read")):
        with pytest.raises(DataError, match=cause):
            RolloutBatch.from_parquet(path)


@pytest.mark.parametrize("seed", range(5))
def test_lists_and_arrays_give_the_same_batch(tmp_path, seed):
    rows, path, out = random_rows(seed), tmp_path / "r.jsonl", tmp_path / "r.parquet"
    with RolloutWriter(path) as writer:
        writer.append(rows)
    write_parquet(read_rollouts(path, arrays=True), out)
    options = {"params": SamplingParams(), "packed": bool(seed % 2)}
    exported = RolloutBatch.from_parquet(out, **options)
    assert_same(RolloutBatch.from_rollouts(pq.read_table(out).to_pylist(), **options), exported)
    from_lists = RolloutBatch.from_rollouts(rows, **options)
    from_arrays = RolloutBatch.from_rollouts(read_rollouts(path, arrays=True), **options)
    for name in ("input_ids", "loss_mask", "logprobs", "mask_offsets", "mask_ids", "temperatures"):
        assert getattr(from_lists, name).equal(getattr(from_arrays, name)), name
        assert getattr(from_lists, name).equal(getattr(exported, name)), name


def test_no_rollout_is_left_out_of_a_batch_in_silence(caplog):
    whole, without_ids = gym_row(([1], [2], [-1.0])), gym_row()
    never_replied = gym_row() | {"response": {"output": []}}
    with pytest.raises(DataError, match=r"rollout 1 have no token ids.*skip_without_ids"):
        RolloutBatch.from_rollouts([whole, without_ids], params=SamplingParams())
    batch = RolloutBatch.from_rollouts([never_replied, whole], params=SamplingParams())
    assert (batch.origins.tolist(), "leaves out 1 rollouts" in caplog.text) == ([1], True)
    rows = [whole, without_ids, never_replied]
    batch = RolloutBatch.from_rollouts(rows, params=SamplingParams(), skip_without_ids=True)
    assert (batch.origins.tolist(), "leaves out 2 rollouts" in caplog.text) == ([0], True)
