"""What each sequence holds of the cache's three stores, and whether there is room for another.

pages          for all of its tokens, from its admission on. They also carry the prefix cache's keys and
               the routing, so a model without full attention has them too, at no cost.
window pages   for the chunk that it feeds and the window before that, and no others
a slot         for its linear-attention state
"""

from array import array
from collections.abc import Collection

from trueroll.engine.scheduling.pages import PagePool, Pools
from trueroll.engine.scheduling.plan import Copy, Plan, S, Sequence
from trueroll.engine.scheduling.prefixes import Hit, PrefixCache

_GIVEN_BACK = array("i", [0])  # In a window's table. Kernels mask it, but it must be a page of the cache.


class CacheManager:
    def __init__(self, pools: Pools, prefix_caching: bool) -> None:
        self.prefixes = PrefixCache(pools, prefix_caching)
        self._pool, self._windows, self._slots = pools
        self._size = pools.pages.page_size

    def admit(self, sequence: Sequence, running: Collection[Sequence], copies: list[Copy]) -> bool:
        """Give it what it needs to start after its cached prefix, unless it has to wait."""
        needed, cached = -(-len(sequence.tokens) // self._size), self.prefixes.find_pages(sequence)
        if not _has_room(self._pool, needed - len(cached), running):  # Spares a full pool's steps the search.
            return False
        hit, resume_points = self.prefixes.find(sequence, cached)
        num_new = needed - len(hit.pages)
        if not self._can_admit(hit, num_new, running) or self.prefixes.is_coming(sequence, hit, running):
            return False
        self._start_from(hit, sequence, copies)
        sequence.pages.extend(self._pool.allocate() for _ in range(num_new - 1))
        sequence.num_published = len(hit.pages)
        sequence.num_computed = hit.tokens
        sequence.resume_points = resume_points
        if sequence.num_cached is None:
            sequence.num_cached = hit.tokens
        return True

    def can_fork(self, parent: Sequence, running: Collection[Sequence]) -> bool:
        if self._slots and parent.pending_forks and not self._slots.available:
            return False
        return all(_has_room(pool, 1, running) for pool in (self._pool, self._windows) if pool)

    def fork(self, parent: Sequence, sample: Sequence, copies: list[Copy]) -> None:
        """To the sample, its parent is a cached prefix."""
        full, is_partial = divmod(parent.num_computed, self._size)
        hit = Hit(
            parent.num_computed,
            parent.pages[:full],
            parent.window_pages[parent.first_window_page : full],
            parent.pages[full] if is_partial else None,
            parent.window_pages[full] if is_partial and self._windows else None,
            parent.slot,
        )
        self._start_from(hit, sample, copies)

    def reserve_chunk(self, sequence: Sequence, end: int) -> int:
        """Where a prefill's chunk can end, up to `end`. It has the pages for one token already."""
        if self._slots:  # A state can be copied only between steps.
            end = min([end, *(point for point in sequence.resume_points if point > sequence.num_computed)])
        if windows := self._windows:
            while len(sequence.window_pages) * self._size < end and windows.available:
                sequence.window_pages.append(windows.allocate())
            end = min(end, len(sequence.window_pages) * self._size)
        return end

    def reserve_drafts(self, sequence: Sequence, count: int, running: Collection[Sequence]) -> int:
        """How many of `count` more tokens fit, with at most one more page."""
        length = len(sequence.tokens)
        for pool, table in ((self._pool, sequence.pages), (self._windows, sequence.window_pages)):
            if pool:
                if len(table) * self._size < length + count and _has_room(pool, 1, running):
                    table.append(pool.allocate())
                count = min(count, len(table) * self._size - length)
        return count

    def slide_windows(self, plan: Plan[S]) -> None:
        """Give back the window pages that the sequences have left behind."""
        if not (windows := self._windows):
            return
        size, span = self._size, windows.span
        moved = [seq for seq in plan.sequences if seq.num_computed // size >= seq.first_window_page + span]
        for sequence in moved:
            behind = slice(sequence.first_window_page, windows.first_seen(sequence.num_computed // size))
            windows.release(sequence.window_pages[behind])
            sequence.window_pages[behind] = _GIVEN_BACK * (behind.stop - behind.start)
            sequence.first_window_page = behind.stop

    def release(self, sequence: Sequence) -> None:
        self.prefixes.publish_window(sequence)
        self._pool.release(sequence.pages)
        if self._windows:
            self._windows.release(sequence.window_pages[sequence.first_window_page :])
        if self._slots and sequence.slot is not None:
            self._slots.release([sequence.slot])
        sequence.pages, sequence.window_pages, sequence.slot = array("i"), array("i"), None
        sequence.num_computed = sequence.num_published = sequence.first_window_page = 0
        sequence.has_stale_kv = False

    def _can_admit(self, hit: Hit, num_new: int, running: Collection[Sequence]) -> bool:
        if not _has_room(self._pool, num_new + self._pool.count_idle(hit.pages), running):
            return False
        if windows := self._windows:
            num_new = min(num_new, windows.span - len(hit.window_pages))
            if not _has_room(windows, num_new + windows.count_idle(hit.window_pages), running):
                return False
        # Slots are kept for pending forks, since parents could otherwise take them all.
        return not self._slots or self._slots.available > sum(seq.pending_forks for seq in running)

    def _start_from(self, hit: Hit, sequence: Sequence, copies: list[Copy]) -> None:
        """Share the hit's full pages, and take a page and a slot for the next token.

        A source may be evicted meanwhile, but nothing writes to it before its copy.
        """
        self._pool.share(hit.pages)
        sequence.pages = hit.pages + array("i", [self._pool.allocate()])
        if hit.page is not None:
            copies.append(Copy("pages", hit.page, sequence.pages[-1]))
        if windows := self._windows:
            windows.share(hit.window_pages)
            sequence.first_window_page = len(hit.pages) - len(hit.window_pages)
            sequence.window_pages = _GIVEN_BACK * sequence.first_window_page + hit.window_pages
            sequence.window_pages.append(windows.allocate())
            if hit.window_page is not None:
                copies.append(Copy("window_pages", hit.window_page, sequence.window_pages[-1]))
        if slots := self._slots:
            # A snapshot at an edge may serve many more. A turn's end has had its next turn, and may go first.
            if hit.state is not None and hit.page is None:
                slots.touch(hit.state)
            sequence.slot = slots.allocate()
            if hit.state is not None:
                copies.append(Copy("slots", hit.state, sequence.slot))


def _has_room(pool: PagePool, pages: int, running: Collection[Sequence]) -> bool:
    """Leaves each running sequence a page to grow into, lest a newcomer be preempted at once."""
    return pages + len(running) <= pool.available
