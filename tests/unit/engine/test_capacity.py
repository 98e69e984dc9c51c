"""How memory is divided between pages, window pages and states."""

import random
from types import SimpleNamespace

import pytest

from trueroll.core import ModelError, RequestError
from trueroll.engine.limits import Capacity
from trueroll.host.resources import Room

PAGE = 64


def plan(free, full=0, windowed=0, state=0, window=512, longest=32768, tokens=None, seqs=16, on_use=False):
    model = SimpleNamespace(
        config=SimpleNamespace(
            max_position_embeddings=longest, attention_layers={0: SimpleNamespace(window=window)}
        ),
        device=SimpleNamespace(kv_room=lambda *_: Room(free, "a cap"), commits_kv_on_use=on_use),
        page_size=PAGE,
        kv_bytes_per_token=full,
        window_bytes_per_token=windowed,
        state_bytes=state,
    )
    return Capacity.plan(model, None, tokens, seqs, 256)


def test_any_plan_fits_its_memory_and_holds_its_longest_sequence():
    rng, planned = random.Random(0), 0
    for _ in range(3000):
        free, full = 10 ** rng.randint(4, 10), rng.choice([0, 100, 1000])
        windowed, state = rng.choice([0, 100, 5000]), rng.choice([0, 10**4, 10**6])
        sizes = {"window": rng.choice([1, 100, 4096]), "longest": rng.choice([50, 1000, 2**17])}
        sizes |= {"tokens": rng.choice([None, 1, 300, 10**5]), "seqs": rng.choice([1, 256])}
        try:
            capacity = plan(free, full, windowed, state, **sizes, on_use=rng.random() < 0.5)
        except (ModelError, RequestError):
            continue
        planned += 1
        pages, windows, slots = capacity.pools
        needed = -(-capacity.max_model_len // PAGE)
        assert pages.count > needed > 0
        taken = (pages.count - 2) * PAGE * full  # Less the spare page, and the one that rounding adds.
        if windowed:
            assert windows.count > min(windows.span, needed)
            taken += (windows.count - 2) * PAGE * windowed
        if state:
            assert slots.count >= 2
            taken += slots.count * state
        assert taken <= free
    assert planned > 1500


def test_what_windows_free_lets_sequences_grow_longer():
    assert plan(10**9, full=600, tokens=4096).max_model_len == 4096
    assert plan(10**9, full=100, windowed=500, tokens=4096).max_model_len == 4096 + 5 * 2048
    assert plan(10**9, windowed=600, tokens=4096).max_model_len == 32768
    assert plan(10**9, windowed=600, tokens=400).max_model_len == 400  # Less than one window.


def test_states_take_at_most_half_of_scarce_memory():
    scarce = plan(10**7, full=1000, state=10**6)
    assert (scarce.pools.slots.count, scarce.max_model_len) == (5, 5000)
    with pytest.raises(RequestError, match=r"kv_cache_tokens is 8001.*8000"):
        plan(10**7, full=1000, state=10**6, tokens=8001)
    with pytest.raises(ModelError, match="no room"):
        plan(10**6, full=1000, state=10**6)
