"""SGLang's /generate: its shapes, and its own meaning of each setting."""

import base64
import math
from itertools import chain

import numpy as np
import pytest

from tests.support.scripted import ScriptedBackend
from tests.support.served import serving
from trueroll import SamplingParams
from trueroll.protocols.sglang import NativeRequest, NativeSampling

PROMPT = [504, 3575, 282, 4649, 314]
SAMPLED = {"max_new_tokens": 6, "sampling_seed": 3, "top_k": 8, "temperature": 0.7, "ignore_eos": True}


def body(sampling=(), **fields):
    return {"input_ids": PROMPT, "sampling_params": SAMPLED | dict(sampling)} | fields


def lasting(reply):
    """Without what differs from call to call."""
    passing = ("id", "e2e_latency", "cached_tokens")
    return reply | {
        "meta_info": {key: value for key, value in reply["meta_info"].items() if key not in passing}
    }


def test_logprobs_precede_the_filters_and_sampling_logprobs_follow_them(tiny_server):
    request = body(return_logprob=True, return_sampling_mask=True, top_logprobs_num=8)
    reply = tiny_server.post("/generate", request)
    meta, ids = reply["meta_info"], reply["output_ids"]
    unfiltered = tiny_server.backend.score(PROMPT, ids, SamplingParams(temperature=0.7))
    drawn = tiny_server.backend.score(PROMPT, ids, SamplingParams(temperature=0.7, top_k=8))
    assert meta["output_token_logprobs"] == [
        list(one) for one in zip(unfiltered.logprobs, ids, [None] * 6, strict=True)
    ]
    assert meta["output_token_sampling_logprobs"] == drawn.logprobs != unfiltered.logprobs
    best_first = [[token for _, token, _ in row] for row in meta["output_top_logprobs"]]
    assert meta["output_token_sampling_mask"] == best_first != drawn.sampling_mask
    assert meta["output_token_sampling_mask_length"] == meta["output_token_logprobs_length"] == 6
    assert meta["finish_reason"] == {"type": "length", "length": 6, "ignored_stop": None}
    assert meta["sampling_convention"] == "sglang"


def test_top_p_is_judged_on_the_unfiltered_distribution(tiny_server):
    filters = {"top_k": 4, "top_p": 0.5, "temperature": 1.0}  # The tiny model's best four hold far less.
    native = tiny_server.post("/generate", body(filters, return_sampling_mask=True))["meta_info"]
    request = {"token_ids": PROMPT, "sampling_params": filters | {"max_tokens": 1}}
    [row] = tiny_server.post("/inference/v1/generate", request)["choices"][0]["sampling_mask"]
    assert len(native["output_token_sampling_mask"][0]) == 4
    assert set(row) < set(native["output_token_sampling_mask"][0])


def test_the_repetition_penalty_spares_the_prompt(tiny_server):
    def first_logprob(**sampling):
        request = body(sampling, return_logprob=True, token_ids_logprob=PROMPT)
        return tiny_server.post("/generate", request)["meta_info"]["output_token_ids_logprobs"]

    plain, penalized = first_logprob(), first_logprob(repetition_penalty=2.0)
    assert [token for _, token, _ in plain[0]] == PROMPT
    assert plain[0] == penalized[0]
    assert plain[1] != penalized[1]


def test_greedy_has_a_mask_of_one_and_a_logprob_at_temperature_one(tiny_server):
    request = body({"temperature": 1e-7}, return_logprob=True, return_sampling_mask=True)
    reply = tiny_server.post("/generate", request)
    meta, ids = reply["meta_info"], reply["output_ids"]
    assert meta["output_token_sampling_mask"] == [[token] for token in ids]
    assert meta["output_token_sampling_logprobs"] == [0.0] * 6
    raw = tiny_server.backend.score(PROMPT, ids, SamplingParams())
    assert [value for value, _, _ in meta["output_token_logprobs"]] == raw.logprobs


def test_every_form_of_the_mask_holds_the_same_rows(tiny_server):
    request = body({"top_p": 0.01}, return_sampling_mask=True, sampling_logprobs_mode="support")
    nested = tiny_server.post("/generate", request)["meta_info"]
    rows, values = nested["output_token_sampling_mask"], nested["output_token_sampling_logprobs"]
    for row in values:
        assert row == sorted(row, reverse=True)
        assert sum(map(math.exp, row)) == pytest.approx(1, abs=1e-6)  # A few float32 roundings.
    request["return_flat_raw_sampling_mask"] = True
    flat = tiny_server.post("/generate", request)["meta_info"]
    packed = tiny_server.post("/generate", request | {"return_flat_raw_sampling_mask_b64": True})["meta_info"]
    for name, wanted in (
        ("mask_flat", chain(*rows)),
        ("mask_row_lengths", map(len, rows)),
        ("logprobs_flat", chain(*values)),
    ):
        key = f"output_token_sampling_{name}"
        decoded = np.frombuffer(base64.b64decode(packed[f"{key}_b64"]), packed[f"{key}_b64_dtype"])
        assert flat[key] == decoded.tolist() == list(wanted)
    slime = tiny_server.post(
        "/generate", body({"top_p": 0.01, "custom_params": {"return_top_p_token_ids": True}})
    )
    ids, offsets = (
        np.frombuffer(base64.b64decode(slime["meta_info"][f"top_p_token_{name}"]), np.int32)
        for name in ("ids", "offsets")
    )
    assert [part.tolist() for part in np.split(ids, offsets[1:-1])] == list(map(sorted, rows))


@pytest.mark.parametrize("start", [-1, 0, 2, 4, 5])
def test_prompt_logprobs_begin_with_a_null_wherever_they_start(tiny_server, start):
    request = body({"max_new_tokens": 0}, return_logprob=True, logprob_start_len=start, top_logprobs_num=2)
    reply = tiny_server.post("/generate", request | {"return_text_in_logprobs": True})
    values = [None, *tiny_server.backend.score(PROMPT[:1], PROMPT[1:], SamplingParams()).logprobs]
    wanted = [
        list(one) for one in zip(values, PROMPT, ["The", " capital", " of", " France", " is"], strict=True)
    ]
    wanted = [[None, *wanted[start][1:]], *wanted[start + 1 :]] if 0 <= start < 5 else []
    assert reply["meta_info"]["input_token_logprobs"] == wanted
    assert [row and len(row) for row in reply["meta_info"]["input_top_logprobs"]] == [None, 2, 2, 2, 2][
        : len(wanted)
    ]
    assert (reply["output_ids"], reply["meta_info"]["output_token_logprobs"]) == ([], [])


def test_a_batch_is_a_flat_list_by_prompt_then_sample(tiny_server):
    texts, each = ["The capital of France is", "Hi"], [SAMPLED | {"n": 2}, SAMPLED | {"n": 2, "top_k": 3}]
    batch = tiny_server.post(
        "/generate", {"text": texts, "sampling_params": each, "return_logprob": [True, False]}
    )
    alone = [
        *tiny_server.post("/generate", body(each[0], return_logprob=True)),
        *tiny_server.post("/generate", {"text": "Hi", "sampling_params": each[1]}),
    ]
    assert list(map(lasting, batch)) == list(map(lasting, alone))
    assert len({reply["meta_info"]["id"] for reply in batch}) == 4
    [one] = tiny_server.http.put("/generate", json=body(input_ids=[PROMPT], rid="r")).json()
    assert (one["meta_info"]["id"], one["output_ids"]) == ("r_0", batch[0]["output_ids"])


@pytest.mark.parametrize("deltas", [False, True])
def test_a_stream_ends_as_the_plain_reply(tiny_server, deltas):
    request = body({"n": 2}, input_ids=[PROMPT, [7, 8]], return_logprob=True, return_sampling_mask=True)
    request |= {"top_logprobs_num": 1, "logprob_start_len": 0}
    with serving(
        tiny_server.backend, tiny_server.service.tokenizer, incremental_streaming_output=deltas
    ) as server:
        plain, events = server.post("/generate", request), server.events("/generate", request)
    for index, whole in enumerate(plain):
        own = [event for event in events if event["index"] == index]
        joined = lasting(own[-1])
        if deltas:
            joined["text"] = "".join(event["text"] for event in own)
            joined["output_ids"] = [token for event in own for token in event["output_ids"]]
            for key in joined["meta_info"]:
                if key.endswith(("_logprobs", "_mask")):
                    joined["meta_info"][key] = [entry for event in own for entry in event["meta_info"][key]]
        assert joined == lasting(whole) | {"index": index}
        assert all(event["meta_info"]["finish_reason"] is None for event in own[:-1])


def test_stops_and_defaults_are_sglangs(smol_tokenizer):
    backend = ScriptedBackend(lambda request, index: [369, 9617, 487, 19369, 2], chunk=2)
    with serving(backend, smol_tokenizer) as server:

        def outcome(**sampling):
            reply = server.post("/generate", {"input_ids": [1], "sampling_params": sampling})
            return reply["text"], len(reply["output_ids"]), reply["meta_info"]["finish_reason"]

        assert outcome() == ("ab</ans>.", 5, {"type": "stop", "matched": 2})
        assert outcome(stop="</ans>") == ("ab", 4, {"type": "stop", "matched": "</ans>"})
        assert outcome(stop=["</ans>"], no_stop_trim=True)[0] == "ab</ans>"
        skipped = outcome(ignore_eos=True, stop_token_ids=[9617], max_new_tokens=3)[2]
        assert skipped == {"type": "length", "length": 3, "ignored_stop": {"position": 2}}
        assert backend.requests[-1].params.stop_token_ids == ()
        outcome(**dict.fromkeys(NativeSampling.model_fields))
        outcome(use_remaining_context=True)
    first, *_, nulls, remaining = (request.params for request in backend.requests)
    assert first == SamplingParams(max_tokens=128, convention="sglang", return_sampling_mask=False)
    assert nulls == remaining == SamplingParams(convention="sglang", return_sampling_mask=False)


@pytest.mark.parametrize(
    ("request_body", "field"),
    [
        *((body(**{name: "x"}), name) for name, remedy in NativeRequest.refused.items() if remedy),
        *((body({name: "x"}), name) for name in NativeSampling.refused),
        (body({"seed": 1}), "seed"),
        (body({"top_k": 0}), "top_k"),
        (body({"max_new_tokens": -1}), "max_new_tokens"),
        (body({"top_k": -1}, return_sampling_mask=True), "return_sampling_mask"),
        (body(sampling_logprobs_mode="support"), "return_sampling_mask"),
        (body(return_logprob=True, logprob_start_len=6), "logprob_start_len"),
        (body(return_logprob=[True, False]), "return_logprob"),
        (body(max_thinking_tokens=0), "max_thinking_tokens"),
        (body(return_routed_experts=True), "return_routed_experts"),
        (body(text="Hi"), "input_ids"),
        (body(input_ids=[]), "input_ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_field_in_both_error_shapes(tiny_server, request_body, field):
    response = tiny_server.http.post("/generate", json=request_body)
    error = response.json()
    assert (response.status_code, error["object"], error["param"]) == (400, "error", field)
    assert error["message"] == error["error"]["message"]


def test_the_info_routes(tiny_server, tiny_chat_model):
    assert tiny_server.get("/model_info") == tiny_server.get("/get_model_info")
    assert tiny_server.get("/model_info")["model_path"] == tiny_chat_model
    assert tiny_server.get("/get_server_info")["context_length"] == 2048
    assert tiny_server.get("/v1/loads?include=core")["loads"][0]["num_running_reqs"] == 0
    assert tiny_server.get("/workers") == {"workers": [{"url": tiny_server.url}]}
