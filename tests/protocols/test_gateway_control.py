"""A gateway never serves the wrong weights, and never needs a human. All of it goes through HTTP."""

import asyncio
import json
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from tests.support.fake_upstream import GENERATE, Fake, pool_of, run, until
from tests.support.operating import client_for
from trueroll.gateway import ServedModel

BUCKET = "/update_weights_from_distributed"
MODEL = ServedModel(name="m", vocab_size=49152, eos_token_ids=(2,), num_layers=2, num_outer_tensors=2)
HALVES = (["embed", "layers.0.w"], ["layers.1.w", "norm"])
QUICK = {"model": MODEL, "health_interval": 0.02}


class InPlace(Fake):
    """Writes into its live weights, as vLLM and SGLang do. Its one token tells what it was sampled from."""

    def __init__(self, kind="vllm", adapters=()):
        super().__init__()
        self.kind, self.launch_adapters, self.starts = kind, dict(adapters), 0
        self.launch()
        paths = ("/start_weight_update", "/finish_weight_update", "/reset_prefix_cache", "/flush_cache")
        self.routes |= {path: {} for path in paths} | {
            BUCKET: self._write,
            "/update_weights_from_disk": self._load,
            "/update_weight_version": lambda body: self._set(version=body["new_version"]),
            "/v1/models": self._models,
        }
        if kind == "vllm":
            self.routes |= {
                GENERATE: self._vllm,
                "/weight_info": lambda _: {"weight_version": self.version},
                "/metrics": lambda _: web.Response(text=f"process_start_time_seconds {self.starts}\n"),
                "/pause": lambda _: self._set(paused=True),
                "/resume": lambda _: self._set(paused=False),
                "/is_paused": lambda _: {"is_paused": self.paused},
                "/v1/load_lora_adapter": self._load_adapter,
                "/v1/unload_lora_adapter": lambda body: {"was": self.adapters.pop(body["lora_name"], None)},
            }
        else:
            self.routes |= {
                GENERATE: None,
                "/generate": self._sglang,
                "/health": self._once_running,
                "/model_info": lambda _: {"weight_version": self.version},
                "/pause_generation": lambda _: self._set(paused=True),
                "/continue_generation": lambda _: self._set(paused=False),
            }

    def launch(self):
        self.tensors = dict.fromkeys(HALVES[0] + HALVES[1], 0)
        self.adapters, self.version, self.paused = dict(self.launch_adapters), "default", False
        self.starts += 1

    async def restart(self):
        await self.__aexit__()
        self.launch()
        await self.__aenter__()

    def _set(self, **state):
        vars(self).update(state)
        return {}

    def _models(self, _):
        return {
            "data": [
                {"id": "m", "max_model_len": 512},
                *({"id": name, "parent": "m"} for name in self.adapters),
            ]
        }

    def _write(self, body):
        self.tensors |= dict.fromkeys(body["names"], body["step"])
        return self._set(version=body.get("weight_version") or self.version)

    def _load(self, body):
        self.tensors = dict.fromkeys(self.tensors, int(body["model_path"].strip("/")))
        return self._set(version=body["weight_version"])

    def _load_adapter(self, body):
        self.adapters[body["lora_name"]] = int(body["lora_path"].strip("/"))
        return {}

    def _token(self, name="m"):
        """1000 + the step of the base, or 2000 + that of an adapter. Mixed weights give 999."""
        steps = set(self.tensors.values())
        return 999 if len(steps) > 1 else 1000 + steps.pop() if name == "m" else 2000 + self.adapters[name]

    def _vllm(self, body):
        if self.paused or body["model"] not in ("m", *self.adapters):
            status, message = (503, "Paused.") if self.paused else (400, "The LoRA adapter is not loaded.")
            return web.json_response({"error": {"message": message}}, status=status)
        token = self._token(body["model"])
        choice = {
            "index": 0,
            "token_ids": [token],
            "logprobs": {"content": [{"token_id": token, "logprob": -1.5}]},
        }
        spans = [{"version": self.version, "start": 0, "end": 1}]
        return {"choices": [choice | {"finish_reason": "length", "weight_versions": spans}]}

    async def _once_running(self, _):
        await until(lambda: not self.paused)
        return {}

    async def _sglang(self, _):
        await self._once_running(None)
        meta = {"weight_version": self.version, "finish_reason": {"type": "length"}, "completion_tokens": 1}
        return {
            "output_ids": [self._token()],
            "meta_info": meta | {"output_token_logprobs": [[-1.5, self._token()]]},
        }


@asynccontextmanager
async def gateway(*upstreams, **limits):
    async with pool_of(*upstreams, **QUICK | limits) as pool, client_for(pool) as send:
        send.pool = pool
        yield send


async def sample(send, first=5, **fields):
    """The token and its label, or else the status."""
    body = {"token_ids": [first], "sampling_params": {"max_tokens": 1}} | fields
    status, reply = await send(GENERATE, json=body)
    if status != 200:
        return status
    (choice,) = reply["choices"]
    return choice["token_ids"][0], choice["weight_versions"][0]["version"]


async def samples(send, **fields):
    return {await sample(send, first, **fields) for first in range(10, 16)}


async def ok(send, path, **body):
    status, reply = await send(path, json=body)
    assert status == 200, reply
    return reply


def bucket(send, half, step, **fields):
    tensors = {"names": HALVES[half], "dtypes": ["float32"] * 2, "shapes": [[1]] * 2}
    return ok(send, BUCKET, **tensors, step=step, **fields)


async def whole_update(send, step):
    await ok(send, "/pause")
    for half in (0, 1):
        await bucket(send, half, step, weight_version=str(step))
    await ok(send, "/resume")


async def load_adapter(send, path):
    async with aiohttp.ClientSession(send.url) as session:
        body = {"lora_name": "policy", "lora_path": path, "load_inplace": True}
        assert (await session.post("/v1/load_lora_adapter", json=body)).status == 200


async def hang(_):
    await asyncio.Event().wait()


both_kinds = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@pytest.mark.parametrize("health_interval", [0.02, 60])
@run
async def test_a_restart_does_not_bring_back_the_adapter_of_the_launch(health_interval):
    upstreams = restarted, _ = [InPlace(adapters={"policy": 0}) for _ in range(2)]
    async with gateway(*upstreams, health_interval=health_interval) as send:
        assert await samples(send, model="policy") == {(2000, "default")}
        await load_adapter(send, "/1")
        await restarted.restart()
        assert await samples(send, model="policy") == {(2001, "default#2")}
        if health_interval < 1:
            await until(lambda: restarted.adapters == {"policy": 1})


@pytest.mark.parametrize("through_gateway", [False, True])
@run
async def test_a_sample_fails_over_from_an_upstream_that_has_lost_its_adapter(through_gateway):
    upstreams = loser, _ = [InPlace(adapters={"policy": 1}) for _ in range(2)]
    async with gateway(*upstreams) as send:
        if through_gateway:
            await load_adapter(send, "/1")
        loser.adapters.clear()
        assert {token for token, _ in await samples(send, model="policy")} == {2001}
        assert await sample(send, model="mistyped") == 400
        if through_gateway:
            await until(lambda: loser.adapters == {"policy": 1})


@both_kinds
@run
async def test_an_upstream_that_restarts_is_given_the_weights_from_their_folder(kind):
    async with gateway(upstream := InPlace(kind)) as send:
        await ok(send, "/update_weights_from_disk", model_path="/7", weight_version="7")
        await upstream.restart()
        await until(lambda: upstream.version == "7" and send.pool.failure() is None)
        assert await sample(send) == (1007, "7")


@both_kinds
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("ending", ["/resume", "silence"])
@run
async def test_half_an_update_is_never_served_and_a_whole_one_mends_it(kind, is_first, ending):
    async with gateway(InPlace(kind), InPlace(kind), timeout=60 if ending == "/resume" else 1) as send:
        if not is_first:
            await whole_update(send, 1)
        await ok(send, "/pause")
        await bucket(send, 0, 2, weight_version="2")
        waiting = asyncio.create_task(sample(send))
        if ending == "/resume":
            assert (await send("/resume"))[0] == 400
        assert await waiting == 503
        status, reply = await send("/health", "GET")
        assert status == 503 and "only a part of a weight update" in reply["error"]["message"]
        await whole_update(send, 3)
        assert await samples(send) == {(1003, "3")}


@both_kinds
@run
async def test_nothing_is_sampled_between_buckets_that_come_with_no_pause(kind):
    async with gateway(InPlace(kind)) as send:
        for step in (1, 2):
            assert "Staged" in (await bucket(send, 0, step, weight_version=str(step)))["message"]
            waiting = asyncio.create_task(sample(send))
            await until(lambda: send.pool.stats().waiting)
            assert await send("/health", "GET") == (200, {"status": "updating"})
            await bucket(send, 1, step, weight_version=str(step))
            assert await waiting == (1000 + step, str(step))


@both_kinds
@run
async def test_weights_with_no_version_or_a_used_one_get_a_label_of_their_own(kind):
    async with gateway(InPlace(kind)) as send:
        for step, version, label in (
            (1, None, "default+1"),
            (2, "7", "7"),
            (3, "7", "7+1"),
            (4, None, "7+2"),
        ):
            reply = await ok(send, "/update_weights_from_disk", model_path=f"/{step}", weight_version=version)
            assert (reply["weight_version"], await sample(send)) == (label, (1000 + step, label))


async def streamed(send, pieces, **fields):
    """Adds each choice of a stream of 8 tokens to `pieces`."""
    settings = {"max_tokens": 8} | fields.pop("settings", {})
    body = {"token_ids": [5], "sampling_params": settings, "stream": True} | fields
    async with aiohttp.ClientSession(send.url) as session, session.post(GENERATE, json=body) as response:
        async for line in response.content:
            if line.startswith(b"data: {"):
                pieces.extend(json.loads(line[6:])["choices"])


@run
async def test_an_adapter_that_is_replaced_in_the_middle_of_a_sample_shows_in_its_label():
    async with gateway(upstream := Fake({"/v1/load_lora_adapter": {}})) as send:
        await load_adapter(send, "/1")
        upstream.faults, pieces = [(3, "hang")], []
        reading = asyncio.create_task(streamed(send, pieces, model="policy"))
        await until(lambda: sum(len(piece["token_ids"]) for piece in pieces) == 3)
        await load_adapter(send, "/2")
        await reading
    spans = [tuple(span.values()) for span in pieces[-1]["weight_versions"]]
    assert spans == [("default", 0, 3), ("default#2", 3, 8)]
    assert len({body.get("cache_salt") for body in upstream.bodies}) == 2  # So no KV of the first is reused.


@pytest.mark.parametrize("pause", [hang, lambda _: web.Response(status=500)], ids=["time-out", "500"])
@run
async def test_a_failed_pause_does_not_wait_for_a_sample_that_cannot_move(pause):
    routes = {"/pause": pause, "/resume": {}, "/update_weights_from_disk": {}}
    async with gateway(upstream := Fake(routes, version=None), timeout=1) as send:
        upstream.faults, pieces = [(3, "hang")], []
        reading = asyncio.create_task(streamed(send, pieces, settings={"presence_penalty": 1.0}))
        await until(lambda: sum(len(piece["token_ids"]) for piece in pieces) == 3)
        await ok(send, "/update_weights_from_disk", model_path="/7", weight_version="7", running="recompute")
        await reading
        assert pieces[-1]["finish_reason"] == "abort"
        assert pieces[-1]["weight_versions"] == [{"version": "default", "start": 0, "end": 3}]
        assert (await sample(send))[1] == "7"


@pytest.mark.parametrize("way_out", ["time-out", "removal"])
@run
async def test_an_upstream_that_hangs_while_it_loads_holds_up_the_others_only_so_long(way_out):
    upstreams = stuck, other = InPlace(), InPlace()
    stuck.routes["/update_weights_from_disk"] = hang
    async with gateway(*upstreams, timeout=1 if way_out == "time-out" else 3600) as send:
        body = {"model_path": "/7", "weight_version": "7"}
        updating = asyncio.create_task(send("/update_weights_from_disk", json=body))
        await until(lambda: other.version == "7")
        if way_out == "removal":
            await ok(send, f"/remove_worker?url={stuck.url}")
        assert (await updating)[0] == (400 if way_out == "time-out" else 200)
        assert await samples(send) == {(1007, "7")}
        await ok(send, "/resume")


@run
async def test_the_pool_follows_an_sglang_that_a_trainer_pauses_and_updates_directly():
    async with gateway(upstream := InPlace("sglang"), timeout=0.3) as send:
        upstream.paused = True
        await until(lambda: sum(path == "/model_info" for path, _ in upstream.calls) >= 4)
        assert (await send("/health", "GET"))[0] == 503
        upstream.tensors, upstream.version = dict.fromkeys(upstream.tensors, 7), "7"
        upstream.paused = False
        assert await sample(send) == (1007, "7")


@pytest.mark.parametrize("health_interval", [0.02, 60])
@run
async def test_samples_wait_for_a_vllm_that_a_trainer_pauses_directly(health_interval):
    async with gateway(upstream := InPlace(), retries=0, health_interval=health_interval) as send:
        upstream.paused = True
        waiting = asyncio.create_task(sample(send))
        await until(lambda: sum(path == "/is_paused" for path, _ in upstream.calls) >= 4)
        assert not waiting.done() and await send("/health", "GET") == (200, {"status": "paused"})
        upstream.tensors, upstream.version = dict.fromkeys(upstream.tensors, 7), "7"
        upstream.paused = False
        assert await waiting == (1007, "7")
