"""Several gateways over one pool of upstreams, as one service. None of them is special.

The gateway that gets a control call leads it. It locks the others, takes the newest state that any of them
has, tells them what it is about to do, runs the operation, and hands them the new state. Each gateway also
asks the others how they are, twice a second. If a leader has died, its operation is still `pending` in the
state, and whoever locks the rest next settles it first.
"""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal

from pydantic import BaseModel

from trueroll.control import commands, snapshots
from trueroll.control import operations as op
from trueroll.control.base import PEER_ROUTE
from trueroll.control.snapshots import SavedOperation, Snapshot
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
    state: SharedState | None = None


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
        self._followers: list[Connection] = []  # While we lead.
        self._epoch = 0
        self.pending: op.Operation | None = op.Settle()  # At the start we do not know the pool's state.
        self._polled = time.monotonic()

    @property
    def holds_samples(self) -> bool:
        is_lapsed = time.monotonic() - self._polled > _LEASE_SECONDS
        return self.leader is not None or self.pending is not None or is_lapsed

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.aclose() for connection in self._connections))

    # As the leader.

    @asynccontextmanager
    async def leading(self) -> AsyncIterator[None]:
        """Hold the driver's own lock around it."""
        try:
            while not await self._try_to_lock():
                await self._unlock()
                await asyncio.sleep(random.uniform(0.005, 0.05))
            yield
        finally:
            await self._unlock()

    async def _try_to_lock(self) -> bool:
        if self.leader is not None:
            return False
        self.leader = self._name
        answers = await self._ask_all(
            self._connections, Message(kind="lock", sender=self._name, epoch=self._epoch)
        )
        self._followers = [peer for peer, answer in answers.items() if answer.leader == self._name]
        if len(self._followers) < len(answers):
            return False
        for answer in answers.values():
            self._install(answer.state)
        self._machine.is_led = False
        return True

    async def announce(self, pending: op.Operation | None) -> None:
        """Hand our state to the others, with what we do next."""
        self._epoch, self.pending = self._epoch + 1, pending
        await self._ask_all(self._followers, Message(kind="state", sender=self._name, state=self._state()))

    async def vacate(self, command: commands.Vacate) -> None:
        urls = [replica.url for replica in command.replicas]
        message = Message(kind="vacate", sender=self._name, vacate=(urls, command.how, command.lora_name))
        draining = self._driver.limits.timeout if command.how in ("wait", "move") else 0
        await self._ask_all(self._followers, message, draining + _SILENT_SECONDS)

    async def _unlock(self) -> None:
        if self.leader == self._name:
            followers, self._followers = self._followers, []
            await self._ask_all(followers, Message(kind="unlock", sender=self._name))
            self.leader = None
            self._driver.settle()

    async def _ask_all(
        self, peers: Sequence[Connection], message: Message, seconds: float = _SILENT_SECONDS
    ) -> dict[Connection, Answer]:
        """The answers of those that are alive."""
        body = message.model_dump_json().encode()

        async def ask(peer: Connection) -> Answer | None:
            try:
                async with asyncio.timeout(seconds):
                    answer = Answer.model_validate(await peer.call(PEER_ROUTE, body, timeout=2 * seconds))
            except (TimeoutError, UnavailableError):
                return None
            except TruerollError as error:  # It is alive, and would go on sampling through an update.
                raise BackendError(
                    f"The gateway {peer.url} does not take this one as its peer. Give each of them --peer, "
                    f"and the same --api-key or --trust-network. {error}"
                ) from None
            return None if answer.sender == self._name else answer  # --peer may list every gateway.

        answers = await asyncio.gather(*map(ask, peers))
        return {peer: answer for peer, answer in zip(peers, answers, strict=True) if answer}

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
            await self._act_on(message)
        is_newer = message.kind in ("poll", "lock") and self._epoch > message.epoch
        # In the middle of our own operation, the machine is not in a state that another could go on from.
        state = self._state() if is_newer and self.leader != self._name else None
        return Answer(sender=self._name, leader=self.leader, state=state).model_dump(mode="json")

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
        is_leading = any(answer.sender == answer.leader == leader for answer in answers)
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
        self._machine.is_led = self.pending is not None
        self._machine.holds_samples = self._machine.is_waiting
        self._on_change()
