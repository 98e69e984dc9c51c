"""Requests that real clients sent to vLLM, Dynamo and from NeMo Gym, replayed against our routes."""

import json

import pytest

from tests.support.chat_clients import scripted_server
from tests.support.chat_models import tokenizer_for
from tests.support.served import serving, strict_json
from tests.support.tiny import SMOL

# Upstream's own plumbing, which no client of ours could act on.
NOT_SENT = {"prompt_text", "ec_transfer_params", "metrics", "system_fingerprint"}


def missing(theirs, ours, path=""):
    """Where our reply lacks a key of theirs, or holds another type. Their null matches anything."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        if (
            "top_logprobs" in path.rpartition(".")[2] and "token" not in theirs
        ) or "prompt_logprobs[]" in path[-17:]:
            return missing(
                next(iter(theirs.values())), next(iter(ours.values())), f"{path}.*"
            )  # Keyed by token.
        absent = [f"{path}.{key}" for key in theirs.keys() - ours.keys() - NOT_SENT]
        shared = theirs.keys() & ours.keys() - NOT_SENT
        return absent + [one for key in shared for one in missing(theirs[key], ours[key], f"{path}.{key}")]
    if isinstance(theirs, list) and isinstance(ours, list):
        pairs = zip(theirs, ours, strict=False)
        return (
            [path] if theirs and not ours else [one for a, b in pairs for one in missing(a, b, f"{path}[]")]
        )
    return [] if theirs is None or type(theirs) is type(ours) else [path]


def events(text):
    return [strict_json(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def test_the_comparison_can_fail():
    assert sorted(missing({"a": [{"b": 1, "c": "x"}]}, {"a": [{"b": None}]})) == [".a[].b", ".a[].c"]


@pytest.fixture(scope="module")
def vllm_captures(shared_data):
    paths = sorted((shared_data / "vllm-captures").glob("*.json"))
    captures = {path.stem: json.loads(path.read_text()) for path in paths}
    return {name: one for name, one in captures.items() if one["request"]["path"].endswith("completions")}


def test_vllms_statuses_and_shapes(vllm_captures, tiny_chat_model):
    from trueroll import Engine

    assert len(vllm_captures) == 14
    with (
        Engine(tiny_chat_model, threads=1) as engine,
        serving(engine, engine.tokenizer, served_model_names=(SMOL,)) as server,
    ):
        for name, capture in vllm_captures.items():
            request = capture["request"]
            if name == "error-chat-max-tokens-too-large":  # We clamp: NeMo Gym would end the rollout.
                assert server.post(request["path"], request["body"] | {"stop": " "})["choices"]
                continue
            response = server.http.post(request["path"], json=request["body"])
            assert response.status_code == capture["status"], name
            if "response" in capture:
                theirs, ours = capture["response"], response.json()
                assert set(missing(theirs, ours)) <= ({".error.param"} if "too-long" in name else set()), name
                assert ours.get("prompt_token_ids") == theirs.get("prompt_token_ids"), name
                assert ours.get("error", {}).get("type") == theirs.get("error", {}).get("type"), name
                if name.startswith("limit"):
                    assert ours["usage"]["total_tokens"] == theirs["usage"]["total_tokens"] == 2048
            else:
                theirs, ours = events(capture["response_text"]), events(response.text)
                for place in (0, 1, -2, -1):
                    assert missing(theirs[place], ours[place]) == [], place
                assert response.text.endswith("data: [DONE]\n\n")


def test_the_real_model_answers_as_it_does_under_vllm(vllm_captures, smol_server):
    for name in ("chat-ends-at-eos", "completions-token-ids-prompt-logprobs"):
        request, theirs = vllm_captures[name]["request"], vllm_captures[name]["response"]["choices"][0]
        ours = smol_server.post(request["path"], request["body"])["choices"][0]
        for key in ("text", "token_ids", "finish_reason", "stop_reason"):
            assert ours.get(key) == theirs.get(key)
        for key in ("tokens", "text_offset"):
            assert ours["logprobs"].get(key) == theirs["logprobs"].get(key)
        for one, other in zip(*(c["logprobs"].get("content", ()) for c in (ours, theirs)), strict=True):
            assert (one["token"], one["bytes"]) == (other["token"], other["bytes"])


def test_dynamos_statuses_and_nvext(shared_data, smol_tokenizer):
    lines = (shared_data / "dynamo" / "captured-exchanges.jsonl").read_text().splitlines()
    # Dynamo refuses vLLM's extensions and a limit past the context; we refuse an empty prompt.
    differs = {"return-token-ids", "unknown-top-level", "both-reasoning-keys"}
    differs |= {"max-tokens-too-big", "max-tokens-too-big-chat"}
    statuses = dict.fromkeys(differs, 200) | {"empty-token-data": 400}
    compared = 0
    with scripted_server(smol_tokenizer, served_model_names=("scripted", "smol")) as server:
        for exchange in map(json.loads, lines):
            case, body = exchange["case"], exchange.get("body")
            if not (exchange["path"].endswith("completions") and isinstance(body, dict)):
                continue
            server.backend.play([504, 985, 314, 216, 38, 30, 2])
            response = server.http.post(exchange["path"], json=body)
            assert response.status_code == statuses.get(case, exchange["status"]), case
            if response.status_code != 200 or exchange["status"] != 200 or body["model"] != "scripted":
                continue
            if prompt := body.get("nvext", {}).get("token_data"):
                assert server.backend.prompts == [prompt]
            streamed = body.get("stream")
            theirs = joined_nvext(exchange["reply"] if streamed else [exchange["reply"]])
            ours = joined_nvext(events(response.text) if streamed else [response.json()])
            if case == "stop-string":  # Dynamo loses it there.
                assert ours.pop("engine_data")["completion_token_ids"] == [504, 985, 314]
            if "engine_data" in ours:
                count = len(ours["completion_token_ids"])
                assert ours["engine_data"].pop("completion_logprobs") == [-(t + 1) / 8 for t in range(count)]
                theirs["engine_data"].pop("completion_logprobs", None)
            assert ours == theirs, case
            compared += bool(ours)
    assert compared >= 8


def joined_nvext(chunks):
    joined = {}
    for nvext in (chunk.get("nvext", {}) for chunk in chunks if chunk != "[DONE]"):
        ids = joined.get("completion_token_ids", []) + nvext.get("completion_token_ids", [])
        joined |= nvext | ({"completion_token_ids": ids} if ids else {})
    return joined


def test_every_chat_request_of_nemo_gym_gets_its_token_fields(shared_data, tmp_path):
    tokenizer = tokenizer_for(tmp_path, "qwen2_5", smol=True)  # SmolLM2's own template drops tools.
    lines = (shared_data / "nemo-gym" / "captured-requests.jsonl").read_text().splitlines()
    bodies = [one["body"] for one in map(json.loads, lines) if one["path"] == "/v1/chat/completions"]
    assert len(bodies) > 10
    with scripted_server(tokenizer, served_model_names=("mock-model",)) as server:
        for body in bodies:
            server.backend.play([419, 2])
            message = server.post("/v1/chat/completions", body)["choices"][0]["message"]
            assert message["generation_token_ids"] == [419, 2]
            assert message["prompt_token_ids"] == server.post("/tokenize", body)["tokens"]
