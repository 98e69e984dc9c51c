"""`serve --upstream` and `collect --upstream` as commands, in front of real servers."""

import json
from contextlib import ExitStack

import pytest

from tests.support.gateways import KEY, assert_contiguous, converse, finished, gateway, turns_of
from tests.support.served import serving
from tests.support.tiny import write_tiny_model
from trueroll import Engine, SamplingParams
from trueroll.episodes import Episodes


@pytest.fixture(scope="module")
def upstreams(tiny_chat_model):
    with ExitStack() as stack:
        servers = []
        for _ in range(2):
            engine = stack.enter_context(Engine(tiny_chat_model, threads=1))
            settings = {"return_sampling_mask": True, "api_key": KEY}
            servers.append(
                stack.enter_context(serving(engine, engine.tokenizer, Episodes(engine.tokenizer), **settings))
            )
        yield servers


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weightless")
    write_tiny_model(folder, tokenizer=True)
    (folder / "model.safetensors").unlink()
    return folder


def flags(upstreams, kind):
    return [*(part for server in upstreams for part in ("--upstream", server.url)), "--upstream-kind", kind]


def assert_true_logprobs(engine, turns, **settings):
    for turn in turns:
        scored = engine.score(
            turn["prompt_token_ids"], turn["generation_token_ids"], SamplingParams(**settings)
        )
        assert turn["generation_log_probs"] == scored.logprobs


@pytest.mark.parametrize("kind", ["vllm", "sglang", "dynamo", "chat"])
def test_serve_records_contiguous_episodes(upstreams, weightless, tmp_path, kind):
    record = tmp_path / "record.jsonl"
    options = ["--logprobs-mode", "processed_logprobs", "--record", record, "--upstream-api-key", KEY]
    before = [server.backend.stats().generated_tokens for server in upstreams]
    with gateway(weightless, *flags(upstreams, kind), *options) as http:
        for episode in ("cats", "dogs"):
            converse(http, episode, temperature=1.3, extra_body={"top_k": 20})
    episodes = turns_of(record)
    assert [len(turns) for turns in episodes] == [3, 3]
    for turns in episodes:
        assert_contiguous(turns)
        assert_true_logprobs(upstreams[0].backend, turns, temperature=1.3, top_k=20)
    # The same probes ran on both, so each served one whole episode.
    first, second = (
        server.backend.stats().generated_tokens - count
        for server, count in zip(upstreams, before, strict=True)
    )
    assert first == second
    assert KEY not in record.read_text()


def test_an_update_through_the_gateway_reports_each_upstream(upstreams, weightless, tiny_chat_model):
    options = [*flags(upstreams, "vllm"), "--return-sampling-mask", "--upstream-api-key", KEY]
    with gateway(weightless, *options) as http:
        update = http.post(
            "/update_weights_from_disk", json={"model_path": tiny_chat_model, "weight_version": "7"}
        )
        asked = {"token_ids": [5, 6], "sampling_params": {"top_k": 3, "max_tokens": 6}, "stream": True}
        lines = http.post("/inference/v1/generate", json=asked).text.splitlines()
    assert [(one["target"], one["success"]) for one in update.json()["results"]] == [
        (one.url, True) for one in upstreams
    ]
    choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert [len(row) for choice in choices for row in choice["sampling_mask"] or ()] == [3] * 6
    assert choices[-1]["weight_versions"] == [{"version": "7", "start": 0, "end": 6}]


@pytest.mark.parametrize("kind", ["vllm", "sglang", "dynamo", "chat"])
def test_collect_writes_labelled_rollouts(upstreams, weightless, tiny_chat_model, tmp_path, kind):
    tasks, out = tmp_path / "tasks.jsonl", tmp_path / "out.jsonl"
    tasks.write_text(
        '{"prompt": "What is 1+1?", "answer": "2"}\n{"prompt": "Name a prime.", "answer": "7"}\n'
    )
    settings = ["-n", 2, "--top-k", 20, "--top-p", 0.9, "--max-tokens", 6, "--seed", 0]
    done = finished("collect", tasks, "--model", weightless, "--out", out, *settings, *flags(upstreams, kind))
    assert done.returncode == 0, done.stderr
    turns = [turn for (turn,) in turns_of(out)]
    assert len({tuple(turn["generation_token_ids"]) for turn in turns}) == 4
    convention = "sglang" if kind == "sglang" else "vllm"
    assert_true_logprobs(upstreams[0].backend, turns, top_k=20, top_p=0.9, convention=convention)
    assert {turn["sampling_mask"] is not None for turn in turns} == {kind in ("vllm", "sglang")}
    assert "processed_logprobs" in out.read_text() and KEY not in out.read_text() + done.stdout + done.stderr
    verified = finished("verify", out, "--model", tiny_chat_model)
    assert verified.returncode == 0, verified.stdout + verified.stderr


@pytest.mark.parametrize(
    ("key", "words"), [(KEY, "--logprobs-mode processed_logprobs"), ("wrong", "answered 401")]
)
def test_a_gateway_that_cannot_keep_its_promise_does_not_start(upstreams, weightless, key, words):
    raw = ("--logprobs-mode", "raw_logprobs", "--upstream-kind", "vllm")
    done = finished("serve", weightless, "--port", 0, "--upstream", upstreams[0].url, *raw, key=key)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False), (
        done.stderr
    )
