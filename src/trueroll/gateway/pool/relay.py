"""One sample's way through the pool: attempts, failover, and which weights each token came from.

An event costs far more than a token, so an upstream is asked to send many tokens in each. The tokens that
it holds back meanwhile need care in two places:

- Closing the stream loses them, and they are never the end of a sample, which is sent at once. To sample
  them again would give the sample a second chance to end there. So an abort or a pause waits for them.
- They may be older than their event, so after an update their time of arrival labels nothing. They, and all
  that follow, wait for the versions that the upstream names at the end, and are dropped if it names none.
"""

import asyncio
import hashlib
import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trueroll.chat.resume import PartialSample, can_resume
from trueroll.control.labels import adapter_label, base_label
from trueroll.control.replicas import Health
from trueroll.control.tickets import Ticket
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
    TruerollError,
    WeightSpan,
)
from trueroll.core.frozen import replace
from trueroll.gateway.clients.base import Client
from trueroll.gateway.clients.connection import NoRouteError, UnavailableError
from trueroll.gateway.clients.reply import UpstreamReply
from trueroll.gateway.pool.balancer import Member
from trueroll.gateway.pool.driver import Driver, Interruption

log = logging.getLogger("trueroll.gateway")

_LONGEST_BACKOFF = 10.0
# Tokens in an event, for a reader of pieces and for a reader of whole samples.
_LIVE_INTERVAL, _WHOLE_INTERVAL = 16, 128
_HELD_TOKENS_SECONDS = 5.0  # For which an interruption waits for the next event.
_NO_ADAPTER = re.compile(r"\b(lora|adapter)", re.IGNORECASE)  # SGLang refuses an unknown adapter with a 400.
_LACKS_TOWER = "has lost its vision tower. Send an update that has the tower's tensors too."


class Relay:
    """`run` fetches the sample and `drain` hands out what has come, so a slow reader holds nothing up.

    `request` has a logprobs mode. `on_tokens` is None if only the whole sample is wanted.
    """

    def __init__(
        self,
        request: Request,
        index: int,
        driver: Driver,
        info: BackendInfo,
        on_tokens: Callable[["Relay"], None] | None,
    ) -> None:
        self.request = request
        self.member: Member | None = None  # While an attempt runs.
        self.last_heard = 0.0
        self._driver, self._balancer, self._adapters = driver, driver.balancer, driver.machine.adapters
        self._info = info
        self._on_tokens = on_tokens
        self._sample = PartialSample(request, index, info)
        self._held: list[Sample] = []
        self._sent = False
        self._reply: UpstreamReply | None = None
        self._ticket: Ticket | None = None
        self._labelled = 0  # Tokens of the reply whose spans have been handed out.
        self._last_tenure = 0  # The member's, when the reply's last labelled token arrived.
        self._is_in_doubt = False  # Whether the reply has tokens that their time of arrival cannot label.
        self._scope: asyncio.Timeout | None = None
        self._interruption: Interruption | None = None

    @property
    def movable(self) -> bool:
        """Whether another attempt can go on from here, or start again unnoticed."""
        return can_resume(self.request, self._info) or not self._sent

    @property
    def awaits_held_tokens(self) -> bool:
        """Whether it has been interrupted, and will end with the upstream's next event."""
        member, reply = self.member, self._reply
        if self._interruption not in ("abort", "pause") or not (member and reply):
            return False
        is_sampling = bool(reply.ids) and member.health is Health.UP and not member.is_frozen
        return reply.stream_interval > 1 and is_sampling

    def interrupt(self, why: Interruption) -> None:
        if self._interruption != "abort":
            self._interruption = why
        if not self.awaits_held_tokens:
            self._end_attempt()
        elif self._scope is not None and self._scope.when() is None:
            self._scope.reschedule(asyncio.get_running_loop().time() + _HELD_TOKENS_SECONDS)

    def _end_attempt(self) -> None:
        if self._scope is not None and not self._scope.expired():
            self._scope.reschedule(0)

    def drain(self) -> list[Sample]:
        reply, params = self._reply, self.request.params
        # Routed experts come with the last piece, which a reader that leaves at a stop string never sees.
        needs_whole = self.request.return_routed_experts and params.stop
        streams = not needs_whole and params.max_tokens != 0 and not self._is_in_doubt
        # A last piece waits for the end of its stream, where the upstream's own counts are checked.
        if streams and reply and not reply.finish_reason and len(reply.ids) > reply.taken:
            self._held.append(self._take(reply, None))
        pieces, self._held = self._held, []
        self._sent |= bool(pieces)
        return pieces

    async def run(self) -> None:
        try:
            await self._run_attempts()
        finally:
            self._on_tokens = None  # It may refer to this relay, and a cycle would keep the prompt alive.

    async def _run_attempts(self) -> None:
        sample, tried = self._sample, set[Member]()
        failures, delay = 0, 0.0
        while why := await self._attempt(tried, delay):
            if isinstance(why, UnavailableError):
                log.warning("%s", why)
                failures += 1
                delay = self._backoff(why, failures, tried)
            may_retry = why != "abort" and failures <= self._balancer.limits.retries
            if reason := sample.decide(may_retry=may_retry, may_restart=not self._sent):
                if isinstance(why, UnavailableError) and not sample.output:
                    error = OverloadedError if why.busy else BackendError
                    raise error(f"No upstream served this request in {failures} attempts. {why}")
                self._held.append(sample.end(reason))
                return
            if not sample.resumed:
                self._held.clear()

    def _backoff(self, error: UnavailableError, failures: int, tried: set[Member]) -> float:
        """Seconds to wait before the next attempt. An upstream that has not been tried is asked at once."""
        if set(self._balancer.candidates(self.request.lora_name, tried)) - tried:
            return 0.0
        seconds = max(self._balancer.limits.backoff * 2 ** (failures - 1), error.retry_after)
        return min(seconds, _LONGEST_BACKOFF)

    async def _attempt(self, tried: set[Member], delay: float) -> Interruption | None:
        """Returns why it ended early, if it did."""
        if self._interruption == "abort":
            return "abort"
        self._interruption = None
        why: Interruption | None = None
        lora_name = self.request.lora_name
        try:
            async with asyncio.timeout(None) as self._scope:
                if delay:
                    await asyncio.sleep(delay)
                self.member = await self._balancer.acquire(self.request, tried)
                self._adapters.check(lora_name)  # It may have been unloaded while this sample waited.
                self._ticket = Ticket(self.member, self._adapters.loads(lora_name) if lora_name else None)
                self.last_heard, self._labelled = time.monotonic(), 0
                self._is_in_doubt = False
                if self.request.images and self.member.lacks_tower:
                    raise UnavailableError(f"The upstream {self.member.url} {_LACKS_TOWER}", busy=True)
                client = self.member.client
                self._reply = client.expect(self._rest(client), self._info.max_model_len)
                self._reply.stream_interval = self._stream_interval(client)
                self._reply.weights_label = self._driver.machine.ledger.label
                confirm = partial(self._driver.confirm, self.member, lora_name)
                await client.fill(self._reply, self._heard, confirm=confirm)
                _check_experts(self._reply)
        except TimeoutError:
            why = self._interruption
        except UnavailableError as error:
            why = error
        except RequestError as error:
            why = self._reason_to_retry(error, tried)
        finally:
            member, reply = self.member, self._reply
            self._scope = self.member = self._reply = None
            if member:
                if isinstance(why, UnavailableError):
                    tried.add(member)
                    if not why.busy:
                        member.avoid_until = time.monotonic() + self._balancer.limits.health_interval
                self._balancer.release(member)
        if member and reply and (reply.finish_reason or reply.ids):
            if (spans := await self._labels(member, reply)) is None:
                return self._refuse_unlabelled(member, reply)
            if spans and spans[-1].end < len(reply.ids):
                reply.truncate(spans[-1].end)
                why = why or "pause"
            self._held.append(self._take(reply, spans))
        elif member and isinstance(why, UnavailableError) and why.busy and await self._is_paused(member):
            return "pause"  # vLLM answers 503 under a pause. That is no failure, so the sample waits.
        return None if reply and reply.finish_reason else why

    def _stream_interval(self, client: Client) -> int:
        if not client.profile.takes_stream_interval or client.needs_arrival_times:
            return 1
        is_live = self._on_tokens is not None
        if is_live and not can_resume(self.request, self._info):
            return 1  # If tokens were dropped, it could neither go on nor start again.
        # At a token a second, the wait for an event must not look like an upstream that hangs.
        longest = max(int(self._balancer.limits.timeout), 1)
        return min(_LIVE_INTERVAL if is_live else _WHOLE_INTERVAL, longest)

    def _reason_to_retry(self, error: RequestError, tried: set[Member]) -> UnavailableError:
        """Raises the error again, unless another attempt may go better."""
        lora_name, member = self.request.lora_name, self.member
        if lora_name is None and isinstance(error, NoRouteError):
            return UnavailableError(str(error))  # Dynamo forgets a model when its last worker dies.
        lacks_adapter = isinstance(error, NoRouteError) or _NO_ADAPTER.search(str(error))
        if not (lora_name and member and self._reply and lacks_adapter):
            raise error
        self._adapters.note_missing(member, lora_name)
        if lora_name in self._adapters.paths or set(self._balancer.candidates(lora_name)) - tried - {member}:
            return UnavailableError(str(error), busy=True)
        raise error

    async def _is_paused(self, member: Member) -> bool:
        if member.sources:
            with suppress(TruerollError):  # The health checks see to that.
                await self._driver.look(member, unless_since=time.monotonic())
        return member.health is Health.PAUSED

    async def _labels(self, member: Member, reply: UpstreamReply) -> list[WeightSpan] | None:
        assert self._ticket
        self._track(member, reply)
        if self.request.lora_name:
            self._adapters.note_sampled(self.request.lora_name)
        spans = self._ticket.spans(reply.spans)
        if spans is None and reply.spans:  # A trainer may have updated this upstream without us.
            with suppress(TruerollError):
                await self._driver.look(member, base_label(reply.spans[-1].version))
            spans = self._ticket.spans(reply.spans)
        return spans

    def _refuse_unlabelled(self, member: Member, reply: UpstreamReply) -> Interruption:
        if not reply.spans:  # It arrived whole after an update, so it is sampled again.
            if not reply.taken:
                return "pause"
            raise BackendError(f"The weights of {member.url} changed as this sample began. Send it again.")
        named = ", ".join(repr(span.version) for span in reply.spans)
        label = self._driver.machine.ledger.label
        refusal = (
            f"The upstream {member.url} sampled from the weights {named}, where the pool's are {label!r}."
        )
        if reply.taken:
            raise BackendError(f"{refusal} Discard this sample, and send the request again.")
        return UnavailableError(refusal, busy=True)

    def _rest(self, client: Client) -> Request:
        """The request for what is left of this sample. To an upstream, earlier output is prompt."""
        sample, params = self._sample, self.request.params
        # A generator that starts afresh with each request would repeat the noise of the first tokens.
        position = 0 if client.profile.seed_by_position else sample.num_output_tokens
        seed = params.seed
        if seed is not None and client.kind != "trueroll":  # Our engine is told the sample's index.
            seed = _upstream_seed(seed, sample.index, position)
        rest = sample.rest(seed=seed, min_tokens=max(params.min_tokens - sample.num_output_tokens, 0))
        # vLLM keys its prefix cache by an adapter's name, so it would reuse the KV of an earlier load.
        loads = self._adapters.loads(rest.lora_name) if rest.lora_name else 0
        return replace(rest, cache_salt=adapter_label(rest.cache_salt or "", loads)) if loads > 1 else rest

    def _heard(self) -> None:
        self.last_heard = time.monotonic()
        member, reply = self.member, self._reply
        assert member and reply
        self._track(member, reply)
        if self._interruption and not reply.finish_reason:
            self._end_attempt()
        if self._on_tokens:
            self._on_tokens(self)

    def _track(self, member: Member, reply: UpstreamReply) -> None:
        """Labels the reply's new tokens by the time of their arrival, as long as that can be trusted."""
        assert self._ticket
        tracked = self._ticket.tracked
        if tracked and tracked[-1].end == len(reply.ids):
            return
        tenures = member.tenures[self._last_tenure :] if tracked and reply.stream_interval > 1 else []
        num_labels = len({tenure.label for tenure in tenures})
        self._is_in_doubt = num_labels > 1
        if not self._is_in_doubt:
            self._ticket.track(len(reply.ids))
            self._last_tenure = len(member.tenures) - 1
        elif len({tenure.own_version for tenure in tenures}) < num_labels:
            # The upstream's own versions will not tell these weights apart either.
            _need_arrival_times(member.client)
            self._interruption = self._interruption or "pause"

    def _take(self, reply: UpstreamReply, final_spans: list[WeightSpan] | None) -> Sample:
        """`final_spans` label the whole reply, and come with its last piece."""
        assert self._ticket
        request, start = self.request, reply.taken
        piece = reply.take()
        # An upstream names its weight versions only at the end, so a last piece's spans may reach back
        # before it. A reader that may leave at a stop string cannot wait, and gets those that we track.
        # With 3 tokens taken before this piece of 2, the version "a" over all of them is ("a", -3, 2).
        names_no_versions = self.member and self.member.client.profile.weight_version is None
        spans = []
        if final_spans is not None or request.params.stop or names_no_versions:
            spans = [
                WeightSpan(span.version, max(span.start, self._labelled) - start, span.end - start)
                for span in final_spans or self._ticket.tracked
                if span.end > max(span.start, self._labelled)
            ]
            self._labelled = len(reply.ids)
        piece = replace(
            piece,
            weight_versions=spans,
            seed=request.params.seed,
            lora_name=request.lora_name,
            banned_placeholder_ids=self._info.placeholder_ids if request.images else (),
            routing_shape=_confirmed_shape(reply, self._info.routing_shape),
        )
        piece = self._sample.add(piece)
        if request.params.max_tokens == 0 and piece.finish_reason != "abort":
            return replace(piece.head(0), finish_reason=piece.finish_reason and "length", stop_reason=None)
        return _certain(piece) if request.params.greedy and piece.drawn_logprobs is None else piece


def _need_arrival_times(client: Client) -> None:
    if not client.needs_arrival_times:
        log.warning(
            "The upstream %s kept its version through an update under running samples. To label their "
            "tokens, it is now streamed token by token, which is slow. Give each update its own version.",
            client.url,
        )
    client.needs_arrival_times = True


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
    if Routing.evident_encoding(reply.routed_experts) != "int32":
        return None
    if (routing := Routing.decode(reply.routed_experts, shape)) is None:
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
        Alternatives(certain, (certain,) if reported.top else ())
        for certain, reported in zip(chosen, piece.alternatives, strict=True)
    ]
    return replace(piece, logprobs=zeros, drawn_logprobs=zeros, alternatives=alternatives)
