"""A GPU launches each step before reading the last one's tokens. Here the CPU does, and no bit changes."""

import asyncio
import random
from dataclasses import replace

import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import all_bits, bits, load_weights, prompt, seeded, small_engine
from tests.support.families import family_folder
from tests.support.invariants import check_invariants
from tests.support.towers import tower_folder
from trueroll import Request
from trueroll.core import RequestError
from trueroll.devices.cpu import CpuDevice
from trueroll.sampling.constraints import ConstraintState

CACHES = ["gemma3", "mixtral", "qwen3_next"]  # Windows beside full layers, windows alone, and states.
SETTINGS = [{}, {"repetition_penalty": 1.4, "frequency_penalty": 0.5}, {"logprobs": 2, "prompt_logprobs": 0}]


@pytest.fixture
def ahead(monkeypatch):
    """Makes engines that run ahead, and notes for each step whether the next had begun."""
    monkeypatch.setattr(CpuDevice, "runs_ahead", True)
    steps = []

    def make(folder, **flags):
        engine = small_engine(folder, dtype="int16", **flags)
        engine.loop.after_step = lambda: steps.append(engine.loop.runner.is_ahead)
        return engine

    make.steps = steps
    return make


def alone(folder, requests, **flags):
    with small_engine(folder, dtype="int16", device="cpu", enable_prefix_caching=False, **flags) as engine:
        engine.loop.runner._runs_ahead = False
        return [sample for request in requests for sample in engine.generate(request)]


def random_requests(seed, count):
    """They end near a page's edge, some at their limit and some at a stop id that nobody could foresee."""
    rng = random.Random(seed)
    return [
        Request(
            prompt(rng.choice([3, 57, 60, 63, 64, 122]), rng.randrange(2)),
            seeded(
                seed=number,
                n=rng.choice([1, 3]),
                max_tokens=rng.choice([0, 1, 2, 8, 14, 14]),
                stop_token_ids=rng.sample(range(203), rng.choice([0, 60, 60])),
                **rng.choice(SETTINGS),
            ),
        )
        for number in range(count)
    ]


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize(
    "flags", [{}, {"kv_cache_tokens": 320, "max_num_batched_tokens": 23}], ids=["roomy", "tight"]
)
def test_stops_preemption_and_next_turns_change_no_bit(ahead, family, flags):
    folder, requests = family_folder(family), random_requests(len(flags), 16)
    with ahead(folder, **flags) as engine:
        samples = engine.generate(requests)
        turns = [
            Request([*sample.prompt_token_ids, *sample.token_ids, 7, 8], seeded(max_tokens=2))
            for sample in samples
        ]
        later = engine.generate(turns)
        engine.loop.call(check_invariants, engine.loop.scheduler)
        assert engine.stats().kv_tokens_used == 0
    assert {"stop", "length"} == {sample.finish_reason for sample in samples}
    assert all_bits(samples + later) == all_bits(alone(folder, requests + turns))
    assert sum(ahead.steps) > len(ahead.steps) / 2


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("length", [59, 60, 61, 84])  # The last token lies before, at and past an edge.
@pytest.mark.parametrize("stops", [False, True])
def test_a_next_turn_finds_all_that_the_last_has_computed(ahead, family, length, stops):
    folder, request = family_folder(family), Request(prompt(length), seeded(max_tokens=5))
    if stops:
        last = alone(folder, [request])[0].token_ids[-1]
        request = replace(request, params=seeded(max_tokens=9, stop_token_ids=[last]))
    with ahead(folder) as engine:
        (first,) = engine.generate(request)
        turn = Request([*prompt(length), *first.token_ids, 7], seeded(max_tokens=2))
        (second,) = engine.generate(turn)
    assert second.cached_tokens >= min(length + len(first.token_ids) - 1, 64 if length < 64 else 99)
    assert bits(second) == bits(alone(folder, [turn])[0])


def test_adapters_take_their_tokens_from_one_step(ahead, tiny_model, tmp_path):
    flags = {"lora_modules": {"a": write_adapter(tmp_path, tiny_model, 1)}}
    requests = [
        replace(own, lora_name="a" if at % 2 else None) for at, own in enumerate(random_requests(3, 8))
    ]
    with ahead(tiny_model, **flags) as engine:
        engine.model.device.sampler.max_draws = 3
        assert all_bits(engine.generate(requests)) == all_bits(alone(tiny_model, requests, **flags))


def test_a_failed_draw_hurts_no_other_request(ahead):
    folder, sound = family_folder("qwen3_next"), Request(prompt(62), seeded(max_tokens=6))
    doomed = Request(prompt(62), seeded(n=2, allowed_token_ids=[5], banned_token_ids=[5]))

    async def both():
        return await asyncio.gather(engine.complete(doomed), engine.complete(sound), return_exceptions=True)

    with ahead(folder) as engine:
        for _ in ("cold", "cached"):
            failure, samples = asyncio.run(both())
            assert isinstance(failure, RequestError)
            assert all_bits(samples) == all_bits(alone(folder, [sound]))


def test_a_grammar_that_fails_is_not_taken_for_an_image_that_failed(ahead, monkeypatch):
    """That would empty the prefix cache, and make every request compute its KV again."""

    def refuse_late(state, position):
        if position > 7:
            raise RequestError("The grammar cannot be followed further.")

    monkeypatch.setattr(ConstraintState, "advance_to", refuse_late)
    sound = Request(prompt(70), seeded(max_tokens=2))
    with ahead(tower_folder("idefics3")) as engine:
        engine.generate(sound)
        with pytest.raises(RequestError, match="grammar"):
            engine.generate(Request(prompt(5), seeded(min_tokens=9)))
        assert engine.generate(sound)[0].cached_tokens >= 64


def interrupted(engine, request, command):
    """Sends the command while the fifth token's pass is on the device."""

    async def run():
        loop, reached, event_loop = engine.loop, asyncio.Event(), asyncio.get_running_loop()

        def hold():
            if loop.stats().generated_tokens == 4:
                loop.after_step = None
                assert loop.runner.is_ahead
                event_loop.call_soon_threadsafe(reached.set)
                loop.wait_for_command()

        loop.after_step = hold
        running = asyncio.create_task(engine.complete(request))
        await reached.wait()
        await command()
        return (await running)[0]

    return asyncio.run(run())


@pytest.mark.parametrize("family", CACHES)
def test_an_abort_does_not_wait_for_the_step_that_has_begun(ahead, family):
    folder, request = family_folder(family), Request(prompt(60), seeded(max_tokens=9))
    (whole,) = alone(folder, [request])
    with ahead(folder) as engine:
        assert bits(interrupted(engine, request, engine.abort)) == bits(whole.head(4))
        turn = Request([*prompt(60), *whole.token_ids], seeded(max_tokens=2))
        assert all_bits(engine.generate(turn)) == all_bits(alone(folder, [turn]))


@pytest.mark.parametrize("family", CACHES)
def test_an_update_waits_for_that_step_and_its_token_keeps_the_old_label(ahead, family):
    folder, request = family_folder(family), Request(prompt(60), seeded(max_tokens=9))
    with ahead(folder) as engine:
        sample = interrupted(engine, request, lambda: load_weights(engine, family_folder(family, 1), "1"))
    assert [span[:3] for span in sample.weight_versions] == [("default", 0, 5), ("1", 5, 9)]
    assert bits(sample.head(5)) == bits(alone(folder, [request])[0].head(5))
    rest = Request([*prompt(60), *sample.token_ids[:5]], seeded(max_tokens=4), output_start=60)
    assert sample.logprobs[5:] == alone(family_folder(family, 1), [rest])[0].logprobs
