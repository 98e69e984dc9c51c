"""What TRL 1.21, vLLM 0.36's trainer engine and SkyRL ask of an engine, and of a gateway before one.

tests/peers/test_trainers.py runs their own code.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from aiohttp import web
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.adapters import write_adapter
from tests.support.broadcasts import TIMEOUT, Sender, specs
from tests.support.engines import Hold, bits, prompt, seeded, small_engine
from tests.support.fake_upstream import Fake, pool_of, run
from tests.support.families import FAMILIES, family_folder, family_tensors
from tests.support.operating import call, reset_prefix_cache
from tests.support.routes import GENERATE, outcome_of, request_for
from tests.support.served import serve_process, serving
from tests.support.tiny import write_tiny_model
from tests.support.versions import skip_if_redefined
from trueroll import Request, SamplingParams
from trueroll.control.routes import ROUTES
from trueroll.core import ModelError

SETTINGS = {"seed": 3, "max_tokens": 6, "ignore_eos": True}
AS_LAST_TIME = {"names": [], "dtype_names": [], "shapes": []}


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Three sets of weights, each with what a fresh engine samples from it."""
    made = []
    for seed in (1, 2, 3):
        folder = write_tiny_model(tmp_path_factory.mktemp("step"), seed=seed)
        with small_engine(folder) as engine:
            (sample,) = engine.generate(prompt(9), SamplingParams(**SETTINGS))
            checksums = {"fingerprint": engine.fingerprint()}
        tensors, outcome = load_file(f"{folder}/model.safetensors"), (sample.token_ids, sample.logprobs)
        made.append(SimpleNamespace(folder=folder, tensors=tensors, outcome=outcome, checksums=checksums))
    return made


@pytest.fixture
def direct(tiny_model):
    with small_engine(tiny_model) as engine, serving(engine, weight_transfer_backend="gloo") as server:
        yield server


@pytest.fixture(params=["engine", pytest.param("gateway", marks=pytest.mark.slow)])
def front(request, direct, tiny_model):
    if request.param == "engine":
        yield direct
        return
    with serve_process(tiny_model, "--skip-tokenizer-init", f"--upstream={direct.url}") as (_, http, _):

        def call(method, path, body=None):
            reply = http.request(method, path, json=body)
            assert reply.status_code == 200, reply.text
            return reply.json()

        yield SimpleNamespace(http=http, get=partial(call, "GET"), post=partial(call, "POST"))


def sampled(server):
    return outcome_of(GENERATE, server.post(GENERATE, request_for(GENERATE, prompt(9), **SETTINGS)))


def join(server):
    return Sender(lambda path, body: server.http.post(path, json=body), vllm={})


def sync(server, trainer, tensors, announced=(), **finish):
    server.post("/start_weight_update")
    reply = trainer.announce_to_vllm(tensors, **dict(announced))
    trainer.broadcast(tensors.values())
    assert reply.result().status_code == 200, reply.result().text
    return server.post("/finish_weight_update", finish)


def test_trl_finds_the_settings_and_routes_that_it_looks_for(front):
    config = front.get("/server_info?config_format=json")["vllm_config"]
    assert config["model_config"]["quantization"] is None
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["lora_config"]["max_loras"] > 2
    assert front.get("/version")["version"] == "0.36.0"
    assert front.http.get(GENERATE).status_code == 405  # So AsyncGRPO learns that the route exists.
    for path in ("/reset_prefix_cache", "/reset_encoder_cache", "/reset_mm_cache"):
        assert front.post(path)["success"]


def test_empty_names_stand_for_those_of_the_last_bucket(front, steps):
    trainer = join(front)
    for step, announced in zip(steps, ({}, AS_LAST_TIME, AS_LAST_TIME), strict=True):
        sync(front, trainer, step.tensors, announced)
        assert sampled(front) == step.outcome


def test_a_new_group_has_no_last_bucket(front, steps):
    sync(front, join(front), steps[0].tensors)
    refused = join(front).announce_to_vllm({}).result()
    assert refused.status_code == 400 and "name the tensors" in refused.text
    assert sampled(front) == steps[0].outcome


def test_each_rank_of_a_trainer_may_broadcast_its_own_part(front, steps):
    master = dist.TCPStore("127.0.0.1", 0, 3, True, TIMEOUT, wait_for_workers=False)
    stores = master, dist.TCPStore("127.0.0.1", master.port, 3, False, TIMEOUT)
    where = {"master_address": "127.0.0.1", "master_port": master.port, "rank_offset": 2, "world_size": 3}
    with ThreadPoolExecutor(3) as threads:
        joined = threads.submit(front.post, "/init_weight_transfer_engine", {"init_info": where})
        ranks = list(threads.map(lambda rank: dist.ProcessGroupGloo(stores[rank], rank, 3, TIMEOUT), (0, 1)))
        joined.result()
        for step in steps[:2]:
            front.post("/start_weight_update")
            for source in (0, 1):
                part = dict(list(step.tensors.items())[source::2])
                names = specs(part, "dtype_names") if step is steps[0] else AS_LAST_TIME
                reply = threads.submit(
                    front.post, "/update_weights", {"update_info": names | {"src": source}}
                )
                for tensor in part.values():
                    sending = ranks[source].broadcast(tensor, source)
                    ranks[1 - source].broadcast(torch.empty_like(tensor), source).wait()
                    sending.wait()
                reply.result()
            front.post("/finish_weight_update")
            assert sampled(front) == step.outcome


@pytest.mark.parametrize("field", [{"src": 1}, {"num_updates_list": [1]}])
def test_a_bucket_from_no_rank_of_the_trainer_or_of_sparse_patches_is_refused(direct, steps, field):
    refused = join(direct).announce_to_vllm(steps[0].tensors, **field).result()
    assert refused.status_code == 400 and refused.json()["error"]["param"] in field


@run
async def test_a_gateway_knows_which_tensors_empty_names_bring_to_an_upstream():
    routes = {path: {} for path in ROUTES}
    async with pool_of(Fake(routes), flaky := Fake(routes)) as pool:

        async def write(*names):
            info = {
                "names": list(names),
                "dtype_names": ["float32"] * len(names),
                "shapes": [[]] * len(names),
            }
            await call(pool, "/start_weight_update")
            await call(pool, "/update_weights", update_info=info)
            await call(pool, "/finish_weight_update")
            return pool.control.upstreams()[1].problem is None

        flaky.routes["/update_weights"] = lambda body: web.json_response({}, status=400)
        assert not await write("a")
        flaky.routes["/update_weights"] = {}
        assert not await write("b")
        assert not await write()  # This brings b again, so the upstream still lacks a.
        assert await write("a", "b")


def test_a_trainer_may_shut_its_group_down_and_make_another(front, direct, steps):
    for step in steps[:2]:
        sync(front, join(front), step.tensors)
        front.post("/shutdown_weight_transfer_engine")
        late = direct.http.post("/update_weights", json={"update_info": {}})
        assert "in no group" in late.text and sampled(front) == step.outcome
    front.post("/shutdown_weight_transfer_engine")


def test_the_end_of_an_update_compares_the_weights_with_a_baseline(front, steps):
    trainer, (first, second, _) = join(front), steps
    same = sync(front, trainer, first.tensors, baseline=first.checksums)
    assert (same["match"], same["mismatches"]) == (True, [])
    other = sync(front, trainer, second.tensors, baseline=first.checksums)
    assert (other["match"], other["mismatches"]) == (False, ["fingerprint"])
    assert front.post("/weight_checker", {"action": "checksum"})["checksums"] == second.checksums


def test_vllms_weight_checker_shows_that_a_sync_restores_the_weights(front, direct, steps):
    trainer, step = join(front), steps[0]
    compare = {"action": "compare", "baseline": step.checksums}
    assert not front.post("/weight_checker", compare)["match"]
    assert front.http.post("/weight_checker", json={"action": "compare"}).status_code == 400
    front.post("/weight_checker", {"action": "reset"})
    assert direct.backend.model.packed is None
    sync(front, trainer, step.tensors)
    assert front.post("/weight_checker", compare)["match"] and sampled(front) == step.outcome


@pytest.mark.parametrize("reset_first", [False, True])
@pytest.mark.parametrize(
    ("query", "body", "recomputed"),
    [
        ("", None, False),
        ("?reset_running_requests=true", None, True),
        ("", {"reset_running_requests": True}, True),
    ],
)
def test_a_reset_of_running_requests_leaves_no_old_kv(
    front, direct, steps, query, body, recomputed, reset_first
):
    settings, step, trainer = SETTINGS | {"max_tokens": 30}, steps[0], join(front)
    hold = Hold.after_tokens(direct.backend, 5)
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(front.post, GENERATE, request_for(GENERATE, prompt(9), **settings))
        assert hold.reached.wait(60)
        front.post("/pause?mode=keep&clear_cache=false")
        calls = [
            lambda: sync(front, trainer, step.tensors),
            lambda: front.post(f"/reset_prefix_cache{query}", body),
        ]
        for send in reversed(calls) if reset_first else calls:
            send()
        front.post("/resume")
        ids, logprobs = outcome_of(GENERATE, running.result())
    cut = running.result()["choices"][0]["weight_versions"][0]["end"]
    with small_engine(step.folder) as fresh:
        rest = Request(prompt(9) + ids[:cut], SamplingParams(**settings), output_start=9)
        (scored,) = fresh.score_batch([(rest, ids[cut:])])
    assert 0 < cut < 30 and (scored.logprobs == logprobs[cut:]) == recomputed


@run
async def test_a_gateway_passes_a_reset_on_as_both_vllm_and_skyrl_read_it():
    async with pool_of(fake := Fake({"/reset_prefix_cache": {"success": True}})) as pool:
        assert await reset_prefix_cache(pool, running=True, external=True)
    query = "reset_running_requests=true&reset_external=true"
    assert (f"/reset_prefix_cache?{query}", {"reset_running_requests": True}) in fake.calls


def is_buffer(name):
    return name.endswith("e_score_correction_bias")


@pytest.mark.parametrize("family", FAMILIES)
def test_named_parameters_are_a_whole_update_for_every_family(family, tmp_path):
    skip_if_redefined(family)
    trained = AutoModelForCausalLM.from_pretrained(family_folder(family, 1), dtype=torch.bfloat16)
    # A trainer starts from the engine's checkpoint, and its optimiser leaves the buffers alone.
    kept = {name: values for name, values in family_tensors(family).items() if is_buffer(name)}
    trained.load_state_dict({name: torch.tensor(kept[name].astype("float32")) for name in kept}, strict=False)
    trained.save_pretrained(tmp_path)
    with small_engine(family_folder(family)) as engine, small_engine(tmp_path) as fresh:
        assert engine.fingerprint() != fresh.fingerprint()
        engine.update_weights(trained.named_parameters())
        assert engine.fingerprint() == fresh.fingerprint()


def test_buffers_keep_the_values_of_the_last_update_that_succeeded(tmp_path):
    whole = family_tensors("glm4_moe", 1)
    parameters = {name: values for name, values in whole.items() if not is_buffer(name)}
    assert len(parameters) < len(whole)
    adapters = {"lora": write_adapter(tmp_path, family_folder("glm4_moe"), targets=("q_proj",))}
    with (
        small_engine(family_folder("glm4_moe"), lora_modules=adapters) as engine,
        small_engine(family_folder("glm4_moe", 1), lora_modules=adapters) as fresh,
    ):
        engine.update_weights(whole)
        for name in filter(is_buffer, whole):
            whole[name][:] = 0  # The sender's tensors are its own again.
        with pytest.raises(ModelError, match=r"lacks model\.norm\.weight\."):
            engine.update_weights({name: whole[name] for name in whole if name != "model.norm.weight"})
        engine.sleep(2)
        engine.update_weights(parameters)
        engine.wake_up()
        for name in (None, "lora"):
            ours, wanted = (each.generate(prompt(9), seeded(), lora_name=name)[0] for each in (engine, fresh))
            assert bits(ours) == bits(wanted)
