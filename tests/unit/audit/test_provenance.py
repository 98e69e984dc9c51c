"""A record says which adapter and which KV its tokens came from, and every reader respects that."""

import asyncio
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from tests.support.collecting import write_jsonl
from tests.support.engines import Hold, prompt, seeded, small_engine
from tests.support.rows import run, tokens_of
from tests.support.tiny import write_tiny_model
from trueroll.core import DataError, Request
from trueroll.rollouts import Turn, episode_rows
from trueroll.train import RolloutBatch

PARAMS = seeded(max_tokens=30)


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("other"), seed=1)


def straddling_row(tiny_model, other_model, mode):
    """Nine tokens from the first weights, then an update."""

    async def sample(engine):
        hold = Hold.after_tokens(engine, 9)
        sampling = asyncio.create_task(engine.complete(Request(prompt(20), PARAMS)))
        await hold.wait()
        await asyncio.to_thread(engine.update_weights, other_model, version="1", running=mode)
        return (await sampling)[0]

    with small_engine(tiny_model) as engine:
        return episode_rows([Turn.of(asyncio.run(sample(engine)), PARAMS, engine.info)], episode="e")[0]


@pytest.fixture
def kept(tiny_model, other_model):
    return straddling_row(tiny_model, other_model, "keep")


def exported(rows, tmp_path, capsys):
    path, out = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet"
    assert run(capsys, "export", path, "--out", out)[0] == 0
    return pq.read_table(out).to_pylist()


def test_tokens_on_stale_kv_are_not_bit_exact_and_verify_says_why(kept, verify, other_model):
    [entry] = kept["trueroll"]["turns"]
    assert (entry["bit_exact"], entry["stale_kv_start"]) == (False, 9)
    report = verify([kept], "--model", f"1={other_model}")
    assert (report["exit"], report["verdict"], report["names"]) == (1, "unverified", ["stale_kv"])
    assert (report["problems"], report["draws_checked"], report["stale_tokens"]) == ([], 9, 21)
    assert "stale KV" in verify([kept], model=None)["notes"][0]


def test_a_recomputing_update_stays_exact(tiny_model, other_model, verify):
    row = straddling_row(tiny_model, other_model, "recompute")
    assert verify([row], "--model", f"1={other_model}")["verdict"] == "exact"


def test_stale_kv_does_not_excuse_the_tokens_before_it(kept, verify, other_model):
    tokens_of(kept)["generation_log_probs"][4] -= 1e-4
    report = verify([kept], "--model", f"1={other_model}")
    assert (report["verdict"], report["problems"][0]["token"]) == ("failed", 4)


def test_stale_kv_is_named_in_rows_that_were_stored_as_bit_exact(kept, verify, other_model):
    [entry] = kept["trueroll"]["turns"]
    del entry["stale_kv_start"]
    entry["bit_exact"] = True
    report = verify([kept], "--model", f"1={other_model}")
    assert (report["verdict"], report["names"]) == ("failed", ["stale_kv"])


def test_trainers_are_told_which_tokens_are_stale(kept, tmp_path, capsys):
    [record] = exported([kept], tmp_path, capsys)
    assert (record["bit_exact"], record["turns"][0]["stale_kv_start"]) == (False, 29)
    assert RolloutBatch.from_rollouts([kept]).stale_kv.tolist() == [[False] * 29 + [True] * 21]


@pytest.fixture
def mixed(engine, other_model):
    """A gateway's rows: one from an adapter, which merges to `other_model`, and one from the base."""
    info = replace(engine.info, kind="vllm", arithmetic=None, dtype=None, fingerprint=None)
    with small_engine(other_model) as merged:
        samples = [*merged.generate(prompt(5), PARAMS), *engine.generate(prompt(5), PARAMS)]
    rows = []
    for sample, name in zip(samples, ("sql", None), strict=True):
        spans = [span._replace(fingerprint=None) for span in sample.weight_versions]
        turn = Turn.of(replace(sample, lora_name=name, weight_versions=spans), PARAMS, info)
        rows += episode_rows([turn], episode=str(name))
    return rows


def test_an_adapters_turn_is_scored_only_with_the_adapter(mixed, verify, tiny_model, other_model):
    for base in (tiny_model, f"default={tiny_model}"):
        report = verify(mixed, model=base)
        assert (report["verdict"], report["unverified"]) == ("unverified", {"sql@default": 30})
        assert (report["gap"]["equal"], report["causes"]) == (30, [])
    assert verify(mixed, "--model", f"sql@default={other_model}")["verdict"] == "exact"
    assert verify(mixed, "--model", f"sql@default={tiny_model}")["verdict"] == "failed"


def test_trainers_are_told_the_adapter(mixed, tmp_path, capsys):
    assert [record["turns"][0]["lora_name"] for record in exported(mixed, tmp_path, capsys)] == ["sql", None]
    assert RolloutBatch.from_rollouts(mixed[:1]).lora_names == ("sql",)
    with pytest.raises(DataError, match="different policies, 'sql' and the base model"):
        RolloutBatch.from_rollouts(mixed)
    batch = RolloutBatch.from_rollouts(mixed, strict=False)
    assert batch.lora_names == ("sql", None)
    assert batch.lora_ids.tolist() == [[-1] * 5 + [0] * 30, [-1] * 5 + [1] * 30]
