"""A gateway's side of the control plane: one operation at a time, and the pool's members."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from typing import Any

from trueroll.chat import Tokenizer
from trueroll.control import operations as op
from trueroll.control.base import Activity, GatewayControl, UpstreamStatus
from trueroll.control.commands import Outcomes, Verdict, send
from trueroll.control.replicas import Health
from trueroll.core import OverloadedError, RequestError, TruerollError
from trueroll.gateway.clients.connection import Connection, UnavailableError, root_url
from trueroll.gateway.clients.dialects import model_cards, other_models
from trueroll.gateway.pool import forwarding
from trueroll.gateway.pool.balancer import Member
from trueroll.gateway.pool.driver import Driver
from trueroll.gateway.pool.health import Watch
from trueroll.gateway.pool.launch import ranks_of, settings_of
from trueroll.gateway.pool.peers import Peers
from trueroll.protocols.wire import Json

log = logging.getLogger("trueroll.gateway")

_MOST_WARNINGS = 100  # About model names that no upstream serves.

# From a URL, and whether it is sent the key, to a member that fits the pool.
Connect = Callable[[str, bool], Awaitable[Member]]


class PoolControl(GatewayControl):
    def __init__(self, driver: Driver, connect: Connect, tokenizer: Tokenizer | None) -> None:
        super().__init__(driver.machine.updates, driver.limits.timeout)
        self._driver, self._machine, self._members = driver, driver.machine, driver.members
        self._connect, self._tokenizer = connect, tokenizer
        self._watches = {member: Watch(driver, member, tokenizer) for member in self._members}
        self._peers: Peers | None = None
        self._following: asyncio.Task[None] | None = None
        self._peer_problem: str | None = None
        self._listing_lock = asyncio.Lock()
        self._listed = 0.0  # When the upstreams' models were last asked for.
        self._lists_adapters = False
        self._unknown_models: set[str] = set()

    def join_peers(self, urls: Sequence[str], api_key: str | None) -> None:
        """Call it before the server listens. No sample starts until the others have told us their state."""
        connections = [Connection(url, api_key, timeout=self._driver.limits.timeout) for url in urls]
        self._peers = self._driver.peers = Peers(self._driver, connections, self._note_activity)
        self._following = asyncio.create_task(self._follow(self._peers))

    async def _follow(self, peers: Peers) -> None:
        while True:
            try:
                await peers.poll()
                if peers.pending and peers.leader is None:
                    async with self._leading():
                        log.info(
                            "This gateway and its peers agree on the weights %r.", self._machine.ledger.label
                        )
                    self._note_activity()  # The interrupted call may have opened an update.
                self._peer_problem = None
            except TruerollError as error:
                if self._peer_problem is None:
                    log.error("%s", error)
                self._peer_problem = str(error)

    @property
    def _is_operating(self) -> bool:
        return super()._is_operating or (self._peers is not None and self._peers.leader is not None)

    def failure(self) -> str | None:
        is_led = self._peers is not None and self._peers.holds_samples
        return self._peer_problem or (None if is_led else self._machine.failure())

    async def answer_peer(self, message: Json) -> Json:
        if self._peers is None:
            raise RequestError("This gateway was started without --peer.")
        return await self._peers.answer(message)

    async def repeat_on_peers(self, call: op.Call) -> list[Any]:
        return await self._peers.repeat(call) if self._peers else []

    async def aclose(self) -> None:
        await super().aclose()
        if self._peers and self._following:
            self._following.cancel()
            await asyncio.wait([self._following])
            await self._peers.aclose()
        await asyncio.gather(*(watch.aclose() for watch in self._watches.values()))

    @property
    def expects_adapters(self) -> bool:
        return self._machine.adapters.were_changed or self._lists_adapters

    def activity(self) -> tuple[Activity, str]:
        machine, serving = self._machine, [member for member in self._members if member.is_serving]
        if machine.asleep:
            return "asleep", ""
        if machine.updates.open or machine.ledger.in_flux:
            return "updating", ""
        if self._peers and self._peers.holds_samples and not machine.paused:
            return "updating", ""
        if machine.paused or (serving and all(member.is_frozen for member in serving)):
            return "paused", ""
        if serving and not any(member.health is Health.UP for member in serving):
            return "stalled", f"No upstream is sampling. {serving[0].health_problem}"
        return "serving", ""

    # Operations.

    async def _perform(self, operation: op.Operation) -> op.Report:
        operation = await self._as_upstreams_read_it(operation)
        shares = {}
        if len(members := list(self._members)) > 1 and forwarding.depends_on_ranks(operation):
            parts = forwarding.split_by_rank(operation, await self.ranks())
            shares[operation.call] = dict(zip(members, parts, strict=True))
        if isinstance(operation, op.SetVersion) and operation.abort_running:
            for relay in self._driver.relays:
                relay.interrupt("abort")
            await self.repeat_on_peers(op.Call("/abort_requests", {}))
        if isinstance(operation, op.IsSleeping | op.PassOn):  # These need not wait for an update.
            return self._report(operation, await self._driver.run(send(operation, members), shares), False)
        async with self._leading():
            was_open = self._updates.open is not None
            outcomes = await self._lead(operation, shares)
            return self._report(operation, outcomes, was_open and not self._updates.open)

    @asynccontextmanager
    async def _leading(self) -> AsyncIterator[None]:
        """One operation at a time, on all gateways. That also keeps collective calls in one order."""
        async with self._driver.operating, self._peers.leading() if self._peers else nullcontext():
            await self._driver.stand_back()
            if self._peers and (interrupted := self._peers.pending):
                await self._driver.run(self._machine.recover(interrupted), peers=self._peers)
                await self._peers.announce(None)
            yield

    async def _lead(self, operation: op.Operation, shares: Mapping[op.Call | None, Any]) -> Outcomes:
        if self._peers is None:
            return await self._driver.run(self._machine.perform(operation), shares)
        await self._peers.announce(operation)
        try:
            return await self._driver.run(self._machine.perform(operation), shares, self._peers)
        finally:
            await self._peers.announce(None)

    async def _as_upstreams_read_it(self, operation: op.Operation) -> op.Operation:
        match operation:
            case op.SetVersion():
                return replace(operation, vouched=tuple(map(root_url, operation.vouched)))
            case op.Sleep(call=op.Call(path="/sleep")) if operation.level and self.upstreams_unpickle:
                return replace(operation, tags=op.MEMORY_TAGS)  # vLLM reads no tags here.
            case op.Sleep(call=op.Call(path="/release_memory_occupation")):
                settings = await self.settings()
                is_sglang = self._members[0].client.kind == "sglang"
                frees = settings.get("enable_memory_saver") and not settings.get("enable_weights_cpu_backup")
                tags = operation.tags if is_sglang else operation.tags - {"cuda_graph"}
                return replace(operation, level=2 if frees else 1, tags=tags, running="recompute")
        return operation

    def _report(self, operation: op.Operation, outcomes: Outcomes, ended_update: bool) -> op.Report:
        members = [member for member in self._machine.replicas if member in outcomes] or list(outcomes)
        answers = [outcomes[member].answer for member in members]
        results = []
        for member, answer in zip(members, answers, strict=True):
            if forwarding.checksums_differ(answers[0], answer):
                results.append(op.Result(member.url, False, f"Its checksums differ from {members[0].url}'s."))
            else:
                results.append(op.Result(member.url, outcomes[member].done, outcomes[member].message))
        # A client may repeat a call that all have failed, but must not repeat one that some have taken.
        verdicts = {outcome.verdict for outcome in outcomes.values()}
        if isinstance(operation, op.ResetCache) and operation.may_fail and not ended_update:
            status = 200
        elif verdicts == {Verdict.NO_ROUTE}:
            status = 404
        else:
            status = 500 if verdicts <= {Verdict.LOST, Verdict.SKIPPED} else 400
        return op.Report(results, forwarding.merged_answer(answers), status)

    # The upstreams.

    def upstreams(self) -> list[UpstreamStatus]:
        return [
            UpstreamStatus(
                url=member.url,
                weight_version=member.seen.version
                or ("unknown" if member.weights_problem else self._machine.ledger.label),
                fingerprint=member.seen.text_fingerprint,
                problem=member.problem,
            )
            for member in self._members
        ]

    @property
    def upstreams_unpickle(self) -> bool:
        return not all(member.client.profile.is_trueroll for member in self._members)

    async def ranks(self) -> list[int]:
        return await asyncio.gather(*map(ranks_of, self._members))

    async def settings(self) -> Json:
        return await settings_of(min(self._members, key=lambda member: member.is_down))

    async def may_be_adapter(self, name: str) -> bool:
        """An adapter may have been loaded without us just now, so a new name is looked up each time."""
        asked, known = time.monotonic(), self._machine.adapters.known
        if name not in known:
            async with self._listing_lock:
                if self._listed <= asked:  # Requests that wait here together share one look.
                    await self._list_models()
        is_new = name not in known | self._unknown_models
        if is_new and not self.expects_adapters and len(self._unknown_models) < _MOST_WARNINGS:
            self._unknown_models.add(name)
            log.warning("No upstream serves the model %.200r. The base model answers for it.", name)
        return name in known

    async def _list_models(self) -> None:
        async def listed(member: Member) -> bool:
            try:
                cards = await model_cards(member.client.connection)
            except UnavailableError:
                return False
            self._machine.adapters.known.update(other_models(cards, member.client.profile.model))
            self._lists_adapters |= any(card.get("parent") for card in cards)
            return True

        started = time.monotonic()
        if not any(await asyncio.gather(*(listed(member) for member in self._members if not member.is_down))):
            raise OverloadedError("No upstream says which models it serves. Send the request again later.")
        self._listed = started

    async def add_upstream(self, url: str, own_instance: str = "", *, with_key: bool = True) -> None:
        async with self._driver.operating:
            if self._find(url):
                return
            if self._machine.holds_samples:
                raise OverloadedError("The pool is paused, asleep or in an update. Add the upstream later.")
            member = await self._connect(url, with_key)
            if own_instance in (member.seen.processes or ()):
                await member.client.connection.aclose()
                return
            self._machine.admit(member)
            self._watches[member] = Watch(self._driver, member, self._tokenizer)
            await self._driver.run(self._machine.verify(member))

    async def remove_upstream(self, url: str) -> None:
        """It waits for no operation: closing the connection ends one that hangs on this upstream."""
        if (member := self._find(url)) is None:
            raise RequestError(f"{root_url(url)} is none of the upstreams.", "url")
        if len(self._members) == 1:
            raise RequestError(f"{member.url} is the last upstream; add another first.", "url")
        self._members.remove(member)
        await self._watches.pop(member).aclose()
        await self._driver.vacate([member], "evict")
        await member.client.connection.aclose()

    def _find(self, url: str) -> Member | None:
        return next((member for member in self._members if member.url == root_url(url)), None)
