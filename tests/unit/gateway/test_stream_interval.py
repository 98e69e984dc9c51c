"""An upstream that holds tokens back to send many at once changes no token's label, and loses none."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.clock import let_loop_settle
from tests.support.fake_upstream import Fake, expected, pool_of, request, run, until
from tests.support.operating import load_weights, pause, resume
from trueroll.core import Sample

LENGTH = 300


class Batching(Fake):
    """As vLLM, it sends the first token at once, and then `stream_interval` at a time.

    It samples no position past `until_position`. A token's logprob is minus the number of its weights.
    """

    def __init__(self, *, can_pause=True, version="default"):
        super().__init__(version=version)
        self.weights, self.until_position, self.position = 1, 10**6, 0
        self.cut_at = None  # The position at which its connection breaks, once.
        self.routes |= {"/v1/models": {"data": [{"id": "m", "max_model_len": 1024}]}}
        self.routes |= {"/update_weights_from_disk": self._load}
        if version:
            self.routes |= {"/weight_info": lambda _: {"weight_version": self.version}}
        if can_pause:
            self.routes |= {"/pause": {}, "/resume": {}}
        self.takes_versions = True

    def _load(self, body):
        self.weights = int(body["model_path"])
        if self.takes_versions:
            self.version = body["weight_version"]
        return {}

    @property
    def intervals(self):
        return [body["sampling_params"].get("stream_interval", 1) for body in self.bodies if is_sample(body)]

    async def _generate(self, http, body):
        self.bodies.append(body)
        settings, start = body["sampling_params"], len(body["token_ids"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        ids, _ = expected(settings["max_tokens"], start)
        entries, spans = [], []
        for place, token in enumerate(ids):
            if is_sample(body):
                self.position = start + place - 3
                await until(lambda: self.position < self.until_position)
                if self.position == self.cut_at:
                    self.cut_at = None
                    await let_loop_settle()
                    return response
            begin = spans.pop()["start"] if spans and spans[-1]["version"] == self.version else place
            spans.append({"version": self.version, "start": begin, "end": place + 1})
            entries.append({"token_id": token, "logprob": -self.weights})
            is_last = place == len(ids) - 1
            if place == 0 or is_last or len(entries) == settings.get("stream_interval", 1):
                choice = {
                    "token_ids": [entry["token_id"] for entry in entries],
                    "logprobs": {"content": entries},
                }
                if is_last:
                    choice |= {"finish_reason": "length", "weight_versions": self.version and spans}
                await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
                entries = []
        return response


def is_sample(body):
    """And not a probe or a canary."""
    return body["token_ids"][:3] == [5, 6, 7]


async def sample_of(pool, is_live, **settings):
    asked = request(max_tokens=LENGTH, **settings)
    return Sample.join(
        [piece async for piece in pool.stream(asked)] if is_live else await pool.complete(asked)
    )


async def held_at(fake, position, sampling):
    """The task that samples, once the fake has stopped at this position."""
    fake.until_position = position
    task = asyncio.create_task(sampling)
    await until(lambda: fake.position == position)
    await let_loop_settle()
    return task


async def update(pool, version):
    await pause(pool, "keep")
    await load_weights(pool, "2", version)
    await resume(pool)


def assert_labelled_rightly(sample):
    assert sample.token_ids == expected(len(sample.token_ids))[0]
    labels = [span.version for span in sample.weight_versions for _ in range(span.start, span.end)]
    assert [label == "default" for label in labels] == [logprob == -1 for logprob in sample.logprobs]


@pytest.mark.parametrize(
    ("is_live", "settings", "limits", "interval"),
    [
        (False, {}, {}, 128),
        (True, {}, {}, 16),
        (False, {"frequency_penalty": 1}, {}, 128),
        (True, {"frequency_penalty": 1}, {}, 1),
        (False, {}, {"timeout": 20}, 20),
    ],
)
@run
async def test_the_interval_fits_the_reader(is_live, settings, limits, interval):
    async with pool_of(fake := Batching(), **{"timeout": 300} | limits) as pool:
        assert (await sample_of(pool, is_live, **settings)).token_ids == expected(LENGTH)[0]
        assert fake.intervals == [interval]


class Refusing(Batching):
    async def _generate(self, http, body):
        if "stream_interval" in body["sampling_params"]:
            return web.json_response({"error": "unknown field"}, status=400)
        return await super()._generate(http, body)


@pytest.mark.parametrize("make", [Fake, Refusing, lambda: Batching(version=None)])
@run
async def test_an_upstream_that_ignores_it_refuses_it_or_names_no_versions_is_not_sent_one(make):
    async with pool_of(fake := make()) as pool:
        assert (await sample_of(pool, False)).token_ids == expected(LENGTH)[0]
        assert "stream_interval" not in fake.bodies[-1]["sampling_params"]


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("stop", [(), ("never",)])
@pytest.mark.parametrize("cut_at", [None, 145, 290])
@pytest.mark.parametrize("takes_versions", [True, False])
@run
async def test_tokens_that_were_held_back_over_an_update_get_their_own_label(
    is_live, stop, cut_at, takes_versions
):
    async with pool_of(fake := Batching()) as pool:
        fake.takes_versions = takes_versions
        task = await held_at(fake, 140, sample_of(pool, is_live, stop=stop))
        await update(pool, "7")
        fake.until_position, fake.cut_at = 10**6, cut_at
        sample = await task
        assert (len(sample.token_ids), sample.finish_reason) == (LENGTH, "length")
        assert_labelled_rightly(sample)
        assert len(sample.weight_versions) == 2
        if takes_versions and cut_at is None:  # Nothing was sampled twice.
            assert (len(fake.intervals), sample.weight_versions[1].start) == (1, 140)


@run
async def test_after_an_update_that_the_upstream_does_not_name_it_is_streamed_token_by_token(caplog):
    async with pool_of(fake := Batching()) as pool:
        fake.takes_versions = False
        task = await held_at(fake, 140, sample_of(pool, False, frequency_penalty=1))
        await update(pool, "7")
        fake.until_position = 10**6
        assert (await task).logprobs == [-2] * LENGTH  # It cannot be resumed, so it has started again.
        await sample_of(pool, False)
        assert fake.intervals == [128, 1, 1]
        assert caplog.text.count("Give each update its own version") == 1


@run
async def test_an_abort_waits_for_the_tokens_that_are_held_back():
    async with pool_of(fake := Batching()) as pool:
        task = await held_at(fake, 20, sample_of(pool, True))
        aborting = asyncio.create_task(pool.abort())
        await let_loop_settle()
        assert not aborting.done()
        fake.until_position = 40
        assert await aborting == 1
        sample = await task
        assert (len(sample.token_ids), sample.finish_reason) == (33, "abort")


@run
async def test_an_abort_does_not_wait_for_ever(clock):
    async with pool_of(fake := Batching()) as pool:
        task = await held_at(fake, 20, sample_of(pool, True))
        aborting = asyncio.create_task(pool.abort())
        await clock.skip(6)
        await aborting
        assert len((await task).token_ids) == 17


@run
async def test_the_gateways_own_pause_samples_no_token_twice():
    async with pool_of(fake := Batching(can_pause=False)) as pool:
        task = await held_at(fake, 20, sample_of(pool, True))
        pausing = asyncio.create_task(pause(pool, "keep"))
        await until(lambda: any(path.startswith("/pause") for path, _ in fake.calls))
        await let_loop_settle()
        fake.until_position = 33
        await pausing
        fake.until_position = 10**6
        await resume(pool)
        assert (await task).token_ids == expected(LENGTH)[0]
        assert [len(body["token_ids"]) - 3 for body in fake.bodies if is_sample(body)] == [0, 33]
