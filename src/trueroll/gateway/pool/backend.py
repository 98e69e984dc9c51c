"""A pool of upstreams as one Backend."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Collection, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Self

from trueroll.chat.resume import depends_on_output
from trueroll.control.pool import PoolMachine
from trueroll.control.updates import Coverage
from trueroll.core import (
    Backend,
    BackendInfo,
    BackendStats,
    LogprobsMode,
    OverloadedError,
    Request,
    RequestError,
    Sample,
)
from trueroll.core.params import check_choice
from trueroll.gateway.clients.connection import Connection, root_url
from trueroll.gateway.clients.probe import detect, probe
from trueroll.gateway.pool.balancer import Member, PoolLimits
from trueroll.gateway.pool.control import Connect, PoolControl
from trueroll.gateway.pool.driver import Driver
from trueroll.gateway.pool.health import watch_silence
from trueroll.gateway.pool.members import (
    behaviour,
    behind_router,
    best_mode,
    check_fits_pool,
    describe,
    new_member,
)
from trueroll.gateway.pool.relay import Relay
from trueroll.gateway.served import ServedModel
from trueroll.vision import takes_no_images

log = logging.getLogger("trueroll.gateway")


class UpstreamPool(Backend):
    """Make one with `open`, on the event loop that will use it. `control` is the operator's half."""

    def __init__(
        self,
        members: Sequence[Member],
        info: BackendInfo,
        model: ServedModel,
        limits: PoolLimits,
        *,
        strict: bool,
        announced: bool,
        connect: Connect,
    ) -> None:
        listed = [name for member in members for name in member.client.profile.adapters]
        self._machine = PoolMachine(members, Coverage(model.num_layers, model.num_outer_tensors), listed)
        self._driver = Driver(self._machine, limits)
        self._members, self._relays, self._limits = self._driver.members, self._driver.relays, limits
        self._info = info
        self._strict = strict
        self._announced = announced
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0
        self.control = PoolControl(self._driver, connect, model.tokenizer)
        self._silence = asyncio.create_task(watch_silence(self._driver))

    @classmethod
    async def open(
        cls,
        urls: Sequence[str],
        model: ServedModel,
        *,
        kind: str | None = None,
        served_name: str | None = None,
        api_key: str | None = None,
        logprobs_mode: LogprobsMode | None = None,
        max_model_len: int | None = None,
        limits: PoolLimits | None = None,
        announced: bool = False,
    ) -> Self:
        """Probe each upstream, and refuse any that is unfit.

        With no `logprobs_mode`, each sample has the logprobs of the distribution drawn from where the
        upstreams can give them, and otherwise the upstreams' own; its `logprobs_mode` says which.
        `announced` is for a server, whose clients are told one mode. It stays raw_logprobs where the
        upstreams give those, and a request that asks for logprobs gets that mode or a refusal.
        """
        limits = limits or PoolLimits()
        if logprobs_mode is not None:
            check_choice("--logprobs-mode", logprobs_mode, LogprobsMode)

        async def connect(
            url: str, kind: str | None, with_key: bool = True, *, is_late: bool = False
        ) -> Member:
            connection = Connection(url, api_key if with_key else None, timeout=limits.timeout)
            try:
                name = served_name or model.name
                client = await detect(connection, kind, name, exact_name=bool(served_name))
                client.profile = replace(
                    client.profile,
                    vocab_size=model.vocab_size,
                    eos_token_ids=model.eos_token_ids,
                    image_processor=model.image_processor,
                )
                await probe(client, model.tokenizer)
                if is_late:
                    check_fits_pool(client, clients[0], info)
                log.info("The upstream %s%s is %s.", client.url, client.dialect.path, behaviour(client))
                return await new_member(client)
            except BaseException:
                await connection.aclose()
                raise

        if not urls or len(set(map(root_url, urls))) < len(urls):
            raise RequestError("Give each upstream once with --upstream, and at least one.")
        found = await asyncio.gather(*(behind_router(url, kind, api_key, limits) for url in urls))
        kinds = {url: own for targets in found for url, own in targets.items()}
        tasks = [asyncio.create_task(connect(url, own)) for url, own in kinds.items()]
        try:
            members = await asyncio.gather(*tasks)
            clients = [member.client for member in members]
            mode = logprobs_mode or best_mode(clients[0], announced)
            info = describe(clients, model, mode, max_model_len, limits)
            strict = logprobs_mode is not None or (announced and mode == "raw_logprobs")
            pool = cls(
                members,
                info,
                model,
                limits,
                strict=strict,
                announced=announced,
                connect=lambda url, with_key: connect(url, kind, with_key, is_late=True),
            )
        except BaseException:
            await _cancel(tasks)
            for task in tasks:
                if not (task.cancelled() or task.exception()):
                    await task.result().client.connection.aclose()
            raise
        if logprobs_mode is None:
            log.info("With no --logprobs-mode, the gateway returns %s.", mode)
        return pool

    @property
    def info(self) -> BackendInfo:
        is_held = any(member.weights_problem is None for member in self._members)
        now = {
            "weight_version": self._machine.ledger.label if is_held or self._machine.asleep else "unknown",
            "adapters": self._machine.adapters.paths,
            "max_num_seqs": self._limits.max_running * len(self._members),
        }
        if any(getattr(self._info, name) != value for name, value in now.items()):
            self._info = replace(self._info, **now)  # type: ignore[arg-type]
        return self._info

    def stream(self, request: Request) -> AsyncGenerator[Sample, None]:
        return self._pieces(request, live=True)

    async def complete(self, request: Request) -> list[Sample]:
        # Nothing is handed out early, so any sample can start again on another upstream.
        async with aclosing(self._pieces(request, live=False)) as pieces:
            return Sample.gather([piece async for piece in pieces])

    async def _pieces(self, request: Request, *, live: bool) -> AsyncGenerator[Sample, None]:
        request = self._admit(request)
        ready: dict[Relay, None] = {}  # A dict keeps the order in which the relays woke.
        news = asyncio.Event()

        def wake(relay: Relay) -> None:
            ready[relay] = None
            news.set()

        tasks = {}
        for index in range(request.sample_index, request.sample_index + request.params.n):
            relay = Relay(request, index, self._driver, self._info, wake if live else None)
            tasks[relay] = asyncio.create_task(relay.run())
            tasks[relay].add_done_callback(lambda _, relay=relay: wake(relay))  # type: ignore[misc]
        self._relays.update(tasks)
        self._prompt_tokens += len(request.prompt_ids) * len(tasks)
        try:
            while tasks:
                await news.wait()
                news.clear()
                while ready:
                    del ready[relay := next(iter(ready))]
                    if relay in tasks and tasks[relay].done():
                        self._relays.remove(relay)
                        tasks.pop(relay).result()
                    for piece in relay.drain():
                        self._generated_tokens += len(piece.token_ids)
                        self._cached_tokens += piece.cached_tokens
                        yield piece
        finally:
            self._relays.difference_update(tasks)
            await _cancel(tasks.values())  # An upstream aborts a request whose connection closes.

    def _admit(self, request: Request) -> Request:
        """The request with its seed, banned ids and logprobs mode settled, or a refusal."""
        info, params, limits = self._info, request.params, self._limits
        request.check_fits(info.vocab_size, info.max_model_len, "the upstreams' limit and --max-model-len")
        resumes = request.output_start is not None and request.output_start < len(request.prompt_ids)
        if resumes and depends_on_output(params):
            raise RequestError(
                "An upstream cannot resume a sample with penalties, a grammar or extra_args: it would "
                "read the earlier output as prompt. Sample it again from its start.",
                "output_start",
            )
        clients = [member.client for member in self._members]
        if request.images:
            if clients[0].profile.image_processor is None:
                raise takes_no_images(info.model, "images")
            params = params.banning(info.placeholder_ids)
            # The upstream resizes the images, so we cannot vouch for the pixels that it sees.
            spans = tuple(span._replace(pixels_digest=None) for span in request.images)
            request = replace(request, images=spans)
        mode = params.logprobs_mode or info.logprobs_mode
        is_promised = self._strict or (self._announced and params.logprobs is not None)
        if not (params.logprobs_mode or is_promised or clients[0].gives(mode, params)):
            mode = clients[0].profile.logprobs_mode
        # One seeded request takes a whole batch of vLLM's or SGLang's off the fused sampler.
        seed = params.seed if limits.sends_seeds else None
        if any(client.profile.needs_seed for client in clients):
            seed = secrets.randbits(63) if params.seed is None else params.seed
        self._machine.adapters.check(request.lora_name)
        experts = request.return_routed_experts or info.returns_routed_experts
        params = replace(params, seed=seed, logprobs_mode=mode)
        request = replace(request, params=params, return_routed_experts=experts)
        distinct = {(type(client), client.profile.masks_need_top_k): client for client in clients}
        for client in distinct.values():
            client.check(request)
        if self._relays and len(self._relays) + params.n > info.max_num_seqs + limits.max_waiting:
            raise OverloadedError(
                f"The upstreams are full: {len(self._relays)} samples are running or waiting, and at most "
                f"{limits.max_waiting} may wait. Send the request again later, or add upstreams."
            )
        return request

    async def abort(self, request_ids: Collection[str] | None = None) -> int:
        wanted = None if request_ids is None else set(request_ids)
        victims = [relay for relay in self._relays if wanted is None or relay.request.request_id in wanted]
        for relay in victims:
            relay.interrupt("abort")
        while any(relay.awaits_held_tokens for relay in victims):
            await asyncio.sleep(0.01)
        return len({relay.request.request_id for relay in victims})

    def stats(self) -> BackendStats:
        running = sum(member.running for member in self._members)
        return BackendStats(
            running=running,
            waiting=max(len(self._relays) - running, 0),
            paused=self._machine.paused,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
        )

    def failure(self) -> str | None:
        return self.control.failure()

    def close_episode(self, episode: str) -> None:
        self._driver.balancer.placement.close(episode)

    def pin_weights(self) -> dict[str, Any]:
        ledger = self._machine.ledger
        ledger.pinned = True
        text_fingerprints = {
            member.seen.fingerprint: member.seen.text_fingerprint for member in self._members
        }
        text_fingerprint = text_fingerprints.get(ledger.fingerprint, ledger.fingerprint)
        evidence = {"fingerprint": text_fingerprint, "canary": ledger.canary}
        has_tower = text_fingerprint != ledger.fingerprint
        return evidence | {"image_fingerprint": ledger.fingerprint} if has_tower else evidence

    async def aclose(self) -> None:
        await self.abort()
        await _cancel([self._silence])
        await self.control.aclose()
        for member in self._members:
            await member.client.connection.aclose()


async def _cancel(tasks: Collection[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.gather(*tasks, return_exceptions=True)
