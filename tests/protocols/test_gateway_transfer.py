"""A gateway before two real engines, which a trainer takes for one engine of two ranks."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save

from tests.support.broadcasts import Sender
from tests.support.engines import prompt, small_engine
from tests.support.served import serve_process, serving
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.slow

REQUEST = {"token_ids": prompt(9), "sampling_params": {"seed": 3, "max_tokens": 6, "logprobs": 0}}


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def sampled(http):
    (choice,) = ok(http.post("/inference/v1/generate", json=REQUEST))["choices"]
    (span,) = choice["weight_versions"]
    return choice["token_ids"], [one["logprob"] for one in choice["logprobs"]["content"]], span["version"]


@pytest.fixture(scope="module")
def pool(tiny_model):
    with ExitStack() as stack:
        engines = [stack.enter_context(small_engine(tiny_model)) for _ in range(2)]
        servers = [stack.enter_context(serving(one, weight_transfer_backend="gloo")) for one in engines]
        flags = ["--skip-tokenizer-init", *(f"--upstream={server.url}" for server in servers)]
        _, http, _ = stack.enter_context(serve_process(tiny_model, *flags))
        yield SimpleNamespace(
            http=http, servers=servers, post=lambda path, body=None: http.post(path, json=body)
        )


@pytest.fixture
def new(tmp_path, request):
    """Weights that no other test has, with what a fresh engine samples from them."""
    folder = write_tiny_model(tmp_path, seed=sum(request.node.name.encode()))
    with small_engine(folder) as engine, serving(engine) as server:
        return SimpleNamespace(
            tensors=load_file(f"{folder}/model.safetensors"), bits=sampled(server.http)[:2]
        )


def assert_all_sample(pool, bits, version):
    for http in (pool.http, *(server.http for server in pool.servers)):
        assert sampled(http) == (*bits, version)
    assert [one["problem"] for one in ok(pool.http.get("/weight_info"))["upstreams"]] == [None, None]


def halves(tensors):
    items = list(tensors.items())
    return dict(items[::2]), dict(items[1::2])


def test_slimes_buckets_around_a_sleep(pool, new):
    trainer = Sender(pool.post, size=1 + ok(pool.http.get("/server_info"))["num_gpus"])
    ok(pool.post("/release_memory_occupation"))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(sampled, pool.http)
        ok(pool.post("/resume_memory_occupation", {"tags": ["weights"]}))
        ok(pool.post("/pause_generation"))
        for half in halves(new.tensors):
            ok(trainer.send(half, weight_version="1", flush_cache=False))
        ok(pool.post("/continue_generation"))
        ok(pool.post("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]}))
        assert waiting.result() == (*new.bits, "1")
    assert_all_sample(pool, new.bits, "1")


def test_trls_update_with_no_pause_and_no_version(pool, new):
    before = ok(pool.http.get("/weight_info"))["weight_version"]
    trainer = Sender(pool.post, vllm={}, size=1 + ok(pool.http.get("/get_world_size"))["world_size"])
    ok(pool.post("/start_weight_update"))
    reply = trainer.announce_to_vllm(new.tensors)
    trainer.broadcast(new.tensors.values())
    ok(reply.result())
    ok(pool.post("/finish_weight_update"))
    assert_all_sample(pool, new.bits, f"{before}+1")


def test_a_body_of_safetensors(pool, new):
    ok(pool.http.post("/update_weights_from_safetensors?weight_version=3", content=save(new.tensors)))
    assert_all_sample(pool, new.bits, "3")


def test_half_an_update_that_both_refuse_changes_nothing(pool, new):
    *bits, version = sampled(pool.http)
    reply = Sender(pool.post, size=3).send(halves(new.tensors)[0], weight_version="4")
    assert reply.status_code == 400 and all(one.url in reply.json()["message"] for one in pool.servers)
    assert_all_sample(pool, bits, version)


@pytest.mark.parametrize("filters", [{"top_p": 0.9}, {"top_p": 0.8, "top_k": 5, "temperature": 0.7}])
def test_slimes_masks_with_unfiltered_logprobs_are_the_engines_own(pool, filters):
    settings = {"max_new_tokens": 6, "sampling_seed": 3, "custom_params": {"return_top_p_token_ids": True}}
    body = {"input_ids": prompt(9), "sampling_params": settings | filters, "return_logprob": True}
    through, direct = (ok(http.post("/generate", json=body)) for http in (pool.http, pool.servers[0].http))
    for name in ("output_token_logprobs", "top_p_token_ids", "top_p_token_offsets", "weight_versions"):
        assert through["meta_info"][name] == direct["meta_info"][name]


def test_a_stream_may_ask_for_deltas(pool):
    settings = {"max_new_tokens": 6, "sampling_seed": 3, "ignore_eos": True}
    body = {"input_ids": prompt(9), "sampling_params": settings}
    http = pool.servers[0].http
    stream = http.post("/generate", json=body | {"stream": True, "incremental_streaming_output": True})
    events = [json.loads(line[6:]) for line in stream.text.splitlines() if line.startswith("data: {")]
    streamed = [token for event in events for token in event["output_ids"]]
    assert streamed == ok(http.post("/generate", json=body))["output_ids"]


def test_samples_flow_once_the_one_tag_that_slept_is_awake(pool):
    before = sampled(pool.http)
    ok(pool.post("/sleep?tags=kv_cache"))
    ok(pool.post("/wake_up?tags=kv_cache"))
    assert sampled(pool.http) == before


def test_a_reset_of_the_weights_that_both_refuse_holds_no_sample(pool):
    before = sampled(pool.http)
    assert pool.post("/weights_checker", {"action": "reset_tensors", "names": ["a"]}).status_code == 400
    assert sampled(pool.http) == before
