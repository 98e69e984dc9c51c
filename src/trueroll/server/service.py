"""What every route is handed: the backend behind admission, text, aborts and metrics."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from trueroll.chat import Tokenizer
from trueroll.chat.resume import can_resume
from trueroll.chat.stream import Joiner, Progress
from trueroll.control.base import Control, GatewayControl
from trueroll.core import Backend, ContextLengthError, OverloadedError, Request, RequestError
from trueroll.core.errors import needs_tokenizer
from trueroll.episodes import Episodes
from trueroll.protocols.wire import StatusError
from trueroll.server.budget import ReplyBudget
from trueroll.server.generation import Generation
from trueroll.server.metrics import Metrics
from trueroll.server.settings import Settings
from trueroll.viewer.live import LiveView


class Service:
    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer | None,
        episodes: Episodes | None,
        settings: Settings,
        control: Control,
    ) -> None:
        self.backend = backend
        self.control = control
        self.gateway = control if isinstance(control, GatewayControl) else None
        self.tokenizer = tokenizer
        self.episodes = episodes
        # One id's text, as logprob entries show it.
        self.token_text = None if tokenizer is None else tokenizer.token_text
        self.settings = settings
        self.model_names = self.settings.served_model_names or (backend.info.model,)
        self.model_name = self.model_names[0]
        self.operator_limits = limits = self.settings.limits
        if self.gateway:  # A body that it passes on may hold tensors.
            self.operator_limits = replace(limits, body_bytes=limits.forwarded_bytes)
        self.started = int(time.time())
        self.instance = secrets.token_hex(8)  # A gateway tells a restart by it.
        self.metrics = Metrics(backend, self.model_name, episodes)
        self._view: LiveView | None = None
        self._view_lock = asyncio.Lock()
        self._queued_samples = 0
        self._closed = False
        self._generations: set[Generation] = set()

    def check_available(self) -> None:
        if self._closed:
            raise OverloadedError("The server is shutting down. Send the request to another, or later.")
        if failure := self.backend.failure():
            raise OverloadedError(failure)

    def lora_name(self, model: str | None, *, any_name: bool = False) -> str | None:
        """The adapter that a request's `model` names; None for the base. An unknown name is a 404.

        With `any_name` it means the base instead, unless it could be a mistyped or unloaded adapter's.
        """
        info = self.backend.info
        if model in info.adapters:
            return model
        if not model or model in self.model_names:
            return None
        for name in self.model_names:
            if model.startswith(f"{name}:") and (adapter := model[len(name) + 1 :]) in info.adapters:
                return adapter  # SGLang's form.
        if info.takes_lora_names:
            return model
        if any_name and not self.control.expects_adapters:
            return None
        raise self._unknown_model(model)

    def _unknown_model(self, model: str) -> StatusError:
        served = ", ".join((*self.model_names, *self.backend.info.adapters))
        return StatusError(404, f"The model `{model:.200}` does not exist. Served here: {served}.", "model")

    async def agent_lora_name(self, lora_name: str | None) -> str | None:
        """A gateway's `lora_name` may be any name at all. None if no upstream knows it, as with gpt-4o.

        As on the engine, such a name is a 404 once adapters are in use, since it could be a mistyped one.
        """
        if lora_name is None or self.gateway is None:
            return lora_name
        in_sglang_form = lora_name.startswith(tuple(f"{name}:" for name in self.model_names))
        if in_sglang_form or await self.gateway.may_be_adapter(lora_name):
            return lora_name
        if self.gateway.expects_adapters:
            raise self._unknown_model(lora_name)
        return None

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise needs_tokenizer(field, field)
        return self.tokenizer

    def require_episodes(self) -> Episodes:
        self.require_tokenizer("episode")
        assert self.episodes is not None, "a server with a tokenizer has episodes"
        return self.episodes

    @asynccontextmanager
    async def viewing(self) -> AsyncIterator[LiveView]:
        """Pages take turns, so that together they keep at most one thread busy."""
        async with self._view_lock:
            if self._view is None:
                store, tokenizer = self.require_episodes().store, self.require_tokenizer("episode")
                self._view = LiveView(store, tokenizer, self.backend.info.model)
            yield self._view

    async def encode(self, text: str, field: str, *, add_special_tokens: bool = True) -> list[int]:
        tokenizer = self.require_tokenizer(field)
        return await asyncio.to_thread(tokenizer.encode, text, add_special_tokens=add_special_tokens)

    async def encode_prompt(
        self, prompt: str | Sequence[int], field: str, *, add_special_tokens: bool = True
    ) -> Sequence[int]:
        """The ids of one prompt of a batch, which is given up at the first that is too long."""
        if isinstance(prompt, str):
            prompt = await self.encode(prompt, field, add_special_tokens=add_special_tokens)
        self.check_prompt_length(prompt)
        return prompt

    def check_prompt_length(self, token_ids: Sequence[int]) -> None:
        """Routes call this before each of what may be millions of ids is looked at."""
        if len(token_ids) > (limit := self.backend.info.max_model_len):
            raise ContextLengthError(len(token_ids), limit, self.backend.info.length_flag)

    async def generate(
        self,
        requests: Sequence[Request],
        *,
        streaming: bool,
        text: bool = True,
        hold: bool = False,
        sends_masks: bool = False,
    ) -> AsyncGenerator[Progress, None]:
        """Pieces as they come or, unless `streaming`, whole samples in order. Closing it aborts the requests.

        Samples are cut at stop strings. `text` fills Sample.text where there is a tokenizer. `hold` is for
        protocols that cannot say "abort": a sample that a pause or a weight update aborts goes on afterwards.
        `Request.request_id` is the id by which clients abort it, and need not be unique. `sends_masks` says
        that the reply spells out the masks, so that they count against its size.
        """
        observe = self.metrics.observer(streaming)
        num_samples = self._admit(requests)
        budget = ReplyBudget(requests, self.backend, self.settings.limits, sends_masks=sends_masks)
        ends_early = budget.may_run_out or any(request.params.stop for request in requests)
        joiner = Joiner()
        generations = []
        for position, request in enumerate(requests):
            # A sample that cannot be resumed can start again, as long as none of it has been handed on.
            may_restart = hold and not can_resume(request, self.backend.info)
            generation = Generation(
                self.backend,
                self.control,
                request,
                position,
                joiner,
                budget,
                tokenizer=self.tokenizer if text or request.params.stop else None,
                whole=not streaming and (may_restart or not ends_early),
                hold=hold,
            )
            generations.append(generation)
            joiner.start(generation.run())
        self._generations.update(generations)
        self._queued_samples += num_samples
        try:
            async with aclosing(joiner):
                async for progress in joiner:
                    observe(progress.position, progress.piece)
                    if streaming:
                        yield progress
        finally:
            self._generations.difference_update(generations)
            self._queued_samples -= num_samples
            budget.close()
        if not streaming:
            for progress in joiner.whole_samples():
                yield progress

    async def abort(self, matches: Callable[[str], bool]) -> int:
        """End the requests whose id `matches` with their output so far. Returns their number."""
        victims = [running for running in self._generations if matches(running.request.request_id)]
        for victim in victims:
            victim.aborted = True
        if victims:
            await self.backend.abort([key for victim in victims for key in victim.backend_ids])
        return len(victims)

    async def close(self) -> None:
        """Abort what is running, and refuse what comes. The backend stays its owner's to close."""
        self._closed = True
        await self.abort(lambda name: True)

    def _admit(self, requests: Sequence[Request]) -> int:
        """How many samples the requests hold. All are checked before any starts."""
        self.check_available()
        info, limits = self.backend.info, self.settings.limits
        id_lists = (ids for request in requests for ids in request.params.id_lists().values())
        if sum(map(len, id_lists)) > limits.listed_ids:
            raise RequestError(
                f"The biases and lists of ids, counted for each prompt, hold over {limits.listed_ids} ids; "
                "split the call."
            )
        for request in requests:
            params = request.params
            if params.n > limits.n:
                raise RequestError(f"n is {params.n}; set it to at most {limits.n}.", "n")
            if params.stop:
                self.require_tokenizer("stop")
                if len(params.stop) > limits.stop_strings or max(map(len, params.stop)) > limits.stop_length:
                    raise RequestError(
                        f"stop takes at most {limits.stop_strings} strings of {limits.stop_length} "
                        "characters each; send fewer or shorter ones.",
                        "stop",
                    )
            request.check_fits(info.vocab_size, info.max_model_len)
        samples = sum(request.params.n for request in requests)
        self.check_sample_count(samples)
        if sum(request.params.n * len(request.prompt_ids) for request in requests) > limits.prompt_tokens:
            raise RequestError(
                f"The prompts, counted for each sample, hold over {limits.prompt_tokens} tokens; split the "
                "call.",
                "n",
            )
        if self._queued_samples + samples > limits.queued_samples:
            raise OverloadedError(
                f"The queue is full: it holds {self._queued_samples} of {limits.queued_samples} samples, "
                f"and this call has {samples}. Send it again later."
            )
        return samples

    def check_sample_count(self, samples: int) -> None:
        """Routes that take a batch call this before they tokenize it."""
        if samples > (limit := self.settings.limits.samples_per_call):
            raise RequestError(
                f"The call asks for {samples} samples, and the limit is {limit}; split it.", "n"
            )
