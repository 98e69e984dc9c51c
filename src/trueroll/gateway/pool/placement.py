"""Which upstream suits a sample: one that has its prefix cached, unless that would pile up load. No I/O."""

import time
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Generic, Protocol, TypeVar

from trueroll.core import Request

_REMEMBERED_PREFIXES = 200_000  # At about 150 bytes each.
_SHORTEST_PREFIX = 32
_IDLE_SECONDS = 600.0  # After which an episode counts as closed, since not every client closes them.


class Loaded(Protocol):
    running: int


Upstream = TypeVar("Upstream", bound=Loaded)


class Placement(Generic[Upstream]):
    """An agent's upstream is idle while its tools run, so running samples understate an upstream's load.

    A new episode is therefore placed by open episodes, and any other request by running samples.
    """

    def __init__(self) -> None:
        self._episodes: OrderedDict[str, tuple[Upstream, float]] = OrderedDict()  # The least recent is first.
        self._open: Counter[Upstream] = Counter()
        self._prefix_homes: OrderedDict[int, Upstream] = OrderedDict()
        self._turn = 0

    def choose(self, request: Request, free: Sequence[Upstream]) -> Upstream:
        episode = request.affinity_key
        home = self._episodes[episode][0] if episode and episode in self._episodes else None
        if home is None or home not in free or _is_far_busier(home, free):
            home = self._place(request, free)
        if episode:
            self._note_turn(episode, home)
        return home

    def close(self, episode: str) -> None:
        if episode in self._episodes:
            self._open[self._episodes.pop(episode)[0]] -= 1

    def _note_turn(self, episode: str, home: Upstream) -> None:
        now = time.monotonic()
        self.close(episode)
        self._episodes[episode] = home, now
        self._open[home] += 1
        while now - self._episodes[oldest := next(iter(self._episodes))][1] > _IDLE_SECONDS:
            self.close(oldest)

    def _place(self, request: Request, free: Sequence[Upstream]) -> Upstream:
        self._turn += 1  # Equally idle upstreams take turns.
        first = self._turn % len(free)
        in_turn = [*free[first:], *free[:first]]
        prefixes = list(_prefixes(request))
        known = (self._prefix_homes[key] for _, key in reversed(prefixes) if key in self._prefix_homes)
        cached = next(known, None)
        if request.affinity_key is None:
            chosen = min(in_turn, key=lambda upstream: upstream.running)
            if cached is not None and cached in free and cached.running <= 2 * chosen.running + 16:
                chosen = cached
        else:
            calm = [upstream for upstream in in_turn if not _is_far_busier(upstream, free)]
            chosen = min(calm, key=lambda upstream: (self._open[upstream], upstream.running))
            if cached in calm and self._open[cached] <= 1.125 * self._open[chosen] + 2:
                chosen = cached
        self._remember(prefixes, len(request.prompt_ids), chosen)
        return chosen

    def _remember(self, prefixes: Sequence[tuple[int, int]], prompt_length: int, home: Upstream) -> None:
        # Only prefixes that are most of this prompt, or a short system prompt would draw everything to one.
        shortest = min(max(prompt_length // 2, _SHORTEST_PREFIX), prompt_length)
        for length, key in prefixes:
            if length >= shortest:
                self._prefix_homes[key] = home
                self._prefix_homes.move_to_end(key)
        while len(self._prefix_homes) > _REMEMBERED_PREFIXES:
            self._prefix_homes.popitem(last=False)


def _is_far_busier(upstream: Loaded, free: Sequence[Loaded]) -> bool:
    """A move costs the episode's whole prefill, so a passing peak must not cause one."""
    others = [other.running for other in free if other is not upstream]
    return bool(others) and upstream.running > 1.5 * fmean(others) + 8


def _prefixes(request: Request) -> Iterator[tuple[int, int]]:
    """(length, hash) of ever longer prefixes, in steps that grow with the length, and of the whole."""
    ids, start = request.prompt_ids, 0
    key = hash((request.cache_salt, request.lora_name))
    images = deque(request.images)
    while start < len(ids):
        end = min(start + max(8, start // 8), len(ids))
        key = hash((key, ids[start:end]))
        while images and images[0].start < end:  # Two images of one size have the same ids, and other KV.
            key = hash((key, images.popleft().image.digest))
        yield end, key
        start = end
