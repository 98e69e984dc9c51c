"""Which upstream gets a sample, and when. No I/O."""

import asyncio
import heapq
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trueroll.core import Request
from trueroll.core.canary import Canary
from trueroll.upstream.client import Client
from trueroll.upstream.connection import UnavailableError
from trueroll.upstream.evidence import Evidence, Source

_REMEMBERED = 200_000  # Episodes and prefixes, at about 150 bytes each.
_SHORTEST_PREFIX = 32
_SLACK = 16  # A shared prefix gives way once its upstream has this many samples more than twice the idlest.


@dataclass(frozen=True, kw_only=True)
class PoolLimits:
    max_running: int = 1024  # Samples in flight, for each upstream.
    max_waiting: int = 16384  # Samples that wait for room. More are refused.
    timeout: float = 300.0  # Seconds for which an upstream may be silent on a sample.
    retries: int = 4  # For each sample.
    backoff: float = 0.25  # Seconds before the first retry on an upstream that has failed it; it doubles.
    health_interval: float = 5.0
    sends_seeds: bool = True  # If not, a request's own seed is dropped too, where the upstream allows.


@dataclass(eq=False)
class Member:
    client: Client
    version: str  # Of its weights, as it last said or was told.
    seen: Evidence
    sources: Sequence[Source]
    relabelled: float = 0.0  # When we last set that.
    running: int = 0
    problem: str | None = None  # Why its health checks fail.
    stale: str | None = None  # Why its weights do not count as the pool's.
    paused: bool = False  # By us.
    avoid_until: float = 0.0  # After a failed request, until a health check can have a say.
    settings: dict[str, Any] | None = None  # Its /server_info, once that has been read.

    # What PoolWeights judges it by, with `seen`.
    canary: Canary | None = None  # Its latest. None if it has a fingerprint, or gives no canary.
    scores_apart: bool = False
    missed_update: bool = False
    lacks: set[str] = field(default_factory=set)  # Tensors that a transfer did not bring, or a sleep lost.
    outages: int = 0  # Times that its health checks took it out.
    trusted_processes: frozenset[str] = frozenset()  # Those known to have had the pool's weights.
    looked: float = 0.0  # When the last look at it began.
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Held for a look, and for an update.

    @property
    def processes(self) -> frozenset[str]:
        """Where it names none, each outage counts as a restart."""
        if self.seen.processes is not None:
            return self.seen.processes
        return frozenset([f"after {self.outages + self.client.connection.refusals} outages"])

    @property
    def restarted(self) -> bool:
        return not self.processes <= self.trusted_processes


@dataclass(order=True)
class _Waiter:
    priority: int
    arrival: int
    request: Request = field(compare=False)
    tried: Collection[Member] = field(compare=False)
    granted: asyncio.Future[Member] = field(compare=False)


class Router:
    def __init__(self, members: Sequence[Member], limits: PoolLimits) -> None:
        self.members = list(members)
        self.limits = limits
        self.paused = False
        self._homes: OrderedDict[Hashable, Member] = OrderedDict()
        self._waiters: list[_Waiter] = []
        self._arrivals = itertools.count()
        self._turn = 0

    async def acquire(self, request: Request, tried: Collection[Member]) -> Member:
        """Waits for room. The caller must `release` the member."""
        granted: asyncio.Future[Member] = asyncio.get_running_loop().create_future()
        heapq.heappush(
            self._waiters, _Waiter(request.priority, next(self._arrivals), request, tried, granted)
        )
        self.dispatch()
        try:
            return await granted
        except asyncio.CancelledError:
            if granted.done() and not granted.cancelled() and not granted.exception():
                self.release(granted.result())
            raise

    def release(self, member: Member) -> None:
        member.running -= 1
        self.dispatch()

    def dispatch(self) -> None:
        """Hand out what room there is. Call it after any change that may have made some."""
        while self._waiters and not self.paused:
            waiter = self._waiters[0]
            if not waiter.granted.done() and all(member.stale for member in self.members):
                waiter.granted.set_exception(UnavailableError(str(self.members[0].stale), busy=True))
            if not waiter.granted.done():
                if (member := self._choose(waiter.request, waiter.tried)) is None:
                    return
                member.running += 1
                waiter.granted.set_result(member)
            heapq.heappop(self._waiters)

    def candidates(self, tried: Collection[Member] = ()) -> Sequence[Member]:
        """The best of those with the pool's weights. A fault that all have is ignored: one may be back."""
        now = time.monotonic()
        tests: tuple[Callable[[Member], bool], ...] = (
            lambda member: member.problem is None,
            lambda member: member.avoid_until <= now,
            lambda member: member not in tried,
        )
        members = [member for member in self.members if not member.stale]
        for test in tests:
            members = list(filter(test, members)) or members
        return members

    def _choose(self, request: Request, tried: Collection[Member]) -> Member | None:
        free = [member for member in self.candidates(tried) if member.running < self.limits.max_running]
        if not free or len(self.members) == 1:
            return free[0] if free else None
        episode = [] if request.routing_key is None else [request.routing_key]
        if episode and (home := self._homes.get(episode[0])) in free:
            return self._remember(episode, home)

        self._turn += 1  # Equally idle upstreams take turns.
        first = self._turn % len(free)
        chosen = min(free[first:] + free[:first], key=lambda member: member.running)
        prefixes = list(_prefixes(request))
        home = next((self._homes[key] for _, key in reversed(prefixes) if key in self._homes), None)
        if home in free and home.running <= 2 * chosen.running + _SLACK:
            chosen = home
        # Only prefixes that are most of this prompt, or a short system prompt would draw everything to one.
        shortest = max(len(request.prompt_ids) // 2, _SHORTEST_PREFIX)
        kept = [key for length, key in prefixes[:-1] if length >= shortest]
        return self._remember([*episode, *kept, prefixes[-1][1]], chosen)

    def _remember(self, keys: Sequence[Hashable], member: Member) -> Member:
        for key in keys:
            self._homes[key] = member
            self._homes.move_to_end(key)
        while len(self._homes) > _REMEMBERED:
            self._homes.popitem(last=False)
        return member


def _prefixes(request: Request) -> Iterator[tuple[int, int]]:
    """(length, hash) of ever longer prefixes, in steps that grow with the length, and of the whole."""
    ids, start = request.prompt_ids, 0
    key = hash((request.cache_salt, request.lora_name))
    while start < len(ids):
        end = min(start + max(8, start // 8), len(ids))
        key = hash((key, ids[start:end]))
        yield end, key
        start = end
