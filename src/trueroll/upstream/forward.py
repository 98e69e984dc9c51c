"""A trainer's control calls, sent to all upstreams at once, as if the pool were one engine."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from trueroll.core import BackendError, RequestError, TruerollError, UpdateResult
from trueroll.core.control import ControlCall, Effect, Forwarded, Gateway, merged_answer
from trueroll.protocols.wire import Json
from trueroll.upstream.adapters import PoolAdapters
from trueroll.upstream.connection import NoRouteError, UnavailableError
from trueroll.upstream.control import PoolControl
from trueroll.upstream.launch import ranks_of, settings_of
from trueroll.upstream.router import Member, PoolLimits
from trueroll.upstream.transfer import UNNAMED

Calls = dict[Member, ControlCall]  # Each upstream's share of one call.

_CHECKSUMS = ("checksums", "per_engine_checksum")


class Sent(NamedTuple):
    results: list[UpdateResult]
    answer: Json
    errors: list[TruerollError | None]

    @property
    def failure_status(self) -> int:
        """A client may repeat a call that all have failed, but must not repeat one that some have taken."""
        if all(isinstance(one, NoRouteError) for one in self.errors):
            return 404
        return 500 if all(isinstance(one, UnavailableError) for one in self.errors) else 400


class PoolForwarding(PoolControl, Gateway):
    def __init__(self, members: Sequence[Member], limits: PoolLimits) -> None:
        super().__init__(members, limits)
        self._adapters = PoolAdapters(self._router.members)
        self._last_names: dict[str, set[str]] = {}  # Of vLLM's last bucket from each rank of the trainer.

    @property
    def has_only_trueroll(self) -> bool:
        return all(member.client.profile.is_trueroll for member in self._router.members)

    async def ranks(self) -> list[int]:
        return await asyncio.gather(*map(ranks_of, self._router.members))

    async def settings(self) -> Json:
        members = self._router.members
        return await settings_of(next((one for one in members if not one.problem), members[0]))

    async def may_be_adapter(self, name: str) -> bool:
        return await self._adapters.knows(name)

    async def forward(self, call: ControlCall) -> Forwarded:
        steps = {
            Effect.JOIN: self._join,
            Effect.BEGIN: self._begin,
            Effect.WRITE: self._write,
            Effect.END: self._end,
            Effect.DISCARD: self._discard,
            Effect.SLEEP: self._sleep,
            Effect.WAKE: self._wake,
        }
        if step := steps.get(call.effect):
            # One at a time also keeps collective calls in the same order on every upstream.
            sent = await self._alone(self._with_calls(step, call))
        elif call.effect is Effect.NONE:
            sent = await self._with_calls(self._send, call)
        else:
            sent = await self._with_calls(self._change_adapter, call)
        return Forwarded(sent.results, sent.answer, sent.failure_status)

    async def _with_calls(
        self, step: Callable[[ControlCall, Calls], Awaitable[Sent]], call: ControlCall
    ) -> Sent:
        members = list(self._router.members)
        calls = [call] * len(members)
        if len(members) > 1 and call.depends_on_ranks:
            calls = call.split(await asyncio.gather(*map(ranks_of, members)))
        return await step(call, dict(zip(members, calls, strict=True)))

    async def _join(self, call: ControlCall, calls: Calls) -> Sent:
        self._last_names.clear()
        sent = await self._send(call, calls)
        for member, result in zip(calls, sent.results, strict=True):
            member.client.in_broadcast_group |= result.success and call.path == "/init_broadcaster"
        return sent

    async def _begin(self, call: ControlCall, calls: Calls) -> Sent:
        transfer = await self._open_transfer()
        sent = await self._send(call, calls)
        if any(result.success for result in sent.results):
            transfer.in_session = True
        elif not (transfer.in_session or transfer.names):
            await self._close_transfer()
        return sent

    async def _write(self, call: ControlCall, calls: Calls) -> Sent:
        transfer = await self._open_transfer()
        sent = await self._send(call, calls)
        if sent.failure_status != 404:
            transfer.version = call.text("weight_version") or transfer.version
            names = self._names_written(call)
            for member, result in zip(calls, sent.results, strict=True):
                transfer.record_write(member, names, success=result.success)
        more_follows = transfer.in_session or (call.announces_more and bool(transfer.names))
        if more_follows or self._paused_by_trainer:  # Under its own pause, a trainer ends by resuming.
            return sent
        return await self._closed(sent)

    def _names_written(self, call: ControlCall) -> set[str]:
        """In a bucket of vLLM's, empty names stand for those of the same rank's last bucket."""
        if (rank := call.source_rank) is None:
            return call.tensor_names
        self._last_names[rank] = call.tensor_names or self._last_names.get(rank, set())
        return self._last_names[rank]

    async def _end(self, call: ControlCall, calls: Calls) -> Sent:
        sent = await self._send(call, calls)
        if (transfer := self._transfer) is None:
            return sent
        transfer.in_session = False
        transfer.version = call.text("weight_version") or transfer.version
        for member, result in zip(calls, sent.results, strict=True):
            if not result.success:
                transfer.record_loss(member)
        return await self._closed(sent)

    async def _closed(self, sent: Sent) -> Sent:
        wrote = self._transfer is not None and bool(self._transfer.names)
        closing = await self._close_transfer() or sent.results
        results = [
            last if own.success and not last.success else own
            for own, last in zip(sent.results, closing, strict=True)
        ]
        return sent._replace(results=self._with_verdicts(results)) if wrote else sent

    async def _discard(self, call: ControlCall, calls: Calls) -> Sent:
        """Samples wait for the update that follows."""
        was_open = self._transfer is not None
        await self._open_transfer()
        sent = await self._send(call, calls)
        for member, error in zip(calls, sent.errors, strict=True):
            if not isinstance(error, NoRouteError):
                self._lose_weights(member)
        if all(sent.errors) and not was_open:  # No update will follow.
            await self._close_transfer()
        return sent

    async def _sleep(self, call: ControlCall, calls: Calls) -> Sent:
        tags = self._tags_put_to_sleep(call)
        discards = ["weights" in tags and await _discards_weights(call, member) for member in calls]
        before = self._asleep
        if not self._router.paused:
            await self._weights.check_all()
        self._set_asleep(before | tags)
        await self._vacate(call.text("mode") or ("abort" if call.path == "/sleep" else "keep"))
        sent = await self._send(call, calls)
        for member, discarded, error in zip(calls, discards, sent.errors, strict=True):
            if discarded and not isinstance(error, RequestError):
                self._lose_weights(member)
        if all(isinstance(error, RequestError) for error in sent.errors):  # All have refused.
            self._set_asleep(before)
            await self._reopen()
        return sent

    async def _wake(self, call: ControlCall, calls: Calls) -> Sent:
        """If one fails, all samples wait on: a request can crash an upstream that is asleep."""
        sent = await self._send(call, calls)
        awake = [one.success or member.problem for member, one in zip(calls, sent.results, strict=True)]
        if self._asleep and all(awake):
            woken = set(map(str, call.values("tags"))) or self._asleep
            self._set_asleep(self._asleep - woken - {"scheduling"})
            await self._reopen()
        return sent

    def _tags_put_to_sleep(self, call: ControlCall) -> frozenset[str]:
        if call.path == "/sleep":
            if call.text("level") == "0":
                return frozenset(["scheduling"])
            named = call.values("tags") if self.has_only_trueroll else []  # vLLM reads none here.
            return frozenset(map(str, named or ["weights", "kv_cache"]))
        tags = frozenset(map(str, call.values("tags"))) or frozenset(["weights", "kv_cache", "cuda_graph"])
        return tags if self.info.kind == "sglang" else tags - {"cuda_graph"}

    def _lose_weights(self, member: Member) -> None:
        member.lacks |= self._written | {UNNAMED}

    async def _change_adapter(self, call: ControlCall, calls: Calls) -> Sent:
        if not isinstance(name := call.fields.get("lora_name"), str):
            raise RequestError("lora_name is missing, or not a string; name the adapter.", "lora_name")
        self._adapters.expect(name)
        sent = await self._send(call, calls)
        path = (call.text("lora_path") or "") if call.effect is Effect.LOAD_ADAPTER else None
        self._adapters.record(name, path, sent.results)
        return sent

    async def _send(self, call: ControlCall, calls: Calls) -> Sent:
        """All at once: in a collective call each waits for the others."""
        answers: dict[Member, Any] = {}
        errors: dict[Member, TruerollError] = {}

        async def send(member: Member) -> None:
            own = calls[member]
            try:
                answers[member] = await member.client.relay(own.method, own.path, own.query, own.body)
            except TruerollError as error:
                errors[member] = error
                raise BackendError(str(error)) from None  # A 404 may be about an adapter: keep its words.

        quiet = call.effect in (Effect.WRITE, Effect.NONE)  # There are hundreds of these in each update.
        results = await self._each(call.path, send, quiet=quiet, members=list(calls))
        in_order = [answers.get(member) for member in calls]
        return Sent(_compared(results, in_order), merged_answer(in_order), list(map(errors.get, calls)))


async def _discards_weights(call: ControlCall, member: Member) -> bool:
    """Whether this sleep leaves noise where the weights were. A fingerprint would show that by itself."""
    if member.seen.fingerprint or member.problem:
        return False
    if call.path == "/sleep":
        return call.text("level") == "2"
    settings = await settings_of(member)
    return bool(settings.get("enable_memory_saver") and not settings.get("enable_weights_cpu_backup"))


def _compared(results: list[UpdateResult], answers: list[Any]) -> list[UpdateResult]:
    """The pool has one checksum only if all of its upstreams have the same."""
    sums = [[one.get(name) for name in _CHECKSUMS] if isinstance(one, dict) else None for one in answers]
    differs = f"Its checksums differ from those of {results[0].target}."
    return [
        replace(result, success=False, message=differs) if own and sums[0] and own != sums[0] else result
        for result, own in zip(results, sums, strict=True)
    ]
