"""Nothing hangs and no page leaks: readers that leave, Ctrl-C, closing, and the death of the thread."""

import asyncio
import gc
import multiprocessing
import random
import signal
import threading
import weakref
from contextlib import aclosing, suppress

import pytest

from tests.support.engines import Hold, all_bits, load_weights, prompt, seeded, settled, small_engine
from tests.support.invariants import check_invariants
from trueroll import Request, Sample
from trueroll.core import BackendError, RequestError
from trueroll.sampling.state import SampleState

LONG = Request(prompt(40), seeded(n=3, max_tokens=2000))


@pytest.fixture
def engine(tiny_model):
    with small_engine(tiny_model) as engine:
        yield engine


def assert_aborted_early(stats):
    assert (stats.running, stats.waiting, stats.kv_tokens_used, stats.generated_tokens) == (0, 0, 0, 6)


@pytest.mark.parametrize("how", ["close the stream", "cancel the call"])
def test_a_caller_that_leaves_frees_its_pages(engine, how):
    async def run():
        hold = Hold.after_tokens(engine, 6)
        if how == "close the stream":
            async with aclosing(engine.stream(LONG)) as pieces:
                await anext(pieces)
                await hold.wait()
        else:
            task = asyncio.create_task(engine.complete(LONG))
            await hold.wait()
            task.cancel()
            await asyncio.wait([task])
        return await settled(engine)

    assert_aborted_early(asyncio.run(run()))


@pytest.mark.parametrize("how", ["read to the end", "left early", "left after the end", "failed"])
def test_a_requests_masks_are_freed_without_the_garbage_collector(engine, monkeypatch, how):
    states, record = weakref.WeakSet(), SampleState.__init__
    monkeypatch.setattr(
        SampleState, "__init__", lambda state, *rest: states.add(state) or record(state, *rest)
    )
    impossible = {"allowed_token_ids": [2], "min_tokens": 1} if how == "failed" else {}
    params = seeded(n=2, max_tokens=2000 if how == "left early" else 3, **impossible)

    async def run():
        with suppress(RequestError):
            async with aclosing(engine.stream(Request([5], params))) as pieces:
                async for _ in pieces:
                    if how == "left after the end":
                        await engine.pause("wait")
                    if how.startswith("left"):
                        assert len(states) == 2
                        break
        await settled(engine)

    gc.disable()
    try:
        asyncio.run(run())
        assert not states
    finally:
        gc.enable()


def test_ctrl_c_aborts_a_blocking_call(engine):
    hold = Hold.after_tokens(engine, 6)
    main = threading.main_thread().ident
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    threading.Thread(
        target=lambda: hold.reached.wait(60) and signal.pthread_kill(main, signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate(LONG)
    signal.signal(signal.SIGINT, previous)
    assert_aborted_early(asyncio.run(settled(engine)))
    assert len(engine.generate([5], seeded())[0].token_ids) == 40


def test_a_slow_reader_gets_all_it_missed_in_one_piece_and_hears_of_an_abort(engine):
    async def run():
        hold = Hold.after_tokens(engine, 3)
        pieces = engine.stream(LONG)
        first = [await anext(pieces) for _ in range(3)]
        await hold.wait()
        later = Hold.after_tokens(engine, 24)
        await engine.resume()
        await later.wait()
        assert (await engine.abort(["another"]), await engine.abort()) == (0, 1)
        return first, [piece async for piece in pieces]

    first, rest = asyncio.run(run())
    assert [(len(piece.token_ids), piece.finish_reason) for piece in first] == [(1, None)] * 3
    assert [(len(piece.token_ids) >= 8, piece.finish_reason) for piece in rest] == [(True, "abort")] * 3


@pytest.mark.parametrize("where", ["step", "command"])
def test_if_the_thread_dies_everyone_is_told_at_once(engine, monkeypatch, where):
    def die(*arguments):
        raise MemoryError("planted")

    async def run():
        await engine.pause("keep")
        calls = [engine.complete(LONG), anext(engine.stream(LONG)), asyncio.to_thread(engine.generate, LONG)]
        if where == "step":
            monkeypatch.setattr(engine.model.device, "forward", die)
            calls += [engine.pause("wait")]
            calls.insert(2, engine.resume())
        else:
            monkeypatch.setattr(engine.loop, "resume", die)
            calls += [engine.resume()]
        return [result for result in await asyncio.gather(*calls, return_exceptions=True) if result]

    results = asyncio.run(run())
    assert len(results) == 4 and all(isinstance(result, BackendError) for result in results)
    assert "Out of memory (planted)" in engine.failure()
    with pytest.raises(BackendError, match="planted"):
        engine.generate([5])


def test_closing_aborts_what_runs_and_refuses_the_rest(engine):
    async def run():
        hold = Hold.after_tokens(engine, 6)
        task = asyncio.create_task(engine.complete(LONG))
        await hold.wait()
        await engine.aclose()
        return await task

    assert [(len(sample.token_ids), sample.finish_reason) for sample in asyncio.run(run())] == [
        (2, "abort")
    ] * 3
    with pytest.raises(BackendError, match="closed"):
        engine.generate([5])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_instead_of_waiting_for_a_thread_that_it_lacks(engine):
    def call():
        with pytest.raises(BackendError, match="fork"):
            engine.generate([5])
        engine.close()

    child = multiprocessing.get_context("fork").Process(target=call)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    assert len(engine.generate([5], seeded())[0].token_ids) == 40


def test_a_forgotten_engine_stops_its_thread(tiny_model):
    before = set(threading.enumerate())
    engine = small_engine(tiny_model)
    (thread,) = set(threading.enumerate()) - before
    del engine
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()


def test_under_random_aborts_pauses_and_updates_every_sample_is_a_head_of_its_solo_run(tiny_model, engine):
    rng = random.Random(0)
    requests = [
        Request(prompt(rng.randint(1, 90), i % 3), seeded(seed=i, n=rng.choice([1, 2, 9])), priority=i % 2)
        for i in range(60)
    ]

    async def client(busy, request, delay):
        await asyncio.sleep(delay)
        if request.priority:
            return await busy.complete(request)
        return Sample.gather([piece async for piece in busy.stream(request)])

    async def run(busy):
        clients = asyncio.gather(*(client(busy, request, rng.random() / 3) for request in requests))
        while not clients.done():
            mode = rng.choice(["wait", "keep", "recompute"] * 3 + ["abort"])
            await busy.abort([rng.choice(requests).request_id])
            await rng.choice([busy.pause, lambda mode: load_weights(busy, tiny_model, None, mode)])(mode)
            await busy.resume()
            await asyncio.sleep(0.01)
        return await clients

    with small_engine(
        tiny_model, kv_cache_tokens=320, max_num_seqs=6, max_num_batched_tokens=30, speculative_tokens=4
    ) as busy:
        results = asyncio.run(run(busy))
        check_invariants(busy.loop.scheduler)
        assert busy.stats().kv_tokens_used == 0
    for request, samples in zip(requests, results, strict=True):
        solo = engine.generate(request)
        assert all(len(sample.token_ids) == 40 or sample.finish_reason == "abort" for sample in samples)
        assert all_bits(samples) == [
            all_bits([whole.head(len(part.token_ids))])[0] for whole, part in zip(solo, samples, strict=True)
        ]
