"""The prefix cache. To go on after a prefix, a sequence needs what every kind of layer kept of it:

    full attention     all of its pages
    sliding window     its last few window pages
    linear attention   the state after exactly its last token

The last two would cost too much at every page edge. They are kept where a sequence finished, for its next
turn, and at its resume points: the last page edge of its prompt, and the edge at which it left the pages of
an earlier prompt. So a system prompt that many requests share is computed twice, and then found.
"""

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from trueroll.engine.scheduling.pages import PagePool, Pools, image_key, page_key
from trueroll.engine.scheduling.plan import Copy, Sequence


class Hit(NamedTuple):
    tokens: int
    pages: "array[int]"  # Full pages, to share.
    window_pages: "array[int]"  # Those of them that the next token attends to.
    # By store, what to copy: a partial page, and a state.
    page: int | None = None
    window_page: int | None = None
    state: int | None = None


class PrefixCache:
    def __init__(self, pools: Pools, enabled: bool) -> None:
        self._pool, self._windows, self._slots = pools
        self._enabled = enabled
        self._size = pools.pages.page_size
        # A shorter partial page is not worth a page of memory, unless a state is of no use without it.
        self._shortest_partial = 1 if pools.slots else max(self._size // 4, 1)

    # Finding.

    def find_pages(self, sequence: Sequence) -> "array[int]":
        """Its cached full pages. Other kinds of layer may not be able to go on from all of them."""
        count = sequence.logits_from // self._size if self._enabled else 0
        return self._run_of(self._pool, sequence, range(count))

    def find(self, sequence: Sequence, pages: "array[int]") -> tuple[Hit, tuple[int, ...]]:
        """The longest prefix that it can go on from, and its resume points after that."""
        miss = Hit(0, array("i"), array("i"))
        if not self._enabled:
            return miss, ()
        last_edge = sequence.logits_from // self._size
        hit = self._longest_hit(sequence, pages) or miss
        edges = {len(pages) * self._size, last_edge * self._size}
        return hit, tuple(sorted(edge for edge in edges if edge > hit.tokens))

    def is_coming(self, sequence: Sequence, hit: Hit, running: Iterable[Sequence]) -> bool:
        """Whether a running prefill will leave a state that serves more of `sequence` than `hit` does."""
        return self._slots is not None and any(
            max(hit.tokens, other.num_computed) < point <= sequence.logits_from
            and self._key(other, point) == self._key(sequence, point)
            for other in running
            for point in other.resume_points
        )

    def _longest_hit(self, sequence: Sequence, pages: "array[int]") -> Hit | None:
        edge = len(pages) * self._size
        longest = min(edge + self._size - 1, sequence.logits_from)
        partial = range(longest, edge + self._shortest_partial - 1, -1)
        for tokens in (*partial, *range(edge, 0, -self._size)):
            if hit := self._hit(sequence, pages, tokens):
                return hit
        return None

    def _hit(self, sequence: Sequence, pages: "array[int]", tokens: int) -> Hit | None:
        full, is_partial = divmod(tokens, self._size)
        key = self._key(sequence, tokens)
        page = window_page = state = None
        if is_partial and (page := self._pool.find(key)) is None:
            return None
        if self._slots and (state := self._slots.find(key)) is None:
            return None
        window_pages = array("i")
        if windows := self._windows:
            if is_partial and (window_page := windows.find(key)) is None:
                return None
            seen = range(windows.first_seen(full), full)
            window_pages = self._run_of(windows, sequence, seen[::-1])[::-1]
            if len(window_pages) < len(seen):
                return None
        return Hit(tokens, pages[:full], window_pages, page, window_page, state)

    def _run_of(self, pool: PagePool, sequence: Sequence, numbers: range) -> "array[int]":
        """Its pages of these numbers, up to the first that is not cached."""
        pages = array("i")
        for number in numbers:
            if (page := pool.find(self._page_key(sequence, number))) is None:
                break
            pages.append(page)
        return pages

    # Publishing.

    def publish_planned(self, sequence: Sequence, full_pages: int) -> None:
        """Already when planned: each layer stores the whole step's KV before any of it is read."""
        numbers = range(sequence.num_published, full_pages)
        sequence.num_published = full_pages
        if not self._takes(sequence):
            return
        for number in numbers:
            self._pool.publish(self._page_key(sequence, number), sequence.pages[number])
        if windows := self._windows:
            for edge in (point // self._size for point in sequence.resume_points):
                first = max(windows.first_seen(edge), numbers.start)
                self._publish_window_pages(sequence, first, min(edge + 1, full_pages))

    def take_snapshots(self, computed: Iterable[Sequence]) -> list[Copy]:
        """Of the states that have just reached a resume point. One for which no slot is left is not kept."""
        copies: list[Copy] = []
        if not (slots := self._slots):
            return copies
        for sequence in [seq for seq in computed if seq.num_computed in seq.resume_points]:
            key = self._key(sequence, sequence.num_computed)
            if self._takes(sequence) and slots.available and slots.find(key) is None:
                assert sequence.slot is not None
                snapshot = slots.allocate()
                slots.publish(key, snapshot)
                slots.release([snapshot])
                copies.append(Copy("slots", sequence.slot, snapshot))
        return copies

    def publish_window(self, sequence: Sequence) -> None:
        """The full window pages that it holds, before it gives them up."""
        if self._windows and self._takes(sequence):
            self._publish_window_pages(sequence, 0, sequence.num_computed // self._size)

    def publish_end(self, sequence: Sequence) -> None:
        """A finished sequence's state and partial page, for its conversation's next turn."""
        if not self._takes(sequence):
            return
        key = self._key(sequence, sequence.num_computed)
        number, length = divmod(sequence.num_computed, self._size)
        if length >= self._shortest_partial:
            self._pool.publish(key, sequence.pages[number])
            if self._windows:
                self._windows.publish(key, sequence.window_pages[number])
        if self._slots and sequence.slot is not None:
            self._slots.publish(key, sequence.slot)

    def _publish_window_pages(self, sequence: Sequence, first: int, end: int) -> None:
        assert self._windows
        for number in range(max(first, sequence.first_window_page), end):
            self._windows.publish(self._page_key(sequence, number), sequence.window_pages[number])

    def _takes(self, sequence: Sequence) -> bool:
        return self._enabled and not sequence.has_stale_kv

    # Keys.

    def _key(self, sequence: Sequence, tokens: int) -> bytes:
        """Names its first `tokens` tokens."""
        full, is_partial = divmod(tokens, self._size)
        key = self._page_key(sequence, full - 1)
        return _extended(key, sequence, full * self._size, tokens) if is_partial else key

    def _page_key(self, sequence: Sequence, number: int) -> bytes:
        keys, size = sequence.page_keys, self._size
        while len(keys) <= number + 1:
            keys.append(_extended(keys[-1], sequence, (len(keys) - 1) * size, len(keys) * size))
        return keys[number + 1]


def _extended(key: bytes, sequence: Sequence, start: int, end: int) -> bytes:
    """From the key of its first `start` tokens to that of its first `end`."""
    for image_start, identity in sequence.images:
        if start <= image_start < end:
            key = image_key(key, image_start, identity)
    return page_key(key, sequence.tokens[start:end])
