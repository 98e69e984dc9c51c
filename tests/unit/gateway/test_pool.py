"""Routing, back-pressure, health, and what the pool passes on."""

import asyncio
import logging

import pytest
from aiohttp import web

from tests.support.clock import let_loop_settle
from tests.support.fake_upstream import Fake, expected, pool_of, request, run, until
from tests.support.operating import load_weights, pause, resume, set_weight_version, vouch_for
from trueroll.core import BackendError, ContextLengthError, OverloadedError, RequestError, Sample, WeightSpan


async def served_by(pool, fakes, request):
    before = [len(fake.bodies) for fake in fakes]
    await pool.complete(request)
    return {index for index, fake in enumerate(fakes) if len(fake.bodies) > before[index]}


@run
async def test_an_episode_or_a_prefix_sticks_and_the_rest_spreads():
    fakes = [Fake() for _ in range(3)]
    async with pool_of(*fakes) as pool:
        system = list(range(1000, 1024))
        prompts = [[*system, *range(first, first + 60)] for first in (100, 200, 300)]
        homes = [await served_by(pool, fakes, request(prompt, n=4)) for prompt in prompts]
        assert sorted(map(list, homes)) == [[0], [1], [2]]
        for prompt, home in zip(prompts * 2, homes * 2, strict=True):
            assert await served_by(pool, fakes, request(prompt + [9] * 300)) == home
            assert await served_by(pool, fakes, request(prompt[:-10] + [8] * 10)) == home
        episode = [await served_by(pool, fakes, request([turn], affinity_key="e")) for turn in range(4)]
        assert episode == episode[:1] * 4


@run
async def test_new_work_goes_to_the_least_loaded_and_a_hot_prefix_spills():
    fakes = [Fake(), Fake()]
    async with pool_of(*fakes) as pool:
        gate = asyncio.Event()
        for fake in fakes:
            fake.faults = [(0, gate)] * 99
        running = [asyncio.create_task(pool.complete(request([1], n=10)))]
        running += [asyncio.create_task(pool.complete(request([first]))) for first in range(10, 16)]
        await until(lambda: sum(fake.open for fake in fakes) == 16)
        assert sorted(fake.open for fake in fakes) == [6, 10]
        running.append(asyncio.create_task(pool.complete(request([1], n=80))))
        await until(lambda: sum(fake.open for fake in fakes) == 96)
        assert min(fake.open for fake in fakes) >= 24
        gate.set()
        await asyncio.gather(*running)


@run
async def test_a_full_pool_queues_by_priority_and_then_refuses():
    async with pool_of(fake := Fake(), max_running=1, max_waiting=2) as pool:
        fake.faults = [(0, gate := asyncio.Event())]
        tasks = []
        for first, priority in ((10, 0), (11, 5), (12, -5)):
            tasks.append(asyncio.create_task(pool.complete(request([first], priority=priority))))
            await until(lambda: fake.open and pool.stats().waiting == len(tasks) - 1)
        with pytest.raises(OverloadedError, match="at most 2 may wait"):
            await pool.complete(request())
        gate.set()
        await asyncio.gather(*tasks)
    assert [body["token_ids"] for body in fake.bodies] == [[10], [12], [11]]


@run
async def test_samples_of_a_group_and_of_adjacent_seeds_get_different_seeds():
    async with pool_of(fake := Fake()) as pool:
        groups = [await pool.complete(request(n=4, seed=seed)) for seed in (-1, 0, 1, 2**64 - 1)]
        (third,) = await pool.complete(request(seed=1, sample_index=2))
        (unseeded,) = await pool.complete(request())
    *seeds, again, drawn = [body["sampling_params"].get("seed") for body in fake.bodies]
    assert len(set(seeds)) == 16 and all(0 <= seed < 2**63 for seed in seeds)
    assert [sample.index for sample in groups[0]] == [0, 1, 2, 3]
    assert third.index == 2 and again in seeds[8:12]
    assert unseeded.seed is drawn is None  # A seed would slow the upstream's whole batch.


@run
async def test_the_output_is_clamped_to_the_upstreams_context():
    async with pool_of(fake := Fake()) as pool:
        (sample,) = await pool.complete(request([5] * 509, max_tokens=None))
        assert len(sample.token_ids) == fake.bodies[0]["sampling_params"]["max_tokens"] == 3
        with pytest.raises(ContextLengthError, match="512"):
            await pool.complete(request([5] * 512))
        with pytest.raises(RequestError, match="cannot resume"):
            await pool.complete(request(output_start=2, presence_penalty=1))
    assert len(fake.bodies) == 1


@run
async def test_an_unhealthy_upstream_leaves_and_returns_only_with_the_pools_weights():
    fakes = sick, well = Fake(version="2"), Fake(version="2")

    async def users():
        return set().union(*[await served_by(pool, fakes, request([first])) for first in next(fresh)])

    fresh = (range(start, start + 4) for start in range(10, 9000, 4))
    async with pool_of(*fakes, health_interval=0.02) as pool:
        sick.routes["/health"] = well.routes["/health"] = lambda _: web.Response(status=503)
        await until(pool.failure)
        assert "503" in pool.failure()
        well.routes["/health"] = {}
        await until(lambda: pool.failure() is None)
        assert await users() == {1}

        sick.version, sick.routes["/health"] = "default", {}  # It was restarted, from the first checkpoint.
        await until(lambda: "503" not in (pool.control.upstreams()[0].problem or ""))
        samples = [one for first in next(fresh) for one in await pool.complete(request([first]))]
        assert {span.version for sample in samples for span in sample.weight_versions} == {"2"}
        sick.version = "2"
        await until(lambda: pool.control.upstreams()[0].problem is None)
        assert await users() == {0, 1}


def updatable(fake):
    def load(body):
        fake.version = body["weight_version"]
        return {"success": True}

    fake.routes |= {"/pause": {}, "/resume": {}, "/update_weights_from_disk": load}
    return fake


@run
async def test_an_update_reaches_each_upstream_and_each_result_is_reported():
    fakes = good, prime, broken, plain = updatable(Fake()), Fake(version=None), updatable(Fake()), Fake()
    prime.routes["/update_weights"] = {"status": "ok"}
    missing = {"error": {"message": "1 validation error: ('body', 'update_info'): Field required"}}
    plain.routes["/update_weights"] = web.json_response(missing, status=400)  # As stock vLLM answers.
    broken.routes["/update_weights_from_disk"] = {"success": False, "message": "A tensor is missing."}
    async with pool_of(*fakes) as pool:
        results = await load_weights(pool, "/ckpt", "7")
        assert [(one.target, one.success) for one in results] == [(f.url, f in (good, prime)) for f in fakes]
        assert "A tensor is missing" in results[2].message and "no route" in results[3].message
        assert good.calls == [
            ("/pause?mode=keep&clear_cache=true", {}),
            ("/update_weights_from_disk", {"model_path": "/ckpt", "weight_version": "7"}),
            ("/update_weight_version", {"new_version": "7", "abort_all_requests": False}),
            ("/resume", {}),
        ]
        assert ("/update_weights", {"weight_dir": "/ckpt"}) in prime.calls
        for first in range(10, 18):
            (sample,) = await pool.complete(request([first]))
            assert sample.weight_versions == [WeightSpan("7", 0, 8)]
        assert good.bodies and prime.bodies and not broken.bodies and not plain.bodies
        assert pool.info.weight_version == "7"


@run
async def test_an_upstream_that_loads_but_keeps_its_old_kv_gets_no_sample():
    routes = {"/update_weights": {}, "/reset_prefix_cache": {"success": False}}
    async with pool_of(Fake(routes, version=None)) as pool:
        (result,) = await load_weights(pool, "/ckpt", "7")
        assert not result.success and "kept the KV" in result.message
        with pytest.raises(OverloadedError):
            await pool.complete(request())


@run
async def test_an_update_that_fails_everywhere_changes_nothing():
    async with pool_of(Fake()) as pool:
        assert [result.success for result in await load_weights(pool, "/ckpt", "7")] == [False]
        (sample,) = await pool.complete(request())
        assert sample.weight_versions[0].version == pool.info.weight_version == "default"
        # It has no route for a version, so it goes on naming "default", and the gateway translates that.
        assert [result.success for result in await set_weight_version(pool, "7")] == [True]
        assert (await pool.complete(request()))[0].weight_versions == [WeightSpan("7", 0, 8)]


@pytest.mark.parametrize("updated_by_us", [True, False])
@run
async def test_a_stream_that_straddles_an_update_names_each_tokens_weights(updated_by_us):
    async with pool_of(fake := updatable(Fake())) as pool:
        fake.faults, pieces = [(3, gate := asyncio.Event())], []
        async for piece in pool.stream(request()):
            pieces.append(piece)
            if sum(len(one.token_ids) for one in pieces) == 3:
                if updated_by_us:
                    await load_weights(pool, "/ckpt", "7")
                fake.version = "7"
                gate.set()
        assert Sample.join(pieces).weight_versions == [WeightSpan("default", 0, 3), WeightSpan("7", 3, 8)]
        assert pool.info.weight_version == "7"


@pytest.mark.parametrize("mode", ["abort", "wait", "recompute", "keep"])
@run
async def test_the_gateway_pauses_an_upstream_that_has_no_route_for_it(mode):
    async with pool_of(fake := Fake(version=None)) as pool:
        fake.faults, pieces = [(3, gate := asyncio.Event())], []
        stream = pool.stream(request())
        while sum(len(one.token_ids) for one in pieces) < 3:
            pieces.append(await anext(stream))
        pausing = asyncio.create_task(pause(pool, mode))
        await until(lambda: pool.stats().paused)
        held = asyncio.create_task(pool.complete(request([9])))
        if mode == "wait":
            await let_loop_settle()
            assert not pausing.done()
            gate.set()
        assert [(one.success, "no route" in one.message) for one in await pausing] == [(True, True)]
        await set_weight_version(pool, "7")
        await until(lambda: not fake.open)
        assert len(fake.bodies) == 1 and not held.done()
        await resume(pool)
        sample = Sample.join(pieces + [piece async for piece in stream])
        assert (await held)[0].weight_versions == [WeightSpan("7", 0, 8)]
    assert (sample.token_ids, sample.logprobs) == expected(3 if mode == "abort" else 8)
    spans = {"abort": [("default", 0, 3)], "wait": [("default", 0, 8)]}
    assert [span[:3] for span in sample.weight_versions] == spans.get(mode, [("default", 0, 3), ("7", 3, 8)])


@run(seconds=3600)
async def test_time_under_a_pause_is_not_silence(clock):
    async with pool_of(fake := updatable(Fake()), timeout=60, health_interval=3600) as pool:
        fake.faults = [(3, gate := asyncio.Event())]
        running = asyncio.create_task(pool.complete(request()))
        await until(lambda: fake.open)
        await pause(pool, "keep")
        await clock.skip(100)
        await resume(pool)
        await clock.skip(30)
        gate.set()
        assert (await running)[0].token_ids == expected()[0]
        assert len(fake.bodies) == 1


@run
async def test_an_upstream_that_missed_the_resume_gets_it_later():
    async with pool_of(fake := updatable(Fake()), health_interval=0.02) as pool:
        await pause(pool)
        fake.routes["/resume"] = lambda _: web.Response(status=502)
        assert [result.success for result in await resume(pool)] == [False]
        assert pool.failure()
        fake.routes["/resume"] = {}
        await until(lambda: pool.failure() is None)


@run
async def test_the_key_is_sent_and_is_in_no_message(caplog):
    caplog.set_level(logging.DEBUG, "trueroll")
    async with pool_of(fake := Fake(), options={"api_key": "sesame"}, retries=1) as pool:
        assert {headers["Authorization"] for headers in fake.headers} == {"Bearer sesame"}
        for status in (400, 401, 503):
            fake.routes["/inference/v1/generate"] = lambda _, status=status: web.json_response(
                {"error": {"message": "Bad key: sesame"}}, status=status
            )
            with pytest.raises((RequestError, BackendError), match=r"Bad key: \*\*\*"):
                await pool.complete(request())
    assert "Bad key" in caplog.text and "sesame" not in caplog.text


@run
async def test_routed_experts_are_passed_on_or_their_absence_is_an_error():
    def completion(body):
        choice = {"token_ids": [9], "logprobs": {"token_logprobs": [-1.5]}, "finish_reason": "length"}
        return {"choices": [choice | ({} if body["stream"] else {"routed_experts": "AAEC"})]}

    async with pool_of(Fake({"/inference/v1/generate": None, "/v1/completions": completion})) as pool:
        assert (await pool.complete(request()))[0].routed_experts == "AAEC"
    async with pool_of(Fake()) as pool:
        with pytest.raises(RequestError, match="no routed experts"):
            await pool.complete(request(return_routed_experts=True))


@pytest.mark.parametrize("doubt", ["outage", "broken update"])
@run
async def test_an_upstream_whose_weights_are_in_doubt_serves_nothing_until_it_is_vouched_for(doubt):
    fake = Fake({"/update_weights": lambda _: web.Response(status=504)}, version=None)
    async with pool_of(fake, health_interval=0.02) as pool:
        await set_weight_version(pool, "7")
        if doubt == "outage":
            fake.routes["/health"] = lambda _: web.Response(status=503)
            await until(pool.failure)
            fake.routes["/health"] = {}
        else:
            await load_weights(pool, "/ckpt", "8")
        await until(lambda: "has the weights" in pool.failure())
        assert pool.info.weight_version == "unknown"
        with pytest.raises(OverloadedError):
            await pool.complete(request())
        await vouch_for(pool, [fake.url], "8")
        assert (await pool.complete(request()))[0].weight_versions == [WeightSpan("8", 0, 8)]
