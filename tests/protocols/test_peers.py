"""Two gateways over one pool are one service: a control call to either takes effect on both."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from tests.support.fake_upstream import GENERATE, Fake, run, until
from tests.support.in_place import BUCKET, HALVES, MODEL, InPlace, bucket, load_adapter, ok, sample, samples
from tests.support.in_place import whole_update as update
from tests.support.operating import call, client_for
from trueroll.core import OverloadedError
from trueroll.gateway import PoolLimits, UpstreamPool

both_kinds = pytest.mark.parametrize("kind", ["vllm", "sglang"])


class Cluster(AsyncExitStack):
    def __init__(self, **limits):
        super().__init__()
        self.limits = PoolLimits(**{"backoff": 0.001, "health_interval": 0.02} | limits)

    async def start(self, *upstreams):
        self.upstreams = [await self.enter_async_context(upstream) for upstream in upstreams]
        self.gateways = [await self.add_gateway(), await self.add_gateway()]
        for send in self.gateways:
            send.pool.control.join_peers([peer.url for peer in self.gateways], None)

    async def add_gateway(self, port=0):
        stack = await self.enter_async_context(AsyncExitStack())
        pool = await UpstreamPool.open(
            [upstream.url for upstream in self.upstreams], MODEL, limits=self.limits
        )
        stack.push_async_callback(pool.aclose)
        listening = await stack.enter_async_context(AsyncExitStack())
        send = await listening.enter_async_context(client_for(pool, port=port))
        send.pool, send.stop, send.stop_listening = pool, stack.aclose, listening.aclose
        return send


@asynccontextmanager
async def two_gateways(*upstreams, **limits):
    async with Cluster(**limits) as cluster:
        await cluster.start(*upstreams)
        yield cluster.gateways


async def is_waiting(send):
    await until(lambda: send.pool.stats().waiting)


@both_kinds
@run
async def test_an_update_through_either_gateway_moves_both(kind):
    async with two_gateways(InPlace(kind), InPlace(kind)) as gateways:
        for step in (1, 2, 3):
            await update(gateways[step % 2], step)
            for send in gateways:
                assert await samples(send) == {(1000 + step, str(step))}


@both_kinds
@run
async def test_each_call_of_an_update_may_reach_another_gateway(kind):
    async with two_gateways(InPlace(kind), InPlace(kind)) as (first, second):
        await ok(first, "/pause")
        await bucket(second, 0, 1, weight_version="1")
        held = [asyncio.create_task(sample(send)) for send in (first, second)]
        await is_waiting(first)
        await is_waiting(second)
        await bucket(first, 1, 1, weight_version="1")
        await ok(second, "/resume")
        assert await asyncio.gather(*held) == [(1001, "1")] * 2


@run
async def test_both_gateways_give_the_same_label_to_a_reused_version():
    async with two_gateways(InPlace()) as gateways:
        for step, send in enumerate(gateways, start=1):
            await ok(send, "/update_weights_from_disk", model_path=f"/{step}", weight_version="7")
        assert [await sample(send) for send in gateways] == [(1002, "7+1")] * 2


@run
async def test_calls_to_both_gateways_at_once_take_turns():
    async with two_gateways(InPlace(), InPlace()) as gateways:
        loads = [
            ok(
                gateways[step % 2],
                "/update_weights_from_disk",
                model_path=f"/{step}",
                weight_version=str(step),
            )
            for step in range(1, 7)
        ]
        results = await asyncio.gather(*loads, *map(samples, gateways))
        for token, label in results[-1] | results[-2]:
            assert label == (str(token - 1000) if token > 1000 else "default")
        assert len(await samples(gateways[0]) | await samples(gateways[1])) == 1


@run
async def test_an_adapters_reload_shows_on_both():
    async with two_gateways(InPlace(adapters={"policy": 0})) as gateways:
        await load_adapter(gateways[0], "/1")
        assert await samples(gateways[1], model="policy") == {(2001, "default#2")}


@run
async def test_an_abort_reaches_the_requests_of_both():
    async with two_gateways(upstream := Fake()) as gateways:
        upstream.faults += [(2, "hang")] * 2
        body = {"token_ids": [5], "sampling_params": {"max_tokens": 8}}
        running = [asyncio.create_task(send(GENERATE, json=body)) for send in gateways]
        await until(lambda: upstream.open == 2 and not upstream.faults)
        assert (await ok(gateways[0], "/abort_requests"))["aborted"] == 2
        for _, reply in await asyncio.gather(*running):
            assert reply["choices"][0]["finish_reason"] == "abort"


@run
async def test_a_worker_is_added_to_and_removed_from_both():
    async with InPlace() as added, two_gateways(InPlace()) as (first, second):
        await ok(first, "/workers", url=added.url)
        assert len(second.pool.control.upstreams()) == 2
        await ok(second, f"/remove_worker?url={added.url}")
        assert len(first.pool.control.upstreams()) == 1


@both_kinds
@run
async def test_one_gateway_goes_on_with_an_update_that_the_other_began(kind):
    async with two_gateways(InPlace(kind)) as (stopped, survivor):
        await ok(stopped, "/pause")
        await bucket(stopped, 0, 1, weight_version="1")
        await stopped.stop()
        held = asyncio.create_task(sample(survivor))
        await is_waiting(survivor)
        await bucket(survivor, 1, 1, weight_version="1")
        await ok(survivor, "/resume")
        assert await held == (1001, "1")


@run
async def test_a_gateway_that_joins_in_half_an_update_does_not_sample_from_it():
    async with Cluster() as cluster:
        await cluster.start(upstream := InPlace())
        first, stopped = cluster.gateways
        await stopped.stop()
        await ok(first, "/start_weight_update")
        await bucket(first, 0, 1, weight_version="1")
        upstream.paused = False  # So that the new gateway's probes are answered.
        late = await cluster.add_gateway(urlsplit(stopped.url).port)
        late.pool.control.join_peers([first.url], None)
        held = asyncio.create_task(sample(late))
        assert not (await asyncio.wait([held], timeout=1.5))[0]  # It has asked its peer by now.
        await bucket(first, 1, 1, weight_version="1")
        await ok(first, "/finish_weight_update")
        assert await held == (1001, "1")


@run
async def test_a_gateway_whose_peer_does_not_know_it_refuses_updates():
    async with Cluster() as cluster:
        cluster.upstreams = [upstream := await cluster.enter_async_context(InPlace())]
        lonely, other = await cluster.add_gateway(), await cluster.add_gateway()
        lonely.pool.control.join_peers([other.url], None)
        status, reply = await lonely(
            BUCKET, json={"names": ["embed"], "dtypes": ["float32"], "shapes": [[1]]}
        )
        assert status >= 500 and "--peer" in str(reply)
        assert set(upstream.tensors.values()) == {0}
        await until(lonely.pool.failure)
        assert (await lonely("/health", "GET"))[0] == 503


@run
async def test_a_first_bucket_in_which_its_gateway_dies_holds_samples_only_until_the_time_out():
    async with two_gateways(upstream := InPlace(), timeout=1) as (leader, survivor):
        write = upstream.routes[BUCKET]

        async def write_and_hang(body):
            write(body)
            await leader.stop()

        upstream.routes[BUCKET] = lambda body: asyncio.wait([asyncio.create_task(write_and_hang(body))])
        await call(leader.pool, BUCKET, names=HALVES[0], dtypes=["float32"] * 2, shapes=[[1]] * 2, step=1)
        upstream.routes[BUCKET] = write
        assert await asyncio.wait_for(sample(survivor), 15) == 503
        await update(survivor, 2)
        assert await sample(survivor) == (1002, "2")


@run
async def test_a_wake_that_an_upstream_has_missed_is_repeated_by_the_other_gateway():
    async with two_gateways(upstream := InPlace()) as (leader, survivor):
        upstream.routes |= {"/sleep": {}, "/wake_up": lambda _: web.Response(status=502)}
        await ok(leader, "/sleep?level=1")
        assert (await leader("/wake_up"))[0] == 500
        await leader.stop()
        upstream.routes["/wake_up"] = {}
        await asyncio.wait_for(until(lambda: survivor.pool.control.upstreams()[0].problem is None), 15)
        assert await sample(survivor) == (1000, "default")


@pytest.mark.parametrize("shows_process", [True, False])
@run
async def test_a_restart_that_one_gateway_has_seen_outlasts_a_call_through_the_other(shows_process):
    upstream = InPlace(adapters={"policy": 0})
    if not shows_process:
        del upstream.routes["/metrics"]
    async with two_gateways(upstream, health_interval=60) as (leader, witness):
        await load_adapter(leader, "/1")
        await upstream.__aexit__()
        assert await sample(witness) == 500
        upstream.launch()
        await upstream.__aenter__()
        assert await sample(witness, model="policy") == 503
        await ok(leader, "/reset_prefix_cache")
        assert [await sample(send, model="policy") for send in (witness, leader)] == [503, 503]


@run
async def test_an_adapter_that_only_one_gateway_has_sampled_gets_a_new_label_through_the_other():
    async with two_gateways(upstream := InPlace()) as (leader, other):
        upstream.adapters["policy"] = 0  # A trainer has loaded it directly.
        assert await sample(other, model="policy") == (2000, "default")
        await load_adapter(leader, "/1")
        assert await sample(other, model="policy") == (2001, "default#2")


@run
async def test_a_peer_that_fails_one_message_does_not_count_as_dead():
    async with two_gateways(upstream := InPlace()) as (leader, other):
        await samples(other)
        answer, failed = other.pool.control.answer_peer, []

        async def fail_one_lock(message):
            if message["kind"] == "lock" and not failed:
                failed.append(message)
                raise OverloadedError("Not now.")
            return await answer(message)

        other.pool.control.answer_peer = fail_one_lock
        activities = []
        upstream.routes["/pause"] = lambda _: activities.append(other.pool.control.activity()[0]) or {}
        await ok(leader, "/pause")
        assert failed and activities == ["updating"]


@run
async def test_an_update_waits_for_a_gateway_that_drains_its_last_samples():
    async with two_gateways(upstream := InPlace()) as (leader, draining):
        await samples(draining)
        await draining.stop_listening()
        updating = asyncio.create_task(update(leader, 1))
        assert not (await asyncio.wait([updating], timeout=3))[0]
        assert set(upstream.tensors.values()) == {0} and await sample(leader) == (1000, "default")
        await draining.stop()
        await updating
        assert await sample(leader) == (1001, "1")


@run
async def test_a_gateway_that_has_not_been_told_of_a_peer_refuses_updates():
    async with Cluster(timeout=1) as cluster:
        await cluster.start(InPlace())
        unlisted = await cluster.add_gateway()
        unlisted.pool.control.join_peers([peer.url for peer in cluster.gateways], None)
        assert await sample(unlisted) == (1000, "default")
        status, reply = await cluster.gateways[0]("/pause")
        assert status >= 500 and "--peer" in str(reply)


@run
async def test_a_peer_that_is_no_gateway_shows_in_the_health_check():
    async with Cluster() as cluster, Fake({"/peer": {"status": "ok"}}) as stranger:
        cluster.upstreams = [await cluster.enter_async_context(InPlace())]
        lonely = await cluster.add_gateway()
        lonely.pool.control.join_peers([stranger.url], None)
        await asyncio.wait_for(until(lonely.pool.failure), 5)
        status, reply = await lonely("/health", "GET")
        assert status == 503 and "--peer" in str(reply)


@pytest.mark.parametrize("refuses_a_second_load", [False, True])
@run
async def test_gateways_that_restore_a_lost_adapter_do_not_unload_it_from_each_other(refuses_a_second_load):
    async with two_gateways(upstream := InPlace(), health_interval=0.1, retries=0) as gateways:
        await load_adapter(gateways[0], "/1")
        load = upstream.routes["/v1/load_lora_adapter"]

        async def load_slowly(body):
            if refuses_a_second_load and upstream.adapters:
                return web.json_response({"error": "It has already been loaded."}, status=400)
            await asyncio.sleep(0.03)
            return load(body)

        upstream.routes["/v1/load_lora_adapter"] = load_slowly
        upstream.adapters.clear()
        upstream.calls.clear()
        served_in_a_row = 0
        while served_in_a_row < 50:
            results = {await sample(send, model="policy") for send in gateways}
            served_in_a_row = served_in_a_row + 1 if results == {(2001, "default")} else 0
        assert "/v1/unload_lora_adapter" not in [path for path, _ in upstream.calls]
