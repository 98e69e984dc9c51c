"""Pauses and weight updates, passed on to each upstream that has a route for them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from trueroll.core import Backend, BackendError, PauseMode, RequestError, TruerollError, UpdateResult
from trueroll.upstream.connection import NoRouteError, UnavailableError, root_url
from trueroll.upstream.relay import Relay
from trueroll.upstream.router import Member, PoolLimits, Router
from trueroll.upstream.transfer import Transfer, next_version
from trueroll.upstream.weights import WAY_BACK, PoolWeights

log = logging.getLogger("trueroll.upstream")
T = TypeVar("T")

_NO_ROUTE = "It has no route for this."
_BY_US = "It has no route for this, or is down; the gateway does it for the requests that pass through."


class PoolControl(Backend):
    """The half of UpstreamPool that an operator calls.

    No sample starts (`Router.paused`) while the upstreams are paused, asleep or part way through a transfer.
    """

    def __init__(self, members: Sequence[Member], limits: PoolLimits) -> None:
        self._router = Router(members, limits)
        self._weights = PoolWeights(self._router)
        self._relays: set[Relay] = set()
        self._lock = asyncio.Lock()
        self._paused = False
        self._paused_by_trainer = False  # And not by us, for the length of an update.
        self._asleep: frozenset[str] = frozenset()  # The tags that are still to be woken.
        self._transfer: Transfer | None = None
        self._written: set[str] = set()  # The names of all tensors that transfers have changed.

    async def pause(self, mode: PauseMode = "abort") -> list[UpdateResult]:
        async def step() -> list[UpdateResult]:
            self._paused_by_trainer = True
            return await self._pause(mode)

        return await self._alone(step())

    async def resume(self) -> list[UpdateResult]:
        return await self._alone(self._resume())

    async def reset_prefix_cache(self, *, running: bool = False, external: bool = False) -> bool:
        async def reset(member: Member) -> None:
            if running or external:
                await member.client.reset_more_kv(running=running, external=external)
            else:
                await member.client.reset_prefix_cache()

        def ends_buckets() -> bool:
            transfer = self._transfer
            return bool(transfer and transfer.names and not (transfer.in_session or self._paused_by_trainer))

        async def close() -> list[UpdateResult]:
            return await self._close_transfer() if ends_buckets() else []

        results = await self._each("Resetting the cache", reset)
        # A trainer that has not paused says so that its last bucket is in.
        closing = await self._alone(close()) if ends_buckets() else []
        if failures := [f"{one.target}: {one.message}" for one in closing if not one.success]:
            # Not False, after which a client flushes again and hears no more of it.
            raise RequestError(f"The update that this flush ends has failed. {' '.join(failures)}")
        return all(result.success for result in results)

    async def set_weight_version(self, version: str) -> list[UpdateResult]:
        return await self.vouch_for((), version)

    async def vouch_for(self, urls: Collection[str], version: str) -> list[UpdateResult]:
        """Also how a trainer that loads weights into the upstreams by itself tells us their version.

        An upstream with other weights keeps its label and stays out, unless its URL is vouched for.
        """
        weights = self._weights
        members = {one.client.url: one for one in self._router.members}
        urls = set(map(root_url, urls))
        if unknown := urls - members.keys():
            raise RequestError(f"{min(unknown)} is none of the upstreams, {', '.join(members)}.", "upstreams")
        vouched, holders = [members[url] for url in urls], []

        async def relabel(member: Member) -> str | None:
            same_print = weights.fingerprint is not None and member.seen.fingerprint == weights.fingerprint
            if member.problem and member.sources:
                raise BackendError(f"{member.problem} Its weights cannot be checked.")
            if member.stale and not same_print and member not in vouched:
                raise BackendError(f"{member.stale} A new label would not change that. {WAY_BACK}")
            if member.stale and not same_print and weights.fingerprint and version == weights.version:
                raise BackendError(f"{member.stale} Its fingerprint is not that of {version!r}.")
            note = await _set_version(member, version)
            member.version, member.relabelled = version, time.monotonic()
            holders.append(member)
            return note

        async def update() -> list[UpdateResult]:
            if (transfer := self._transfer) and (transfer.in_session or transfer.names) and not vouched:
                transfer.version = version  # It names the weights that are on their way.
                return await self._label(self._router.members, version)
            async with weights.changing():
                results = await self._each("Setting the weight version", relabel)
                if holders:
                    await weights.move(version, holders, vouched)
                if not self._router.paused:
                    await weights.compare_canaries()
            return self._with_verdicts(results)

        return await self._alone(update())

    async def load_weights(
        self, path: str, version: str | None = None, running: PauseMode = "recompute"
    ) -> list[UpdateResult]:
        """The upstreams read `path`. One that fails is left out, unless all refuse and so nothing changes."""
        loaded: list[Member] = []

        async def load(member: Member, label: str) -> None:
            try:
                finished = await member.client.load_weights(path, label)
            except UnavailableError:
                member.missed_update = True  # It may have either, or half of each.
                await self._evict([member])
                raise
            member.version, member.relabelled = label, time.monotonic()
            loaded.append(member)
            if not finished:
                await member.client.finish_update(label)

        async def update() -> list[UpdateResult]:
            try:
                await self._pause(running)
                async with self._weights.changing():
                    label = self._weights.version if version is None else version
                    results = await self._each("Loading weights", lambda member: load(member, label))
                    done = {result.target for result in results if result.success}
                    if holders := [one for one in loaded if one.client.url in done] or loaded:
                        await self._weights.move(label, holders)
                        if self._transfer:  # What it had written is gone.
                            self._transfer = Transfer()
            finally:
                if not self._paused_by_trainer:
                    await self._resume()
            return self._with_verdicts(results)

        return await self._alone(update())

    def _with_verdicts(self, results: list[UpdateResult]) -> list[UpdateResult]:
        """An upstream's own word of success does not count if its weights then prove to be others."""
        return [
            UpdateResult(result.target, False, member.stale) if result.success and member.stale else result
            for member, result in zip(self._router.members, results, strict=True)
        ]

    async def _pause(self, mode: PauseMode) -> list[UpdateResult]:
        router = self._router
        was_paused, self._paused, router.paused = self._paused, True, True
        await asyncio.sleep(0)  # A sample that was just given room starts its attempt.
        if mode == "abort":
            for relay in self._relays:
                if relay.member:
                    relay.interrupt("abort")
        if was_paused:
            return [UpdateResult(member.client.url, True, "Already paused.") for member in router.members]

        async def hold(member: Member) -> str | None:
            if mode in ("abort", "wait"):
                await _idle(member)
            try:
                member.paused = True  # Even if its answer is lost, it may need a resume.
                await member.client.pause(mode)
            except TruerollError as error:
                member.paused = not isinstance(error, RequestError)
                for relay in self._relays:  # We stop them ourselves. Those that cannot move finish first.
                    if relay.member is member and relay.movable:
                        relay.interrupt("pause")
                await _idle(member)
                if not (isinstance(error, NoRouteError) or member.problem):
                    raise
                return _BY_US
            return None

        return await self._each("Pausing", hold)

    async def _resume(self) -> list[UpdateResult]:
        async def release(member: Member) -> str | None:
            try:
                await member.client.resume()
            except TruerollError as error:
                member.paused &= not isinstance(error, RequestError)
                if not (isinstance(error, NoRouteError) or member.problem):
                    raise
                return _BY_US
            member.paused = False
            return None

        transfer = self._transfer
        holders = await self._seal(transfer) if transfer else []
        results = await self._each("Resuming", release)
        for member, result in zip(self._router.members, results, strict=True):
            if member.paused:  # Its health checks try again.
                member.problem = f"The upstream {member.client.url} could not be resumed."
            if transfer and not result.success:  # Our engine takes the buckets now, or refuses them.
                transfer.record_loss(member)
        if transfer:
            await self._adopt(transfer, holders)
        self._paused = self._paused_by_trainer = False
        await self._reopen()
        return self._with_verdicts(results) if transfer and transfer.names else results

    async def _reopen(self) -> None:
        """Let samples flow, if nothing holds them any longer."""
        if not (self._paused or self._asleep or self._transfer):
            await self._weights.check_all()
            self._router.paused = False
            self._router.dispatch()

    def _set_asleep(self, tags: frozenset[str]) -> None:
        self._asleep = tags
        self._weights.unsettled = bool(tags or self._transfer)

    async def _vacate(self, mode: str) -> None:
        """Leave the upstreams with no sample of ours. The modes are those of vLLM's /sleep."""
        self._router.paused = True
        await asyncio.sleep(0)  # A sample that was just given room starts its attempt.
        can_finish = not self._paused
        for relay in self._relays:
            if relay.member is None or (can_finish and mode == "wait"):
                continue
            if mode == "abort" or not (relay.movable or can_finish):
                relay.interrupt("abort")
            elif relay.movable:
                relay.interrupt("pause")
        await asyncio.gather(*map(_idle, self._router.members))

    async def _open_transfer(self) -> Transfer:
        """Nothing is sampled from weights that are half written, whether or not the trainer has paused."""
        if self._transfer is None:
            if not self._router.paused:
                await self._pause("recompute")
            async with self._weights.changing():
                for member in self._router.members:
                    if member.stale:
                        member.lacks |= self._written
                self._transfer, self._weights.unsettled = Transfer(), True
        return self._transfer

    async def _close_transfer(self) -> list[UpdateResult]:
        """Returns the results of resuming, if the pause was ours."""
        if self._paused and not self._paused_by_trainer:
            await self._drop_old_kv()
            return await self._resume()
        if transfer := self._transfer:
            await self._adopt(transfer, await self._seal(transfer))
            await self._reopen()
        return []

    async def _drop_old_kv(self) -> None:
        """An upstream that keeps its prefix cache would sample from both sets of weights."""

        async def reset(member: Member) -> None:
            with suppress(NoRouteError):
                await member.client.reset_prefix_cache()

        results = await self._each("Resetting the cache", reset)
        for member, result in zip(self._router.members, results, strict=True):
            if self._transfer and not result.success:
                self._transfer.record_loss(member)

    async def _seal(self, transfer: Transfer) -> list[Member]:
        """Before any upstream goes on: returns those with the new weights, and clears out the others."""
        members = self._router.members
        if transfer.in_session:  # The trainer has given up.
            for member in members:
                transfer.record_loss(member)
        holders = transfer.holders(members)
        if holders and transfer.version is None:
            version = next_version(self._weights.version)
            results = await self._label(holders, version)
            if any(result.success for result in results):  # Else none has the route, and the label stays.
                transfer.version = version
                for member, result in zip(holders, results, strict=True):
                    if not result.success:
                        transfer.record_loss(member)
        for member in holders:
            if not member.lacks:
                member.version, member.relabelled = transfer.version or member.version, time.monotonic()
        await self._evict([member for member in members if member.lacks])
        return holders

    async def _evict(self, members: Collection[Member]) -> None:
        """Their samples go on elsewhere, start again, or end with `abort`."""
        while any(member.running for member in members):
            for relay in self._relays:
                if relay.member in members:
                    relay.interrupt("pause")
            await asyncio.sleep(0.005)

    async def _adopt(self, transfer: Transfer, holders: Collection[Member]) -> None:
        self._written |= transfer.names
        async with self._weights.held():
            if holders := [member for member in holders if not member.lacks]:
                await self._weights.move(transfer.version or self._weights.version, holders)
        self._transfer, self._weights.unsettled = None, False
        if transfer.names:
            async with self._weights.changing():  # Its look tells what those that failed now hold.
                pass
        self._set_asleep(self._asleep)

    async def _label(self, members: Sequence[Member], version: str) -> list[UpdateResult]:
        return await self._each("Labelling", lambda member: _set_version(member, version), members=members)

    async def _alone(self, step: Coroutine[Any, Any, T]) -> T:
        """One step at a time, each to its end: a caller that hangs up must not leave the pool half paused."""

        async def locked() -> T:
            async with self._lock:
                return await step

        return await asyncio.shield(locked())

    async def _each(
        self,
        what: str,
        step: Callable[[Member], Awaitable[str | None]],
        *,
        members: Sequence[Member] | None = None,
        quiet: bool = False,
    ) -> list[UpdateResult]:
        async def one(member: Member) -> UpdateResult:
            try:
                result = UpdateResult(member.client.url, True, await step(member) or "Done.")
            except TruerollError as error:
                message = _NO_ROUTE if isinstance(error, NoRouteError) else str(error)
                result = UpdateResult(member.client.url, False, message)
            level = (logging.DEBUG if quiet else logging.INFO) if result.success else logging.WARNING
            log.log(level, "%s at %s: %s", what, result.target, result.message)
            return result

        return await asyncio.gather(*map(one, members or self._router.members))


async def _set_version(member: Member, version: str) -> str | None:
    try:
        await member.client.set_weight_version(version)
    except NoRouteError:
        if member.seen.version is not None:
            raise  # Its replies would go on naming the old one.
        return _BY_US
    return None


async def _idle(member: Member) -> None:
    while member.running:
        await asyncio.sleep(0.005)
