"""One sample's way through the pool: attempts, failover, and which weights each token came from."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from trueroll.core import (
    Alternatives,
    BackendError,
    BackendInfo,
    Candidate,
    OverloadedError,
    Request,
    RequestError,
    Routing,
    Sample,
    WeightSpan,
)
from trueroll.turns.resume import PartialSample, can_resume
from trueroll.upstream.connection import NoRouteError, UnavailableError
from trueroll.upstream.own import client_for
from trueroll.upstream.reply import UpstreamReply
from trueroll.upstream.router import Member, Router
from trueroll.upstream.weights import PoolWeights

log = logging.getLogger("trueroll.upstream")

Interruption = Literal["abort", "pause"] | UnavailableError
_LONGEST_BACKOFF = 10.0


class Relay:
    """`run` fetches the sample and `drain` hands out what has come, so a slow reader holds nothing up.

    `request` has a logprobs mode. `on_tokens` is None if only the whole sample is wanted.
    """

    def __init__(
        self,
        request: Request,
        index: int,
        router: Router,
        weights: PoolWeights,
        info: BackendInfo,
        on_tokens: Callable[["Relay"], None] | None,
    ) -> None:
        self.request = request
        self.member: Member | None = None  # While an attempt runs.
        self.last_heard = 0.0
        self._router = router
        self._weights = weights
        self._info = info
        self._on_tokens = on_tokens
        self._resumable = can_resume(request, info)
        self._sample = PartialSample(request, index, info)  # With the output of the attempts that have ended.
        self._held: list[Sample] = []
        self._sent = False
        self._reply: UpstreamReply | None = None
        self._tracked: list[WeightSpan] = []  # Over the reply, by the version that we believe its member has.
        self._labelled = 0  # Tokens of the reply whose spans have been handed out.
        self._scope: asyncio.Timeout | None = None
        self._interruption: Interruption | None = None

    @property
    def movable(self) -> bool:
        """Whether another attempt can go on from here, or start again unnoticed."""
        return self._resumable or not self._sent

    def interrupt(self, why: Interruption) -> None:
        if self._interruption != "abort":
            self._interruption = why
        if self._scope is not None and not self._scope.expired():
            self._scope.reschedule(0)

    def drain(self) -> list[Sample]:
        reply, params = self._reply, self.request.params
        # Routed experts come with the last piece, which a reader that leaves at a stop string never sees.
        needs_whole = self.request.return_routed_experts and params.stop
        streams = not needs_whole and params.max_tokens != 0
        # A last piece waits for the end of its stream, where the upstream's own counts are checked.
        if streams and reply and not reply.finish_reason and len(reply.ids) > reply.taken:
            self._held.append(self._take(reply, last=False))
        pieces, self._held = self._held, []
        self._sent |= bool(pieces)
        return pieces

    async def run(self) -> None:
        limits, tried = self._router.limits, set[Member]()
        failures, delay = 0, 0.0
        while why := await self._attempt(tried, delay):
            if why == "abort" or self._sample.finish_reason():
                break
            if why != "pause":
                failures += 1
                log.warning("%s", why)
                if failures > limits.retries and not self._sample.output:
                    error = OverloadedError if why.busy else BackendError
                    raise error(f"No upstream served this request in {failures} attempts. {why}")
                has_untried = any(member not in tried for member in self._router.candidates(tried))
                backoff = max(limits.backoff * 2 ** (failures - 1), why.retry_after)
                delay = 0.0 if has_untried else min(backoff, _LONGEST_BACKOFF)
            if failures > limits.retries or not self.movable:
                break
            if not self._resumable:  # It starts again.
                self._sample.output.clear()
                self._held.clear()
        if why:  # No upstream has ended it.
            self._held.append(self._sample.last_piece(self._sample.finish_reason() or "abort"))

    async def _attempt(self, tried: set[Member], delay: float) -> Interruption | None:
        """Returns why it ended early, if it did."""
        if self._interruption == "abort":
            return "abort"
        self._interruption = None
        why: Interruption | None = None
        started, version = time.monotonic(), self._weights.version
        try:
            async with asyncio.timeout(None) as self._scope:
                if delay:
                    await asyncio.sleep(delay)
                self.member = await self._router.acquire(self.request, tried)
                started, version = time.monotonic(), self.member.version
                self.last_heard, self._tracked, self._labelled = started, [], 0
                client = client_for(self.member.client, self.request)
                self._reply = client.expect(self._rest(self.member), self._info.max_model_len)
                confirm = partial(self._weights.confirm, self.member)
                await client.fill(self._reply, self._heard, confirm=confirm)
                _check_experts(self._reply)
        except TimeoutError:
            why = self._interruption
        except UnavailableError as error:
            why = error
        except NoRouteError as error:
            if self.request.lora_name:  # The adapter is what it lacks.
                raise
            why = UnavailableError(str(error))  # Dynamo forgets a model when its last worker dies.
        finally:
            member, reply = self.member, self._reply
            self._scope = self.member = self._reply = None
            if member:
                if isinstance(why, UnavailableError):
                    tried.add(member)
                    if not why.busy:
                        member.avoid_until = time.monotonic() + self._router.limits.health_interval
                self._router.release(member)
        if member and reply and (reply.finish_reason or reply.ids):
            if refusal := await self._check_weights(member, reply, started, version):
                if reply.taken:
                    raise BackendError(f"{refusal} Discard this sample, and send the request again.")
                return refusal
            self._track(member, reply)
            self._held.append(self._take(reply, last=True))
            self._sample.output += reply.ids
        return None if reply and reply.finish_reason else why

    async def _check_weights(
        self, member: Member, reply: UpstreamReply, started: float, version: str
    ) -> UnavailableError | None:
        """Why the reply cannot be used, if it cannot. Its member had `version` when it `started`."""
        named = [span.version for span in reply.spans or ()]
        if named and named[-1] not in (version, member.version):
            await self._weights.heard(member, named[-1], started)
        if self._weights.pinned and self._weights.fingerprint:  # An update need not change the label.
            try:
                await self._weights.confirm(member, always=True)
            except UnavailableError as error:
                return error
        if named and named[0] not in (version, self._weights.version) and member.relabelled < started:
            used = f"sampled from the weights {named[0]!r}, where the pool's are {self._weights.version!r}"
            return UnavailableError(f"The upstream {member.client.url} {used}.", busy=True)
        return None

    def _rest(self, member: Member) -> Request:
        """The request for what is left of this sample. To an upstream, earlier output is prompt."""
        sample, params = self._sample, self.request.params
        # A generator that starts afresh with each request would repeat the noise of the first tokens.
        position = 0 if member.client.profile.seed_by_position else sample.num_output_tokens
        return sample.rest(
            seed=None if params.seed is None else _upstream_seed(params.seed, sample.index, position),
            min_tokens=max(params.min_tokens - sample.num_output_tokens, 0),
        )

    def _heard(self) -> None:
        self.last_heard = time.monotonic()
        if self.member and self._reply:
            self._track(self.member, self._reply)
        if self._on_tokens:
            self._on_tokens(self)

    def _track(self, member: Member, reply: UpstreamReply) -> None:
        spans = self._tracked
        start = spans[-1].end if spans else 0
        if len(reply.ids) > start:
            if spans and spans[-1].version == member.version:
                start = spans.pop().start
            spans.append(WeightSpan(member.version, start, len(reply.ids)))

    def _take(self, reply: UpstreamReply, *, last: bool) -> Sample:
        request, start = self.request, reply.taken
        piece = reply.take()
        # An upstream names its weight versions only at the end, so a last piece's spans may reach back
        # before it. A reader that may leave at a stop string cannot wait, and gets those that we track.
        # With 3 tokens taken before this piece of 2, the version "a" over all of them is ("a", -3, 2).
        names_no_versions = self.member and self.member.client.profile.weight_version is None
        spans = []
        if last or request.params.stop or names_no_versions:
            spans = [
                WeightSpan(span.version, max(span.start, self._labelled) - start, span.end - start)
                for span in reply.spans or self._tracked
                if span.end > max(span.start, self._labelled)
            ]
            self._labelled = len(reply.ids)
        prompt = reply.prompt_ids or request.prompt_ids
        piece = replace(
            piece,
            prompt_token_ids=prompt,
            weight_versions=spans,
            seed=request.params.seed,
            lora_name=request.lora_name,
            routing_shape=_confirmed_shape(reply, self._info.routing_shape),
        )
        if request.params.max_tokens == 0 and piece.finish_reason != "abort":
            return replace(piece.head(0), finish_reason=piece.finish_reason and "length", stop_reason=None)
        return _certain(piece) if request.params.greedy and piece.drawn_logprobs is None else piece


def _upstream_seed(seed: int, index: int, position: int) -> int:
    """Hashed, because vLLM's own rule, seed + index, makes requests with adjacent seeds share samples."""
    if index == position == 0 and 0 <= seed < 2**63:
        return seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {index} {position}".encode(), digest_size=8).digest()) >> 1


def _check_experts(reply: UpstreamReply) -> None:
    if (
        reply.request.return_routed_experts
        and reply.routed_experts is None
        and reply.finish_reason != "abort"
    ):
        raise RequestError(
            "The upstream returned no routed experts. It needs a mixture-of-experts model and "
            "--enable-return-routed-experts.",
            "return_routed_experts",
        )


def _confirmed_shape(reply: UpstreamReply, shape: tuple[int, int] | None) -> tuple[int, int] | None:
    """The config's shape, if the routed experts state none and have just the size that it implies."""
    routing = Routing.decode(reply.routed_experts, shape)
    if routing is None or routing.encoding != "int32":
        return None
    fed = len(reply.prompt_ids or reply.request.prompt_ids) + len(reply.ids) - 1
    return shape if routing.end == fed else None


def _certain(piece: Sample) -> Sample:
    """A greedy token is drawn with probability 1, whatever an upstream reports for it."""
    zeros = [0.0] * len(piece.token_ids)
    if piece.logprobs_mode != "processed_logprobs":
        return replace(piece, drawn_logprobs=zeros)
    chosen = [Candidate(token, 0.0, 1) for token in piece.token_ids]
    alternatives = piece.alternatives and [
        Alternatives(one, (one,) if old.top else ())
        for one, old in zip(chosen, piece.alternatives, strict=True)
    ]
    return replace(piece, logprobs=zeros, drawn_logprobs=zeros, alternatives=alternatives)
