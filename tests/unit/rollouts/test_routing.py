"""Routed experts stay aligned with their tokens, from a sample to a trainer's batch."""

import base64
import io
import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.collecting import write_jsonl
from tests.support.experts import ENCODINGS, SHAPE, experts, sent
from tests.support.turns import turn_after
from trueroll.core import BackendError, DataError, Routing, Sample, SamplingParams, WeightSpan
from trueroll.rollouts import Rollout, episode_rows, flatten
from trueroll.train import RolloutBatch

UNROUTED = np.full((1, *SHAPE), -1)


def piece(ids, routed=None):
    """After a prompt of three tokens."""
    return Sample(
        prompt_token_ids=[1, 2, 3],
        token_ids=ids,
        logprobs=[-1.0] * len(ids),
        logprobs_mode="processed_logprobs",
        routed_experts=routed,
        routing_shape=SHAPE,
    )


def row_with(first, second, shape=SHAPE):
    """Two turns, which end after 4 and 8 tokens."""
    one = turn_after(None, 0)
    turns = zip((one, turn_after(one, 1)), (first, second), strict=True)
    turns = [replace(turn, routed_experts=value, routing_shape=shape) for turn, value in turns]
    return json.loads(json.dumps(episode_rows(turns, episode="e", reward=1.0)[0]))


@pytest.mark.parametrize("source", ENCODINGS)
def test_each_encoding_decodes_and_converts_to_the_others(source):
    routing = Routing.decode(sent(experts(5), source), SHAPE)
    assert routing.ids.tolist() == experts(5).tolist()
    assert routing.encode() == sent(experts(5), source)
    assert routing.encode("int32") == sent(experts(5), "int32")
    assert np.load(io.BytesIO(base64.b64decode(routing.encode("npy")))).tolist() == experts(5).tolist()
    assert all(Routing.decode(routing.encode(other), SHAPE) == routing for other in ENCODINGS)


def npy(header):
    return base64.b64encode(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header).decode()


@pytest.mark.parametrize(
    "value",
    [
        "opaque",
        7,
        [[1, 2]],
        [[[1, 2]], [[1]]],
        [[[0.5]]],
        [[[2**70]]],
        [[[-2]]],
        "nrlre1:int16:9x1x2:AAABAAIAAwA=",
        {"data": "AAAA", "shape": [1, 1, 3], "dtype": "O"},
        {"data": "AAAA", "shape": [1, 1, 3], "start": -1},
        sent(experts(5), "int32")[:-8],
        sent(experts(5), "npy")[:-8],
        npy(b"{'descr': '|u1', 'fortran_order': False, 'shape': (1000000, 1000000, 8)}"),
        npy(b"{'descr': ("),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_not_routing_is_passed_on_whole_and_never_cut(value):
    sample = piece([7, 8, 9], value)
    assert sample.routing is None
    assert sample.head(3).routed_experts == sample.routed_experts_as("npy") == value
    with pytest.raises(BackendError, match="routed experts cannot be aligned"):
        sample.head(2)


def test_bare_int32_is_not_read_without_its_shape():
    assert Routing.decode(sent(experts(5), "int32")) is None


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("count", [0, 1, 3, 9])
def test_head_cuts_them_in_their_own_encoding(encoding, count):
    kept = piece([7, 8, 9], sent(experts(5), encoding)).head(count)
    assert kept.routed_experts == sent(experts(2 + min(count, 3)), encoding)


def test_a_streams_last_piece_is_cut_by_the_tokens_that_it_loses():
    pieces = [piece([7, 8]), piece([9, 10], sent(experts(6), "npy")).head(1)]
    assert Sample.join(pieces).routing == Routing(experts(5))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_resumed_sample_keeps_the_routing_that_sampled_each_token(encoding):
    before, after = experts(4), experts(6, salt=50)
    parts = [piece([7, 8], sent(before, encoding)), piece([9, 10], sent(after, encoding))]
    assert Sample.join(parts).routed_experts == sent(np.concatenate([before, after[4:]]), encoding)
    assert Sample.join([parts[0], piece([])]).routing == Routing(before)
    assert Sample.join([parts[0], piece([9])]).routed_experts is None
    assert Sample.join([piece([7, 8], "first"), piece([9], "whole")]).routed_experts == "whole"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_flatten_parquet_and_batches_carry_them(encoding, tmp_path, trueroll):
    first, second = experts(3), experts(7, salt=50)
    row = row_with(sent(first, encoding), sent(second, encoding))
    expected = np.concatenate([first, second[3:], UNROUTED]).tolist()
    assert flatten(Rollout.from_row(row))[0].routed_experts.tolist() == expected

    path, out = write_jsonl(tmp_path / "r.jsonl", [row]), tmp_path / "r.parquet"
    assert trueroll("verify", path)[0] == trueroll("export", path, "--out", out)[0] == 0
    assert pq.read_table(out)["routed_experts"].to_pylist() == [expected]

    [short] = episode_rows([replace(turn_after(None, 0), routed_experts=first.tolist())], episode="s")
    tail, gap = [*first.tolist(), *UNROUTED.tolist()], UNROUTED.tolist() * 4
    padded = RolloutBatch.from_rollouts([row, short], padding_side="left")
    assert padded.routed_experts.tolist() == [expected, gap + tail]
    assert RolloutBatch.from_rollouts([row, short], packed=True).routed_experts.tolist() == [expected + tail]


def test_a_batch_of_samples_carries_them():
    batch = RolloutBatch.from_samples([piece([7], sent(experts(3), "int32"))], SamplingParams())
    assert batch.routed_experts.tolist() == [np.concatenate([experts(3), UNROUTED]).tolist()]


def test_the_filler_for_a_turns_last_token_is_not_taken_for_routing():
    first, second = experts(4), experts(8, salt=50)
    [flat] = flatten(Rollout.from_row(row_with(sent(first, "nrlre1"), sent(second, "nrlre1"))))
    assert flat.routed_experts.tolist() == np.concatenate([first[:3], second[3:7], UNROUTED]).tolist()


@pytest.mark.parametrize(
    ("second", "status", "said"),
    [(sent(experts(7), "int32"), 0, "unknown encoding"), (sent(experts(11), "npy"), 1, "cover 11 positions")],
    ids=["no shape", "left uncut"],
)
def test_stored_routing_that_cannot_be_aligned_is_kept_and_named(
    second, status, said, tmp_path, trueroll, caplog
):
    row = row_with(sent(experts(3), "npy"), second, shape=None)
    path, out = write_jsonl(tmp_path / "r.jsonl", [row]), tmp_path / "r.parquet"
    code, printed, _ = trueroll("verify", path)
    assert (code, said in printed) == (status, True)
    assert trueroll("export", path, "--out", out)[0] == 0
    [record] = pq.read_table(out).to_pylist()
    assert (record["routed_experts"], json.loads(record["turns"][1]["undecoded_experts"])) == (None, second)
    assert "undecoded_experts" in caplog.text
    with pytest.raises(DataError, match="routed experts cannot be decoded"):
        RolloutBatch.from_rollouts([row])
    assert RolloutBatch.from_rollouts([row], strict=False).routed_experts is None


def test_stored_routing_that_runs_past_a_stop_string_is_cut(tmp_path, trueroll):
    turn = replace(turn_after(None, 0), routed_experts=sent(experts(9), "npy"))
    assert turn.routing is None
    stopped = replace(turn, stop_reason="</code>")
    assert stopped.routing == Routing(experts(3))
    path = write_jsonl(tmp_path / "r.jsonl", episode_rows([stopped], episode="e"))
    assert trueroll("verify", path)[0] == 0


def test_parts_from_two_weight_versions_are_not_given_the_last_parts_routing():
    parts = [replace(piece([7], "opaque"), weight_versions=[WeightSpan(version, 0, 1)]) for version in "01"]
    with pytest.raises(BackendError, match="resumed on other weights"):
        Sample.join(parts)
