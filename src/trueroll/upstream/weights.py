"""Which weights the pool serves, and which upstreams hold them. The others get no samples."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from trueroll.core import BackendError, TruerollError
from trueroll.core.canary import Canary, canaries_agree
from trueroll.upstream.client import Client
from trueroll.upstream.connection import UnavailableError
from trueroll.upstream.evidence import Evidence, find_sources, first_canary, is_front_end, take_canary
from trueroll.upstream.router import Member, Router

log = logging.getLogger("trueroll.upstream")

WAY_BACK = (
    "To bring it back, repeat the update; or give it the weights yourself, and name its URL in the "
    '"upstreams" of POST /update_weight_version.'
)


async def new_member(client: Client) -> Member:
    """For a client that has been probed."""
    version = client.profile.weight_version
    member = Member(client, version or "default", Evidence(version), await find_sources(client))
    member.seen = await _ask(member)
    member.version = member.seen.version or member.version  # A route may tell what its replies do not.
    member.trusted_processes = member.processes
    if member.seen.fingerprint is None:
        member.canary = await first_canary(client)
        if member.canary is None:
            log.warning("The upstream %s gives no steady top logprobs to tell its weights by.", client.url)
    return member


def check_same_weights(members: Sequence[Member]) -> None:
    """At the start nothing says which of two upstreams is right, so the gateway does not choose."""
    first = members[0]
    for other in members[1:]:
        if other.version != first.version:
            how = f"their versions are {first.version!r} and {other.version!r}"
        elif not _alike(first, other):
            how = "their fingerprints differ" if first.seen.fingerprint else "they score a test text apart"
        else:
            continue
        raise BackendError(
            f"The upstreams {first.client.url} and {other.client.url} have different weights: {how}. "
            "Load the same into both, or leave one out."
        )


class PoolWeights:
    def __init__(self, router: Router) -> None:
        first = router.members[0]
        self.version = first.version
        self.fingerprint = first.seen.fingerprint
        self.canary = first.canary
        self.pinned = False  # Then an update that is made without us does not move the pool.
        self.unsettled = False  # In a transfer or asleep. What the upstreams say then proves nothing.
        self._router = router
        self._launch_versions = {"default", first.version}  # Those that a restart may bring back.
        self._launch_canary = first.canary
        self._updated = False  # Since the start.
        self._canaries_due = False
        self._vouched: Collection[Member] = ()  # At the last update. The others are believed first.

    async def confirm(self, member: Member, *, always: bool = False) -> None:
        """Raise unless the server that has begun to answer holds the pool's weights.

        A restarted server is reached only by a new connection, so with none there is nothing to ask.
        Samples that wait here together share one look.
        """
        asked = time.monotonic()
        needed = asked if always or is_front_end(member.sources) else member.client.connection.last_opened
        if member.looked <= needed:
            async with member.lock:
                if member.looked <= needed:
                    await self._look(member)
                    self._settle()
        if member.stale:
            raise UnavailableError(member.stale, busy=True)

    async def check(self, member: Member) -> None:
        async with member.lock:
            if not self.unsettled:
                await self._look(member)
                self._settle()

    def admit(self, member: Member) -> None:
        """A newcomer to the pool. It is believed if nothing tells its weights from the pool's."""
        member.scores_apart = _apart(member.canary, self.canary)
        member.missed_update = self._updated and not self._is_proven(member)
        self._settle()

    async def watch_canary(self, member: Member) -> None:
        """While pinned, look for an update that changed no label. It holds no lock: it may queue."""
        limits = self._router.limits
        while member.canary:
            await asyncio.sleep(limits.health_interval)
            if self.pinned and not (member.stale or member.problem or self.unsettled):
                with suppress(TruerollError):
                    member.scores_apart = _apart(
                        await take_canary(member.client, limits.timeout), self.canary
                    )
                    self._settle()

    async def check_all(self) -> None:
        """At the end of a pause: the upstreams have resumed, and no samples flow yet."""
        async with self.changing(resuming=True):
            await self.compare_canaries()

    async def heard(self, member: Member, version: str, since: float) -> None:
        """A reply to a request that was sent at `since` has named this version."""
        async with member.lock:
            if member.relabelled < since:
                with suppress(TruerollError):  # The health checks see to that.
                    await self._look(member, named=version)
                self._settle()

    @asynccontextmanager
    async def changing(self, *, resuming: bool = False) -> AsyncIterator[None]:
        """Look at every upstream, and then let none be judged until the block ends."""

        async def look(member: Member) -> None:
            try:
                await self._look(member, resuming=resuming)
            except TruerollError as error:
                member.looked, member.problem = 0.0, str(error)

        async with self.held():
            await asyncio.gather(*map(look, self._router.members))
            self._settle()
            yield

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Let no upstream be judged until the block ends."""
        async with AsyncExitStack() as locks:
            for member in self._router.members:
                await locks.enter_async_context(member.lock)
            try:
                yield
            finally:
                self._settle()

    async def move(self, version: str, holders: Collection[Member], vouched: Collection[Member] = ()) -> None:
        """These upstreams have just taken `version`. Call it inside `held`."""
        for member in self._router.members:
            member.missed_update = member not in holders
        for member in holders:
            member.version, member.scores_apart = version, False
            member.lacks.clear()
            member.trusted_processes = member.processes  # As they were before the change.
            if member.seen.version is not None:
                member.seen = replace(member.seen, version=version)
        self.version, self._updated, self._canaries_due = version, True, True
        self._vouched = vouched

        async def refresh(member: Member) -> None:
            member.seen = replace(member.seen, fingerprint=None)
            member.looked = 0.0
            with suppress(TruerollError):  # Its next reply asks again.
                member.seen = await _ask(member)

        await asyncio.gather(*map(refresh, holders))
        printed = [one for one in holders if one.seen.fingerprint and one.seen.version == version]
        before = self.fingerprint
        leader = _leader(printed, lambda one: (one not in vouched, one.seen.fingerprint != before))
        self.fingerprint = leader.seen.fingerprint if leader else None
        if leader is None:
            for member in printed:
                member.missed_update = True

    async def compare_canaries(self) -> None:
        """After an update, leave out those that score apart. Call it inside `changing`."""
        if not self._canaries_due:
            return
        self._canaries_due = False
        scored = []

        async def score(member: Member) -> None:
            if member.canary and not (member.problem or member.paused or self._fault(member)):
                try:
                    member.canary = await take_canary(member.client)
                    scored.append(member)
                except TruerollError as error:
                    log.warning("%s Its scores were not compared after this update.", error)

        await asyncio.gather(*map(score, self._router.members))

        def rank(member: Member) -> tuple[bool, ...]:
            """One that scores as at the launch has restarted; one that scores as before missed the update."""
            changes = (_apart(member.canary, earlier) for earlier in (self._launch_canary, self.canary))
            return member not in self._vouched, *changes

        leader = _leader(scored, rank)
        self.canary = leader.canary if leader else None
        for member in scored:
            member.scores_apart = leader is None or not _alike(member, leader)
            member.missed_update |= leader is None

    async def _look(self, member: Member, *, named: str | None = None, resuming: bool = False) -> None:
        if self.unsettled:
            return
        started = time.monotonic()
        self._record(member, await _ask(member, named))
        if self.fingerprint and member.seen.fingerprint == self.fingerprint:
            member.lacks.clear()
        paused = self._router.paused and not resuming  # A trainer may be at work on the weights.
        can_sample = not (paused or member.paused or self._canaries_due)
        known_wrong = member.missed_update or member.lacks or member.version != self.version
        if member.canary and can_sample and (member.stale or member.restarted) and not known_wrong:
            await self._score(member)
        still_at_launch = not (self._updated or paused)
        if still_at_launch or self._is_proven(member):
            member.trusted_processes = member.processes
        member.looked = started

    async def _score(self, member: Member) -> None:
        member.canary = await take_canary(member.client)
        peers = [one for one in self._router.members if one is not member and one.canary]
        sound = [one for one in peers if not (one.stale or one.problem or one.restarted or one.paused)]
        outdated = self.canary is None or _apart(member.canary, self.canary)
        if outdated and sound and not self.pinned:  # A trainer may have updated all without a word to us.
            with suppress(TruerollError):
                self.canary = await take_canary(sound[0].client)
        member.scores_apart = _apart(member.canary, self.canary)
        # A restart would have brought back the launch weights. Of a front end's workers, only one was scored.
        kept_update = self.canary and _apart(member.canary, self._launch_canary)
        if kept_update and not member.scores_apart and not is_front_end(member.sources):
            member.trusted_processes = member.processes

    def _record(self, member: Member, seen: Evidence) -> None:
        before, member.seen = member.seen, seen
        member.version = seen.version or member.version
        relabelled = seen.version != before.version
        reloaded = before.fingerprint is not None and seen.fingerprint != before.fingerprint
        if relabelled and seen.version == self.version:  # Its operator has brought it up to date.
            member.missed_update = False
        elif (relabelled or reloaded) and (member.version, seen.fingerprint) != self._identity():
            restarted = member.restarted or (relabelled and seen.version in self._launch_versions)
            if not (restarted or member.stale or member.lacks or member.problem or self.pinned):
                log.info(
                    "The upstream %s was updated to %r; the pool follows.", member.client.url, seen.version
                )
                self.version, self.fingerprint, self.canary = member.version, seen.fingerprint, None
                self._updated = True

    def _identity(self) -> tuple[str, str | None]:
        return self.version, self.fingerprint

    def _is_proven(self, member: Member) -> bool:
        """Whether it shows the pool's weights by something that a restart would have lost."""
        if self.fingerprint and member.seen.fingerprint:
            return member.seen.fingerprint == self.fingerprint
        return member.seen.version == self.version and self.version not in self._launch_versions

    def _fault(self, member: Member) -> str | None:
        if member.seen.version not in (None, self.version):
            return f"has the weight version {member.seen.version!r}, where the pool's is {self.version!r}"
        if self.fingerprint and member.seen.fingerprint:
            if member.seen.fingerprint == self.fingerprint:
                return None
            return f"has weights with the fingerprint {member.seen.fingerprint}, not {self.fingerprint}"
        if member.lacks:
            return "failed a part of a weight update, or has discarded its weights and got no new ones"
        if member.missed_update:
            return "is not known to have taken the last weight update"
        if member.scores_apart:
            return "scores a test text otherwise than the pool's weights do"
        if member.restarted and (self._updated or self._router.paused) and not self._is_proven(member):
            return "may have restarted, or has a new worker, and so may hold its launch weights"
        if member.version != self.version:
            return f"was last given the weight version {member.version!r}, not {self.version!r}"
        return None

    def _settle(self) -> None:
        for member in self._router.members:
            url, fault = member.client.url, self._fault(member)
            if fault and not member.stale:
                log.warning("The upstream %s %s. It gets no samples. %s", url, fault, WAY_BACK)
            elif member.stale and not fault:
                log.info("The upstream %s has the pool's weights again, %r.", url, self.version)
            member.stale = fault and f"The upstream {url} {fault}."
        self._router.dispatch()


async def _ask(member: Member, named: str | None = None) -> Evidence:
    """`named`, the version in a reply, stands in where no route tells it."""
    fields: dict[str, Any] = {"version": named or member.seen.version}
    for source in member.sources:
        if not (told := await source(member.client.connection)):
            raise UnavailableError(
                f"The upstream {member.client.url} no longer says which weights it has. Start it with the "
                "flags that it had."
            )
        fields |= told
    return Evidence(**fields)


def _apart(first: Canary | None, second: Canary | None) -> bool:
    return first is not None and second is not None and not canaries_agree(first, second)


def _alike(first: Member, second: Member) -> bool:
    if first.seen.fingerprint and second.seen.fingerprint:
        return first.seen.fingerprint == second.seen.fingerprint
    return not _apart(first.canary, second.canary)


def _leader(members: Sequence[Member], rank: Callable[[Member], tuple[bool, ...]]) -> Member | None:
    """The one to believe: by rank, and then by how many are like it. None if that leaves it open."""
    merit = {one: (*rank(one), sum(_alike(one, other) for other in members)) for one in members}
    best = [one for one in members if merit[one] == max(merit.values())]
    return best[0] if best and all(_alike(best[0], other) for other in best) else None
