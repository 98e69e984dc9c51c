"""A command may come between any two steps: mid-prefill, before a group forks, or between its forks."""

import asyncio
from dataclasses import replace
from itertools import count

import pytest

from tests.exact.test_family_invariance import CACHES, family_engine, results
from tests.exact.test_updates import resumed
from tests.support.engines import Hold, prompt, seeded
from tests.support.families import family_folder
from tests.support.invariants import check_invariants
from trueroll import Request

pytestmark = pytest.mark.slow

# With two sequences at a time and chunks of 40, each of these waits, and the groups fork over several steps.
LIMITS = {"max_num_seqs": 2, "max_num_batched_tokens": 40}
REQUESTS = [
    Request(prompt(70), seeded(n=3, max_tokens=3, prompt_logprobs=0)),
    Request(prompt(77), seeded(max_tokens=2, prompt_logprobs=0)),
    Request(prompt(64), seeded(n=2, max_tokens=2)),
    Request(prompt(1), seeded(n=2, max_tokens=0)),
]
SAMPLED_FROM = [request for request in REQUESTS for _ in range(request.params.n)]


@pytest.fixture(scope="module", params=["olmo2", *CACHES])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def old_and_new(family):
    with (
        family_engine(family, 0, enable_prefix_caching=False) as old,
        family_engine(family, 1, enable_prefix_caching=False) as new,
    ):
        yield old, new


def interrupted_after_each_step(family, action):
    """The samples of one run for each step, with `action(engine)` right after that step."""

    async def run(engine, step):
        steps = count(1)
        hold = Hold(engine, lambda stats: next(steps) == step)
        task = asyncio.create_task(engine.agenerate(REQUESTS))
        await hold.wait()
        await asyncio.to_thread(action, engine)
        return await task

    with family_engine(family, **LIMITS) as engine:
        steps = []
        engine.loop.after_step = lambda: steps.append(check_invariants(engine.loop.scheduler))
        engine.generate(REQUESTS)
        engine.release_kv()  # It waits for the last step's hook.
        assert len(steps) > 10
        runs = []
        for step in range(1, len(steps) + 1):
            engine.update_weights(family_folder(family))
            runs.append(asyncio.run(run(engine, step)))
        return runs


def assert_made_by_the_weights_it_names(sample, request, references):
    """Up to where it says that its KV is stale."""
    by_fingerprint = {engine.info.fingerprint: engine for engine in references}
    request = replace(request, params=replace(request.params, prompt_logprobs=None))
    assert len(sample.token_ids) == request.params.max_tokens
    for _, start, end, fingerprint in sample.weight_versions:
        if start != sample.stale_kv_start:
            (fresh,) = by_fingerprint[fingerprint].generate(resumed(request, sample.head(start)))
            assert sample.token_ids[start:end] == fresh.token_ids[: end - start]
            assert sample.logprobs[start:end] == fresh.logprobs[: end - start]


@pytest.mark.parametrize("mode", ["recompute", "keep", "wait"])
def test_an_update_to_the_same_weights_changes_nothing(family, old_and_new, mode):
    expected = results(old_and_new[0].generate(REQUESTS))
    for samples in interrupted_after_each_step(
        family, lambda engine: engine.update_weights(family_folder(family), running=mode)
    ):
        assert results(samples) == expected
        assert all(sample.stale_kv_start is None for sample in samples)


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleep_changes_nothing(family, old_and_new, level):
    def sleep(engine):
        engine.sleep(level, running="keep")
        if level == 2:
            engine.update_weights(family_folder(family), running="keep")
        engine.wake_up()

    expected = results(old_and_new[0].generate(REQUESTS))
    for samples in interrupted_after_each_step(family, sleep):
        assert results(samples) == expected


@pytest.mark.parametrize("mode", ["recompute", "keep"])
def test_after_new_weights_every_token_names_its_own(family, old_and_new, mode):
    undisturbed = [engine.generate(REQUESTS) for engine in old_and_new]
    runs = interrupted_after_each_step(
        family, lambda engine: engine.update_weights(family_folder(family, 1), running=mode)
    )
    for samples in runs:
        for sample, request, old, new in zip(samples, SAMPLED_FROM, *undisturbed, strict=True):
            assert_made_by_the_weights_it_names(sample, request, old_and_new)
            assert sample.prompt_logprobs in (old.prompt_logprobs, new.prompt_logprobs)
    assert any(sample.stale_kv_start for samples in runs for sample in samples) == (mode == "keep")
