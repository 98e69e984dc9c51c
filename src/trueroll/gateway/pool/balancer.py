"""Which upstream gets a sample, and when. No I/O."""

import asyncio
import heapq
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from trueroll.control.pool import PoolMachine
from trueroll.control.replicas import Health, Replica
from trueroll.core import Request
from trueroll.gateway.clients.base import Client
from trueroll.gateway.clients.connection import UnavailableError
from trueroll.gateway.clients.evidence import Source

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


@dataclass(eq=False, kw_only=True)
class Member(Replica):
    """A replica, with what it takes to reach it."""

    client: Client
    sources: Sequence[Source]  # Of its evidence.
    running: int = 0
    avoid_until: float = 0.0  # After a failed request, until a health check can have a say.
    settings: dict[str, Any] | None = None  # Its /server_info, once that has been read.
    looked: float = 0.0  # When the last look at it began.
    look_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # Looks are judged in the order they began.


@dataclass(order=True)
class _Waiter:
    priority: int
    arrival: int
    request: Request = field(compare=False)
    tried: Collection[Member] = field(compare=False)
    granted: asyncio.Future[Member] = field(compare=False)


class Balancer:
    def __init__(self, machine: PoolMachine, limits: PoolLimits) -> None:
        self.members = cast(list[Member], machine.replicas)
        self.limits = limits
        self._machine = machine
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
        while self._waiters and not self._machine.holds_samples:
            waiter = self._waiters[0]
            lora_name = waiter.request.lora_name
            if not waiter.granted.done() and not self.candidates(lora_name):
                cause = (
                    self._machine.failure() or f"No upstream is ready for the model {lora_name or 'base'!r}."
                )
                waiter.granted.set_exception(UnavailableError(cause, busy=True))
            if not waiter.granted.done():
                if (member := self._choose(waiter.request, waiter.tried)) is None:
                    return
                member.running += 1
                waiter.granted.set_result(member)
            heapq.heappop(self._waiters)

    def candidates(self, lora_name: str | None, tried: Collection[Member] = ()) -> Sequence[Member]:
        """The best of those with the right weights. A fault that all have is ignored: one may be back."""
        now = time.monotonic()
        tests: tuple[Callable[[Member], bool], ...] = (
            lambda member: not member.is_down,
            lambda member: member.health is Health.UP,
            lambda member: member.avoid_until <= now,
            lambda member: member not in tried,
        )
        members = [member for member in self.members if member.takes_samples(lora_name)]
        for test in tests:
            members = list(filter(test, members)) or members
        return members

    def _choose(self, request: Request, tried: Collection[Member]) -> Member | None:
        free = [
            member
            for member in self.candidates(request.lora_name, tried)
            if member.running < self.limits.max_running and member.health is not Health.PAUSED
        ]
        if not free or len(self.members) == 1:
            return free[0] if free else None
        episode = [] if request.affinity_key is None else [request.affinity_key]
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
