"""One request on the backend: held over pauses, counted against limits, and cut at stop strings."""

import time
import uuid
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from trueroll.chat import TextStream, Tokenizer
from trueroll.chat.resume import PartialSample
from trueroll.chat.stream import Joiner
from trueroll.control.base import Control
from trueroll.core import Backend, Request, Sample
from trueroll.core.frozen import replace
from trueroll.server.budget import ReplyBudget

# Aborts in a row with no token, and no pause or update to explain them, before a held sample is given up.
_FRUITLESS_RESUMPTIONS = 16


@dataclass
class _SampleState:
    partial: PartialSample
    text: TextStream | None
    # "cut": it has met a stop string, and the backend may still be sampling.
    status: Literal["running", "interrupted", "cut", "finished"] = "running"
    fruitless_aborts: int = 0


@dataclass(eq=False)
class Generation:
    """Hands the request's pieces to `joiner`."""

    backend: Backend
    control: Control
    request: Request
    position: int  # Among the requests of its call.
    joiner: Joiner
    budget: ReplyBudget
    tokenizer: Tokenizer | None  # None if no text is needed.
    whole: bool  # Each sample comes as one piece, which costs less.
    hold: bool  # A sample that the backend aborts by itself is resumed.

    aborted: bool = False  # By a client.
    # Of its attempts under way. Clients may reuse an id, so the backend is given our own.
    backend_ids: set[str] = field(default_factory=set)

    async def run(self) -> None:
        request, info = self.request, self.backend.info
        samples = {}
        for index in range(request.sample_index, request.sample_index + request.params.n):
            text = None if self.tokenizer is None else TextStream(self.tokenizer, request)
            samples[index] = _SampleState(PartialSample(request, index, info), text)
        await self._attempt(request, samples)

    async def _attempt(self, request: Request, samples: dict[int, _SampleState]) -> None:
        """One request to the backend. Each sample that it leaves interrupted gets another, of its own."""
        request = replace(request, request_id=uuid.uuid4().hex)
        self.backend_ids.add(request.request_id)
        started = time.monotonic()
        if self.aborted:  # Before the backend had heard of it.
            for sample in samples.values():
                self._receive(sample, sample.partial.end("abort"), started)
        elif self.whole:
            for piece in await self.backend.complete(request):
                self._receive(samples[piece.index], piece, started)
        else:
            await self._stream(request, samples, started)
        self.backend_ids.remove(request.request_id)
        for index, sample in samples.items():
            if sample.status == "interrupted":
                sample.status = "running"
                self.joiner.start(self._attempt(sample.partial.rest(), {index: sample}))

    async def _stream(self, request: Request, samples: dict[int, _SampleState], started: float) -> None:
        num_running = len(samples)
        async with aclosing(self.backend.stream(request)) as pieces:
            async for piece in pieces:
                sample = samples[piece.index]
                if sample.status != "running":
                    continue
                self._receive(sample, piece, started)
                if sample.status != "running":
                    num_running -= 1
                if num_running == 0 and any(other.status == "cut" for other in samples.values()):
                    return  # Closing the stream aborts what runs past its stop string.

    def _receive(self, sample: _SampleState, piece: Sample, started: float) -> None:
        if self.hold:
            if (shown := self._hold(sample, piece, started)) is None:
                return
            piece = shown
        self.budget.count(piece)
        backend_finished = piece.finish_reason is not None
        if sample.text is not None:
            piece = sample.text.apply(piece)
        if piece.finish_reason:
            sample.status = "finished" if backend_finished else "cut"
        self.joiner.add(self.position, piece)

    def _hold(self, sample: _SampleState, piece: Sample, started: float) -> Sample | None:
        """What the client is to see of a held sample's piece. An abort is hidden if the sample can go on."""
        partial = sample.partial
        piece = partial.add(piece)
        if piece.token_ids:
            sample.fruitless_aborts = 0
        if piece.finish_reason != "abort":
            return piece
        by_operator = self.control.has_interrupted_since(started)
        sample.fruitless_aborts = 0 if by_operator or piece.token_ids else sample.fruitless_aborts + 1
        may_retry = not self.aborted and sample.fruitless_aborts <= _FRUITLESS_RESUMPTIONS
        is_unseen = self.whole and not partial.resumed
        if reason := partial.decide(may_retry=may_retry, may_restart=by_operator and is_unseen):
            return partial.end(reason, piece)
        sample.status = "interrupted"
        has_news = piece.token_ids or piece.weight_versions or piece.routed_experts is not None
        return replace(piece, finish_reason=None) if partial.resumed and has_news else None
