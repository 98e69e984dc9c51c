"""Routing from the engine to a record, through `verify` and `export`."""

import asyncio
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.collecting import read_jsonl, write_jsonl
from tests.support.engines import Hold, prompt, seeded, small_engine
from tests.support.experts import sent
from tests.support.families import family_folder, write_family
from tests.support.served import serving
from trueroll import Engine
from trueroll.collect import Environment
from trueroll.core import Request
from trueroll.rollouts import Turn, episode_rows, read_rollouts

PARAMS = seeded(max_tokens=12)
MOE = "qwen3_moe"  # Its middle layer is dense.


@pytest.fixture(scope="module")
def turn():
    with small_engine(family_folder(MOE), enable_return_routed_experts=True) as engine:
        return Turn.of(engine.generate(prompt(20), PARAMS)[0], PARAMS, engine.info)


def rows(turn, ids=None, encoding="npy"):
    return episode_rows(
        [turn if ids is None else replace(turn, routed_experts=sent(ids, encoding))], episode="e"
    )


@pytest.mark.parametrize(("position", "token"), [(3, 0), (25, 6)])
def test_one_wrong_expert_is_found(verify, turn, position, token):
    report = verify(rows(turn), model=family_folder(MOE))
    assert (report["verdict"], report["routing"]) == ("exact", {"positions": 31, "differing": 0})
    ids = turn.routing.ids.copy()
    ids[position, 2, 0] += 1
    report = verify(rows(turn, ids), model=family_folder(MOE))
    [problem] = report["problems"]
    assert (report["verdict"], problem["kind"], problem["token"]) == ("failed", "routed_experts", token)
    assert f"position {position} has in layer 2" in problem["detail"]


def test_the_engines_routing_must_have_its_models_shape(verify, turn):
    report = verify(rows(turn, turn.routing.ids[:, :2]), model=family_folder(MOE))
    assert report["problem_counts"] == {"routed_experts": 1}


def test_another_servers_routing_may_differ_by_a_few_choices_only(verify, turn):
    foreign = replace(turn, bit_exact=False, backend="vllm", arithmetic=None, dtype=None)
    ids = turn.routing.ids[..., ::-1].copy()
    ids[4, 0, 0] = next(expert for expert in range(6) if expert not in ids[4, 0])
    report = verify(rows(foreign, ids, "lists"), model=family_folder(MOE))
    assert (report["routing"], report["problems"]) == ({"positions": 31, "differing": 1}, [])
    report = verify(rows(foreign, np.roll(ids, 1, axis=0), "lists"), model=family_folder(MOE))
    assert (report["verdict"], report["problem_counts"]) == ("failed", {"routed_experts": 1})


def test_each_span_has_the_routing_of_its_own_weights(verify):
    async def sample(engine):
        hold = Hold.after_tokens(engine, 5)
        sampling = asyncio.create_task(engine.complete(Request(prompt(20), PARAMS)))
        await hold.wait()
        await asyncio.to_thread(engine.update_weights, family_folder(MOE, 1), version="1")
        return (await sampling)[0]

    with small_engine(family_folder(MOE), enable_return_routed_experts=True) as engine:
        straddling = Turn.of(asyncio.run(sample(engine)), PARAMS, engine.info)
    assert len(straddling.weight_versions) == 2
    report = verify(rows(straddling), f"--model=1={family_folder(MOE, 1)}", model=family_folder(MOE))
    assert (report["verdict"], report["routing"]) == ("exact", {"positions": 31, "differing": 0})


class Twice(Environment):
    def step(self, messages):
        return "Again." if len(messages) == 2 else None


@pytest.mark.slow
@pytest.mark.parametrize("upstream", [None, "sglang"])
def test_collect_asks_for_routing_and_export_keeps_it(trueroll, verify, tmp_path, upstream):
    model = write_family(tmp_path / "model", MOE, tokenizer=True)
    ends_soon = {"extra_body": {"logit_bias": {"2": 100}, "min_tokens": 3}}
    task = {"responses_create_params": {"input": "Hi", "metadata": ends_soon}}
    tasks, out = write_jsonl(tmp_path / "tasks.jsonl", [task]), tmp_path / "out.jsonl"
    command = [
        "collect",
        tasks,
        "--model",
        model,
        "--out",
        out,
        "--max-tokens=8",
        "--threads=1",
        "-n2",
        "--seed=1",
    ]
    command += ["--env", f"{__name__}:Twice"]
    with (
        Engine(model, threads=1, enable_return_routed_experts=True) as engine,
        serving(engine, engine.tokenizer, return_sampling_mask=True) as server,
    ):
        command += ["--upstream", server.url, "--upstream-kind", upstream] if upstream else []
        status, _, errors = trueroll(*command, "--enable-return-routed-experts")
        assert status == 0, errors
        assert "routed_experts was True" in trueroll(*command, "--resume")[2]
        assert trueroll("export", out, "--out", tmp_path / "out.parquet")[0] == 0
        for record in pq.read_table(tmp_path / "out.parquet").to_pylist():
            assert len(record["turns"]) == 2
            wanted = engine.score(record["input_ids"][:1], record["input_ids"][1:]).routing.ids
            assert record["routed_experts"][:-1] == wanted.tolist()
    fed = sum(len(turn.routing.ids) for rollout in read_rollouts(out) for turn in rollout.turns)
    report = verify(read_jsonl(out), model=model)
    assert (report["verdict"], report["routing"]) == ("exact", {"positions": fed, "differing": 0})
