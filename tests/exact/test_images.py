"""Prompts with images keep their bits however they are batched, cached or interrupted."""

import asyncio
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.exact.test_updates import interrupt, resumed
from tests.support.adapters import write_adapter
from tests.support.engines import all_bits, bits, load_weights, prompt, seeded, small_engine
from tests.support.images import png
from tests.support.towers import (
    DISTINCT_TOWERS,
    PLACEHOLDER,
    VIDEO,
    decoder_tensors,
    image_prompt,
    tower_folder,
    tower_processor,
    tower_tensors,
    write_text_model,
)
from trueroll import Image, Prompt, Request, Sample
from trueroll.core import ModelError, OverloadedError, RequestError
from trueroll.devices.cpu import CpuDevice
from trueroll.engine import images
from trueroll.vision import ImageLimits

CAT, DOG, BIRD = png(0, 96, 48), png(1, 96, 48), png(2, 24, 40)  # The first two expand to the same ids.


def text(length, seed=0):
    return [token % 190 for token in prompt(length, seed)]


def asking(name, *parts, **settings):
    token_ids, spans = image_prompt(name, *parts)
    return Request(token_ids, seeded(**{"max_tokens": 6} | settings), images=spans)


def engine_of(name, seed=0, tower_seed=0, **flags):
    return small_engine(tower_folder(name, seed, tower_seed), **{"dtype": "int16"} | flags)


def cold(name, requests, **flags):
    """Each by itself, in one chunk."""
    with engine_of(name, enable_prefix_caching=False, **flags) as engine:
        return [sample for request in requests for sample in engine.generate(request)]


@cache
def mixed_requests(name):
    return [
        asking(name, text(70), CAT, text(5), n=3, max_tokens=30),
        asking(name, text(70), DOG, text(5), prompt_logprobs=1),
        asking(name, text(70), CAT, text(2), BIRD, n=2),
        asking(name, CAT, DOG),
        Request(image_prompt(name, text(70), CAT, text(5)).token_ids, seeded(max_tokens=4)),  # As text.
        *(replace(asking(name, text(s), BIRD, text(90), max_tokens=70), priority=-1) for s in (1, 2)),
    ]


def each_alone(requests):
    return [
        replace(request, params=replace(request.params, n=1), sample_index=index)
        for request in requests
        for index in range(request.params.n)
    ]


@pytest.fixture
def tower_passes(monkeypatch):
    """The grid of each view that the tower has run on."""
    grids, encode = [], images._encode

    def counted(model, placed):
        grids.append(placed.pixels.grid)
        return encode(model, placed)

    monkeypatch.setattr(images, "_encode", counted)
    return grids


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "int16") for name in DISTINCT_TOWERS), ("idefics3", "bfloat16"), ("qwen3_vl_moe", "float32")],
)
def test_batches_chunks_groups_the_cache_and_preemption_change_nothing(name, dtype):
    requests = mixed_requests(name)
    alone = cold(name, each_alone(requests), dtype=dtype)
    assert len({str(sample.logprobs) for sample in alone}) == len(alone)
    with engine_of(name, dtype=dtype, threads=2) as engine:
        assert all_bits(engine.generate(requests)) == all_bits(alone)
        warm = engine.generate(requests)
        assert warm[0].cached_tokens >= 128
        assert all_bits(warm) == all_bits(alone)
    # Every image but the smallest is longer than a chunk.
    with engine_of(name, dtype=dtype, kv_cache_tokens=384, max_num_batched_tokens=23) as engine:
        assert all_bits(engine.generate(requests)) == all_bits(alone)
        scored = engine.score_batch(
            zip(each_alone(requests), [sample.token_ids for sample in alone], strict=True)
        )
        assert [sample.logprobs for sample in scored] == [sample.logprobs for sample in alone]
        assert engine.stats().kv_tokens_used == 0


async def started_together(engine, requests):
    """Otherwise each starts when its image has been resized, and may end before the next has started."""
    await engine.pause("keep")
    running = asyncio.create_task(engine.agenerate(requests))
    while len(engine.loop._deferred) < len(requests):
        await asyncio.sleep(0.01)
    await engine.resume()
    return await running


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
def test_a_preempted_sample_computes_its_images_again(name):
    requests = [asking(name, text(seed), png(seed, 64, 56), max_tokens=80) for seed in (1, 2, 3)]
    with engine_of(name, kv_cache_tokens=256, max_num_batched_tokens=40) as engine:
        assert all_bits(asyncio.run(started_together(engine, requests))) == all_bits(cold(name, requests))
        assert engine.stats().preemptions > 0


def test_speculation_changes_nothing():
    request = asking("qwen3_vl", text(5), CAT, n=2, temperature=0, max_tokens=60, allowed_token_ids=[5, 6, 7])
    with engine_of("qwen3_vl", speculative_tokens=4) as engine:
        assert all_bits(engine.generate(request)) == all_bits(cold("qwen3_vl", [request]))
        assert engine.stats().accepted_tokens > 0


@pytest.mark.parametrize("name", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("before", [3, 64, 70])  # In a lone partial page, at an edge, and in a later page.
def test_a_next_turn_finds_only_the_kv_and_the_state_of_its_own_image(name, before):
    ours, other = png(0, 40, 40), png(1, 40, 40)
    with engine_of(name) as engine:
        (first,) = engine.generate(asking(name, text(before), ours, allowed_token_ids=range(190)))
        turns = [asking(name, text(before), image, first.token_ids, BIRD) for image in (other, ours)]
        warm = [sample for turn in turns for sample in engine.generate(turn)]
    assert warm[0].cached_tokens == before // 64 * 64
    assert warm[1].cached_tokens == before + 25 + 5
    assert all_bits(warm) == all_bits(cold(name, turns))


def test_an_image_goes_through_the_tower_once_for_a_group_and_for_later_prompts(tower_passes):
    with engine_of("qwen3_vl", max_num_batched_tokens=23) as engine:
        engine.generate([asking("qwen3_vl", text(length), CAT, n=4) for length in (3, 4)])
        engine.generate(asking("qwen3_vl", text(9), CAT))
        assert len(tower_passes) == 1
        engine.generate(replace(asking("qwen3_vl", text(9), CAT), cache_salt="another client"))
        assert len(tower_passes) == 2


def test_neither_a_chunk_nor_a_cached_prefix_needs_room_for_features(tower_passes, monkeypatch):
    monkeypatch.setattr(images, "FEATURE_CACHE_BYTES", 0)
    with engine_of("qwen3_vl", max_num_batched_tokens=23) as engine:
        for seed in (0, 1):
            engine.generate(asking("qwen3_vl", CAT, text(70), text(5, seed)))
        assert len(tower_passes) == 1
        engine.generate(asking("qwen3_vl", text(1), CAT))
        assert len(tower_passes) == 2


def test_a_placeholder_is_never_sampled_after_an_image_and_the_sample_says_so():
    bias = {"logit_bias": {PLACEHOLDER: 100, VIDEO: 100}, "top_k": 0, "top_p": 1}
    request = asking("qwen3_5", text(3), BIRD, **bias)
    seen = Prompt(request.prompt_ids, request.images)
    with engine_of("qwen3_5") as engine:
        with_image, plain = engine.generate([seen, text(3)], request.params)
        assert engine.info.placeholder_ids == with_image.banned_placeholder_ids == (PLACEHOLDER, VIDEO)
        assert engine.score(seen, with_image.token_ids, request.params).logprobs == with_image.logprobs
        assert engine.score(seen, [VIDEO]).logprobs == [-np.inf]
        (unbanned,) = engine.score(seen, [VIDEO], ban_placeholders=False).logprobs
        logits = np.vstack(list(engine.logits(seen, [VIDEO])))
        assert unbanned == engine.kernels.log_softmax(logits)[0, VIDEO]
    assert not {PLACEHOLDER, VIDEO} & set(with_image.token_ids)
    assert set(plain.token_ids) <= {PLACEHOLDER, VIDEO}
    assert (plain.prompt_images, plain.banned_placeholder_ids) == ((), ())
    digest = tower_processor("qwen3_5").pixels(BIRD).digest
    assert with_image.prompt_images == (request.images[0]._replace(pixels_digest=digest),)


def test_text_has_the_bits_and_the_fingerprint_of_the_text_model(tmp_path):
    request = Request(text(70), seeded(max_tokens=6))
    with small_engine(write_text_model(tmp_path, "qwen3_5"), dtype="int16") as engine:
        with pytest.raises(RequestError, match="takes no images"):
            engine.generate(asking("qwen3_5", CAT))
        assert engine.info.placeholder_ids == ()
        assert (
            engine.generate(request) == cold("qwen3_5", [request]) == cold("qwen3_5", [request], tower_seed=1)
        )


def test_an_update_without_a_tower_keeps_the_tower_and_one_with_a_tower_replaces_it():
    name = "qwen3_vl"
    requests = [asking(name, text(3), CAT, text(70)), Request(text(3), seeded(max_tokens=3))]
    with engine_of(name) as engine:
        results = [engine.generate(requests)]
        engine.update_weights(decoder_tensors(name, 1), version="1")
        results.append(engine.generate(requests))
        with pytest.raises(ModelError, match=r"lacks model\.visual"):
            engine.update_weights(decoder_tensors(name) | dict(list(tower_tensors(name).items())[1:]))
        engine.update_weights(decoder_tensors(name, 1) | tower_tensors(name, 1), version="1")
        results.append(engine.generate(requests))
        engine.sleep(2)
        engine.update_weights(decoder_tensors(name, 1))
        engine.wake_up()
        assert all_bits(engine.generate(requests)) == all_bits(results[2])
        served = [engine.fingerprint(images=True), engine.fingerprint()]
        assert served == [engine.info.image_fingerprint, engine.info.fingerprint]
    for samples, (seed, tower_seed) in zip(results, [(0, 0), (1, 0), (1, 1)], strict=True):
        assert all_bits(samples) == all_bits(cold(name, requests, seed=seed, tower_seed=tower_seed))
    with_image, plain = (
        [sample.weight_versions[0] for sample in samples] for samples in zip(*results, strict=True)
    )
    assert [span.version for span in with_image] == ["default", "1", "1+1"]
    assert len({span.fingerprint for span in with_image}) == 3
    assert plain[0].fingerprint != plain[1].fingerprint == plain[2].fingerprint
    assert [with_image[2].fingerprint, plain[2].fingerprint] == served


@pytest.mark.parametrize("mode", ["recompute", "keep"])
def test_a_sample_that_straddles_an_update_of_the_tower_alone(mode):
    name, updated = "qwen3_vl", tower_folder("qwen3_vl", 0, 1)
    request = asking(name, text(3), CAT, max_tokens=20)
    with engine_of(name) as engine:
        (sample,) = interrupt(engine, request, 9, lambda: load_weights(engine, updated, "1", mode))
    rest = replace(resumed(request, sample.head(9)), images=request.images)
    recomputed = Sample.join([sample.head(9), *cold(name, [rest], tower_seed=1)])
    assert (bits(sample) == bits(recomputed)) == (mode == "recompute")
    assert sample.stale_kv_start == (9 if mode == "keep" else None)


def test_an_adapter_of_the_tower_has_features_of_its_own_and_outlasts_an_update_without_one(tmp_path):
    name, module = "qwen3_vl", "base_model.model.model.visual.blocks.0.attn.proj"
    random = np.random.default_rng(0)
    factors = {
        f"{module}.lora_{f}.weight": random.random(s, np.float32) for f, s in (("A", (4, 48)), ("B", (48, 4)))
    }
    adapter = write_adapter(tmp_path, tower_folder(name), targets=(), extra=factors)
    request = asking(name, text(3), CAT)
    with small_engine(adapter, dtype="int16") as engine:
        merged = engine.generate(request)
    with engine_of(name, lora_modules={"eyes": adapter}) as engine:
        for update in (decoder_tensors(name) | tower_tensors(name), decoder_tensors(name)):
            base, adapted = engine.generate([request, replace(request, lora_name="eyes")])
            assert bits(base) != bits(adapted) == bits(merged[0])
            assert engine.fingerprint("eyes") == engine.fingerprint()
            assert engine.fingerprint("eyes", images=True) != engine.fingerprint(images=True)
            engine.update_weights(update)
        assert all_bits(engine.generate(request, lora_name="eyes")) == all_bits(merged)


def test_a_bad_image_or_span_fails_only_its_own_request(monkeypatch):
    name = "qwen3_vl"
    good, encode = asking(name, text(70), CAT, text(5), n=2), images._encode
    (span,) = good.images
    bad = {
        "cannot be decoded": replace(good, images=(span._replace(image=Image(CAT.data[:200])),)),
        "placeholder": replace(good, images=(span._replace(image=BIRD),)),
        "has the span": replace(good, images=(span._replace(start=span.start - 1),)),
        "Memory ran out": asking(name, text(70), DOG, text(70), n=2),
    }

    def short_of_memory(model, placed):
        if placed.pixels.digest == tower_processor(name).pixels(DOG).digest:
            raise MemoryError
        return encode(model, placed)

    async def together():
        return await asyncio.gather(*map(engine.complete, [*bad.values(), good]), return_exceptions=True)

    with engine_of(name) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(images, "_encode", short_of_memory)
            *errors, samples = asyncio.run(together())
        later = engine.generate(bad["Memory ran out"])
    for message, error in zip(bad, errors, strict=True):
        assert isinstance(error, RequestError | OverloadedError)
        assert message in str(error)
    assert all_bits([*samples, *later]) == all_bits(cold(name, [good, bad["Memory ran out"]]))


def test_a_device_without_kernels_for_a_tower_runs_text_and_refuses_images(monkeypatch):
    request = Request(text(5), seeded(max_tokens=3))
    expected = cold("qwen3_5", [request])
    monkeypatch.setattr(CpuDevice, "runs_towers", False)
    with engine_of("qwen3_5", device="cpu") as engine:
        assert engine.generate(request) == expected
        assert (engine.info.placeholder_ids, engine.info.image_fingerprint) == ((), None)
        with pytest.raises(RequestError, match="holds no vision tower"):
            engine.generate(asking("qwen3_5", CAT))


def test_the_engines_limits_hold_for_a_prompt_of_ids_too():
    name = "qwen3_vl"
    with engine_of(name, image_limits=ImageLimits(max_images=1, max_image_pixels=24 * 40)) as engine:
        with pytest.raises(RequestError, match="2 images"):
            engine.generate(asking(name, BIRD, BIRD))
        with pytest.raises(RequestError, match="96 x 48 pixels"):
            engine.score(image_prompt(name, CAT), [1])
        assert len(engine.generate(asking(name, BIRD))) == 1
