"""When a sample may start, and on which of the upstreams. No I/O."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from trueroll.control.pool import PoolMachine
from trueroll.control.replicas import Health, Replica
from trueroll.core import Request
from trueroll.gateway.clients.base import Client
from trueroll.gateway.clients.connection import UnavailableError
from trueroll.gateway.clients.evidence import Source
from trueroll.gateway.pool.placement import Placement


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
    def __init__(self, machine: PoolMachine, limits: PoolLimits, is_held: Callable[[], bool]) -> None:
        self._is_held = is_held
        self.members = cast(list[Member], machine.replicas)
        self.limits = limits
        self._machine = machine
        self.placement = Placement[Member]()
        self._waiters: list[_Waiter] = []
        self._arrivals = itertools.count()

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
        while self._waiters and not self._is_held():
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
        return self.placement.choose(request, free)
