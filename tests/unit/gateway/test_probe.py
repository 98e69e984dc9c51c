"""What the pool refuses at start, and the flags that open it."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import tokenizers
from aiohttp import web

from tests.support.commands import run_main
from tests.support.fake_upstream import GENERATE, MODEL, Fake, pool_of, request, run
from trueroll.chat import Tokenizer
from trueroll.chat.markers import escaper
from trueroll.cli.options import EngineFlags, UpstreamFlags, open_backend
from trueroll.core import BackendError, ModelError, Request, RequestError
from trueroll.gateway import ServedModel
from trueroll.gateway.clients.connection import Connection
from trueroll.gateway.clients.probe import detect


def completion(body):
    choice = {"token_ids": [9], "logprobs": {"token_logprobs": [-1.5]}, "finish_reason": "length"}
    return {"choices": [choice], "nvext": {"completion_token_ids": [9]}}


@pytest.mark.parametrize(
    ("routes", "found"),
    [
        ({}, ("vllm", GENERATE)),
        (
            {GENERATE: lambda _: web.Response(status=403), "/v1/completions": completion},
            ("vllm", "/v1/completions"),
        ),
        ({GENERATE: None, "/v1/chat/completions": {}}, ("chat", "/v1/chat/completions")),
        ({GENERATE: None, "/generate": {}, "/v1/models": None}, ("sglang", "/generate")),
        (
            {"/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}]}, "/generate": {}},
            ("sglang", "/generate"),
        ),
        (
            {"/v1/models": {"data": [{"id": "m", "owned_by": "nvidia"}]}, "/v1/completions": completion},
            ("dynamo", "/v1/completions"),
        ),
    ],
)
@run
async def test_the_kind_is_detected(routes, found):
    async with Fake(routes) as fake:
        connection = Connection(fake.url + "/v1/")
        client = await detect(connection)
        await connection.aclose()
    assert (client.kind, client.dialect.path) == found


@pytest.mark.parametrize(
    ("routes", "options", "words"),
    [
        ({GENERATE: None}, {}, "has no route"),
        ({}, {"kind": "tgi"}, "set it to trueroll, vllm, sglang, sglang-router, dynamo, chat"),
        ({}, {"logprobs_mode": "processed_logprobs"}, "--logprobs-mode raw_logprobs"),
        ({}, {"logprobs_mode": "raw"}, "--logprobs-mode is 'raw'"),
        ({}, {"max_model_len": 513}, "at most the upstreams' limit, 512"),
        ({}, {"api_key": "a\nb"}, "cannot carry"),
        ({GENERATE: {"choices": [{"token_ids": [9], "finish_reason": "length"}]}}, {}, "no logprobs"),
        ({GENERATE: {"choices": [{"text": "Hi", "finish_reason": "length"}]}}, {}, "no token ids"),
        ({GENERATE: lambda _: web.Response(text="<html>")}, {}, "other than a JSON object"),
        ({GENERATE: lambda _: web.Response(status=302, headers={"Location": "/health"})}, {}, "answered 302"),
        ({"/v1/models": lambda _: web.Response(status=401)}, {}, "TRUEROLL_UPSTREAM_API_KEY"),
        ({"/v1/models": {"data": [{"id": "a"}, {"id": "b"}]}}, {}, "--upstream-model"),
    ],
)
@run
async def test_an_unfit_upstream_is_refused_at_start(routes, options, words):
    with pytest.raises((BackendError, ModelError, RequestError), match=words):
        async with pool_of(Fake(routes), options=options):
            pass


@pytest.mark.parametrize(
    ("stated", "limit"),
    [
        ({"max_req_len": 400, "max_req_input_len": 394}, 400),
        ({"max_req_len": 400, "max_req_input_len": 386}, 392),  # EAGLE reserves 8 tokens.
        ({"context_length": 400, "max_req_input_len": 394}, 399),  # An older server.
    ],
)
@run
async def test_sglang_is_not_asked_for_more_than_it_has_room_for(stated, limit):
    async with Fake({"/generate": {}, "/server_info": stated}) as fake:
        connection = Connection(fake.url)
        client = await detect(connection, "sglang")
        await connection.aclose()
    assert client.profile.max_model_len == limit


@pytest.mark.parametrize(
    ("stated", "sent"),
    [
        ({}, [None, None]),
        ({"enable_priority_scheduling": True}, [4, 0]),
        ({"enable_priority_scheduling": True, "schedule_low_priority_values_first": True}, [-4, 0]),
    ],
)
@run
async def test_sglang_gets_a_priority_in_the_order_that_it_schedules_by(stated, sent):
    async with Fake({"/generate": {}, "/server_info": stated}) as fake:
        connection = Connection(fake.url)
        client = await detect(connection, "sglang")
        await connection.aclose()
    bodies = [client.body(client.expect(Request([5], priority=priority))) for priority in (-4, 0)]
    assert [body.get("priority") for body in bodies] == sent


@run
async def test_raw_logprobs_of_a_model_that_is_sure_how_to_begin_are_not_taken_for_processed_ones():
    def chat(body):
        ids = list(range(10, 10 + body["max_tokens"]))
        entries = [{"token_id": token, "logprob": 0.0 if token < 16 else -0.7} for token in ids]
        choice = {"token_ids": ids, "logprobs": {"content": entries}, "finish_reason": "length"}
        return {"choices": [choice], "prompt_token_ids": [5]}

    async with pool_of(Fake({"/v1/chat/completions": chat}), options={"kind": "chat"}) as pool:
        assert pool.info.logprobs_mode == "raw_logprobs"
        assert pool.info.chat_only and pool.info.takes_lora_names and not pool.info.reads_output_start


@run
async def test_upstreams_that_differ_are_refused():
    def processed(body):
        entry = {"logprob": 0.0}
        return {"choices": [{"token_ids": [9], "logprobs": {"content": [entry]}, "finish_reason": "length"}]}

    with pytest.raises(BackendError, match=r"differ.*raw_logprobs.*processed_logprobs"):
        async with pool_of(Fake(), Fake({GENERATE: processed})):
            pass


@run
async def test_the_base_model_is_found_among_adapters():
    cards = [{"id": "tuned", "parent": "policy"}, {"id": "policy", "max_model_len": 99}]
    async with pool_of(fake := Fake({"/v1/models": {"data": cards}})) as pool:
        await pool.complete(request())
    assert (fake.bodies[0]["model"], pool.info.max_model_len, pool.info.bit_exact) == ("policy", 99, False)


@run
async def test_the_tokenizer_must_be_ours(tiny_chat_model, caplog):
    tokenizer = Tokenizer.load(tiny_chat_model)
    model = replace(MODEL, tokenizer=tokenizer)
    same = {"/tokenize": lambda body: {"tokens": tokenizer.encode(body["prompt"])}}
    other_eos = {"/tokenize": lambda body: {"tokens": [*tokenizer.encode(body["prompt"])[:-1], 0]}}
    shifted = {
        "/tokenize": lambda body: {"tokens": [one + (one > 2) for one in tokenizer.encode(body["prompt"])]}
    }
    escape = escaper(tokenizer, "", "user", has_tools=False)
    no_eos = {"/tokenize": lambda body: {"tokens": tokenizer.encode(escape(body["prompt"]))}}
    for routes in (other_eos, shifted, no_eos):
        with pytest.raises(BackendError, match="another tokenizer"):
            async with pool_of(Fake(routes), model=model):
                pass

    for routes in (same, {}):
        async with pool_of(fake := Fake(routes), model=model) as pool:
            await pool.complete(request(stop=["a"]))
        assert ("stop" in fake.bodies[0]["sampling_params"]) == bool(routes)
        assert ("vocabulary is unchecked" in caplog.text) == (not routes)


@run
async def test_equal_text_is_not_enough_since_the_probe_compares_ids(tiny_chat_model, caplog):
    tokenizer = Tokenizer.load(tiny_chat_model)
    model = replace(MODEL, tokenizer=tokenizer, max_model_len=64)
    as_in_the_file = tokenizers.Tokenizer.from_file(f"{tiny_chat_model}/tokenizer.json")

    def tokenize(body):
        return {"tokens": as_in_the_file.encode(body["prompt"]).ids}

    with pytest.raises(BackendError, match="splits text by other rules"):
        async with pool_of(Fake({"/tokenize": tokenize}), model=model):
            pass

    def dynamo(body):  # It has only the file's rules, and no way to be given ours.
        if not isinstance(body["prompt"], str):
            return completion(body)
        return {"nvext": {"prompt_token_ids": tokenize(body)["tokens"]}}

    routes = {"/v1/models": {"data": [{"id": "m", "owned_by": "nvidia"}]}, "/v1/completions": dynamo}
    async with pool_of(Fake(routes), model=model):
        assert "splits text by other rules" in caplog.text


@pytest.mark.parametrize(
    "url", ["http://me:sesame@127.0.0.1", "127.0.0.1?key=sesame", "ftp://a", "http://a:b", ""]
)
def test_a_bad_url_is_refused_without_showing_a_key(url):
    with pytest.raises(RequestError) as refusal:
        Connection(url)
    assert "sesame" not in str(refusal.value)


def test_any_architectures_config_will_do(tmp_path):
    text = {"vocab_size": 300, "max_position_embeddings": 64, "eos_token_id": 5}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "some_moe", "text_config": text}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 5]}))
    model = ServedModel.load(str(tmp_path))
    assert (model.vocab_size, model.max_model_len, model.eos_token_ids) == (300, 64, (5, 7))


@pytest.mark.parametrize(
    ("config", "vocab_size"),
    [
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}, 262208),
        ({"model_type": "qwen2_5_omni", "thinker_config": {"text_config": {"vocab_size": 152064}}}, 152064),
        ({"model_type": "gpt2"}, 50257),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_config_with_no_vocab_size_is_read_by_transformers(tmp_path, config, vocab_size, encoding):
    (tmp_path / "config.json").write_text(json.dumps(config), encoding=encoding)
    assert ServedModel.load(str(tmp_path)).vocab_size == vocab_size


def test_a_config_that_nobody_can_read_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "some_moe"}))
    with pytest.raises(ModelError, match="gives no vocab_size"):
        ServedModel.load(str(tmp_path))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (EngineFlags(logits_processors=["a:B"]), "--logits-processors"),
        (EngineFlags(enable_prefix_caching=False), "--no-enable-prefix-caching"),
    ],
)
@run
async def test_flags_that_a_gateway_cannot_honour_are_refused(tiny_model, flags, words):
    async with Fake() as fake:
        with pytest.raises(RequestError, match=words):
            await open_backend(tiny_model, flags, UpstreamFlags([fake.url]))


@pytest.mark.parametrize("flag", ["--max-num-seqs", "--max-model-len"])
def test_a_limit_of_zero_is_refused(tiny_model, capsys, flag):
    status, _, errors = run_main(capsys, "serve", tiny_model, flag, 0)
    assert status == 2 and flag in errors


def test_a_gateway_loads_neither_kernels_nor_weights(tiny_chat_model):
    script = """if True:
        import asyncio, sys
        from tests.support.fake_upstream import Fake
        from trueroll.cli.options import EngineFlags, UpstreamFlags, open_backend

        async def main():
            async with Fake() as fake:
                pool, tokenizer = await open_backend(sys.argv[1], EngineFlags(), UpstreamFlags([fake.url]))
                await pool.aclose()
            print([name for name in ("trueroll.devices", "safetensors", "torch") if name in sys.modules])

        asyncio.run(main())
    """
    root = __file__.rpartition("tests")[0]
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_chat_model], cwd=root, capture_output=True, text=True
    )
    assert done.stdout == "[]\n", done.stderr
    assert "sesame" not in repr(UpstreamFlags(upstream_api_key="sesame"))
