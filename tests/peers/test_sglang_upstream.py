"""A gateway before SGLang's own HTTP server and router. Only the scheduler is ours (sglang_server.py)."""

import asyncio
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import pytest

from tests.support.gateways import KEY, gateway
from tests.support.isolated import loopback_only, running, wait_for_model
from trueroll.chat import Tokenizer, call_grammar
from trueroll.gateway.clients.structural_tag import structural_tag

PYTHON = os.environ.get("TRUEROLL_SGLANG_PYTHON")
pytestmark = [
    pytest.mark.skipif(not PYTHON, reason="needs TRUEROLL_SGLANG_PYTHON"),
    pytest.mark.timeout(1200),
]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORTS = {"cumulative": 30000, "incremental": 30001}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}},
    }
]


def url(mode, *, router=False):
    return f"http://127.0.0.1:{PORTS[mode] + 100 * router}"


@pytest.fixture(scope="module", autouse=True)
def servers(tmp_path_factory):
    logs = tmp_path_factory.mktemp("sglang")
    server = [PYTHON, Path(__file__).with_name("sglang_server.py"), "--model-path", MODEL, "--device", "cpu"]
    server += ["--skip-server-warmup", "--log-level", "warning", "--sampling-mask-max-tokens", "8192"]
    server += ["--admin-api-key", KEY]
    with loopback_only(), ExitStack() as stack:
        started = {}
        for mode, port in PORTS.items():
            flags = ["--incremental-streaming-output"] * (mode == "incremental")
            started[mode] = stack.enter_context(running([*server, "--port", port, *flags], logs / mode))
        for mode, port in PORTS.items():
            wait_for_model(url(mode), MODEL, started[mode], logs / mode)
            command = [
                PYTHON,
                "-m",
                "sglang_router.launch_router",
                "--host",
                "127.0.0.1",
                "--port",
                port + 100,
            ]
            command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", port + 200]
            log = logs / f"{mode}-router"
            router = stack.enter_context(running([*command, "--worker-urls", url(mode)], log))
            wait_for_model(url(mode, router=True), MODEL, router, log)
        yield


def sample(http, last_id=5, **settings):
    params = {"max_new_tokens": 3} | settings
    reply = http.post("/generate", json={"input_ids": [last_id], "sampling_params": params})
    assert reply.status_code == 200, reply.text
    return reply.json()


async def load(base_url, *, masks):
    """How many of 1,000 requests, 32 at a time, came back with just the ids, logprobs and masks drawn."""
    room = asyncio.Semaphore(32)

    async def one(session, number):
        first, count = number % 200, 8 + number % 25
        params = {"max_new_tokens": count, "top_k": 5000 if masks else -1}
        body = {"input_ids": [3, first], "sampling_params": params, "return_logprob": True}
        async with room, session.post("/generate", json=body | {"return_sampling_mask": masks}) as response:
            assert response.status == 200, await response.text()
            meta = (await response.json())["meta_info"]
        ids = [first + 1 + position for position in range(count)]
        assert meta["output_token_logprobs"] == [[-(token % 8 + 1) / 8, token, None] for token in ids]
        if masks:
            assert list(map(sorted, meta["output_token_sampling_mask"])) == [[token, 251] for token in ids]

    async with aiohttp.ClientSession(str(base_url)) as session:
        outcomes = await asyncio.gather(*(one(session, n) for n in range(1000)), return_exceptions=True)
    failures = list(filter(None, outcomes))
    return 1000 - len(failures), list(map(str, failures[:1]))


@pytest.mark.parametrize("mode", PORTS)
@pytest.mark.parametrize("path", ["server", "the router's workers", "through the router"])
def test_a_thousand_requests_all_come_back_whole(mode, path):
    through = path == "through the router"
    flags = ["--upstream", url(mode, router=path != "server"), "--upstream-retries", 0]
    flags += ["--upstream-api-key", KEY]
    with gateway(MODEL, *flags, *["--upstream-kind", "sglang-router"] * through) as http:
        assert asyncio.run(load(http.base_url, masks=not through)) == (1000, [])
        (upstream,) = http.get("/weight_info").json()["upstreams"]
        assert upstream["url"] == url(mode, router=through)
        salted = http.post("/generate", json={"input_ids": [5], "cache_salt": "s"})
        assert salted.status_code == (400 if through else 200)


def test_an_agents_chat_request_is_taken():
    with gateway(MODEL, "--upstream", url("cumulative"), "--upstream-api-key", KEY) as http:
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
        reply = http.post("/v1/chat/completions", json=body | {"top_p": 0.9, "top_k": 20})
        assert reply.status_code == 200 and reply.json()["model"] == MODEL, reply.text
        assert http.post("/v1/chat/completions", json=body | {"top_p": 0.9}).status_code == 200
        # Without top_k there is no mask, and so none of the processed_logprobs that the gateway announces.
        refused = http.post("/v1/chat/completions", json=body | {"top_p": 0.9, "logprobs": True})
        assert refused.status_code == 400 and "processed_logprobs" in refused.text


def test_xgrammar_reads_a_forced_call_as_we_do():
    template = "{{ tools }}<tool_call></tool_call>{% for m in messages %}{{ m.content }}{% endfor %}"
    tag = structural_tag(call_grammar(Tokenizer.load(MODEL, template), TOOLS, True).spec)
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    texts = [call, f"{call}\n{call}", call.replace("add", "sub"), call.replace("1", '"1"'), "Hi"]
    check = (
        "import sys, xgrammar, xgrammar.testing as t; g = xgrammar.Grammar.from_structural_tag(sys.argv[1]);"
        "print([t._is_grammar_accept_string(g, text) for text in sys.argv[2:]])"
    )
    done = subprocess.run([PYTHON, "-c", check, tag, *texts], capture_output=True, text=True)
    assert done.stdout.strip() == str([True, True, False, False, False]), done.stderr[-2000:]


def test_an_update_in_slimes_order_reaches_both_servers():
    """Last, since it changes what the servers sample."""
    upstreams = [f"--upstream={url(mode, router=True)}" for mode in PORTS]
    with gateway(MODEL, *upstreams, "--upstream-api-key", KEY) as http:

        def post(path, **body):
            reply = http.post(path, json=body)
            assert reply.status_code == 200, reply.text

        info = http.get("/server_info").json()
        assert (info["tp_size"], info["num_gpus"], info["sampling_mask_max_tokens"]) == (1, 2, 8192)
        assert KEY not in str(info) and info["port"] == http.base_url.port
        assert sample(http)["output_ids"] == [6, 7, 8]
        group = {"master_address": "127.0.0.1", "master_port": 29999, "group_name": "g", "backend": "gloo"}
        post("/init_weights_update_group", rank_offset=1, world_size=3, **group)
        post("/release_memory_occupation")
        post("/resume_memory_occupation", tags=["weights"])
        post("/pause_generation")
        post("/flush_cache")
        for name in "ab":
            bucket = {"names": [name], "dtypes": ["float32"], "shapes": [[1]], "group_name": "g"}
            post("/update_weights_from_distributed", flush_cache=False, weight_version="1", **bucket)
        post("/continue_generation")
        post("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        for last_id in range(4):
            after = sample(http, last_id)
            assert (after["output_ids"][0], after["meta_info"]["weight_version"]) == (last_id + 201, "1")
        assert [one["problem"] for one in http.get("/weight_info").json()["upstreams"]] == [None, None]
        for offset, mode in enumerate(PORTS, start=1):
            stated = http.get(f"{url(mode)}/server_info", headers={"Authorization": f"Bearer {KEY}"})
            calls = stated.json()["internal_states"][0]["calls"]
            assert ["InitWeightsUpdateGroupReqInput", offset] in calls
