"""Pools of KV pages, or of state slots. Each is in use, idle (unused but in the prefix cache) or free."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Reversible
from hashlib import sha256
from typing import NamedTuple


def root_key(cache_salt: str | None, fingerprint: str) -> bytes:
    """KV is shared only under one salt and one set of weights."""
    return sha256(b"root" + ascii((cache_salt, fingerprint)).encode()).digest()


def page_key(previous: bytes, tokens: "array[int]") -> bytes:
    """Names a page by the salt and every token up to its last. No request can forge a collision."""
    return sha256(b"page" + previous + tokens.tobytes()).digest()


def image_key(previous: bytes, start: int, identity: str) -> bytes:
    """Stands in for `previous` before the page in which an image starts. Ids do not tell images apart."""
    return sha256(b"image" + previous + ascii((start, identity)).encode()).digest()


class PagePool:
    """A page costs memory only once used, so past `max_idle` idle pages the oldest goes before a new one."""

    def __init__(self, count: int, page_size: int, max_idle: int | None = None) -> None:
        self.count = count
        self.page_size = page_size
        self._max_idle = count if max_idle is None else max_idle
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._free: list[int] = []
        self._touched = 0  # Pages from here on have never been handed out.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.count - len(self._users)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._touched < self.count and len(self._idle) <= self._max_idle:
            page = self._touched
            self._touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._users[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def release(self, pages: Reversible[int]) -> None:
        for page in reversed(pages):  # A prefix must outlast its continuations in the cache.
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._key_of:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def touch(self, page: int) -> None:
        if page in self._idle:
            self._idle.move_to_end(page)

    def count_idle(self, pages: Iterable[int]) -> int:
        return sum(page in self._idle for page in pages)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def publish(self, key: bytes, page: int) -> None:
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def clear_cache(self) -> None:
        self._free.extend(self._idle)
        self._idle.clear()
        self._page_of.clear()
        self._key_of.clear()


class SlotPool(PagePool):
    """States. `max_idle` counts beyond the most ever in use, as each of those may get a next turn."""

    def __init__(self, count: int, max_idle: int | None = None) -> None:
        super().__init__(count, 1, max_idle)
        self._spare = self._max_idle

    def allocate(self) -> int:
        self._max_idle = max(self._max_idle, self.used + self._spare)
        return super().allocate()


class WindowPool(PagePool):
    """Pages of the layers in which a token attends to itself and the `window - 1` before it."""

    def __init__(self, count: int, page_size: int, max_idle: int | None = None, *, window: int) -> None:
        super().__init__(count, page_size, max_idle)
        self.span = window_span(window, page_size)

    def first_seen(self, page: int) -> int:
        """The first of a sequence's pages that tokens from its page number `page` on attend to."""
        return max(page + 1 - self.span, 0)


class Pools(NamedTuple):
    """The cache's three stores. A model has the last two only if it has such layers."""

    pages: PagePool
    windows: WindowPool | None
    slots: SlotPool | None


def window_span(window: int, page_size: int) -> int:
    """How many pages a decoding sequence holds, at most."""
    return -(-(window - 1) // page_size) + 1
