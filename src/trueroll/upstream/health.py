"""Watching the upstreams: health checks, silent requests, and an upstream's return to the pool."""

import asyncio
import logging
import time
from collections.abc import Collection
from contextlib import suppress

from trueroll.chat import Tokenizer
from trueroll.core import BackendError, RequestError, TruerollError
from trueroll.upstream.client import Client
from trueroll.upstream.connection import UnavailableError
from trueroll.upstream.probe import probe
from trueroll.upstream.relay import Relay
from trueroll.upstream.router import Member, Router
from trueroll.upstream.weights import PoolWeights

log = logging.getLogger("trueroll.upstream")

_STRIKES = 2  # Failed checks in a row that take an upstream out.
_CHECK_SECONDS = 10.0


def behaviour(client: Client) -> str:
    """What the members of one pool must have in common, for a sample to move between them."""
    profile = client.profile
    masks = "with" if profile.returns_masks else "without"
    return f"{client.kind} ({profile.logprobs_mode} in {profile.convention}'s meaning, {masks} masks)"


async def watch_silence(router: Router, relays: Collection[Relay]) -> None:
    """End attempts that hang. Time under a pause does not count."""
    limits = router.limits
    while True:
        await asyncio.sleep(min(limits.timeout, limits.health_interval) / 4)
        now = time.monotonic()
        for relay in relays:
            if (member := relay.member) is None:
                continue
            patience = min(limits.timeout, _CHECK_SECONDS) if member.problem else limits.timeout
            if member.paused and router.paused:
                relay.last_heard = now
            elif now - relay.last_heard > patience:
                silence = f"The upstream {member.client.url} was silent for {patience:g} s"
                relay.interrupt(UnavailableError(f"{silence} (see --upstream-timeout)."))


async def watch_health(
    router: Router, weights: PoolWeights, member: Member, tokenizer: Tokenizer | None
) -> None:
    client, expected, strikes = member.client, behaviour(member.client), 0
    timeout = min(router.limits.timeout, _CHECK_SECONDS)
    while True:
        await asyncio.sleep(router.limits.health_interval)
        if router.paused:  # SGLang checks its health by sampling a token, so only a restart is looked for.
            with suppress(TruerollError):
                await client.connection.call("/v1/models", timeout=timeout)
                await weights.check(member)
            continue
        try:
            with suppress(RequestError):  # Any answer will do from a server without the route.
                await client.connection.call("/health", timeout=timeout)
            if member.paused and not router.paused:  # It missed the resume.
                await client.resume()
                member.paused = False
            if member.problem or member.stale:
                await _probe_again(weights, member, expected, tokenizer)
            await weights.check(member)
            if member.problem:
                log.info("The upstream %s answers again.", client.url)
            member.problem, strikes = None, 0
        except TruerollError as error:
            strikes += 1
            if strikes >= _STRIKES and not router.paused:
                if member.problem is None:
                    log.warning("Taking the upstream %s out of the pool. %s", client.url, error)
                    member.outages += 1
                member.problem = str(error)
        router.dispatch()


async def _probe_again(
    weights: PoolWeights, member: Member, expected: str, tokenizer: Tokenizer | None
) -> None:
    """What is back at this address may be another server."""
    client, started = member.client, time.monotonic()
    trial = type(client)(client.connection, client.profile)
    profile = await probe(trial, tokenizer)
    if behaviour(trial) != expected:
        raise BackendError(f"The upstream {client.url} was {expected} and is now {behaviour(trial)}.")
    client.profile, member.settings = profile, None
    if profile.weight_version is not None:
        await weights.heard(member, profile.weight_version, started)
