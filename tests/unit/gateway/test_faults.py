"""Whatever an upstream does, no token is lost, doubled or made up."""

import asyncio
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_upstream import PROMPT, Fake, expected, pool_of, request, run, until
from trueroll.core import BackendError, Grammar, OverloadedError, RequestError, Sample, WeightSpan


def sharing(faults, count=2, **options):
    """Fakes with one list of faults, so that the test need not know which is asked first."""
    fakes = [Fake(**options) for _ in range(count)]
    for fake in fakes:
        fake.faults = faults
    return fakes


async def streamed(pool, request):
    pieces = [piece async for piece in pool.stream(request)]
    assert [piece.finish_reason is not None for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    return Sample.join(pieces)


async def whole(pool, request):
    (sample,) = await pool.complete(request)
    return sample


@pytest.mark.parametrize("read", [streamed, whole])
@pytest.mark.parametrize("upstreams", [1, 2])
@pytest.mark.parametrize(
    "fault", [429, 503, 529, 500, 404, (0, "hang"), (3, "hang"), (3, "cut"), (3, "close"), (3, "error")]
)
@run(seconds=3600)
async def test_a_sample_survives_a_fault(fault, upstreams, read, clock):
    faults = []
    fakes = sharing(faults, upstreams)
    async with pool_of(*fakes, timeout=60, health_interval=3600) as pool:
        faults.append(fault)
        reading = asyncio.create_task(read(pool, request()))
        if "hang" in str(fault):
            await until(lambda: any(fake.hanging for fake in fakes))
            await clock.skip(100)
        sample = await reading
    assert (sample.token_ids, sample.logprobs) == expected()
    assert list(sample.prompt_token_ids) == PROMPT
    assert (sample.finish_reason, sample.weight_versions) == ("length", [WeightSpan("default", 0, 8)])
    assert all(fake.bodies for fake in fakes)
    done = 0 if isinstance(fault, int) else fault[0]
    assert PROMPT + expected(done)[0] in [body["token_ids"] for fake in fakes for body in fake.bodies]


@settings(max_examples=25)
@given(
    st.lists(
        st.sampled_from([429, 503]) | st.tuples(st.integers(0, 7), st.sampled_from(["close", "error"])),
        max_size=8,
    ),
    st.sampled_from([streamed, whole]),
    st.sampled_from([0, 0.5]),
)
def test_any_run_of_faults_gives_a_prefix_of_the_true_output(script, read, penalty):
    async def scenario():
        faults = []
        async with pool_of(*sharing(faults)) as pool:
            faults += script
            try:
                return await read(pool, request(presence_penalty=penalty))
            except BackendError:
                assert len(script) > 4

    if sample := asyncio.run(scenario()):
        assert (sample.token_ids, sample.logprobs) == expected(len(sample.token_ids))
        assert sample.finish_reason == ("length" if len(sample.token_ids) == 8 else "abort")


@run
async def test_an_upstream_that_dies_hands_its_sample_on():
    first, second = Fake(), Fake()
    async with pool_of(first, second) as pool:
        first.faults, second.faults = [(3, "hang")], [(3, "hang")]
        pieces = []
        async for piece in pool.stream(request(seed=7, min_tokens=5)):
            pieces.append(piece)
            if sum(len(one.token_ids) for one in pieces) == 3 and first.faults + second.faults:
                dead, alive = (first, second) if first.bodies else (second, first)
                alive.faults.clear()
                await dead.__aexit__()
    sample = Sample.join(pieces)
    assert (sample.token_ids, sample.logprobs) == expected()
    assert sample.weight_versions == [WeightSpan("default", 0, 8)]
    before, after = (fake.bodies[0]["sampling_params"] for fake in (dead, alive))
    assert (after["max_tokens"], after["min_tokens"]) == (5, 2)
    assert (
        before["seed"] == sample.seed == 7 != after["seed"]
    )  # vLLM would draw the first tokens' noise again.


OUTPUT_BOUND = [{"frequency_penalty": 0.5}, {"repetition_penalty": 1.1}, {"grammar": Grammar("regex", "a+")}]


@pytest.mark.parametrize("setting", OUTPUT_BOUND)
@run
async def test_settings_that_depend_on_the_output_start_again_or_abort(setting):
    faults = []
    fakes = sharing(faults)
    async with pool_of(*fakes) as pool:
        faults.append((3, "cut"))
        again = await whole(pool, request(**setting))
        faults.append((3, "cut"))
        aborted = await streamed(pool, request(**setting))
    assert (again.token_ids, again.logprobs) == expected()
    assert (aborted.token_ids, aborted.logprobs, aborted.finish_reason) == (*expected(3), "abort")
    assert [body["token_ids"] for fake in fakes for body in fake.bodies] == [PROMPT] * 3


@pytest.mark.parametrize(
    ("spoil", "settings", "ending"),
    [
        (
            lambda choice: choice.update(token_ids=[2], logprobs={"content": [{"logprob": -1}]}),
            {},
            ("stop", None),
        ),
        (lambda choice: None, {"stop_token_ids": [110]}, ("stop", 110)),
        (lambda choice: None, {}, ("length", None)),
    ],
)
@run
async def test_a_sample_that_only_lacks_its_finish_reason_is_not_continued(spoil, settings, ending):
    async with pool_of(fake := Fake()) as pool:
        fake.faults = [(7, lambda choice: (spoil(choice), choice.pop("finish_reason")))]
        sample = await whole(pool, request(**settings))
    assert (len(sample.token_ids), sample.finish_reason, sample.stop_reason) == (8, *ending)
    assert len(fake.bodies) == 1


def logprob(value):
    return lambda choice: choice["logprobs"]["content"][0].update(logprob=value)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        *((logprob(value), "logprob") for value in (-9999.0, -1e30, None, "-0.5", True, 3.0)),
        (logprob(float("nan")), "other than a JSON object"),
        (lambda choice: choice["token_ids"].append(9), "2 token ids but 1 logprobs"),
        (lambda choice: choice.update(token_ids=[]), "0 token ids but 1 logprobs"),
        (lambda choice: choice.update(logprobs=None), "no logprobs"),
        (lambda choice: choice.update(token_ids=[9]), "other tokens"),
        (lambda choice: choice.update(token_ids=[106.0]), "no id of this model"),
        (
            lambda choice: choice.update(token_ids=[49152], logprobs={"content": [{"logprob": -1}]}),
            "no id of",
        ),
        (
            lambda choice: choice.update(token_ids=[9] * 9, logprobs={"content": [{"logprob": -1}] * 9}),
            "goes on",
        ),
        (lambda choice: choice.update(finish_reason="content_filter"), "content_filter"),
        (lambda choice: choice.update(logprobs=[1]), "unknown shape"),
    ],
)
@run
async def test_a_malformed_reply_is_an_error_and_is_not_retried(spoil, words):
    async with pool_of(fake := Fake()) as pool:
        fake.faults, seen = [(3, spoil)], []
        with pytest.raises(BackendError, match=words):
            async for piece in pool.stream(request()):
                seen += piece.token_ids
        assert seen == expected(len(seen))[0] and len(seen) <= 3
        assert len(fake.bodies) == 1
        assert pool.stats().running == 0


def test_a_requests_ids_are_checked_again_when_they_are_replaced():
    asked = request()
    assert replace(asked, priority=1).prompt_ids is asked.prompt_ids
    with pytest.raises(RequestError, match="-1"):
        replace(asked, prompt_ids=(5, -1))


@run
async def test_an_unknown_adapter_is_the_requests_fault():
    async with pool_of(fake := Fake()) as pool:
        fake.faults.append(404)
        with pytest.raises(RequestError, match="404"):
            await pool.complete(request(lora_name="absent"))


@run
async def test_retries_are_bounded():
    async with pool_of(fake := Fake(), retries=2) as pool:
        fake.faults = [429] * 3
        with pytest.raises(OverloadedError, match="3 attempts"):
            await whole(pool, request())
        fake.faults = [(2, "close")] * 3
        sample = await whole(pool, request())
        assert (sample.token_ids, sample.logprobs, sample.finish_reason) == (*expected(6), "abort")
        fake.faults = [400]
        with pytest.raises(RequestError, match="Not now"):
            await whole(pool, request())
        assert len(fake.bodies) == 7


@run
async def test_an_abort_keeps_the_partial_output_and_closes_the_connection():
    async with pool_of(fake := Fake(), max_running=1) as pool:
        fake.faults = [(3, "hang")]
        pieces = []
        async for piece in pool.stream(request(n=2, request_id="r")):
            pieces.append(piece)
            if sum(len(one.token_ids) for one in pieces) == 3 and piece.token_ids:
                assert (await pool.abort(["other"]), await pool.abort(["r"])) == (0, 1)
        running, waiting = Sample.gather(pieces)
        assert (running.token_ids, running.finish_reason) == (expected(3)[0], "abort")
        assert running.weight_versions == [WeightSpan("default", 0, 3)]
        assert (waiting.token_ids, waiting.finish_reason) == ([], "abort")
        await until(lambda: not fake.open)


@run
async def test_a_reader_that_leaves_frees_its_upstream():
    async with pool_of(fake := Fake(), max_running=1) as pool:
        fake.faults = [(1, "hang")]
        pieces = pool.stream(request(n=3))
        await anext(pieces)
        await pieces.aclose()
        await until(lambda: not fake.open)
        assert (pool.stats().running, pool.stats().waiting) == (0, 0)
        assert (await whole(pool, request())).token_ids == expected()[0]
