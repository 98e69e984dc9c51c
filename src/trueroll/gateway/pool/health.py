"""Watching the upstreams: health checks, silent requests, and an upstream's return to the pool."""

import asyncio
import time
from contextlib import suppress

from trueroll.chat import Tokenizer
from trueroll.control.replicas import CURRENT, Health
from trueroll.control.upkeep import CheckResult, Upkeep
from trueroll.core import BackendError, RequestError, TruerollError
from trueroll.gateway.clients.connection import UnavailableError
from trueroll.gateway.clients.probe import probe
from trueroll.gateway.pool.balancer import Member
from trueroll.gateway.pool.driver import CHECK_SECONDS, Driver
from trueroll.gateway.pool.members import behaviour

_PAUSED_INTERVAL = 0.25  # Seconds between looks at an upstream that somebody else has paused.


async def watch_silence(driver: Driver) -> None:
    """End attempts that hang. Time under a pause does not count."""
    limits = driver.limits
    while True:
        await asyncio.sleep(min(limits.timeout, limits.health_interval) / 4)
        now = time.monotonic()
        for relay in driver.relays:
            if (member := relay.member) is None:
                continue
            patience = min(limits.timeout, CHECK_SECONDS) if member.is_down else limits.timeout
            if member.health is Health.PAUSED or (member.paused_by_us and driver.machine.holds_samples):
                relay.last_heard = now
            elif now - relay.last_heard > patience:
                silence = f"The upstream {member.url} was silent for {patience:g} s"
                relay.interrupt(UnavailableError(f"{silence} (see --upstream-timeout)."))


class Watch:
    """The health checks of one upstream, and the loads that bring it back."""

    def __init__(self, driver: Driver, member: Member, tokenizer: Tokenizer | None) -> None:
        self._driver, self._member, self._tokenizer = driver, member, tokenizer
        self._upkeep = Upkeep(driver.machine, member)
        self._expected = behaviour(member.client)
        self._restoring: asyncio.Task[None] | None = None
        self._checks = asyncio.create_task(self._run())

    async def aclose(self) -> None:
        tasks = [task for task in (self._checks, self._restoring) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    async def _run(self) -> None:
        driver = self._driver
        while True:
            await self._sleep()
            self._upkeep.note_health(*await self._check())
            driver.settle()
            await driver.run(self._upkeep.watch_canary())
            if not (driver.operating.locked() or driver.holds_samples or self._restoring in driver.restoring):
                self._restoring = asyncio.create_task(driver.run(self._upkeep.restore()))
                driver.restoring.add(self._restoring)
                self._restoring.add_done_callback(driver.restoring.remove)

    async def _sleep(self) -> None:
        interval = self._driver.limits.health_interval
        due = time.monotonic() + interval
        while time.monotonic() < due:
            await asyncio.sleep(min(interval, _PAUSED_INTERVAL))
            if self._member.health is Health.PAUSED:
                return

    async def _check(self) -> tuple[CheckResult, str]:
        member = self._member
        result, problem = await self._ask_health()
        try:
            await self._driver.look(member)
        except TruerollError as error:
            return "unreachable", str(error)
        is_out = member.is_down or member.holding is not CURRENT
        if result == "passed" and is_out and self._upkeep.may_check_health and not member.seen.paused:
            try:
                await self._probe_again()
            except TruerollError as error:
                return "failed", str(error)
        return result, problem

    async def _ask_health(self) -> tuple[CheckResult, str]:
        member, seconds = self._member, min(self._driver.limits.timeout, CHECK_SECONDS)
        path = "/health" if self._upkeep.may_check_health else "/v1/models"
        try:
            async with asyncio.timeout(seconds):
                with suppress(RequestError):  # Any answer will do from a server without the route.
                    await member.client.connection.call(path, timeout=2 * seconds)
        except TimeoutError:
            # Where a look asks nothing, nothing tells a pause from a hang.
            result: CheckResult = "hung" if member.sources else "failed"
            return result, f"The upstream {member.url} gave no answer to {path} in {seconds:g} s."
        except TruerollError as error:
            return "failed", str(error)
        return "passed", ""

    async def _probe_again(self) -> None:
        """What is back at this address may be another server."""
        member, client = self._member, self._member.client
        tenures = len(member.tenures)
        trial = type(client)(client.connection, client.profile)
        profile = await probe(trial, self._tokenizer)
        if behaviour(trial) != self._expected:
            raise BackendError(
                f"The upstream {client.url} was {self._expected} and is now {behaviour(trial)}."
            )
        client.profile, member.settings = profile, None
        if profile.weight_version not in (None, member.seen.version) and len(member.tenures) == tenures:
            await self._driver.look(member, profile.weight_version)
