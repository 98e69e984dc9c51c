"""What must hold of a scheduler between any two steps."""

from collections import Counter
from operator import attrgetter


def check_invariants(scheduler):
    pool, windows, slots = scheduler.pools
    sequences = scheduler.running + scheduler.waiting
    assert len(scheduler.running) <= scheduler._max_running
    for queue in (scheduler.running, scheduler.waiting):
        assert queue == sorted(queue, key=attrgetter("order"))
    assert all(seq.num_computed == len(seq.tokens) for seq in scheduler.waiting if seq.pages)
    assert all(seq.num_computed <= seq.logits_from for seq in sequences)

    _check_pool(pool, [page for seq in sequences for page in seq.pages])
    assert all(seq.num_computed <= len(seq.pages) * pool.page_size for seq in sequences)
    if windows:
        _check_pool(
            windows, [page for seq in sequences for page in seq.window_pages[seq.first_window_page :]]
        )
        for seq in sequences:
            assert seq.first_window_page == windows.first_seen(seq.num_computed // pool.page_size)
    if slots:
        _check_pool(slots, [seq.slot for seq in sequences if seq.slot is not None])
        assert all(bool(seq.pages) == (seq.slot is not None) for seq in sequences)


def _check_pool(pool, in_tables):
    """Every page is in use, idle or free. `in_tables` has a page once for each sequence that holds it."""
    assert Counter(in_tables) == Counter(pool._users)
    assert sorted([*pool._users, *pool._idle, *pool._free]) == list(range(pool._touched))
    assert pool._touched <= pool.count
    assert {page: key for key, page in pool._page_of.items()} == pool._key_of
    assert pool._idle.keys() == pool._key_of.keys() - pool._users.keys()
