"""What was computed from an image, kept by its digest: an agent sends every screenshot again at each turn."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class BoundedCache(Generic[T]):
    """Thread-safe. It drops the least recently used values once their costs add up to over `capacity`."""

    def __init__(self, capacity: int, cost: Callable[[T], int] = lambda _: 1) -> None:
        self._capacity, self._cost = capacity, cost
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = compute()  # Outside the lock, so that a large image holds up no other.
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._used += self._cost(value)
            while self._used > self._capacity:
                self._used -= self._cost(self._values.popitem(last=False)[1])
        return value
