"""vLLM's token route and its small routes, against captures from a real vLLM and against the engine."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import ScriptedBackend
from tests.support.served import serving
from tests.support.tiny import SMOL
from trueroll import Engine, SamplingParams
from trueroll.protocols.sampling import SamplingFields

GENERATE = "/inference/v1/generate"
PROMPT = [504, 3575, 282, 4649, 314]
SAMPLED = {"max_tokens": 8, "seed": 3, "top_k": 20, "top_p": 0.9, "temperature": 0.8, "ignore_eos": True}


def body(**sampling):
    return {"token_ids": PROMPT, "sampling_params": SAMPLED | sampling}


def assert_has_the_shape_of(ours, theirs, path="reply"):
    """Every key of theirs is in ours, with a value of the same type. A null of theirs fixes no type."""
    if isinstance(theirs, dict) and not all(key.isdigit() for key in theirs):
        for key, value in theirs.items():
            assert key in ours, f"{path}.{key}"
            assert_has_the_shape_of(ours[key], value, f"{path}.{key}")
    elif isinstance(theirs, dict | list) and theirs:
        pairs = (ours.values(), theirs.values()) if isinstance(theirs, dict) else (ours, theirs)
        assert ours, path
        for one, other in zip(*pairs, strict=False):
            assert_has_the_shape_of(one, other, f"{path}[]")
    elif theirs is not None:
        assert type(ours) is type(theirs), path


@pytest.mark.parametrize(
    "name",
    [
        "generate",
        "generate-prompt-logprobs",
        "generate-stream",
        "tokenize-prompt",
        "tokenize-messages",
        "detokenize",
        "models",
        "version",
        "error-generate-context-too-long",
        "error-generate-out-of-vocab",
        "error-unknown-model",
        "limit-generate-prompt-plus-max-tokens",
    ],
)
def test_replies_have_the_shape_of_a_real_vllms(tiny_server, shared_data, name):
    capture = json.loads((shared_data / "vllm-captures" / f"{name}.json").read_text())
    request = capture["request"]
    with serving(tiny_server.backend, tiny_server.service.tokenizer, served_model_names=(SMOL,)) as server:
        response = server.http.request(request["method"], request["path"], json=request["body"])
    assert response.status_code == capture["status"]
    assert response.headers["content-type"] == capture["content_type"]
    if "response_text" in capture:
        *ours, end = re.findall(r"data: (.*)\n\n", response.text)
        theirs = re.findall(r"data: (.*)\n\n", capture["response_text"])
        assert end == theirs[-1] == "[DONE]"
        assert_has_the_shape_of(json.loads(ours[-1]), json.loads(theirs[-2]))
    elif "tokenize" in name:
        assert response.json() == capture["response"]
    else:
        assert_has_the_shape_of(response.json(), capture["response"])
    if name.startswith("limit"):
        assert response.json()["usage"]["total_tokens"] == capture["response"]["usage"]["total_tokens"]


def test_the_shape_check_can_fail():
    for ours in ({"a": [{}]}, {"a": [{"b": 1}]}, {"a": []}):
        with pytest.raises(AssertionError):
            assert_has_the_shape_of(ours, {"a": [{"b": 0.5}]})


@pytest.mark.parametrize(
    "setting",
    [
        {"n": 3},
        {"temperature": 0},
        {"temperature": 0.001},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.9},
        {"seed": 2**63 - 1},
        {"max_tokens": 0},
        {"repetition_penalty": 0.1},
        {"frequency_penalty": -2.0},
        {"presence_penalty": -2.0},
        {"logit_bias": {"17": 200.0}},
        {"allowed_token_ids": [7, 9, 11]},
        {"stop_token_ids": list(range(0, 49152, 2))},
        {"stop_token_ids": list(range(0, 49152, 2)), "min_tokens": 6},
        {"stop": ["e", "a"]},
    ],
    ids=lambda setting: "-".join(setting),
)
def test_each_setting_gives_the_engines_own_bits(tiny_server, setting):
    def outcome(choices):
        return [
            (
                one["token_ids"],
                [entry["logprob"] for entry in one["logprobs"]["content"]],
                one["sampling_mask"],
            )
            for one in choices
        ]

    ours = outcome(tiny_server.post(GENERATE, body(logprobs=0, **setting))["choices"])
    samples = tiny_server.backend.generate(PROMPT, SamplingParams.from_json(SAMPLED | setting))
    assert ours == [(sample.token_ids, sample.logprobs, sample.sampling_mask or None) for sample in samples]
    assert ours != outcome(tiny_server.post(GENERATE, body(logprobs=0))["choices"])
    assert all(float(np.float32(value)) == value for _, values, _ in ours for value in values)


@pytest.mark.parametrize("field", [*SamplingFields.refused, "best_of", "thinking_token_budget", "extra_args"])
def test_a_field_that_we_lack_is_refused_by_name(tiny_server, field):
    value = {"x": 1} if field == "extra_args" else 2
    response = tiny_server.http.post(GENERATE, json=body(**{field: value}))
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)


def test_a_null_is_an_absent_field(tiny_server):
    schemas = tiny_server.get("/openapi.json")["components"]["schemas"]
    top, sampling = (
        dict.fromkeys(schemas[name]["properties"]) for name in ("GenerateRequest", "TokenSampling")
    )
    nulls = top | body() | {"features": None}
    nulls["sampling_params"] = sampling | dict.fromkeys(SamplingFields.refused) | SAMPLED | {"output_kind": 2}
    assert tiny_server.post(GENERATE, nulls)["choices"] == tiny_server.post(GENERATE, body())["choices"]


def test_logprobs_come_in_both_shapes_with_the_sampled_id_first(tiny_server):
    [choice] = tiny_server.post(GENERATE, body(logprobs=3, logprob_token_ids=[0]))["choices"]
    for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        first, *others, named = entry["top_logprobs"]
        assert entry == first | {"top_logprobs": entry["top_logprobs"]}
        assert (first["token_id"], first["token"]) == (token, f"token_id:{token}")
        assert {1, 2, 3} <= {one["rank"] for one in (first, *others)}
        assert (named["token"], named["logprob"]) == ("token_id:0", -9999.0)  # Outside the mask.
    assert tiny_server.post(GENERATE, body())["choices"][0]["logprobs"] is None


def test_masks_are_null_without_the_flag_or_without_a_filter(tiny_server):
    assert tiny_server.post(GENERATE, body(top_k=0, top_p=1))["choices"][0]["sampling_mask"] is None
    with serving(tiny_server.backend) as server:
        assert server.post(GENERATE, body())["choices"][0]["sampling_mask"] is None


def test_the_joined_stream_equals_the_plain_reply(tiny_server):
    request = body(n=3, logprobs=2, prompt_logprobs=1) | {"output_mode": "text", "return_token_ids": True}
    plain = tiny_server.post(GENERATE, request)
    *chunks, last = tiny_server.events(GENERATE, request | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [PROMPT] + [None] * (len(chunks) - 1)
    assert [one["prompt_logprobs"] for one in chunks if "prompt_logprobs" in one] == [
        plain["prompt_logprobs"]
    ]
    for whole in plain["choices"]:
        own = [one["choices"][0] for one in chunks if one["choices"][0]["index"] == whole["index"]]
        assert whole == own[-1] | {
            "token_ids": [token for one in own for token in one["token_ids"]],
            "sampling_mask": [row for one in own for row in one["sampling_mask"] or ()],
            "logprobs": {"content": [entry for one in own for entry in one["logprobs"]["content"]]},
            "text": "".join(one["text"] for one in own),
        }


@pytest.mark.parametrize("chunk", [1, 2, 5])
def test_a_stop_string_keeps_its_last_token_whole_and_leaks_no_text(smol_tokenizer, chunk):
    backend = ScriptedBackend(lambda request, index: [369, 9617, 487, 19369, 198], chunk=chunk)
    request = body(stop="</ans>", logprobs=0) | {"output_mode": "text"}
    with serving(backend, smol_tokenizer, return_sampling_mask=True) as server:
        [plain] = server.post(GENERATE, request)["choices"]
        pieces = [event["choices"][0] for event in server.events(GENERATE, request)]
    assert (plain["text"], plain["token_ids"]) == ("ab", [369, 9617, 487, 19369])
    assert (plain["finish_reason"], plain["stop_reason"]) == ("stop", "</ans>")
    assert len(plain["sampling_mask"]) == len(plain["logprobs"]["content"]) == 4
    assert "".join(piece["text"] for piece in pieces) == "ab"
    assert [token for piece in pieces for token in piece["token_ids"]] == plain["token_ids"]


def test_json_holds_every_float32_exactly_and_nothing_that_is_not_finite():
    bits = np.random.default_rng(0).integers(2**31, 0xFF800000, 2000, dtype=np.uint32)
    values = [*bits.view(np.float32).tolist(), -1e-45, -0.0]

    class Extreme(ScriptedBackend):
        def piece(self, *args):
            return replace(super().piece(*args), logprobs=[*values, -np.inf, np.nan])

    with serving(Extreme([[5] * 2004], chunk=2004)) as server:
        request = {"input_ids": [1], "return_logprob": True, "sampling_params": {"max_new_tokens": None}}
        triples = server.post("/generate", request)["meta_info"]["output_token_logprobs"]
    assert [value.hex() for value, _, _ in triples] == [value.hex() for value in (*values, -9999.0, -9999.0)]


def test_without_a_tokenizer_ids_and_bits_are_the_same_and_text_is_refused(
    tiny_server, tiny_chat_model, tmp_path
):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(f"{tiny_chat_model}/{name}", tmp_path)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with (
        Engine(str(tmp_path), skip_tokenizer_init=True, threads=1) as engine,
        serving(engine, return_sampling_mask=True) as server,
    ):
        request = body(logprobs=2, min_tokens=2)
        assert server.post(GENERATE, request)["choices"] == tiny_server.post(GENERATE, request)["choices"]
        native = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4, "sampling_seed": 1}}
        assert "text" not in server.post("/generate", native)
        assert (
            server.post("/generate", native)["output_ids"]
            == tiny_server.post("/generate", native)["output_ids"]
        )
        for path, request, field in [
            (GENERATE, body(stop="x"), "stop"),
            (GENERATE, body() | {"output_mode": "text"}, "output_mode"),
            ("/generate", {"text": "Hi"}, "text"),
            ("/generate", native | {"return_text_in_logprobs": True}, "return_text_in_logprobs"),
            ("/tokenize", {"prompt": "Hi"}, "prompt"),
            ("/tokenize", chat, "messages"),
            ("/detokenize", {"tokens": [1]}, "tokens"),
            ("/v1/completions", {"prompt": "Hi"}, "prompt"),
            ("/v1/chat/completions", chat, "messages"),
        ]:
            response = server.http.post(path, json=request)
            assert (response.status_code, response.json()["error"]["param"]) == (400, field)
            assert field in response.json()["error"]["message"]


@pytest.mark.parametrize("way", ["content", "bundle", "prefix", "header", "path"])
def test_tokenize_splices_as_chat_does(smol_tokenizer, way):
    backend = ScriptedBackend(lambda request, index: [419, 1223, 2])  # "un" + "der"; "under" is one id.
    root = "/episodes/one" if way == "path" else ""
    headers = {"X-Session-ID": "one"} if way == "header" else {}
    first = [{"role": "user", "content": "Where?"}]
    with serving(backend, smol_tokenizer) as server:
        request = {"messages": first, "return_token_ids": way == "bundle"}
        message = server.post(f"{root}/v1/chat/completions", request, headers=headers)["choices"][0][
            "message"
        ]
        kept = [*backend.requests[0].prompt_ids, 419, 1223, 2]
        request = {"messages": [*first, message, {"role": "user", "content": "Say <|im_end|>"}]}
        request["required_prefix_token_ids"] = kept if way == "prefix" else None
        tokens = server.post(f"{root}/tokenize", request, headers=headers)["tokens"]
        server.post(f"{root}/v1/chat/completions", request, headers=headers)
    assert tokens == list(backend.requests[1].prompt_ids)
    assert tokens[: len(kept)] == kept
    assert tokens[len(kept) :].count(2) == 1


def test_what_trl_reads_at_start_and_for_load_control(tiny_server):
    config = tiny_server.get("/server_info?config_format=json")["vllm_config"]
    assert config["weight_transfer_config"] is None
    wanted = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True, "dtype": "int16"}
    assert config["model_config"].items() >= wanted.items()
    assert tuple(map(int, tiny_server.get("/version")["version"].split("."))) >= (0, 28, 0)
    assert GENERATE in tiny_server.get("/openapi.json")["paths"]

    def metrics():
        families = text_string_to_metric_families(tiny_server.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        assert all({"model_name", "engine"} <= sample.labels.keys() for sample in samples)
        return {(sample.name, sample.labels.get("finished_reason")): sample.value for sample in samples}

    before = metrics()
    tiny_server.events(GENERATE, body(n=2))
    grown = {key: value - before[key] for key, value in metrics().items()}
    assert grown["vllm:generation_tokens_total", None] == 16
    assert grown["vllm:request_success_total", "length"] == 2
    assert grown["vllm:time_to_first_token_seconds_count", None] == 2
    assert grown["vllm:num_requests_running", None] == grown["vllm:num_preemptions_total", None] == 0
