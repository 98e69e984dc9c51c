"""Before a `trueroll serve` with no flags, a gateway and the collector get what the engine itself gives."""

import json
from dataclasses import replace

import pytest

from tests.support.adapters import write_adapter
from tests.support.fake_upstream import request, run
from tests.support.gateways import converse, finished
from tests.support.served import serve_process, serving
from tests.support.upstreams import gateway, upstream
from trueroll.core import Sample
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, read_rollouts


@pytest.fixture(scope="module")
def server(tiny_chat_model):
    with upstream(tiny_chat_model, "raw_logprobs") as server:
        yield server


def drawn(path):
    turns = [turn for rollout in read_rollouts(path) for turn in rollout.turns]
    assert turns and {(turn.logprobs_mode, turn.backend) for turn in turns} == {
        ("processed_logprobs", "trueroll")
    }
    assert all(turn.mask.id_count == 5 * len(turn.token_ids) for turn in turns)
    return [(list(turn.token_ids), list(turn.logprobs), turn.mask.ids.tolist()) for turn in turns]


def test_collect_writes_the_engines_bits_for_every_sample_of_a_group(tiny_chat_model, tmp_path):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"prompt": "Name a prime."}))
    job = ("collect", tmp_path / "tasks.jsonl", "--model", tiny_chat_model, "--threads", 1, "-n", 4)
    job += ("--top-k", 5, "--temperature", 0.7, "--max-tokens", 6, "--seed", 1)
    with serve_process(tiny_chat_model) as (_, http, _):
        through = finished(*job, "--out", tmp_path / "through.jsonl", "--upstream", http.base_url)
    direct = finished(*job, "--out", tmp_path / "direct.jsonl")
    assert (through.returncode, direct.returncode) == (0, 0), through.stderr + direct.stderr
    samples = drawn(tmp_path / "through.jsonl")
    assert samples == drawn(tmp_path / "direct.jsonl")
    assert len({tuple(ids) for ids, _, _ in samples}) == 4
    assert "is trueroll" in through.stderr and "vllm (" not in through.stderr


def test_a_gateway_records_them_and_its_clients_still_get_raw_logprobs(server, tiny_chat_model, tmp_path):
    settings = {"seed": 1, "temperature": 0.7, "extra_body": {"top_k": 5}}
    chat = {"messages": [{"role": "user", "content": "Hi"}], "seed": 1, "top_k": 5, "max_tokens": 4}
    chat["logprobs"] = True
    flags = ("--upstream", server.url, "--record", tmp_path / "through.jsonl")
    with serve_process(tiny_chat_model, *flags) as (_, http, _):
        converse(http, "e", **settings)
        http.post("/episodes/e/close", json={}).raise_for_status()
        through = drawn(tmp_path / "through.jsonl")
        [got] = http.post("/v1/chat/completions", json=chat).json()["choices"]
    [want] = server.post("/v1/chat/completions", chat)["choices"]
    assert (got["logprobs"], got["logprobs_mode"]) == (want["logprobs"], "raw_logprobs")

    engine = server.backend
    with (
        Recorder(tmp_path / "direct.jsonl") as recorder,
        serving(engine, engine.tokenizer, Episodes(engine.tokenizer, recorder), recording=True) as direct,
    ):
        converse(direct.http, "e", **settings)
    assert through == drawn(tmp_path / "direct.jsonl")


@pytest.mark.parametrize("mode", ["raw_logprobs", "unfiltered_logprobs", "processed_logprobs", "raw_logits"])
@run
async def test_every_mode_and_convention_has_the_engines_bits(server, mode):
    def bits(sample):
        return sample.token_ids, sample.logprobs, sample.drawn_logprobs, sample.sampling_mask

    cases = [
        {"temperature": 0},
        {"temperature": 0.005, "top_k": 3},
        {"temperature": 0.7, "top_k": 0},
        {"top_k": 20, "top_p": 0.5, "repetition_penalty": 1.3},
        {"top_k": 20, "top_p": 0.5, "repetition_penalty": 1.3, "convention": "sglang"},
    ]
    async with gateway(None, server) as pool:
        for settings in cases:
            asked = request([5, 6, 7], seed=3, logprobs_mode=mode, **settings)
            [want] = server.backend.generate([5, 6, 7], asked.params)
            [whole] = await pool.complete(asked)
            streamed = Sample.join([piece async for piece in pool.stream(asked)])
            assert bits(whole) == bits(streamed) == bits(want), settings


@pytest.mark.parametrize("mode", ["unfiltered_logprobs", "processed_logprobs"])
@pytest.mark.parametrize("count", [0, 2, 5])
@run
async def test_named_ids_and_whole_masks_are_scored_as_the_engine_scores_them(server, mode, count):
    scoring = {"logprobs": count, "prompt_logprobs": count, "logprob_token_ids": [9, 7]}
    asked = request([5, 6, 7], seed=3, top_k=3, logprobs_mode=mode, return_mask_logprobs=True, **scoring)
    [want] = server.backend.generate([5, 6, 7], asked.params)
    async with gateway(None, server) as pool:
        [got] = await pool.complete(asked)
    assert got.alternatives == want.alternatives
    assert [row and row.named for row in got.prompt_logprobs] == [
        row and row.named for row in want.prompt_logprobs
    ]
    assert got.mask.logprobs.tolist() == want.mask.logprobs.tolist()


@pytest.mark.parametrize("kind", [None, "sglang"])
@run
async def test_a_priority_keeps_its_meaning_on_the_way(server, kind, monkeypatch):
    async with gateway(kind, server) as pool:
        seen, generate = [], server.service.generate

        def noting(requests, **options):
            seen.extend(request.priority for request in requests)
            return generate(requests, **options)

        monkeypatch.setattr(server.service, "generate", noting)
        await pool.complete(replace(request([5], max_tokens=1, convention=pool.info.convention), priority=-4))
    assert seen == [-4]


def test_a_gateway_with_an_adapter_takes_no_unknown_name_for_the_base(tiny_chat_model, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "model": "polcy"}
    adapter = {"lora_name": "policy", "lora_path": write_adapter(tmp_path, tiny_chat_model)}
    with (
        upstream(tiny_chat_model) as server,
        serve_process(tiny_chat_model, "--upstream", server.url) as (_, http, _),
    ):
        assert http.post("/v1/chat/completions", json=chat).status_code == 200
        http.post("/v1/load_lora_adapter", json=adapter).raise_for_status()
        assert http.post("/v1/chat/completions", json=chat).status_code == 404
