"""A gateway never serves the wrong weights, and never needs a human. All of it goes through HTTP."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.fake_upstream import GENERATE, Fake, pool_of, run, until
from tests.support.in_place import (
    BUCKET,
    HALVES,
    QUICK,
    InPlace,
    bucket,
    gateway,
    load_adapter,
    ok,
    sample,
    samples,
    whole_update,
)
from tests.support.operating import client_for
from trueroll.chat import Tokenizer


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


def refuse_a_second_begin(upstream):
    """As vLLM does, until the first update is finished."""
    is_open = False

    def start(_):
        nonlocal is_open
        was_open, is_open = is_open, True
        return web.json_response({"error": "An update is already active."}, status=400) if was_open else {}

    def finish(_):
        nonlocal is_open
        is_open = False
        return {}

    upstream.routes |= {"/start_weight_update": start, "/finish_weight_update": finish}


@pytest.mark.parametrize("is_bucket_lost", [False, True])
@pytest.mark.parametrize("is_resumed", [False, True])
@run
async def test_a_dead_trainers_begin_does_not_keep_vllm_from_the_next_update(is_bucket_lost, is_resumed):
    refuse_a_second_begin(upstream := InPlace())
    async with gateway(upstream) as send:
        await ok(send, "/start_weight_update")
        write = upstream.routes[BUCKET]
        if is_bucket_lost:
            upstream.routes[BUCKET] = lambda _: web.Response(status=502)
        await send(
            BUCKET, json={"names": HALVES[0], "dtypes": ["float32"] * 2, "shapes": [[1]] * 2, "step": 1}
        )
        upstream.routes[BUCKET] = write
        if is_resumed:
            await send("/resume")

        await ok(send, "/start_weight_update")
        for half in (0, 1):
            await bucket(send, half, 2)
        await ok(send, "/finish_weight_update", weight_version="2")
        assert await samples(send) == {(1002, "2")}


@pytest.mark.parametrize("has_adapter", [False, True])
@run
async def test_an_agents_unknown_model_is_a_404_if_an_upstream_lists_an_adapter(tiny_chat_model, has_adapter):
    upstream = InPlace(adapters={"policy": 0} if has_adapter else {})
    async with pool_of(upstream, **QUICK) as pool, client_for(pool, Tokenizer.load(tiny_chat_model)) as send:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        status, reply = await send("/v1/chat/completions", json=chat | {"model": "polcy"})
        if has_adapter:
            assert status == 404 and "`polcy` does not exist" in reply["error"]["message"]
            assert (await send("/v1/chat/completions", json=chat | {"model": "policy"}))[0] == 200
        else:
            assert reply["choices"][0]["episode"]["warnings"] == ["base_model_answered"]
