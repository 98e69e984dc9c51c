"""Several gateways over one pool of upstreams, as one service. None of them is special.

The gateway that gets a control call leads it. It locks the others, takes the newest state that any of them
has, tells them what it is about to do, runs the operation, and hands them the new state. Each gateway also
asks the others how they are, twice a second. If a leader has died, its operation is still `pending` in the
state, and whoever locks the rest next settles it first.

A gateway that is shutting down takes no connections, but it still samples, and still asks the others. They
wait for it to fall silent.
"""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal

from pydantic import BaseModel

from trueroll.control import commands, snapshots
from trueroll.control import operations as op
from trueroll.control.base import PEER_ROUTE
from trueroll.control.snapshots import Doubt, SavedOperation, Snapshot
from trueroll.core import BackendError, RequestError, TruerollError
from trueroll.gateway.clients.connection import Connection, UnavailableError
from trueroll.gateway.pool.driver import Driver
from trueroll.protocols.wire import Json

log = logging.getLogger("trueroll.gateway")

_POLL_INTERVAL = 0.5
_POLL_SECONDS = 5.0
# A gateway that has not asked the others for this long, as when its process was stopped, starts no sample.
_LEASE_SECONDS = 7.0
_SILENT_SECONDS = 10.0  # A peer that is silent for this long counts as dead. Its lease has run out by then.
_HEARD_SECONDS = 2.0  # A gateway that has sent us a message within this time is alive.
_RETRY_INTERVAL = 0.1


class SharedState(BaseModel):
    epoch: int  # It grows with each change that a leader hands on.
    snapshot: Snapshot
    pending: SavedOperation | None = None  # What the leader is about to do, or may have done in part.


class Message(BaseModel):
    kind: Literal["poll", "lock", "state", "vacate", "unlock"]
    sender: str
    epoch: int = 0  # The sender's. A gateway with a newer state answers with it.
    state: SharedState | None = None
    vacate: tuple[list[str], commands.Vacation, str | None] | None = None


class Answer(BaseModel):
    sender: str
    leader: str | None  # The gateway that holds this one's lock.
    epoch: int
    state: SharedState | None = None
    doubts: dict[str, Doubt] = {}  # Only in the answer to a lock.
    sampled_adapters: set[str] = set()


class Peers:
    """`on_change` is called when another gateway has locked this one, or has changed its state."""

    def __init__(
        self, driver: Driver, connections: Sequence[Connection], on_change: Callable[[], None]
    ) -> None:
        self._driver, self._machine = driver, driver.machine
        self._connections, self._on_change = list(connections), on_change
        self._name = secrets.token_hex(8)
        self.leader: str | None = None
        self._locked = 0.0  # When another gateway last took the lock.
        self._followers: dict[Connection, str] = {}  # With their names, while we lead.
        self._confirmed = 0.0  # When they last showed that we lead them.
        self._epoch = 0
        self.pending: op.Operation | None = op.Settle()  # At the start we do not know the pool's state.
        self._polled = time.monotonic()
        self._heard: dict[str, float] = {}  # When each gateway last sent us a message.
        self._is_closed = False

    @property
    def holds_samples(self) -> bool:
        is_lapsed = time.monotonic() - self._polled > _LEASE_SECONDS
        return self.leader is not None or self.pending is not None or is_lapsed

    def _heard_lately(self) -> set[str]:
        since = time.monotonic() - _HEARD_SECONDS
        return {name for name, moment in self._heard.items() if moment > since}

    async def aclose(self) -> None:
        self._is_closed = True
        await asyncio.gather(*(connection.aclose() for connection in self._connections))

    # As the leader.

    @asynccontextmanager
    async def leading(self) -> AsyncIterator[None]:
        """Hold the driver's own lock around it."""
        try:
            deadline = time.monotonic() + self._driver.limits.timeout
            while (obstacle := await self._try_to_lock()) is not None:
                await self._unlock()
                if obstacle == "taken":
                    await asyncio.sleep(random.uniform(0.005, 0.05))
                elif time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_INTERVAL)
                else:
                    raise BackendError(
                        "Another gateway samples from this pool, and this one cannot reach it. Give every "
                        "gateway --peer for each of the others."
                    )
            yield
        finally:
            await self._unlock()

    async def _try_to_lock(self) -> Literal["taken", "unreachable"] | None:
        """Returns what stands in the way: another leader, or a gateway that is alive and cannot be locked."""
        if self.leader is not None:
            return "taken"
        self.leader, self._confirmed = self._name, time.monotonic()
        answers = await self._ask_all(
            self._connections, Message(kind="lock", sender=self._name, epoch=self._epoch)
        )
        self._followers = {
            peer: answer.sender for peer, answer in answers.items() if answer.leader == self._name
        }
        if len(self._followers) < len(answers):
            return "taken"
        if self._heard_lately() - {answer.sender for answer in answers.values()}:
            return "unreachable"
        for answer in answers.values():
            self._install(answer.state)
        for answer in answers.values():
            if answer.epoch == self._epoch:
                snapshots.add_doubts(self._machine, answer.doubts)
        self._machine.is_led = False
        return None

    async def confirm_lead(self) -> None:
        """Raise if the others have taken us for dead. What we would send next could undo a later call."""
        started = time.monotonic()
        if started - self._confirmed < _LEASE_SECONDS:
            return
        message = Message(kind="poll", sender=self._name, epoch=self._epoch)
        for peer, answer in (await self._ask_all(self._followers, message)).items():
            has_restarted = answer.sender != self._followers[peer]
            if answer.leader != self._name and not has_restarted:
                raise BackendError(
                    "This gateway stood still during the call, and the others went on without it. Send the "
                    "call again if it is still wanted, or the whole update that it was part of."
                )
        self._confirmed = started

    async def announce(self, pending: op.Operation | None) -> None:
        """Hand our state to the others, with what we do next."""
        await self.confirm_lead()
        self._epoch, self.pending = self._epoch + 1, pending
        await self._ask_all(self._followers, Message(kind="state", sender=self._name, state=self._state()))

    async def vacate(self, command: commands.Vacate) -> None:
        urls = [replica.url for replica in command.replicas]
        message = Message(kind="vacate", sender=self._name, vacate=(urls, command.how, command.lora_name))
        draining = self._driver.limits.timeout if command.how in ("wait", "move") else 0
        await self._ask_all(self._followers, message, draining + _SILENT_SECONDS)

    async def _unlock(self) -> None:
        if self.leader == self._name:
            followers, self._followers = self._followers, {}
            try:
                await self._ask_all(followers, Message(kind="unlock", sender=self._name))
            finally:
                self.leader = None
                self._driver.settle()

    async def _ask_all(
        self, peers: Collection[Connection], message: Message, seconds: float = _SILENT_SECONDS
    ) -> dict[Connection, Answer]:
        """The answers of those that are alive."""
        body = message.model_dump_json().encode()

        async def ask(peer: Connection) -> Answer | None:
            try:
                async with asyncio.timeout(seconds):
                    answer = Answer.model_validate(await self._call(peer, body, 2 * seconds))
            except (TimeoutError, UnavailableError):
                return None
            except (TruerollError, ValueError) as error:  # It is alive, and would sample through an update.
                raise BackendError(
                    f"The gateway {peer.url} does not take this one as its peer. Give each of them --peer, "
                    f"and the same --api-key or --trust-network. {error!s:.400}"
                ) from None
            for name in answer.sampled_adapters:
                self._machine.adapters.note_sampled(name)
            return None if answer.sender == self._name else answer  # --peer may list every gateway.

        answers = await asyncio.gather(*map(ask, peers))
        return {peer: answer for peer, answer in zip(peers, answers, strict=True) if answer}

    async def _call(self, peer: Connection, body: bytes, timeout: float) -> Any:
        """A broken connection or a 503 does not show that a peer is dead. Any message may be sent twice."""
        refusals = peer.refusals
        while True:
            try:
                return await peer.call(PEER_ROUTE, body, timeout=timeout)
            except UnavailableError:
                if peer.refusals > refusals or self._is_closed:
                    raise
            await asyncio.sleep(_RETRY_INTERVAL)

    async def repeat(self, call: op.Call) -> list[Any]:
        """Send a client's call to each of the other gateways too."""
        alive = await self._ask_all(
            self._connections, Message(kind="poll", sender=self._name, epoch=self._epoch)
        )
        path = f"{call.path}?{call.query}&from_peer=true"
        return await asyncio.gather(*(peer.call(path, call.fields, method=call.method) for peer in alive))

    # As a follower.

    async def answer(self, fields: Json) -> Json:
        try:
            message = Message.model_validate(fields)
        except ValueError as error:
            raise RequestError(
                f"This is no message from a gateway of the same release. {error!s:.300}"
            ) from None
        if message.sender != self._name:
            self._heard[message.sender] = time.monotonic()
            await self._act_on(message)
        is_newer = message.kind in ("poll", "lock") and self._epoch > message.epoch
        # In the middle of our own operation, the machine is not in a state that another could go on from.
        state = self._state() if is_newer and self.leader != self._name else None
        return Answer(
            sender=self._name,
            leader=self.leader,
            epoch=self._epoch,
            state=state,
            doubts=snapshots.doubts(self._machine) if message.kind == "lock" else {},
            sampled_adapters=self._machine.adapters.sampled_without_us,
        ).model_dump(mode="json")

    async def _act_on(self, message: Message) -> None:
        if message.kind == "lock" and self.leader is None:
            self.leader, self._locked = message.sender, time.monotonic()
            self._on_change()
            await self._driver.stand_back()
        elif self.leader != message.sender:
            return
        elif message.kind == "state":
            self._install(message.state)
        elif message.kind == "unlock":
            self._release()
        elif message.vacate:
            urls, how, lora_name = message.vacate
            members = [member for member in self._driver.members if member.url in urls]
            await self._driver.vacate(members, how, lora_name)

    def _release(self) -> None:
        self.leader = None
        self._on_change()
        self._driver.settle()

    async def poll(self) -> None:
        """Take any newer state, and give up on a leader that has gone."""
        await asyncio.sleep(_POLL_INTERVAL)
        started, leader = time.monotonic(), self.leader
        seconds = _POLL_SECONDS if leader is None else _SILENT_SECONDS
        message = Message(kind="poll", sender=self._name, epoch=self._epoch)
        answers = (await self._ask_all(self._connections, message, seconds)).values()
        leaders = {answer.sender: answer.leader for answer in answers}
        is_leading = leaders[leader] == leader if leader in leaders else leader in self._heard_lately()
        is_same_lock = self.leader == leader and self._locked < started
        if leader not in (None, self._name) and is_same_lock and not is_leading:
            log.warning("The gateway that led the last control call has gone.")
            self._release()
        if self.leader is None:
            for answer in answers:
                self._install(answer.state)
        # A gateway that leads without us took us for dead, so our lease stays lapsed until it has finished.
        if self.leader is not None or self._locked > started or not any(answer.leader for answer in answers):
            self._polled = max(self._polled, time.monotonic() - seconds, started)
        self._driver.settle()

    def _state(self) -> SharedState:
        pending = SavedOperation.of(self.pending) if self.pending else None
        return SharedState(epoch=self._epoch, snapshot=snapshots.take(self._machine), pending=pending)

    def _install(self, state: SharedState | None) -> None:
        if state is None or state.epoch <= self._epoch:
            return
        self._epoch = state.epoch
        self.pending = state.pending.read() if state.pending else None
        snapshots.install(self._machine, state.snapshot)
        for member in self._driver.members:  # The state may be older than our last look, so we look again.
            member.looked = 0.0
        self._machine.is_led = self.pending is not None
        self._machine.holds_samples = self._machine.is_waiting
        self._on_change()
