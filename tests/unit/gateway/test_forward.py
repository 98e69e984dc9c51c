"""A trainer's control calls through a gateway: ranks, holds, versions and partial failure."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.clock import let_loop_settle
from tests.support.fake_upstream import Fake, expected, pool_of, request, run, until
from tests.support.operating import (
    call,
    client_for,
    load_weights,
    pause,
    reset_prefix_cache,
    resume,
    set_weight_version,
)
from trueroll.control.routes import ROUTES
from trueroll.core import RequestError, TruerollError

BROKEN = {"error": {"message": "Out of memory."}}


def broken(status=500):
    return lambda body: web.json_response(BROKEN, status=status)


def trainable(ranks=1, **routes):
    """A fake with all the control routes. As in SGLang, a bucket's version is its label at once."""
    fake = Fake({path: {"message": "Fine."} for path in ROUTES})

    def relabel(body):
        body = body or {}
        fake.version = body.get("new_version") or body.get("weight_version") or fake.version
        return {"success": True}

    labelling = ("/update_weight_version", "/update_weights_from_distributed", "/finish_weight_update")
    fake.routes |= dict.fromkeys(labelling, relabel) | {
        "/get_world_size": {"world_size": ranks},
        "/weight_info": lambda body: {"weight_version": fake.version},
    }
    fake.routes |= {f"/{name}": reply for name, reply in routes.items()}
    return fake


def announced(*names):
    return {"names": list(names), "dtypes": ["float32"] * len(names), "shapes": [[1]] * len(names)}


def update_info(*names):
    return {"names": list(names), "dtype_names": ["float32"] * len(names), "shapes": [[1]] * len(names)}


async def bucket(pool, name, **fields):
    return await call(
        pool, "/update_weights_from_distributed", **announced(name), flush_cache=False, **fields
    )


def bodies(fake, path):
    return [body for called, body in fake.calls if called == path]


def successes(sent):
    return [one.success for one in getattr(sent, "results", sent)]


def versions(sample):
    return [span.version for span in sample.weight_versions]


async def waiting_sample(pool):
    task = asyncio.create_task(pool.complete(request()))
    await until(lambda: pool.stats().waiting or task.done())
    await let_loop_settle()
    assert not task.done() and not pool.stats().running
    return task


@pytest.mark.parametrize(
    ("path", "group"),
    [
        ("/init_weights_update_group", {"rank_offset": 1, "world_size": 8}),
        ("/init_broadcaster", {"rank_offset": 0, "inference_world_size": 7}),
        ("/init_weight_transfer_engine", {"rank_offset": 1, "world_size": 8}),
    ],
)
@run
async def test_each_upstream_joins_at_its_own_offset(path, group):
    group = group | {"host": "127.0.0.1", "port": 1}
    nested = "transfer_engine" in path
    sglang = trainable(get_world_size=None, server_info={"tp_size": 2, "pp_size": 2})
    fakes = trainable(2), sglang, trainable(1)
    async with pool_of(*fakes) as pool:
        assert await pool.control.ranks() == [2, 4, 1]
        await call(pool, path, **{"init_info": group} if nested else group)
        small = group | {"rank_offset": 2}
        with pytest.raises(RequestError, match="7 ranks in all"):  # It would hang.
            await call(pool, path, **{"init_info": small} if nested else small)
    for fake, start in zip(fakes, (0, 2, 6), strict=True):
        own = group | {"rank_offset": group["rank_offset"] + start}
        assert bodies(fake, path) == [{"init_info": own} if nested else own]


@run
async def test_after_prime_rls_group_is_made_its_folder_is_not_read_from_disk():
    async with pool_of(fake := trainable()) as pool:
        await call(pool, "/init_broadcaster", host="127.0.0.1", port=1, rank_offset=0, inference_world_size=1)
        assert successes(await load_weights(pool, "/step_1", "1")) == [True] and fake.version == "1"
    assert bodies(fake, "/update_weights") and not bodies(fake, "/update_weights_from_disk")


@run
async def test_each_upstream_gets_the_payloads_of_its_own_ranks():
    fakes, path = (trainable(2), trainable(1)), "/update_weights_from_tensor"
    async with pool_of(*fakes) as pool:
        await call(pool, path, serialized_named_tensors=["a", "b", "c"])
        with pytest.raises(RequestError, match="one for each rank"):
            await call(pool, path, serialized_named_tensors=["a", "b"])
    assert [bodies(fake, path)[0]["serialized_named_tensors"] for fake in fakes] == [["a", "b"], ["c"]]


@run
async def test_nothing_is_sampled_inside_an_update_and_unnamed_weights_get_a_new_version():
    async with pool_of(first := trainable(), second := trainable()) as pool:
        for version in ("default+1", "default+2"):  # As TRL does it: with no pause, and no version.
            await call(pool, "/start_weight_update")
            await call(pool, "/update_weights", update_info=update_info("a"))
            task = await waiting_sample(pool)
            assert successes(await call(pool, "/finish_weight_update")) == [True, True]
            assert versions((await task)[0]) == [version] == [pool.info.weight_version]
            assert first.version == second.version == version and not pool.stats().paused


@run
async def test_buckets_without_a_pause_hold_samples_until_the_cache_is_flushed():
    async with pool_of(trainable()) as pool:
        await bucket(pool, "a", weight_version="1")
        task = await waiting_sample(pool)
        await call(pool, "/update_weights_from_distributed", **announced("b"), weight_version="1")
        assert versions((await task)[0]) == ["1"]
        await bucket(pool, "a", weight_version="2")
        task = await waiting_sample(pool)
        await reset_prefix_cache(pool)  # The model has another tensor, so this flush ends nothing.
        await bucket(pool, "b", weight_version="2")
        assert not task.done()
        await reset_prefix_cache(pool)
        assert versions((await task)[0]) == ["2"]


@run
async def test_an_upstream_that_fails_one_bucket_is_out_until_it_gets_those_tensors():
    path = "/update_weights_from_distributed"
    async with pool_of(good := trainable(), bad := trainable()) as pool:
        await pause(pool, "keep")
        works, bad.routes[path] = bad.routes[path], broken()
        sent = await bucket(pool, "a", weight_version="1")
        assert successes(sent) == [True, False] and sent.failure_status == 400
        assert sent.results[1].target == bad.url and "Out of memory" in sent.results[1].message
        bad.routes[path] = works
        await bucket(pool, "b", weight_version="1")
        await set_weight_version(pool, "1")
        assert successes(await resume(pool)) == [True, False] and bad.version == "1"
        for prompt in range(4):
            assert versions((await pool.complete(request([prompt])))[0]) == ["1"]
        assert (len(good.bodies), len(bad.bodies)) == (4, 0)
        for names, version in ((["b"], "2"), (["a", "b"], "3")):
            await call(pool, path, **announced(*names), weight_version=version)
            assert (pool.control.upstreams()[1].problem is None) == ("a" in names)


@run
async def test_a_sample_frozen_on_an_upstream_that_fails_goes_on_elsewhere():
    frozen = asyncio.Event()
    async with pool_of(good := trainable(), bad := trainable(finish_weight_update=broken())) as pool:
        bad.faults.append((3, frozen))
        task = asyncio.create_task(pool.complete(request()))
        await until(lambda: bad.open)
        await let_loop_settle()
        await call(pool, "/start_weight_update")
        await call(pool, "/update_weights", update_info=update_info("a"))
        assert successes(await call(pool, "/finish_weight_update", weight_version="1")) == [True, False]
        frozen.set()
        (sample,) = await task
    assert sample.token_ids == expected()[0] and len(good.bodies) == 1
    assert [span[:3] for span in sample.weight_versions] == [("default", 0, 3), ("1", 3, 8)]


@run
async def test_an_update_that_is_given_up_serves_nothing_but_one_that_none_knows_changes_nothing():
    async with pool_of(trainable(update_weights_from_distributed=None)) as pool:
        assert (await bucket(pool, "a")).failure_status == 404
        assert versions((await pool.complete(request()))[0]) == ["default"]
        await call(pool, "/update_weights", update_info=update_info("a", "b"))
        await call(pool, "/start_weight_update")
        await call(pool, "/update_weights", update_info=update_info("a"))
        assert successes(await resume(pool)) == [False]
        assert "only a part" in pool.failure() and pool.info.weight_version == "unknown"


@pytest.mark.parametrize("updated", [True, False])
@run
async def test_samples_wait_out_a_sleep_and_discarded_weights_are_never_sampled(updated):
    async with pool_of(fake := trainable()) as pool:
        await call(pool, "/sleep?level=2")
        task = await waiting_sample(pool)
        await call(pool, "/wake_up?tags=weights")
        if updated:  # As SkyRL does it.
            await call(pool, "/collective_rpc", method="skyrl_start_weight_update")
            await call(pool, "/collective_rpc", method="update_weights_nccl", kwargs={"update_info": {}})
            await call(pool, "/collective_rpc", method="skyrl_finish_weight_update")
        await let_loop_settle()
        assert not fake.bodies and pool.failure() is None
        await call(pool, "/wake_up?tags=kv_cache")
        if updated:
            assert versions((await task)[0]) == ["default+1"]
        else:
            with pytest.raises(TruerollError, match="discarded its weights"):
                await task


@run
async def test_a_flush_that_ends_a_failed_update_names_who_failed():
    async with pool_of(trainable(), bad := trainable(reset_prefix_cache=broken(400))) as pool:
        await bucket(pool, "a", weight_version="1")
        report = await call(pool, "/reset_prefix_cache")
        assert (successes(report), report.failure_status) == ([True, False], 400)
        assert report.results[1].target == bad.url and "Out of memory" in report.results[1].message


@run
async def test_an_upstream_that_keeps_its_old_cache_has_not_taken_the_update():
    async with pool_of(trainable(), trainable(reset_prefix_cache={"success": False})) as pool:
        sent = await call(pool, "/update_weights_from_distributed", **announced("a"), weight_version="1")
        assert successes(sent) == [True, False] and pool.control.upstreams()[1].problem


@run
async def test_masks_that_no_upstream_gives_are_the_requests_fault():
    settings = {"top_p": 0.9, "max_new_tokens": 2, "custom_params": {"return_top_p_token_ids": True}}
    body = {"input_ids": [1], "sampling_params": settings, "return_logprob": True}
    async with pool_of(trainable()) as pool, client_for(pool) as send:
        status, answer = await send("/generate", json=body)
    assert status == 400 and "--return-sampling-mask" in answer["message"]


@pytest.mark.parametrize("trusted", [False, True])
@run
async def test_a_worker_that_anyone_may_have_added_is_not_sent_the_upstreams_key(trusted):
    keys = []

    async def listed(http):
        keys.append(http.headers.get("Authorization"))
        return web.Response(status=401)

    app = web.Application()
    app.router.add_get("/v1/models", listed)
    async with (
        pool_of(trainable(), options={"api_key": "k"}) as pool,
        client_for(pool, trust_network=trusted) as send,
        TestServer(app) as worker,
    ):
        await send("/workers", json={"url": str(worker.make_url(""))})
    assert keys == [None if trusted else "Bearer k"]


@run
async def test_checks_speak_for_all_upstreams():
    same = trainable(
        weight_checker={"match": True, "mismatches": []}, weights_checker={"checksums": {"a": 1}}
    )
    other = trainable(weight_checker={"match": False, "mismatches": ["a"]}, weights_checker={"checksums": {}})
    async with pool_of(same, other) as pool:
        assert (await call(pool, "/weight_checker", action="compare", baseline={})).answer == {
            "match": False,
            "mismatches": ["a"],
        }
        assert successes(await call(pool, "/weights_checker")) == [True, False]


@run
async def test_a_name_is_an_adapters_once_it_has_been_listed_or_loaded():
    async with pool_of(first := trainable(), second := trainable()) as pool:
        assert not await pool.control.may_be_adapter("gpt-4o")
        cards = second.routes["/v1/models"]["data"]
        cards.append({"id": "direct", "parent": "m"})
        assert await pool.control.may_be_adapter("direct")
        cards.pop()
        await call(pool, "/v1/load_lora_adapter", lora_name="ours", lora_path="/a")
        assert pool.info.adapters == {"ours": "/a"}
        await call(pool, "/v1/unload_lora_adapter", lora_name="ours")
        assert await pool.control.may_be_adapter("direct") and await pool.control.may_be_adapter("ours")
        first.routes["/load_lora_adapter"] = broken(400)  # It may still have an older one of that name.
        await call(pool, "/load_lora_adapter", lora_name="ours", lora_path="/b")
        for prompt in range(4):
            assert versions((await pool.complete(request([prompt], lora_name="ours")))[0]) == ["default#2"]
        assert (len(first.bodies), len(second.bodies)) == (0, 4)


@run
async def test_the_routes_need_the_key_and_those_that_run_code_the_flag():
    key = {"Authorization": "Bearer k"}
    risky = {
        "/collective_rpc": {"method": "ping"},
        "/update_weights_from_tensor": {"serialized_named_tensors": ["gASV"]},
        "/update_weights": {"update_info": {"ipc_handles_pickled": "gASV"}},
        "/fetch_weights": {"kwargs": {}, "update_info": {"ipc_handles_pickled": "gASV"}},
        "/init_weight_transfer_engine": {"init_info": {"master_address": "127.0.0.1"}},
        "/init_broadcaster": {"host": "127.0.0.1", "port": 1, "rank_offset": 0, "inference_world_size": 1},
    }
    async with pool_of(fake := trainable()) as pool:
        async with client_for(pool, api_key="k") as send:
            for path, route in ROUTES.items():
                assert (await send(path, route.methods[0]))[0] == 401
            for path, body in risky.items():
                status, answer = await send(path, json=body, headers=key)
                assert status == 403 and "--allow-upstream-code" in answer["error"]["message"]
            assert (await send("/sleep", data=b"\x80\x04", headers=key))[0] == 400
        async with client_for(pool, host="0.0.0.0", trust_network=True) as send:
            for path, body in risky.items():
                assert (await send(path, json=body))[0] == 403
            as_an_image = {"Sec-Fetch-Site": "cross-site"}
            assert (await send("/release_memory_occupation", "GET", headers=as_an_image))[0] == 403
        assert not fake.calls
        async with client_for(pool, allow_upstream_code=True) as send:
            for path, body in risky.items():
                assert (await send(path, json=body))[0] == 200 and bodies(fake, path) == [body]


@run
async def test_server_info_has_the_upstreams_settings_and_none_of_their_secrets():
    config = {
        "weight_transfer_config": {"backend": "nccl"},
        "model_config": {"dtype": "bf16", "hf_token": "x1"},
    }
    stated = {"tp_size": 8, "api_key": "x1", "launch_command": "--api-key x1", "vllm_config": config}
    stated |= {"weight_version": "old", "incremental_streaming_output": True, "vllm_env": {"KEY": "x1"}}
    fakes = [trainable(8, server_info=stated) for _ in range(2)]
    async with pool_of(*fakes) as pool, client_for(pool) as send:
        _, info = await send("/server_info", "GET")
        assert await send("/get_world_size", "GET") == (200, {"world_size": 16})
    assert (info["tp_size"], info["num_gpus"], info["weight_version"]) == (8, 16, "default")
    assert info["vllm_config"]["weight_transfer_config"] == {"backend": "nccl"}
    model_config = info["vllm_config"]["model_config"]
    assert (model_config["dtype"], model_config["logprobs_mode"]) == ("bf16", "raw_logprobs")
    assert "x1" not in json.dumps(info) and info["incremental_streaming_output"] is False


@run
async def test_workers_join_and_leave_the_pool():
    async with pool_of(first := trainable()) as pool, client_for(pool) as send, trainable() as second:
        for url in (send.url, first.url, second.url):
            assert (await send("/workers", json={"url": url, "worker_type": "regular"}))[0] == 200
        assert [one.url for one in pool.control.upstreams()] == [first.url, second.url]
        assert (await send(f"/remove_worker?url={first.url}"))[0] == 200
        assert (await send(f"/workers/{second.url}", "DELETE"))[0] == 400  # The last.
        await call(pool, "/update_weights_from_distributed", **announced("a"), weight_version="1")
        await send(f"/add_worker?url={first.url}")
        assert "'default'" in pool.control.upstreams()[1].problem
