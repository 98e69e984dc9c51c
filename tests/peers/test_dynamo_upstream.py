"""A real Dynamo front end as an upstream. TRUEROLL_DYNAMO_PYTHON names a Python that has it (1.6).

Its workers sample from our engine, on a tiny model with SmolLM2's tokenizer, so what comes through must
be the engine's own bits.
"""

import os
from contextlib import ExitStack, aclosing
from pathlib import Path

import numpy as np
import pytest

from tests.support.fake_upstream import request, run
from tests.support.gateways import assert_contiguous, converse, finished, gateway, turns_of
from tests.support.isolated import loopback_only, running, wait_for_model
from tests.support.operating import load_weights, set_weight_version
from tests.support.served import serving
from trueroll import Engine
from trueroll.core import BackendError, ContextLengthError, Grammar, Sample
from trueroll.gateway import ServedModel, UpstreamPool

PYTHON = os.environ.get("TRUEROLL_DYNAMO_PYTHON")
pytestmark = [pytest.mark.skipif(not PYTHON, reason="set TRUEROLL_DYNAMO_PYTHON"), pytest.mark.timeout(900)]

URL = "http://127.0.0.1:18000"
ADDRESS = ("--http-host", "127.0.0.1", "--http-port", 18000)
HOSTS = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")


@pytest.fixture(scope="module")
def engine(tiny_chat_model, tmp_path_factory):
    """The engine behind the front end, which serves it as "full" and "bare", beside Dynamo's "mocker"."""
    folder, model = tmp_path_factory.mktemp("dynamo"), tiny_chat_model
    env = dict.fromkeys(HOSTS, "127.0.0.1") | {"DYN_FILE_KV": str(folder / "kv"), "DYN_EVENT_PLANE": "zmq"}
    discovery, worker = ["--discovery-backend", "file"], Path(__file__).with_name("dynamo_worker.py")
    with Engine(model, threads=1) as engine, loopback_only(), ExitStack() as stack:
        server = stack.enter_context(serving(engine, engine.tokenizer))
        commands = {
            "frontend": ["-m", "dynamo.frontend", *discovery, *ADDRESS],
            "mocker": ["-m", "dynamo.mocker", *discovery, "--model-path", model, "--model-name", "mocker"],
            "full": [worker, model, "full", server.url],
            "bare": [worker, model, "bare", server.url],
        }
        started = {
            name: stack.enter_context(running([PYTHON, *command], folder / name, **env))
            for name, command in commands.items()
        }
        for name in ("mocker", "full", "bare"):
            wait_for_model(URL, f'"{name}"', started[name], folder / name)
        yield engine


async def pool_for(engine, name, **options):
    model = ServedModel.load(engine.tokenizer.name, engine.tokenizer)
    return aclosing(await UpstreamPool.open([URL], model, served_name=name, **options))


@pytest.mark.parametrize("name", ["full", "bare"])
@run(seconds=600)
async def test_the_engines_bits_come_through(engine, name, caplog):
    prompt = engine.tokenizer.render([{"role": "user", "content": "What is 2+2?"}])
    cases = [
        {"temperature": 1.3, "top_k": 50, "top_p": 0.9, "min_p": 0.01},
        {"temperature": 0, "max_tokens": 40},
        {"allowed_token_ids": [77, 78], "stop": ["^]"], "max_tokens": 40},
        {"allowed_token_ids": [77, 78], "stop_token_ids": [78], "max_tokens": 40},
        {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": 0.5, "ignore_eos": True},
        {"grammar": Grammar("regex", "[a-c]{2}")},
        {"allowed_token_ids": [2, 77], "max_tokens": 40},
        {"allowed_token_ids": [2, 77], "min_tokens": 20, "max_tokens": 40},
    ]
    async with await pool_for(engine, name) as pool:
        assert (pool.info.kind, pool.info.logprobs_mode) == ("dynamo", "processed_logprobs")
        assert "does not tokenize" not in caplog.text
        for settings in cases:
            asked = request(prompt, seed=0, **settings)
            (want,) = engine.generate(prompt, asked.params)
            assert want.finish_reason == "stop" or "allowed_token_ids" not in settings
            for got in (*await pool.complete(asked), Sample.join([one async for one in pool.stream(asked)])):
                assert (got.token_ids, got.finish_reason) == (want.token_ids, want.finish_reason), settings
                assert got.logprobs == want.logprobs
        with pytest.raises(ContextLengthError, match="maximum context length is 256"):
            await pool.complete(request([100] * 300))
        (result,) = await load_weights(pool, "/checkpoint", "7")
        assert (result.success, result.message) == (False, "It has no route for this.")
        await set_weight_version(pool, "7")
        assert (await pool.complete(request(prompt)))[0].weight_versions[0].version == "7"


@pytest.mark.parametrize("name", ["full", "bare"])
@run(seconds=600)
async def test_alternatives_come_through(engine, name):
    asked = request([504, 3575, 282], seed=0, temperature=1.5, logprobs=3)
    (want,) = engine.generate(asked.prompt_ids, asked.params)
    async with await pool_for(engine, name) as pool:
        (got,) = await pool.complete(asked)
    for ours, theirs in zip(want.alternatives, got.alternatives, strict=True):
        assert [(one.token_id, np.float32(one.logprob)) for one in theirs.top] == [
            one[:2] for one in ours.top
        ]


@pytest.mark.parametrize("name", ["full", "bare"])
@run(seconds=600)
async def test_a_workers_error_is_survived_and_its_abort_is_an_abort(engine, name):
    async with await pool_for(engine, name) as pool:
        for first, count, finish in ((1001, 8, "length"), (1002, 0, "abort"), (1003, 3, "abort")):
            asked = request([first, 3575], temperature=0)
            (want,), (got,) = engine.generate(asked.prompt_ids, asked.params), await pool.complete(asked)
            assert (got.token_ids, got.finish_reason) == (want.token_ids[:count], finish)


@run(seconds=600)
async def test_a_worker_without_logprobs_is_refused_at_start(engine):
    with pytest.raises(BackendError, match="no logprobs"):
        await pool_for(engine, "mocker")


@pytest.mark.parametrize("name", ["full", "bare"])
def test_the_commands(engine, tiny_chat_model, tmp_path, name):
    record, tasks, out = (tmp_path / name for name in ("record.jsonl", "tasks.jsonl", "out.jsonl"))
    flags = ["--upstream", URL, "--upstream-model", name, "--max-model-len", 256]
    with gateway(
        tiny_chat_model, *flags, "--logprobs-mode", "processed_logprobs", "--record", record
    ) as http:
        converse(http, "cats", temperature=1.3, extra_body={"top_k": 20})
    (turns,) = turns_of(record)
    assert len(turns) == 3
    assert_contiguous(turns)
    tasks.write_text('{"prompt": "What is 2+2?", "answer": "4"}\n')
    done = finished(
        "collect",
        tasks,
        "--model",
        tiny_chat_model,
        "--out",
        out,
        "-n",
        2,
        "--top-k",
        50,
        "--max-tokens",
        8,
        *flags,
    )
    assert done.returncode == 0, done.stderr
    for path in (record, out):
        verified = finished("verify", path, "--model", tiny_chat_model)
        print(verified.stdout)
        assert verified.returncode == 0
