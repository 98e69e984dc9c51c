"""The I/O behind a gateway's control plane: it carries out the commands of trueroll.control's procedures."""

import asyncio
import hashlib
import logging
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, Literal, Protocol, TypeVar, cast

from trueroll.control import commands
from trueroll.control import operations as op
from trueroll.control.pool import WAY_BACK, PoolMachine
from trueroll.control.replicas import CURRENT, Replica
from trueroll.core import Request, TruerollError
from trueroll.core.canary import Canary
from trueroll.gateway.clients.connection import UnavailableError
from trueroll.gateway.clients.evidence import read_evidence, take_canary
from trueroll.gateway.pool import forwarding
from trueroll.gateway.pool.balancer import Balancer, Member, PoolLimits

log = logging.getLogger("trueroll.gateway")
T = TypeVar("T")

Interruption = Literal["abort", "pause"] | UnavailableError
CHECK_SECONDS = 10.0  # For a look or a health check, unless the pool's time-out is shorter.


class RunningSample(Protocol):
    """What the driver needs of a `Relay`."""

    request: Request
    member: Member | None
    last_heard: float

    @property
    def movable(self) -> bool: ...

    @property
    def awaits_held_tokens(self) -> bool: ...

    def interrupt(self, why: Interruption) -> None: ...


class OtherGateways(Protocol):
    """What the driver needs of `Peers`."""

    @property
    def holds_samples(self) -> bool: ...

    async def confirm_lead(self) -> None: ...

    async def announce(self, pending: op.Operation | None) -> None: ...

    async def vacate(self, command: commands.Vacate) -> None: ...


class Driver:
    def __init__(self, machine: PoolMachine, limits: PoolLimits) -> None:
        self.machine, self.limits = machine, limits
        self.peers: OtherGateways | None = None
        self.balancer = Balancer(machine, limits, lambda: self.holds_samples)
        self.restoring: set[asyncio.Task[None]] = set()  # The loads that bring upstreams back.
        self.members = self.balancer.members
        self.relays: set[RunningSample] = set()
        self.operating = asyncio.Lock()  # Held for the length of an operation.
        self._out: set[Member] = set()  # Of the pool, as the log last said.

    @property
    def holds_samples(self) -> bool:
        return self.machine.holds_samples or (self.peers is not None and self.peers.holds_samples)

    async def stand_back(self) -> None:
        """An operation has come, which must not wait for a load of ours."""
        for task in self.restoring:
            task.cancel()
        if self.restoring:
            await asyncio.wait(self.restoring)

    async def run(
        self,
        procedure: commands.Procedure[T],
        shares: Mapping[op.Call | None, Any] | None = None,
        peers: OtherGateways | None = None,
    ) -> T:
        """`shares` maps a call to each member's own operation, where that depends on its ranks.

        `peers` are those that we lead in this procedure.
        """
        result = None
        with closing(procedure):
            while True:
                try:
                    command = procedure.send(result)
                except StopIteration as end:
                    return cast(T, end.value)
                finally:
                    self.settle()
                match command:
                    case commands.Vacate() if peers:
                        result, _ = await asyncio.gather(self._execute(command, {}), peers.vacate(command))
                        continue
                    case commands.Send(op.Resume()) if peers:  # Their frozen samples need the new labels.
                        await peers.announce(op.Settle())
                    case commands.Send() if peers:
                        await peers.confirm_lead()
                result = await self._execute(command, shares or {})

    def settle(self) -> None:
        """After any change: log who has left or joined the pool, and start the samples that may start."""
        for member in self.members if not self.machine.ledger.in_flux else ():
            problem = member.problem
            if problem and member not in self._out:
                log.warning("%s It gets no samples. %s", problem, "" if member.is_down else WAY_BACK)
                self._out.add(member)
            elif not problem and member in self._out:
                self._out.remove(member)
                log.info("The upstream %s serves %r again.", member.url, self.machine.ledger.label)
        self.balancer.dispatch()

    async def _execute(self, command: commands.Command, shares: Mapping[op.Call | None, Any]) -> Any:
        if isinstance(command, commands.Stamp):
            return await _stamp(command.path)
        members = cast(Sequence[Member], command.replicas)
        match command:
            case commands.Send(operation):
                own = shares.get(operation.call, {})
                asked = [
                    forwarding.ask(member.client, own.get(member, operation), self.limits.timeout)
                    for member in members
                ]
                return dict(zip(members, await asyncio.gather(*asked), strict=True))
            case commands.Look():
                await asyncio.gather(*map(self._look_or_give_up, members))
            case commands.Score():
                canaries = await asyncio.gather(*map(self._score, members))
                return {member: canary for member, canary in zip(members, canaries, strict=True) if canary}
            case commands.Vacate(_, how, lora_name):
                await self.vacate(members, how, lora_name)
        return None

    # Looks.

    async def look(
        self, member: Member, named: str | None = None, *, unless_since: float | None = None
    ) -> None:
        """`named`, the version in a reply, stands in where no route tells it.

        Callers that wait here together can share one look, if it began after `unless_since`.
        """
        seconds = min(self.limits.timeout, CHECK_SECONDS)
        async with member.look_lock:
            if unless_since is not None and member.looked > unless_since:
                return
            started = time.monotonic()
            try:
                async with asyncio.timeout(seconds):
                    seen = await read_evidence(member.client, member.sources, named or member.seen.version)
            except TimeoutError:
                raise UnavailableError(
                    f"The upstream {member.url} did not answer in {seconds:g} s."
                ) from None
            member.looked = started
            if member in self.members:
                self.machine.observe(member, seen)
        self.settle()

    async def _look_or_give_up(self, member: Member) -> None:
        try:
            await self.look(member)
        except TruerollError as error:
            self.machine.note_unreachable(member, str(error))

    async def confirm(self, member: Member, lora_name: str | None) -> None:
        """Raise unless the server that has begun to answer holds the pool's weights.

        A restarted server is reached only by a new connection, so with none there is nothing to ask.
        """
        since = time.monotonic() if member.is_front_end else member.client.connection.last_opened
        if member.looked <= since:
            await self.look(member, unless_since=since)
            if member.holding is not CURRENT:
                await self.run(self.machine.verify(member))
        if member.weights_problem or lora_name in member.lacking_adapters:
            problem = member.weights_problem or f"The upstream {member.url} lacks the adapter {lora_name!r}."
            raise UnavailableError(problem, busy=True)

    async def _score(self, member: Member) -> Canary | None:
        try:
            return await take_canary(member.client)
        except TruerollError as error:
            log.warning("%s Its scores were not compared.", error)
            return None

    # Samples.

    async def vacate(
        self, members: Sequence[Replica], how: commands.Vacation, lora_name: str | None = None
    ) -> None:
        deadline = time.monotonic() + self.limits.timeout
        await asyncio.sleep(0)  # A sample that was just given room starts its attempt.
        while relays := [
            relay
            for relay in self.relays
            if relay.member in members and lora_name in (None, relay.request.lora_name)
        ]:
            is_overdue = time.monotonic() > deadline
            for relay in relays:
                if how == "abort":
                    relay.interrupt("abort")
                elif how == "evict" or is_overdue or (how == "move" and relay.movable):
                    relay.interrupt("pause")
            await asyncio.sleep(0.01)


async def _stamp(folder: str) -> str | None:
    def read() -> str:
        with os.scandir(folder) as entries:
            files = {entry.name: entry.stat() for entry in entries if entry.is_file()}
        listing = sorted((name, status.st_size, status.st_mtime_ns) for name, status in files.items())
        return hashlib.sha256(repr(listing).encode()).hexdigest()

    with suppress(OSError):  # A time-out is one too, as on a file system that hangs.
        return await asyncio.wait_for(asyncio.to_thread(read), CHECK_SECONDS)
    return None
