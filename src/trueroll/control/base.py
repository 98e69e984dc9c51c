"""The operator's half of a backend. `Backend` is the half that samples."""

import asyncio
import logging
import math
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from trueroll.control import operations as op
from trueroll.control.updates import Updates
from trueroll.core import TruerollError
from trueroll.core.items import Json

PEER_ROUTE = "/peer"  # On which gateways talk to each other.

log = logging.getLogger("trueroll.control")

# "stalled" is a fault. In the others but "serving", requests wait for a trainer.
Activity = Literal["serving", "paused", "asleep", "updating", "stalled"]


class Control(ABC):
    """Call it on one event loop."""

    def __init__(self, updates: Updates, patience: float) -> None:
        """`patience` is the seconds for which a trainer may be silent in the middle of an update."""
        self._updates = updates
        self._patience = patience
        self._under_way: set[asyncio.Task[op.Report]] = set()
        self._last_activity = -math.inf
        self._silence: asyncio.TimerHandle | None = None

    @abstractmethod
    async def _perform(self, operation: op.Operation) -> op.Report: ...

    @abstractmethod
    def activity(self) -> tuple[Activity, str]:
        """What it is doing, and for "stalled" the cause. Never blocks."""

    @property
    @abstractmethod
    def expects_adapters(self) -> bool:
        """Whether an unknown model name could be a mistyped or unloaded adapter's."""

    async def aclose(self) -> None:
        if self._silence:
            self._silence.cancel()

    async def apply(self, operation: op.Operation) -> op.Report:
        """An operation runs to its end even if its caller leaves, so that nothing stays half done."""
        return await asyncio.shield(self._start(operation))

    def has_interrupted_since(self, moment: float) -> bool:
        """Whether a pause or an update may have aborted samples since this `time.monotonic()`."""
        return self._is_operating or self._last_activity >= moment or self.activity()[0] == "paused"

    def _start(self, operation: op.Operation) -> asyncio.Task[op.Report]:
        task = asyncio.create_task(self._perform(operation))
        self._under_way.add(task)
        task.add_done_callback(self._under_way.remove)
        task.add_done_callback(lambda _: self._note_activity())
        self._note_activity()
        return task

    @property
    def _is_operating(self) -> bool:
        return bool(self._under_way)

    def _note_activity(self) -> None:
        """An operation has begun or ended, so the trainer's silence counts from now."""
        self._last_activity = time.monotonic()
        if self._silence:
            self._silence.cancel()
        if self._updates.open and not self._is_operating:
            self._silence = asyncio.get_running_loop().call_later(self._patience, self._give_up)

    def _give_up(self) -> None:
        def report(task: asyncio.Task[op.Report]) -> None:
            try:
                outcome = " ".join(result.message for result in task.result().results)
            except (TruerollError, asyncio.CancelledError) as error:
                outcome = str(error)
            log.warning(
                "An update was ended after its trainer was silent for %g s. %s", self._patience, outcome
            )

        self._start(op.GiveUp()).add_done_callback(report)


@dataclass(frozen=True, kw_only=True)
class UpstreamStatus:
    url: str
    weight_version: str
    fingerprint: str | None
    problem: str | None  # Why it is out of the pool.


class GatewayControl(Control):
    """The control of a backend whose weights are in other servers."""

    @abstractmethod
    def upstreams(self) -> list[UpstreamStatus]: ...

    @property
    @abstractmethod
    def upstreams_unpickle(self) -> bool:
        """False if all of them are servers of ours."""

    @abstractmethod
    async def ranks(self) -> list[int]:
        """How many each upstream has. In a trainer's group they follow each other in this order."""

    @abstractmethod
    async def settings(self) -> Json:
        """Those of the first healthy upstream, as its /server_info gives them."""

    @abstractmethod
    async def may_be_adapter(self, name: str) -> bool:
        """Whether an upstream serves another model than the base under this name, or ever did."""

    @abstractmethod
    async def add_upstream(self, url: str, own_instance: str = "", *, with_key: bool = True) -> None:
        """Nothing changes if it is in the pool, or is the server that has `own_instance`.

        `with_key` says whether it is sent the upstreams' API key.
        """

    @abstractmethod
    async def remove_upstream(self, url: str) -> None:
        """Its samples go on elsewhere, and those that cannot move end with `abort`."""

    @abstractmethod
    async def answer_peer(self, message: Json) -> Json: ...

    @abstractmethod
    async def repeat_on_peers(self, call: op.Call) -> list[Any]:
        """For a call that concerns each gateway's own requests or members. Returns their answers."""
