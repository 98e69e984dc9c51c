"""Weight updates, pauses, aborts and resumed samples keep every bit attributable."""

import asyncio
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.engines import Hold, all_bits, bits, load_weights, prompt, seeded, settled, small_engine
from tests.support.tiny import tiny_config, tiny_tensors, write_tiny_model
from trueroll import Request, Sample
from trueroll.core import ModelError

REQUEST = Request(prompt(80), seeded())
LAYER = "model.layers.0.self_attn.k_proj.weight"


@pytest.fixture(scope="module", params=["bfloat16", "int16"])
def dtype(request):
    return request.param


@pytest.fixture(scope="module")
def new_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("new"), seed=1)


@pytest.fixture(scope="module")
def old(tiny_model, dtype):
    with small_engine(tiny_model, dtype=dtype, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def new(new_model, dtype):
    with small_engine(new_model, dtype=dtype, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture
def engine(tiny_model, dtype):
    with small_engine(tiny_model, dtype=dtype) as engine:
        yield engine


def resumed(request, sample):
    params = replace(request.params, n=1, max_tokens=request.params.max_tokens - len(sample.token_ids))
    ids = [*request.prompt_ids, *sample.token_ids]
    return Request(ids, params, sample_index=sample.index, output_start=len(request.prompt_ids))


def interrupt(engine, request, tokens, action):
    async def run():
        hold = Hold.after_tokens(engine, tokens)
        task = asyncio.create_task(engine.complete(request))
        await hold.wait()
        await action()
        return await task

    return asyncio.run(run())


@pytest.mark.parametrize("source", ["folder", "mapping", "pairs"])
def test_after_an_update_the_bits_are_a_fresh_engines(engine, new_model, new, source):
    before = engine.generate(REQUEST)
    tensors = tiny_tensors(tiny_config(), seed=1)
    engine.update_weights(
        {"folder": new_model, "mapping": tensors, "pairs": tensors.items()}[source], version="1"
    )
    (after,) = engine.generate(REQUEST)
    assert all_bits(before) != [bits(after)] == all_bits(new.generate(REQUEST))
    assert after.weight_versions == [("1", 0, 40, new.info.fingerprint)]
    assert (engine.info.weight_version, engine.info.fingerprint) == ("1", new.info.fingerprint)


@pytest.mark.parametrize("mode", ["recompute", "keep", "wait", "abort"])
@pytest.mark.parametrize("paused", [False, True])
def test_a_request_that_straddles_an_update(engine, old, new, new_model, mode, paused):
    async def update():
        if paused:
            await engine.pause(mode)
        await load_weights(engine, new_model, "1", "recompute" if paused else mode)
        await engine.resume()

    request = replace(REQUEST, params=seeded(max_tokens=100, repetition_penalty=1.2))
    (sample,) = interrupt(engine, request, 9, update)
    (undisturbed,) = old.generate(request)
    kept = {"wait": 100}.get(mode, 9)
    assert bits(sample.head(kept)) == bits(undisturbed.head(kept))
    assert sample.finish_reason == ("abort" if mode == "abort" else "length")
    spans = [("default", 0, kept, old.info.fingerprint), ("1", 9, 100, new.info.fingerprint)]
    assert sample.weight_versions == spans[: 1 + (mode in ("recompute", "keep"))]
    assert sample.stale_kv_start == (9 if mode == "keep" else None)
    recomputed = Sample.join([sample.head(9), *new.generate(resumed(request, sample.head(9)))])
    assert (bits(sample) == bits(recomputed)) == (mode == "recompute")

    # No page from the old weights is served again, even from a request that went on using them.
    for ids in (request.prompt_ids, [*request.prompt_ids, *sample.token_ids]):
        assert all_bits(engine.generate(ids, seeded())) == all_bits(new.generate(ids, seeded()))


def test_a_stream_marks_stale_kv_from_the_first_kept_token_on(engine, new_model, tiny_model):
    async def run():
        hold, pieces = Hold.after_tokens(engine, 9), []
        stream = engine.stream(REQUEST)
        for model, length in ((new_model, 9), (tiny_model, 14)):  # Going back does not mend the KV.
            while sum(len(piece.token_ids) for piece in pieces) < length:
                pieces.append(await anext(stream))
            await hold.wait()
            hold = Hold.after_tokens(engine, 5 if length == 9 else 99)
            await load_weights(engine, model, running="keep")
        return pieces + [piece async for piece in stream]

    pieces = asyncio.run(run())
    marks = [piece.stale_kv_start for piece in pieces for _ in piece.token_ids]
    assert marks == [None] * 9 + [0] * 31
    assert Sample.join(pieces).stale_kv_start == 9
    assert engine.generate(REQUEST)[0].stale_kv_start is None


def test_keeping_kv_across_an_update_to_the_same_weights_is_exact(engine, old, tiny_model):
    (sample,) = interrupt(engine, REQUEST, 9, lambda: load_weights(engine, tiny_model, "1", "keep"))
    assert sample.stale_kv_start is None
    assert [bits(sample)] == all_bits(old.generate(REQUEST))


def test_under_load_every_span_scores_exactly_on_its_own_weights(tiny_model, dtype, new_model, old, new):
    requests = [Request(prompt(20 + 9 * i), seeded(n=5, seed=i, frequency_penalty=0.4)) for i in range(6)]

    async def run(engine):
        hold = Hold.after_tokens(engine, 3)
        task = asyncio.create_task(engine.agenerate(requests))
        for version in range(1, 12):
            await hold.wait()
            hold = Hold.after_tokens(engine, 37)
            await load_weights(engine, new_model if version % 2 else tiny_model, str(version))
        await hold.wait()
        await engine.resume()
        return await task

    with small_engine(
        tiny_model, dtype=dtype, max_num_seqs=4, kv_cache_tokens=256, max_num_batched_tokens=24
    ) as engine:
        samples = asyncio.run(run(engine))
    assert sum(len(sample.weight_versions) > 1 for sample in samples) > 5
    scorers = {old.info.fingerprint: old, new.info.fingerprint: new}
    for number, sample in enumerate(samples):
        spans = [
            scorers[fingerprint].score_batch(
                [(resumed(requests[number // 5], sample.head(start)), sample.token_ids[start:end])]
            )[0]
            for _, start, end, fingerprint in sample.weight_versions
        ]
        assert bits(Sample.join(spans)) == bits(sample)


def test_prompt_logprobs_never_mix_two_sets_of_weights(tiny_model, dtype, new_model, new):
    request = replace(REQUEST, params=seeded(prompt_logprobs=0, n=2))

    async def run(engine):
        hold = Hold(engine, lambda stats: stats.prefilled_tokens >= 32)
        task = asyncio.create_task(engine.complete(request))
        await hold.wait()
        await load_weights(engine, new_model, running="keep")
        return await task

    with small_engine(tiny_model, dtype=dtype, max_num_batched_tokens=16) as engine:
        assert all_bits(asyncio.run(run(engine))) == all_bits(new.generate(request))


@pytest.mark.parametrize("fault", ["shape", "missing", "nan", "cut", "absent", "name too long"])
def test_a_bad_update_leaves_the_old_weights_serving(engine, old, new_model, tmp_path, fault):
    weights = tiny_tensors(tiny_config(), seed=1)
    if fault == "shape":
        weights[LAYER] = weights[LAYER][:-1]
    elif fault == "missing":
        del weights[LAYER]
    elif fault == "nan":
        weights[LAYER][3, 3] = np.nan
    else:
        weights = str(tmp_path / ("x" * 999 if fault == "name too long" else "update"))
        if fault == "cut":
            file = Path(shutil.copytree(new_model, weights)) / "model.safetensors"
            file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ModelError):
        engine.update_weights(weights, version="1")
    assert engine.generate(REQUEST) == old.generate(REQUEST)


def test_a_new_label_starts_a_span_and_changes_no_bit(engine, old):
    (sample,) = interrupt(engine, REQUEST, 9, lambda: asyncio.to_thread(engine.relabel, "step-2"))
    assert [span[:3] for span in sample.weight_versions] == [("default", 0, 9), ("step-2", 9, 40)]
    assert [bits(sample)] == all_bits(old.generate(REQUEST))


@pytest.mark.parametrize("mode", ["abort", "wait", "recompute", "keep"])
def test_requests_are_held_during_a_pause(engine, old, mode):
    async def run():
        await engine.pause(mode)
        task = asyncio.create_task(engine.complete(REQUEST))
        await asyncio.sleep(0)
        stats = await settled(engine)
        assert (stats.paused, stats.waiting, stats.prefilled_tokens) == (True, 1, 0)
        await engine.resume()
        return await task

    assert asyncio.run(run()) == old.generate(REQUEST)


@pytest.mark.parametrize("convention", ["vllm", "sglang"])
@pytest.mark.parametrize("moment", ["queued", "running", "preempted"])
def test_an_aborted_group_resumes_as_if_never_stopped(tiny_model, dtype, old, moment, convention):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.3}
    page = old.model.page_size
    params = seeded(n=4, max_tokens=page + 38, min_tokens=page + 38, convention=convention, **penalties)
    request = Request(prompt(page - 2), params)

    async def run(engine):
        when = {"running": lambda s: s.generated_tokens >= 9}.get(moment, lambda s: s.preemptions)
        hold = await engine.pause("keep") if moment == "queued" else Hold(engine, when)
        task = asyncio.create_task(engine.complete(request))
        await (hold.wait() if hold else asyncio.sleep(0))
        generated = engine.stats().generated_tokens
        assert await engine.abort([request.request_id]) == 1
        await engine.resume()
        partial = await task
        assert sum(len(sample.token_ids) for sample in partial) == generated
        return partial

    with small_engine(tiny_model, dtype=dtype, kv_cache_tokens=6 * page, max_num_seqs=3) as engine:
        partial = asyncio.run(run(engine))
        assert [(sample.index, sample.finish_reason) for sample in partial] == [
            (i, "abort") for i in range(4)
        ]
        assert bool(partial[2].token_ids) == (moment != "queued")
        assert engine.stats().kv_tokens_used == 0
        whole = [Sample.join([sample, *engine.generate(resumed(request, sample))]) for sample in partial]
    assert all_bits(whole) == all_bits(old.generate(request))


def test_released_kv_is_made_again_on_demand_and_changes_no_bit(tiny_model, dtype, monkeypatch):
    request = Request(prompt(70), seeded(n=2, max_tokens=4))
    with small_engine(tiny_model, dtype=dtype) as engine:
        device, made = engine.model.device, []
        new_cache = device.new_cache
        monkeypatch.setattr(device, "new_cache", lambda *sizes: made.append(1) or new_cache(*sizes))
        before = engine.generate(request)
        engine.release_kv()
        assert not made
        after = engine.generate(request)
    assert len(made) == 1 and after[0].cached_tokens == 0
    assert all_bits(after) == all_bits(before)
