"""An upstream with the wrong weights gets no samples, whatever its kind can show of them."""

import asyncio
import itertools
import logging
import random

import pytest
from aiohttp import web

from tests.support.fake_upstream import GENERATE, Fake, pool_of, request, run, until
from tests.support.operating import load_weights, pause, resume, set_weight_version, vouch_for
from trueroll.core import BackendError, OverloadedError, RequestError, Sample
from trueroll.core.canary import canaries_agree

KINDS = ["vllm", "sglang", "dynamo", "unversioned"]
PROMPTS = itertools.count(100)
every_kind = pytest.mark.parametrize("kind", KINDS)


class Replica(Fake):
    """Its weights are a number, and it samples that id. It tells what a server of its kind tells.

    Weights in one decade score alike, as checkpoints do that are a few steps apart.
    """

    def __init__(self, kind, weights=10):
        super().__init__()
        self.kind, self.launch_weights, self.starts = kind, weights, 0
        self._launch()
        self.routes |= {GENERATE: None, "/metrics": self._metrics}
        if kind == "dynamo":
            self.routes |= {"/v1/models": {"data": [{"id": "m", "context_window": 512}]}}
            self.routes |= {"/v1/completions": self._completion, "/health": self._workers}
        elif kind == "sglang":
            self.routes |= {"/generate": self._sglang, "/model_info": self._version}
        else:
            self.routes |= {"/v1/completions": self._completion, "/update_weights": self._load}
        if kind in ("vllm", "sglang"):
            self.routes |= {"/update_weights_from_disk": self._load, "/update_weight_version": self._relabel}
            self.routes |= {"/weight_info": self._version} if kind == "vllm" else {}

    def _launch(self):
        self.weights, self.starts = self.launch_weights, self.starts + 1
        self.version = "default" if self.kind in ("vllm", "sglang") else None

    async def restart(self):
        """Dynamo's front end stays up, with its connections, while a worker is replaced."""
        self._launch()
        if self.kind != "dynamo":
            await self.__aexit__()
            await self.__aenter__()

    def _version(self, _):
        return {"weight_version": self.version}

    def _metrics(self, _):
        return web.Response(text=f"# TYPE x gauge\nprocess_start_time_seconds 1.{self.starts}e+09\n")

    def _workers(self, _):
        return {"instances": [{"endpoint": "generate", "instance_id": 2**63 + self.starts}]}

    def _load(self, body):
        self.weights = int(body.get("model_path") or body["weight_dir"])
        self.version = self.version and body["weight_version"]
        return {}

    def _relabel(self, body):
        self.version = body["new_version"]
        return {}

    def _top(self):
        return [(self.weights // 10 * 10 + rank, -1.0 - rank) for rank in range(5)]

    def _completion(self, _):
        scores = {"token_logprobs": [-1.5], "top_logprobs": [{f"token_id:{i}": p for i, p in self._top()}]}
        spans = self.version and [{"version": self.version, "start": 0, "end": 1}]
        choice = {"token_ids": [self.weights], "logprobs": scores, "weight_versions": spans}
        nvext = {"completion_token_ids": [self.weights]}
        return {"choices": [choice | {"finish_reason": "length"}], "nvext": nvext}

    def _sglang(self, _):
        meta = self._version(None) | {"finish_reason": {"type": "length"}, "completion_tokens": 1}
        meta["output_token_logprobs"] = [[-1.5, self.weights]]
        meta["output_top_logprobs"] = [[[p, i] for i, p in self._top()]]
        return {"output_ids": [self.weights], "meta_info": meta}


def replicas(kind, count=2):
    return [Replica(kind) for _ in range(count)]


async def train(pool, fakes, weights, version):
    """As a trainer does that sends the weights itself. Returns which upstreams took the label."""
    await pause(pool)
    for fake in fakes:
        fake.weights = weights
    results = await set_weight_version(pool, version)
    await resume(pool)
    return [result.success for result in results]


async def sampled(pool):
    """The weights behind several streams at once, each with the label that it got."""

    async def one():
        sample = Sample.join([piece async for piece in pool.stream(request([next(PROMPTS)], max_tokens=1))])
        return sample.token_ids[0], sample.weight_versions[0].version

    return set(await asyncio.gather(*(one() for _ in range(6))))


def serving(pool):
    return [status.problem is None for status in pool.control.upstreams()]


@pytest.mark.parametrize("paused", [False, True])
@every_kind
@run
async def test_a_restart_between_two_health_checks_gets_no_sample_and_no_label(kind, paused, caplog):
    fakes = restarted, _ = replicas(kind)
    async with pool_of(*fakes) as pool:
        assert await train(pool, fakes, 11, "7") == [True, True]
        assert await sampled(pool) == {(11, "7")}
        if paused:
            await pause(pool)
        await restarted.restart()
        if paused:
            await resume(pool)
        assert await sampled(pool) == {(11, "7")}
        assert [one.success for one in await set_weight_version(pool, "8")] == [False, True]
        assert await sampled(pool) == {(11, "8")}
        assert (serving(pool), pool.failure(), pool.info.weight_version) == ([False, True], None, "8")
        assert pool.control.upstreams()[0].weight_version == (restarted.version or "unknown") != "8"
        warned = [one.getMessage() for one in caplog.records if one.levelno == logging.WARNING]
        assert sum(restarted.url in line and "gets no samples" in line for line in warned) == 1

        restarted.weights = 11
        assert [one.success for one in await vouch_for(pool, [restarted.url + "/v1"], "8")] == [True, True]
        assert (await sampled(pool), serving(pool)) == ({(11, "8")}, [True, True])


@every_kind
@run
async def test_a_restart_between_the_transfer_and_the_label_is_not_blessed(kind):
    fakes = restarted, other = replicas(kind)
    async with pool_of(*fakes) as pool:
        await pause(pool)
        restarted.weights = other.weights = 11
        await restarted.restart()
        assert [one.success for one in await set_weight_version(pool, "1")] == [False, True]
        await resume(pool)
        assert await sampled(pool) == {(11, "1")}


@every_kind
@run
async def test_a_restart_before_any_update_does_no_harm_unless_the_weights_are_others(kind):
    fakes = restarted, _ = replicas(kind)
    async with pool_of(*fakes, health_interval=0.02) as pool:
        restarted.launch_weights = 90
        await restarted.restart()
        assert await sampled(pool) == {(10, "default")}
        await until(lambda: not serving(pool)[0])
        restarted.launch_weights = 10
        await restarted.restart()
        await until(lambda: all(serving(pool)))


@pytest.mark.parametrize("kind", ["vllm", "sglang", "unversioned"])
@pytest.mark.parametrize("version", ["7", None])
@run
async def test_with_no_upstream_left_nothing_is_served_until_an_update(kind, version):
    async with pool_of(fake := Replica(kind)) as pool:
        await load_weights(pool, "11", version)
        await fake.restart()
        with pytest.raises((OverloadedError, BackendError), match="No upstream served"):
            await pool.complete(request(max_tokens=1))
        assert "repeat the update" in pool.failure() and pool.info.weight_version == "unknown"
        assert [one.success for one in await set_weight_version(pool, "8")] == [False]
        assert [one.success for one in await load_weights(pool, "12", "8")] == [True]
        assert (await sampled(pool), pool.failure()) == ({(12, "8")}, None)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("version", ["7", None])
@run
async def test_one_that_failed_an_update_stays_out_through_relabellings_and_its_peers_death(kind, version):
    fakes = failed, other = replicas(kind)
    failed.routes["/update_weights_from_disk"] = {"success": False}
    async with pool_of(*fakes) as pool:
        assert [one.success for one in await load_weights(pool, "11", version)] == [False, True]
        for label in ("7", "8"):
            assert [one.success for one in await set_weight_version(pool, label)] == [False, True]
        assert await sampled(pool) == {(11, "8")}
        await other.__aexit__()
        with pytest.raises(BackendError, match="No upstream served"):
            await pool.complete(request(max_tokens=1))


@every_kind
@run
async def test_one_that_the_trainer_missed_is_found_by_its_scores(kind):
    fakes = replicas(kind, 3)
    async with pool_of(*fakes) as pool:
        await train(pool, fakes, 20, "1")
        await train(pool, fakes[2:], 30, "2")
        assert (await sampled(pool), serving(pool)) == ({(30, "2")}, [False, False, True])


@run
async def test_the_pool_follows_an_update_made_without_it_and_leaves_the_rest_behind():
    fakes = first, second = replicas("vllm")
    async with pool_of(*fakes, health_interval=0.02) as pool:
        first.weights, first.version = 20, "1"
        await until(lambda: pool.info.weight_version == "1")
        assert (await sampled(pool), serving(pool)) == ({(20, "1")}, [True, False])
        second.weights, second.version = 20, "1"
        await until(lambda: all(serving(pool)))


@run
async def test_a_restart_under_a_label_that_the_pool_never_had_does_not_lead_it():
    fakes = restarted, _ = replicas("sglang")
    async with pool_of(*fakes) as pool:
        await restarted.restart()
        restarted.version = "0"
        assert await sampled(pool) == {(10, "default")}


@pytest.mark.parametrize(("weights", "returns"), [(11, False), (20, True)])
@run
async def test_where_only_an_outage_shows_a_restart_the_scores_can_rule_it_out(weights, returns):
    fake = Replica("unversioned")
    del fake.routes["/metrics"]
    async with pool_of(fake, retries=0) as pool:
        await train(pool, [fake], weights, "7")
        await fake.__aexit__()
        with pytest.raises(BackendError):
            await pool.complete(request(max_tokens=1))
        await fake.__aenter__()
        await resume(pool)
        assert serving(pool) == [returns]


@run
async def test_a_reply_from_other_weights_is_never_passed_on_where_no_route_tells_the_version():
    fakes = restarted, _ = Fake(version="7"), Fake(version="7")
    async with pool_of(*fakes) as pool:
        restarted.version = "default"
        samples = [one for first in range(4) for one in await pool.complete(request([first]))]
        assert {span.version for one in samples for span in one.weight_versions} == {"7"}
        assert len(restarted.bodies) == 1
    async with pool_of(fake := Fake(version="7")) as pool:
        fake.version, fake.faults = "default", [(3, gate := asyncio.Event())]
        with pytest.raises(BackendError, match="Discard this sample"):
            async for _ in pool.stream(request(stop=["a"])):
                gate.set()


@every_kind
@run
async def test_upstreams_that_start_with_different_weights_are_refused(kind):
    with pytest.raises(BackendError, match="different weights: they score"):
        async with pool_of(Replica(kind), Replica(kind, 20)):
            pass


@run
async def test_upstreams_that_start_with_different_versions_are_refused():
    with pytest.raises(BackendError, match="versions are '7' and 'default'"):
        async with pool_of(Fake(version="7"), Fake()):
            pass


@run
async def test_only_an_upstream_of_the_pool_can_be_vouched_for():
    async with pool_of(fake := Replica("vllm")) as pool:
        with pytest.raises(RequestError, match="none of the upstreams"):
            await vouch_for(pool, [fake.url + "/other"], "7")
        assert fake.version == "default"


@every_kind
@run
async def test_a_pinned_pool_stops_rather_than_follow_an_update(kind):
    async with pool_of(fake := Replica(kind), health_interval=0.02) as pool:
        assert pool.pin_weights()["canary"]
        fake.weights = 20
        await until(pool.failure)


def test_half_precision_noise_and_a_swap_at_the_lists_end_are_not_other_weights():
    generator = random.Random(0)

    def canary(scores, noise):
        noisy = [
            [(token, p + generator.uniform(-noise, noise)) for token, p in enumerate(one)] for one in scores
        ]
        return [sorted(one, key=lambda pair: -pair[1])[:5] for one in noisy]

    for _ in range(200):
        scores = [[generator.gauss(-6, 2) for _ in range(50)] for _ in range(4)]
        assert canaries_agree(canary(scores, 0.1), canary(scores, 0.1))
        assert not canaries_agree(canary(scores, 0), canary(scores, 3))
