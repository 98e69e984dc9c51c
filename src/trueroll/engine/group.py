"""A request in flight. The engine thread writes to it, and the caller's thread reads samples from it."""

import asyncio
import threading
import uuid
from array import array
from collections import deque
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple, Self

from trueroll.chat import TextStream, Tokenizer
from trueroll.core import Alternatives, BackendInfo, FinishReason, Request, Sample, TruerollError, WeightSpan
from trueroll.devices import Model, Outputs
from trueroll.engine.routing import RoutingPages
from trueroll.engine.scheduling import Sequence
from trueroll.engine.scheduling.pages import root_key
from trueroll.models.prompt_images import PromptImages
from trueroll.sampling.state import SampleState, SamplingSpec

_Progress = tuple[int, FinishReason | None, int | str | None]  # Output length, finish reason, stop reason.


class WeightsLabel(NamedTuple):
    version: str
    fingerprint: str
    image_fingerprint: str | None

    @classmethod
    def of(cls, version: str, model: Model) -> Self:
        return cls(version, model.fingerprint, model.image_fingerprint)

    def fingerprint_for(self, request: Request) -> str:
        """Only a prompt with images goes through the tower."""
        return (self.image_fingerprint if request.images else None) or self.fingerprint


@dataclass(eq=False)
class Weights:
    """What requests run on: the base, or an adapter. The engine thread updates it between steps."""

    model: Model
    label: WeightsLabel
    loads: int = 0  # Of an adapter: how often its name has been loaded. It shows in the label.
    # Equal weights under two names share no KV: a page is cached once planned, and they run one by one.
    cache_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class SequenceGroup:
    """A request's n samples."""

    def __init__(
        self,
        spec: SamplingSpec,
        info: BackendInfo,
        tokenizer: Tokenizer | None,
        weights: Weights,
        banned_placeholder_ids: tuple[int, ...] = (),
    ) -> None:
        self.banned_placeholder_ids = banned_placeholder_ids
        self.spec, self.info, self.tokenizer, self.weights = spec, info, tokenizer, weights
        self.request = request = spec.request
        params, forced_ids = request.params, spec.forced_ids
        self.size = params.n if forced_ids is None else 1
        self.max_tokens = request.output_limit(info.max_model_len) if forced_ids is None else len(forced_ids)
        self.stop_ids = set(params.stop_token_ids)
        self.own_eos = None  # The one stop id that is not reported as a stop reason.
        if not params.ignore_eos:
            self.stop_ids.update(info.eos_token_ids)
            self.own_eos = tokenizer.eos_token_id if tokenizer else next(iter(info.eos_token_ids), None)

        self.images: PromptImages | None = None  # Set before it starts, once they have been resized.
        self.last_features: tuple[Hashable, Outputs] | None = (
            None  # Of the view that its prefill has reached.
        )

        self.prompt_logprobs: list[Alternatives | None] | None = None
        self.logits_from = spec.prompt_length - 1
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = [None] * spec.prompt_length
            self.logits_from = min(params.prompt_logprobs_start, self.logits_from)
        self.last_prompt_output: Outputs | None = None  # The forks draw their first tokens from it.
        self.finished_outputs: deque[bytes] = deque(maxlen=16)  # Drafts for the other samples.
        # The forced ids are in `tokens` from the start, unless a processor expects one in each step.
        self.is_prefed = spec.is_scoring and not info.logits_processors
        self.sequences: list[SampleSequence] = []
        self.parent = SampleSequence(self, self.size - 1, pending_forks=self.size - 1)
        if forced_ids and self.is_prefed:
            self.parent.tokens.extend(forced_ids[:-1])

        self.in_scheduler = False
        self.has_run = False
        self.unfinished = self.size
        # Grammars and images, on other threads. It is cancelled when the group ends.
        self.background_work: set[Future[Any]] = set()
        self.error: TruerollError | None = None
        self.event: threading.Event | asyncio.Event = threading.Event()
        self.event_loop: asyncio.AbstractEventLoop | None = None
        self.unread: deque[SampleSequence] | None = None  # For a stream: those with something new.

    def attach_to_running_loop(self, *, streaming: bool) -> asyncio.Event:
        self.event, self.event_loop = asyncio.Event(), asyncio.get_running_loop()
        self.unread = deque() if streaming else None
        return self.event

    def samples(self) -> list[Sample]:
        if self.error:
            raise self.error
        samples = [sequence.piece() for sequence in sorted(self.sequences, key=attrgetter("state.index"))]
        self.release()
        return samples

    def release(self) -> None:
        """Once it has ended and nobody reads on. Its sequences point back at it, and hold the masks."""
        self.sequences.clear()
        self.spec.mask_account.close()
        self.unread = self.images = self.last_features = None
        vars(self).pop("parent", None)

    def new_pieces(self) -> Iterator[Sample]:
        """A slow reader gets fewer, longer pieces."""
        while self.unread:
            sequence = self.unread.popleft()
            if sequence.progress is not sequence.delivered:
                yield sequence.piece()


class SampleSequence(Sequence):
    """One sample of a group. A draw is first recorded in `state`, and then accepted into `tokens`."""

    def __init__(self, group: SequenceGroup, index_in_group: int, pending_forks: int = 0) -> None:
        request = group.request
        tokens = group.parent.tokens if group.sequences else request.prompt_ids
        super().__init__(tokens, group.logits_from, pending_forks, request.priority)
        self.group = group
        self.prompt_length = len(request.prompt_ids)
        self.output_length = 0
        self.state = SampleState(group.spec, index_in_group, self.tokens)
        self._max_tokens, self._stop_ids = group.max_tokens, group.stop_ids
        self._is_prefed = group.is_prefed
        self._text = None
        if request.params.stop and group.tokenizer and not group.spec.is_scoring:
            self._text = TextStream(group.tokenizer, request)
        self._weights: WeightsLabel | None = None
        self._weights_from: list[tuple[int, WeightsLabel]] = []  # By output position.
        self._stale_kv_start: int | None = None
        self._routing: RoutingPages | None = None
        self._routing_log = bytearray()
        # Replaced whole, so that a reader never sees half of it.
        self.progress: _Progress = (0, None, None)
        self.delivered: _Progress = self.progress
        group.sequences.append(self)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.progress[1]

    def key_pages_by_weights(self) -> None:
        """Before it first runs, and whenever its weights change."""
        weights = self.group.weights
        self.page_keys = [
            root_key(self.group.request.cache_salt, weights.cache_id + weights.label.fingerprint)
        ]
        if images := self.group.images:
            tower = weights.label.image_fingerprint
            self.images = tuple((span.start, f"{tower} {span.pixels_digest}") for span in images.spans)

    def fork(self, index_in_group: int) -> "SampleSequence":
        return SampleSequence(self.group, index_in_group)

    def accept(self, weights: WeightsLabel) -> bool:
        """Take the next draw. Returns whether it was the last."""
        token = self.state.token_ids[self.output_length]
        if weights is not self._weights:
            self._note_new(weights)
        self.output_length = length = self.output_length + 1
        if not self._is_prefed:
            self.tokens.append(token)
        if length == self._max_tokens or token in self._stop_ids or self._text:
            self.progress = (length, *self._finish_at(token))
            return self.finish_reason is not None
        self.progress = (length, None, None)
        return False

    def accept_several(self, weights: WeightsLabel, draft: "array[int] | None") -> bool:
        """Take all that was scored; or, after a draft, the draws up to the first that differs from it."""
        for number in range(len(self.state.token_ids) - self.output_length):
            if is_last := self.accept(weights):
                break
            if draft and number < len(draft) and self.tokens[-1] != draft[number]:
                break
        self.state.truncate(self.output_length)
        return is_last

    def log_routing(self, pages: RoutingPages) -> None:
        """Before its new draws are accepted. A position that led to a token keeps that pass's routing."""
        if self.state.error:
            return
        kept = self.prompt_length + self.output_length - 1 if self.output_length else 0
        self._routing = pages
        pages.update_log(self._routing_log, self, kept, self.prompt_length + len(self.state.token_ids) - 1)

    def end(self, reason: FinishReason) -> None:
        self.progress = (self.output_length, reason, None)

    def ends_with_prompt(self) -> bool:
        """Once the prompt is computed: with max_tokens 0, end here."""
        if self.group.max_tokens == 0:
            self.end("length")
        return self.group.max_tokens == 0

    def forget_tokens(self) -> None:
        """Once it has ended: a large group need not hold its prompt n times."""
        if self.group.size > 1 and self.output_length:
            self.group.finished_outputs.append(self.tokens[self.prompt_length :].tobytes())
        del self.tokens[:], self.page_keys[:]
        self.state.constraints = None

    def piece(self) -> Sample:
        """All that has not been delivered yet. Its positions count from its own first token."""
        start = self.delivered[0]
        self.delivered = end, finish_reason, stop_reason = self.progress
        spans, request, images = [], self.group.request, self.group.images
        for (first, weights), (following, _) in pairwise([*self._weights_from, (end, None)]):
            low, high = max(first, start) - start, min(following, end) - start
            if weights and low < high:
                spans.append(WeightSpan(weights.version, low, high, weights.fingerprint_for(request)))
        first_stale = end if self._stale_kv_start is None else max(self._stale_kv_start, start)
        routing = self._routing if finish_reason else None
        return self.state.piece(
            start,
            end,
            weight_versions=spans,
            prompt_images=images.spans if images else request.images,
            banned_placeholder_ids=self.group.banned_placeholder_ids,
            lora_name=request.lora_name,
            dtype=self.group.info.dtype,
            logits_processors=self.group.info.logits_processors,
            stale_kv_start=first_stale - start if first_stale < end else None,
            prompt_logprobs=None if start else self.group.prompt_logprobs,
            cached_tokens=min(self.num_cached or 0, self.prompt_length),
            routed_experts=routing and routing.encode(self._routing_log, self.prompt_length + end - 1),
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )

    def _finish_at(self, token: int) -> tuple[FinishReason | None, int | str | None]:
        """The finish reason and the stop reason. Of forced ids, only the last can be a stop."""
        group, at_limit = self.group, self.output_length == self._max_tokens
        if token in self._stop_ids and (at_limit or not group.spec.is_scoring):
            return "stop", None if token == group.own_eos else token
        if self._text:
            self._text.push(token)
            if self._text.stop_reason is not None:
                return "stop", self._text.stop_reason
        return "length" if at_limit else None, None

    def _note_new(self, weights: WeightsLabel) -> None:
        """At the first token, and the first after each update."""
        if weights != self._weights:
            self._weights_from.append((self.output_length, weights))
        self._weights = weights
        if self.has_stale_kv and self._stale_kv_start is None:
            self._stale_kv_start = self.output_length
