"""Every family keeps its bits, and its routing, however its tokens are batched, cached or interrupted."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.exact.test_updates import interrupt, resumed
from tests.support.engines import bits, load_weights, prompt, seeded, small_engine
from tests.support.families import FAMILIES, family_folder
from trueroll import Request, Sample
from trueroll.core import RequestError
from trueroll.models import ModelConfig

pytestmark = pytest.mark.slow

SHARED = prompt(150)
REQUESTS = [
    Request(SHARED, seeded(n=3, max_tokens=50)),
    Request(SHARED, seeded(temperature=0, max_tokens=5)),
    Request(SHARED[:128], seeded(n=2, max_tokens=5, prompt_logprobs=1)),
    *(Request(SHARED[:70] + prompt(70, seed), seeded(max_tokens=3)) for seed in (1, 2)),
    Request(prompt(1), seeded(n=2, max_tokens=5)),
    Request(prompt(61, 3), seeded(n=6, max_tokens=6)),  # All need a new page at once.
    *(Request(prompt(length, 4), seeded(n=2, max_tokens=0)) for length in (1, 9)),
    # These two start together in a small pool, and outgrow it.
    *(Request(prompt(120, seed), seeded(max_tokens=20), priority=-1) for seed in (5, 6)),
]
EACH_ALONE = [
    replace(request, params=replace(request.params, n=1), sample_index=index)
    for request in REQUESTS
    for index in range(request.params.n)
]
# One of each way to keep the past: windows beside full layers, windows alone, and states.
CACHES = ["gemma3", "mixtral", "qwen3_next"]


def family_engine(family, seed=0, **flags):
    folder = family_folder(family, seed)
    flags.setdefault("dtype", "int16")
    flags.setdefault("enable_return_routed_experts", bool(ModelConfig.load(folder).expert_layers))
    return small_engine(folder, **flags)


def results(samples):
    return [(bits(sample), sample.routing) for sample in samples]


def cold(family, requests, seed=0, dtype="int16"):
    """Each by itself, in one chunk."""
    with family_engine(family, seed, dtype=dtype, enable_prefix_caching=False) as engine:
        return [sample for request in requests for sample in engine.generate(request)]


@cache
def alone(family, dtype="int16"):
    return cold(family, EACH_ALONE, dtype=dtype)


@pytest.mark.parametrize(
    ("family", "dtype"), [*((one, "int16") for one in FAMILIES), *((one, "float32") for one in CACHES)]
)
def test_batches_chunks_groups_the_cache_and_preemption_change_nothing(family, dtype):
    expected = results(alone(family, dtype))
    with family_engine(family, dtype=dtype, threads=2) as engine:
        assert results(engine.generate(REQUESTS)) == expected
        warm = engine.generate(REQUESTS)
        assert warm[0].cached_tokens == 128
        assert results(warm) == expected
    with family_engine(family, dtype=dtype, kv_cache_tokens=256, max_num_batched_tokens=23) as engine:
        assert results(engine.generate(REQUESTS)) == expected
        assert engine.stats().preemptions > 0
        forced = zip(EACH_ALONE, [sample.token_ids for sample in alone(family, dtype)], strict=True)
        scored = engine.score_batch(forced)
        assert [(one.logprobs, one.routing) for one in scored] == [
            (one.logprobs, one.routing) for one in alone(family, dtype)
        ]
        assert engine.stats().kv_tokens_used == 0


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("length", [84, 187, 188])  # The first ends inside, at and just past an edge.
def test_a_next_turn_goes_on_from_where_the_last_ended(family, length):
    with family_engine(family) as engine:
        (first,) = engine.generate(prompt(length), seeded(max_tokens=6))
        so_far = [*prompt(length), *first.token_ids]
        turns = [Request(so_far + prompt(added, 1), seeded(n=2, max_tokens=4)) for added in (0, 3, 80)]
        warm = engine.generate(turns)
    assert min(sample.cached_tokens for sample in warm) >= min(length + 5, 192)
    assert results(warm) == results(cold(family, turns))


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("mode", ["recompute", "keep", "wait", "abort"])
def test_a_group_that_straddles_an_update(family, mode):
    request = Request(SHARED, seeded(n=2, max_tokens=50))
    with family_engine(family) as engine:
        samples = interrupt(
            engine, request, 18, lambda: load_weights(engine, family_folder(family, 1), "1", mode)
        )
        # Nothing that the old weights computed is found again, even if a sample went on from it.
        later = [request, Request([*SHARED, *samples[0].token_ids], seeded(max_tokens=2))]
        assert results(engine.generate(later)) == results(cold(family, later, seed=1))
    kept = 50 if mode == "wait" else 9
    assert results(one.head(kept) for one in samples) == results(one.head(kept) for one in alone(family)[:2])
    for sample in samples:
        assert len(sample.token_ids) == (9 if mode == "abort" else 50)
        assert sample.stale_kv_start == (9 if mode == "keep" else None)
        (rest,) = cold(family, [resumed(request, sample.head(9))], seed=1)
        recomputed = Sample.join([sample.head(9), rest])
        assert (results([sample]) == results([recomputed])) == (mode == "recompute")


@pytest.mark.parametrize("family", CACHES)
def test_pauses_aborts_and_a_released_cache_change_nothing(family):
    async def pause():
        await engine.pause("recompute")
        await engine.resume()

    request, expected = REQUESTS[0], results(alone(family)[:3])
    with family_engine(family) as engine:
        assert results(interrupt(engine, request, 9, pause)) == expected
        parts = interrupt(engine, request, 9, engine.abort)
        assert [len(part.token_ids) for part in parts] == [3] * 3
        assert (
            results(Sample.join([one, *engine.generate(resumed(request, one))]) for one in parts) == expected
        )
        engine.release_kv()
        again = engine.generate(request)
        assert (again[0].cached_tokens, results(again)) == (0, expected)


def test_logits_carry_a_state_from_chunk_to_chunk():
    with family_engine("qwen3_5") as engine:
        (greedy,) = engine.generate(REQUESTS[1])
        logits = np.concatenate(list(engine.logits(SHARED, greedy.token_ids)))
    assert logits.argmax(1).tolist() == greedy.token_ids


@pytest.mark.parametrize("family", ["gemma3", "mixtral"])
def test_speculation_changes_nothing_in_windows_or_routing(family):
    request = Request(prompt(60), seeded(logit_bias={5: 60, 6: 60}, temperature=9, max_tokens=150, n=2))
    with family_engine(family, speculative_tokens=5) as engine:
        assert results(engine.generate(request)) == results(cold(family, [request]))
        assert 20 < engine.stats().accepted_tokens < engine.stats().drafted_tokens - 20


def test_a_model_with_states_refuses_speculation():
    with pytest.raises(RequestError, match=r"speculative_tokens is 3.*linear attention"):
        family_engine("qwen3_5", speculative_tokens=3)


@pytest.mark.parametrize(("family", "held"), [("mixtral", 192), ("gemma3", (960 + 128) / 2)])
def test_a_long_sequence_holds_only_its_windows(family, held):
    request, used = Request(prompt(900), seeded(max_tokens=50)), []
    with family_engine(family, kv_cache_tokens=640, max_num_batched_tokens=100) as engine:
        engine.loop._may_run_ahead = lambda: False  # A GPU would hold the next chunk's pages already.
        engine.loop.after_step = lambda: used.append(engine.stats().kv_tokens_used)
        assert results(engine.generate(request)) == results(cold(family, [request]))
    assert 0 < max(used) <= held
