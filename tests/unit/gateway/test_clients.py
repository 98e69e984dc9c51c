"""Each client against exchanges captured from the real server, and against spoilt copies of them."""

import copy
import json
from itertools import accumulate

import numpy as np
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_upstream import body_of, client_of, request, run, sglang_event
from trueroll.core import BackendError, ContextLengthError, Grammar, Mask, RequestError, WeightSpan
from trueroll.gateway.clients.chat import ChatClient
from trueroll.gateway.clients.dynamo import DynamoClient
from trueroll.gateway.clients.events import SglangDecoder
from trueroll.gateway.clients.sglang import SglangClient
from trueroll.gateway.clients.vllm import CompletionsClient, VllmClient

FRANCE = [504, 3575, 282, 4649, 314]
HI = [1, 4093, 198, 6004, 2, 198, 1, 520, 9531, 198]
CHAT = {"messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture(scope="module")
def vllm(shared_data):
    def capture(name):
        data = json.loads((shared_data / "vllm-captures" / f"{name}.json").read_text())
        text = data.get("response_text") or json.dumps(data["response"])
        return web.Response(text=text, status=data["status"], content_type=data["content_type"].split(";")[0])

    return capture


@pytest.fixture(scope="module")
def dynamo(shared_data):
    rows = map(json.loads, (shared_data / "dynamo" / "captured-exchanges.jsonl").read_text().splitlines())
    replies = {row["case"]: row["reply"] for row in rows}
    return lambda case: copy.deepcopy(replies[case])


async def sample(kind, reply, asked, routes=None, **profile):
    async with client_of(kind, reply, routes, **profile) as (client, _):
        return await client.sample(asked)


@pytest.mark.parametrize("name", ["generate", "generate-stream"])
@run
async def test_vllm_generate(vllm, name):
    got = await sample(VllmClient, vllm(name), request(FRANCE, max_tokens=3))
    assert got.token_ids == [3807, 281, 260]
    assert got.logprobs == [-2.5336742401123047, -0.40244758129119873, -0.11343735456466675]
    assert (got.finish_reason, got.weight_versions) == ("length", [WeightSpan("default", 0, 3)])


@run
async def test_vllm_alternatives_and_prompt_logprobs(vllm):
    asked = request(FRANCE, logprobs=2, prompt_logprobs=0, prompt_logprobs_start=1)
    got = await sample(VllmClient, vllm("generate-prompt-logprobs"), asked)
    assert [one.token_id for one in got.alternatives[1].top] == [281, 335]
    assert got.alternatives[0].chosen == (3807, -2.5336742401123047, 3)
    assert [one and one.chosen.token_id for one in got.prompt_logprobs] == [None, None, *FRANCE[2:]]

    got = await sample(
        CompletionsClient, vllm("completions-token-ids-prompt-logprobs"), request(FRANCE, prompt_logprobs=1)
    )
    assert (got.token_ids, got.logprobs[0]) == ([7042, 30, 7042], -0.7836741209030151)
    assert [one.token_id for one in got.prompt_logprobs[1].top] == [198]


@run
async def test_a_reply_for_another_prompt_is_an_error(vllm):
    with pytest.raises(BackendError, match="another prompt"):
        await sample(
            CompletionsClient, vllm("completions-token-ids-prompt-logprobs"), request([*FRANCE[:4], 9])
        )
    with pytest.raises(BackendError, match="counts 5 prompt_tokens"):
        await sample(VllmClient, vllm("generate"), request([9, *FRANCE]))


@run
async def test_overflow_keeps_the_words_that_gym_looks_for(vllm, dynamo):
    replies = [vllm(f"error-{route}-context-too-long") for route in ("generate", "completions", "chat")]
    replies.append(web.json_response(dynamo("overflow"), status=400))
    for reply, limit in zip(replies, (2048, 2048, 2048, 8192), strict=True):
        with pytest.raises(
            ContextLengthError, match=f"^This model's maximum context length is {limit} tokens"
        ):
            await sample(VllmClient, reply, request())
    with pytest.raises(RequestError, match="out of vocabulary") as refusal:
        await sample(VllmClient, vllm("error-generate-out-of-vocab"), request())
    assert not isinstance(refusal.value, ContextLengthError)


@run
async def test_the_older_logprob_shape_masks_and_routed_experts():
    choice = {
        "token_ids": [9],
        "logprobs": {"content": [{"token": "token_id:9", "logprob": -0.5}]},
        "sampling_mask": [[9, 4]],
        "routed_experts": "AAEC",
        "finish_reason": "length",
    }
    asked, profile = request(top_k=2), {"returns_masks": True, "logprobs_mode": "processed_logprobs"}
    got = await sample(VllmClient, {"choices": [choice]}, asked, **profile)
    assert (got.sampling_mask, got.drawn_logprobs, got.routed_experts) == ([[4, 9]], [-0.5], "AAEC")
    for mask, words in ((None, "one sampling mask for each"), ([[4, 5]], "lacks the sampled id")):
        with pytest.raises(BackendError, match=words):
            await sample(VllmClient, {"choices": [choice | {"sampling_mask": mask}]}, asked, **profile)


@run
async def test_dynamo_prefers_engine_data_and_never_tokenizes(dynamo):
    async with client_of(DynamoClient, dynamo("completions-full")) as (client, fake):
        got = await client.sample(request(HI))
    assert (got.token_ids, got.finish_reason) == ([504, 985, 314, 216, 38, 30, 2], "stop")
    assert got.logprobs == [-0.1 * (position + 1) for position in range(7)]
    assert [path for path, _ in fake.calls] == ["/v1/completions"]


@run
async def test_dynamo_with_either_source_alone(dynamo):
    got = await sample(DynamoClient, dynamo("stop-string"), request(HI))
    assert (got.token_ids, got.logprobs, got.stop_reason) == (
        [504, 985, 314],
        np.float32([-0.1, -0.2, -0.3]).tolist(),
        " is",
    )
    streams = [dynamo("completions-stream") for _ in range(4)]
    streams[1][1]["nvext"]["engine_data"] = {"kv_cache_hit": 1, "routed_experts": "AAEC"}  # An SGLang worker.
    for event in streams[2][:2]:
        del event["nvext"]["completion_token_ids"]
    for event in streams[3][:2]:
        del event["choices"][0]["logprobs"]
    for stream, experts in zip(streams, (None, "AAEC", None, None), strict=True):
        got = await sample(DynamoClient, stream, request(HI))
        logprobs = np.array([-0.1, -0.2], np.float32 if experts else np.float64).tolist()
        assert (got.token_ids, got.logprobs, got.routed_experts) == ([504, 985], logprobs, experts)
    with pytest.raises(BackendError, match="no logprobs"):
        await sample(DynamoClient, dynamo("mocker-completions"), request(HI))
    with pytest.raises(BackendError, match="no token ids"):
        await sample(DynamoClient, dynamo("sampling"), request(HI))


@pytest.mark.parametrize(("ids", "finish"), [([], "abort"), ([9], "abort"), ([9, 2], "stop"), ([7], "stop")])
@run
async def test_dynamo_says_stop_also_for_a_sample_that_its_worker_cancelled(ids, finish):
    data = {"prompt_token_ids": HI, "completion_token_ids": ids, "finished": True}
    data |= {"completion_logprobs": [-0.5] * len(ids)} if ids else {}
    reply = {"choices": [{"finish_reason": "stop"}], "nvext": {"engine_data": data}}
    got = await sample(DynamoClient, reply, request(HI, stop_token_ids=[7]), eos_token_ids=(2,))
    assert (got.token_ids, got.finish_reason) == (ids, finish)


IDS, LOGPROBS = [504, 985, 314, 216, 38, 30, 2], [-0.1, -0.2, -0.3, -0.4, -0.5, -0.6, -0.7]


@pytest.mark.parametrize(("kind", "case"), [(DynamoClient, "completions-full"), (ChatClient, "chat-full")])
@pytest.mark.parametrize(
    "change",
    [
        *({name: ...} for name in ("prompt_token_ids", "completion_token_ids", "completion_logprobs")),
        *({"completion_token_ids": [first, *IDS[1:]]} for first in ("504", 504.0, True, 505)),
        *({"completion_logprobs": [first, *LOGPROBS[1:]]} for first in (None, "-0.1", False, -1e30, -0.11)),
        {"completion_logprobs": LOGPROBS[1:]},
        {"completion_token_ids": [], "completion_logprobs": []},
        {"prompt_token_ids": HI[1:]},
        {"prompt_token_ids": [True, *HI[1:]]},
        {"prompt_token_ids": "1 4093"},
        {"finished": False},
        "not an object",
    ],
    ids=str,
)
@run
async def test_malformed_engine_data_is_an_error_never_a_fallback(dynamo, kind, case, change):
    reply, asked = dynamo(case), request(HI, conversation=CHAT)
    assert (await sample(kind, reply, asked)).token_ids == IDS
    if isinstance(change, dict):
        change = {
            key: value for key, value in (reply["nvext"]["engine_data"] | change).items() if value is not ...
        }
    reply["nvext"]["engine_data"] = change
    with pytest.raises(BackendError, match="cannot be trusted"):
        await sample(kind, reply, asked, {"/tokenize": {"tokens": HI}})


@run
async def test_chat_tokenizes_only_when_the_reply_has_no_prompt_ids(vllm, dynamo):
    reply = json.loads(vllm("chat-top-logprobs-0").text)
    prompt, ids = reply["prompt_token_ids"], reply["choices"][0]["token_ids"]
    conversation = CHAT | {"tools": [{"type": "function"}], "required_prefix_token_ids": prompt[:5]}
    bare = copy.deepcopy(reply)
    del bare["prompt_token_ids"], bare["choices"][0]["token_ids"]
    bundled = copy.deepcopy(bare)
    logprobs = [entry["logprob"] for entry in bundled["choices"][0].pop("logprobs")["content"]]
    bundle = {"prompt_token_ids": prompt, "generation_token_ids": ids, "generation_log_probs": logprobs}
    bundled["choices"][0]["message"] |= bundle
    for answer, calls in ((reply, 1), (bundled, 1), (bare, 2)):
        async with client_of(ChatClient, answer, {"/tokenize": {"tokens": prompt}}) as (client, fake):
            got = await client.sample(request(conversation=conversation))
            assert (got.prompt_token_ids, got.token_ids, got.logprobs) == (prompt, ids, logprobs)
            assert [path for path, _ in fake.calls] == ["/v1/chat/completions", "/tokenize"][:calls]
            assert all(body.items() >= conversation.items() for _, body in fake.calls)
            with pytest.raises(BackendError, match="does not begin with the earlier turns"):
                await client.sample(
                    request(conversation=CHAT | {"required_prefix_token_ids": [1, 419, 1223]})
                )
    async with client_of(ChatClient, dynamo("chat-full")) as (client, fake):
        assert (await client.sample(request(conversation=CHAT))).prompt_token_ids == HI
        assert len(fake.calls) == 1


@pytest.mark.parametrize(
    ("events", "finish"),
    [
        ([([9], 1), ([9, 9, 2], 3, {"type": "stop", "matched": 2})], "stop"),
        ([([9], 1), ([9, 2], 3), ([], 3, {"type": "stop", "matched": 2})], "stop"),
        ([([9], 1), ([9], 2), ([2], 3), ([2], 3, {"type": "abort"})], "abort"),
        ([([9, 9], 1), ([9, 9, 2], 2), ([9, 9, 2], 3, {"type": "length"})], "length"),
    ],
    ids=["cumulative", "incremental", "an abort repeats the last id", "lists ahead of their count"],
)
@run
async def test_sglang_streams(events, finish):
    stream = [sglang_event(*event) for event in events]
    profile = {"returns_masks": True, "logprobs_mode": "unfiltered_logprobs"}
    got = await sample(SglangClient, stream, request(top_k=2), **profile)
    assert (got.token_ids, got.finish_reason, got.weight_versions) == (
        [9, 9, 2],
        finish,
        [WeightSpan("7", 0, 3)],
    )
    assert (got.logprobs, got.drawn_logprobs) == ([-9 / 8, -9 / 8, -2 / 8], [-9 / 16, -9 / 16, -2 / 16])
    assert got.sampling_mask == [[3, 9], [3, 9], [2, 3]]


@run
async def test_sglangs_masks_keep_their_order_without_a_logprob_for_each_id():
    stream = [sglang_event([9], 1), sglang_event([9, 2], 2, {"type": "length"})]
    async with client_of(SglangClient, stream, returns_masks=True) as (client, fake):
        mask = (await client.sample(request(top_k=2, keep_mask_order=True))).mask
        assert "sampling_logprobs_mode" not in fake.calls[0][1]
    assert (mask.tolist(), mask.likeliest_first.tolist()) == ([[3, 9], [2, 3]], [9, 3, 2, 3])
    assert Mask.join([mask.head(1), Mask.from_rows([]), mask]).likeliest_first.tolist() == [9, 3, 9, 3, 2, 3]


@given(
    st.lists(st.lists(st.sampled_from([1, 12, [1], [1, 2], "1,", None]), max_size=3), max_size=6),
    st.booleans(),
)
def test_sglangs_lists_are_parsed_rightly_whether_or_not_they_grow(lists, is_cumulative):
    decode = SglangDecoder()
    for values in accumulate(lists) if is_cumulative else lists:
        event = {"output_ids": values, "meta_info": {"output_token_logprobs": values, "id": "1,"}}
        assert decode(bytearray(json.dumps(event).encode())) == event


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([[9, 4], [4, 8, 4]], "an id twice"),
        ([[8, 4], [9, 8]], "lacks the sampled id, 9"),
        ([[9], []], "lacks the sampled id, 8"),
        ([[9, True], [8]], "True among its mask ids"),
        ([[9, -1], [8]], "-1 among its mask ids"),
        ([[9], [8, 49152]], "49152 among its mask ids"),
        ([[9], [8, 2**32 + 5]], "4294967301 among its mask ids"),
        ([[9], 8], "no list of mask ids"),
    ],
)
@run
async def test_each_mask_of_an_event_is_checked(rows, words):
    choice = {"token_ids": [9, 8], "logprobs": {"content": [{"logprob": -1}] * 2}, "sampling_mask": rows}
    with pytest.raises(BackendError, match=words):
        await sample(VllmClient, [{"choices": [choice]}], request(top_k=3), returns_masks=True)


@pytest.mark.parametrize("second", [([9], 3), ([8, 9], 2), ([7], 1)])
@run
async def test_an_sglang_stream_that_skips_or_rewrites_a_token_is_an_error(second):
    with pytest.raises(BackendError, match="output ids"):
        await sample(
            SglangClient, [sglang_event([9], 1), sglang_event(*second, {"type": "length"})], request()
        )


@run
async def test_an_sglang_without_spans_labels_each_token_by_its_own_event():
    stream = [sglang_event([9], 1), sglang_event([8], 2), sglang_event([2], 3, {"type": "length"})]
    stream[0]["meta_info"]["weight_version"] = "6"
    got = await sample(SglangClient, stream, request())
    assert got.weight_versions == [WeightSpan("6", 0, 1), WeightSpan("7", 1, 3)]


def test_sglang_is_sent_lark_in_the_form_that_its_grammar_backend_reads():
    lark = 'start: <[5]> call ("," call)*\ncall: "a" | arguments\narguments: %json {"type": "object"}'

    def sent(spec, backend):
        return body_of(SglangClient, request(grammar=Grammar("lark", spec)), grammar_backend=backend)

    assert sent(lark, "llguidance")["sampling_params"]["ebnf"] == lark
    token, call, more = json.loads(sent(lark, "xgrammar")["sampling_params"]["structural_tag"])["format"][
        "elements"
    ]
    assert (token["token"], call["type"], more["type"]) == (5, "or", "star")
    for unread in (
        'start: "a" start',
        "start: /a+/",
        'start: "a"+',
        'start: ("a"',
        'start: "a"i',
        'start: A\nA: "a"',
    ):
        with pytest.raises(RequestError, match="grammar"):
            sent(unread, "xgrammar")


KINDS = [VllmClient, CompletionsClient, DynamoClient, ChatClient, SglangClient]


@pytest.mark.parametrize("kind", KINDS)
def test_every_setting_is_spelt_out_and_nothing_is_null(kind):
    conversation = {"messages": [{"role": "assistant", "content": None, "tool_calls": []}], "tools": None}
    body = body_of(kind, request(conversation=conversation, lora_name="adapter", cache_salt="v3"))
    settings = body.get("sampling_params", body)
    neutral = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "n": 1}
    assert settings.items() >= (neutral | {"frequency_penalty": 0, "presence_penalty": 0}).items()
    assert "null" not in json.dumps(body)
    assert body.get("nvext", body)["cache_salt"] == "v3"
    assert body.get("model", body.get("lora_path")) == "adapter"


@pytest.mark.parametrize(
    ("kind", "settings", "param"),
    [
        (VllmClient, {"temperature": 0.001}, "temperature"),
        (VllmClient, {"convention": "sglang", "top_k": 2, "top_p": 0.5}, "top_p"),
        (VllmClient, {"logprobs_mode": "processed_logprobs", "top_k": 2}, "logprobs_mode"),
        (VllmClient, {"logprobs_mode": "unfiltered_logprobs", "temperature": 0.5}, "logprobs_mode"),
        (VllmClient, {"logprobs_mode": "raw_logits"}, "logprobs_mode"),
        (VllmClient, {"grammar": Grammar("json_schema", "{")}, "grammar"),
        (CompletionsClient, {"logit_bias": {5: 101}}, "logit_bias"),
        (DynamoClient, {"logit_bias": {5: 1}}, "logit_bias"),
        (ChatClient, {}, "prompt"),
        (SglangClient, {"min_p": 0.1, "top_p": 0.5}, "top_p"),
        (SglangClient, {"repetition_penalty": 1.1}, "repetition_penalty"),
        (SglangClient, {"allowed_token_ids": [5]}, "allowed_token_ids"),
        (SglangClient, {"grammar": Grammar("lark", 'start: "a"')}, "grammar"),
        (SglangClient, {"ignore_eos": True, "stop_token_ids": [5]}, "stop_token_ids"),
        (SglangClient, {"logprobs_mode": "processed_logprobs", "top_p": 0.5}, "logprobs_mode"),
    ],
)
def test_a_setting_that_would_be_dropped_or_mean_something_else_is_refused(kind, settings, param):
    sglang = {"convention": "sglang", "returns_masks": True, "masks_need_top_k": True}
    with pytest.raises(RequestError) as refusal:
        body_of(kind, request(**settings), **sglang if kind is SglangClient else {})
    assert refusal.value.param == param


def test_settings_that_mean_the_same_either_way_are_taken():
    assert (
        body_of(SglangClient, request(top_k=2, min_p=0.1), convention="sglang")["sampling_params"]["top_k"]
        == 2
    )
    assert body_of(VllmClient, request(convention="sglang", top_p=0.5, logprobs_mode="unfiltered_logprobs"))


def test_sglang_takes_a_grammar_in_gbnf():
    asked = request(grammar=Grammar("lark", 'root ::= "a"'))
    assert body_of(SglangClient, asked)["sampling_params"]["ebnf"] == 'root ::= "a"'


def test_dynamos_sglang_workers_are_not_sent_min_tokens():
    assert body_of(DynamoClient, request(min_tokens=2))["min_tokens"] == 2
    with pytest.raises(RequestError, match="min_tokens"):
        body_of(DynamoClient, request(min_tokens=2), convention="sglang")


def test_a_vllm_that_returns_masks_is_sent_what_it_accepts():
    def sent(**settings):
        found = body_of(VllmClient, request(**settings), masks_need_top_k=True)["sampling_params"]
        return found["temperature"], found["top_k"]

    assert (sent(temperature=0), sent(top_p=0.5), sent(top_k=5)) == ((1, 1), (1, 100), (1, 5))
    with pytest.raises(RequestError, match="Set top_k or top_p"):
        sent()
