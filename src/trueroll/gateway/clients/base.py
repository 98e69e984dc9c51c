"""What the clients of all kinds share: one sample per request, and the meaning of its settings."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import orjson
from msgspec import MsgspecError

from trueroll.chat.resume import depends_on_output
from trueroll.control.operations import Call
from trueroll.core import (
    BackendError,
    Convention,
    LogprobsMode,
    PauseMode,
    Prompt,
    Request,
    RequestError,
    Sample,
    SamplingParams,
)
from trueroll.gateway.clients.connection import Connection, Decode, NoRouteError, UnavailableError
from trueroll.gateway.clients.dialects import Dialect
from trueroll.gateway.clients.reply import MalformedError, UpstreamReply
from trueroll.vision import ImageProcessor

_SENT_AS_THEY_ARE = (
    *("temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("ignore_eos", "skip_special_tokens"),
)


@dataclass(frozen=True, kw_only=True)
class Profile:
    """What an upstream really does. `detect` fills in what it says of itself, `probe` the rest."""

    model: str  # Its name for the model.
    is_trueroll: bool = False
    max_model_len: int | None = None
    vocab_size: int = 2**31
    eos_token_ids: tuple[int, ...] = ()  # Empty if they are not known.
    image_processor: ImageProcessor | None = None  # The model's, if it takes images.
    logprobs_mode: LogprobsMode = "raw_logprobs"
    convention: Convention = "vllm"
    returns_masks: bool = False
    masks_need_top_k: bool = False
    returns_routed_experts: bool = False  # Unasked, as a vLLM with that flag does.
    takes_stream_interval: bool = False  # It sends several tokens in an event, if a request asks it to.
    has_tokenizer: bool = False  # It has one, and it was compared with ours.
    seed_by_position: bool = False  # A draw depends on seed and position alone, so a sample can move.
    needs_seed: bool = False  # Its unseeded samples may all be alike, or a seed costs it nothing.
    largest_masked_top_k: int = 4096  # SGLang's --sampling-mask-max-tokens.
    grammar_backend: str | None = None  # SGLang's.
    adapters: tuple[str, ...] = ()  # The other models that it listed at the start.
    weight_version: str | None = None  # None: its replies name none.


class Client(ABC):
    kind: ClassVar[str]
    dialect: ClassVar[Dialect]
    max_stop_strings: ClassVar[int] = 4
    # No server bans ids by number, so a ban is this bias. It is the largest that SGLang takes.
    banning_bias: ClassVar[float] = -1e30
    lacks_images: ClassVar[str | None] = None  # Why this route cannot be sent images, with the way out.
    # As in BackendInfo.
    chat_only: ClassVar[bool] = False
    returns_mask_logprobs: ClassVar[bool] = False

    def __init__(self, connection: Connection, profile: Profile) -> None:
        self.connection = connection
        self.profile = profile
        # Set once a sample has crossed an update that this server gave no new version.
        self.needs_arrival_times = False

    @property
    def url(self) -> str:
        return self.connection.url

    @abstractmethod
    def body(self, reply: UpstreamReply) -> dict[str, Any]:
        """The JSON that asks for `reply`: every setting spelt out, and no nulls."""

    @abstractmethod
    def read(self, event: dict[str, Any], reply: UpstreamReply) -> None:
        """Add a streamed event, or a whole answer, to `reply`."""

    @abstractmethod
    def unsupported(self, request: Request) -> Iterable[tuple[str, Any]]:
        """(setting, whether this request uses it in a way that this kind of server would not honour)."""

    def decoder(self, reply: UpstreamReply) -> Decode:
        """What parses the events of `reply` for `read`. A kind may know a cheaper way than whole JSON."""
        return orjson.loads

    def check(self, request: Request) -> None:
        """Refuse what the upstream would drop, or read with another meaning."""
        params = request.params
        if request.images and self.lacks_images:
            raise RequestError(
                f"The upstream {self.url} cannot be sent images: {self.lacks_images}.", "images"
            )
        for name, used in self.unsupported(request):
            if used:
                raise RequestError(
                    f"A {self.kind} upstream cannot honour this request's {name}. Leave it out or change it; "
                    "the upstreams page of the docs lists what each kind takes.",
                    name,
                )
        filters_interact = params.top_p < 1 and (self.top_k(params) or params.min_p) and not params.greedy
        if params.convention != self.profile.convention and (
            filters_interact or params.repetition_penalty != 1
        ):
            name = "top_p" if filters_interact else "repetition_penalty"
            setting = "top_p together with top_k or min_p" if filters_interact else name
            raise RequestError(
                f"This request means {setting} as {params.convention} does, but the upstream applies it as "
                f"{self.profile.convention} does, which is another distribution. Leave {name} out, or use "
                f"the {self.profile.convention} protocol's route.",
                name,
            )
        if params.logprobs_mode and not self.gives(params.logprobs_mode, params):
            raise RequestError(
                f"This request needs {params.logprobs_mode}, but under its settings the upstream gives "
                f"{self.profile.logprobs_mode}. {self.remedy(params.logprobs_mode)}",
                "logprobs_mode",
            )

    def offers(self, mode: LogprobsMode) -> bool:
        """Whether the upstream gives this mode when temperature and filters are on."""
        return mode == self.profile.logprobs_mode

    def gives(self, mode: LogprobsMode, params: SamplingParams) -> bool:
        return self._is_own(mode, params) or (mode == "processed_logprobs" and params.greedy)

    def _is_own(self, mode: LogprobsMode, params: SamplingParams) -> bool:
        """Two modes are one distribution if every step that lies between them is off."""
        own = self.profile.logprobs_mode
        is_tempered = edits_logits(params) or params.temperature not in (0, 1)
        is_filtered = params.has_filter(self.profile.vocab_size)
        steps_before = {
            "raw_logprobs": 0,
            "unfiltered_logprobs": int(is_tempered),
            "processed_logprobs": is_tempered + is_filtered,
        }
        return mode == own or (mode in steps_before and steps_before.get(own) == steps_before[mode])

    def remedy(self, mode: LogprobsMode) -> str:
        own = self.profile.logprobs_mode
        return f"Start the gateway with --logprobs-mode {own}, or the upstream with --logprobs-mode {mode}."

    def top_k(self, params: SamplingParams) -> int:
        """0 if it is off."""
        return params.top_k if params.top_k < self.profile.vocab_size else 0

    def settings(self, reply: UpstreamReply) -> dict[str, Any]:
        """Under vLLM's names. None is left to a default, which may come from the model."""
        params = reply.request.params
        settings = {name: getattr(params, name) for name in _SENT_AS_THEY_ARE}
        settings |= {
            "n": 1,
            "top_k": self.top_k(params) or -1,
            "max_tokens": reply.limit,
            "min_tokens": min(params.min_tokens, reply.limit),
        }
        return settings | given(
            seed=params.seed,
            stream_interval=reply.stream_interval if reply.stream_interval > 1 else None,
            # An upstream that looks for stop strings only saves work: the gateway cuts at all of them.
            stop=list(params.stop[: self.max_stop_strings]) if self.profile.has_tokenizer else None,
            stop_token_ids=params.stop_token_ids,
            logit_bias={str(token): value for token, value in self.logit_bias(params).items()},
        )

    def logit_bias(self, params: SamplingParams) -> Mapping[int, float]:
        return {**params.logit_bias, **dict.fromkeys(params.banned_token_ids, self.banning_bias)}

    def short_ids(self, request: Request) -> Sequence[int]:
        """The prompt with one placeholder for each image, since every server expands placeholders itself."""
        if not request.images:
            return request.prompt_ids
        assert self.profile.image_processor, "the pool admits images only if the model takes them"
        return self.profile.image_processor.collapse(Prompt(request.prompt_ids, request.images))

    def wants_mask(self, params: SamplingParams) -> bool:
        filtered = params.return_sampling_mask and params.has_filter(self.profile.vocab_size)
        return self.profile.returns_masks and filtered

    def expect(self, request: Request, max_model_len: int | None = None) -> UpstreamReply:
        """The empty reply to a request for one sample."""
        params = request.params
        mode = params.logprobs_mode or self.profile.logprobs_mode
        room = max_model_len or self.profile.max_model_len or 2**31
        masked = self.wants_mask(params)
        if params.greedy:  # Without a mask, servers report the distribution that the best token came from.
            is_drawn = masked and mode == "processed_logprobs"
        else:
            is_drawn = mode == "processed_logprobs" or self._is_own("processed_logprobs", params)
        limit = max(request.output_limit(room), 1)  # To score a prompt, one token is sampled and dropped.
        return UpstreamReply(request, self.profile.vocab_size, limit, mode, is_drawn, masked)

    async def fill(
        self,
        reply: UpstreamReply,
        heard: Callable[[], None] | None = None,
        confirm: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Ask, and read the answer into `reply`. A caller that passes `heard` owns the time-out.

        `confirm` is awaited once the answer has begun, and before any of it is read.
        """
        timeout = None if heard else self.connection.timeout
        # Images may have to be decoded, and their megabytes are written as base64.
        body = await asyncio.to_thread(self.body, reply) if reply.request.images else self.body(reply)
        events = self.connection.events(self.dialect.path, body, timeout=timeout, decode=self.decoder(reply))
        try:
            async with aclosing(events):
                async for batch in events:
                    if confirm:
                        await confirm()
                        confirm = None
                    with self.reading():
                        await self.read_batch(batch, reply)
                    if heard:
                        heard()
        except UnavailableError:
            if not reply.finish_reason:
                raise
        if not reply.finish_reason:
            raise UnavailableError(f"The upstream {self.url} ended its reply without a finish reason.")

    async def read_batch(self, events: list[dict[str, Any]], reply: UpstreamReply) -> None:
        for event in events:
            self.read(event, reply)

    async def sample(self, request: Request, heard: Callable[[], None] | None = None) -> Sample:
        """One sample from one attempt, with the settings and the seed exactly as given. See `fill`."""
        reply = self.expect(request)
        await self.fill(reply, heard)
        return replace(reply.take(), weight_versions=reply.spans or [])

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (MalformedError, LookupError, TypeError, AttributeError, ValueError, MsgspecError) as error:
            if isinstance(error, RequestError):
                raise
            problem = str(error) if isinstance(error, MalformedError) else f"has an unknown shape ({error!r})"
            raise BackendError(
                f"The upstream {self.url} cannot be trusted with this request: its reply "
                f"{self.connection.quote(problem)}. Run `trueroll audit {self.url}` to learn more."
            ) from None

    async def tokenize(self, text: str) -> Any:
        """The upstream's ids for `text`; None if it cannot say."""
        body = {"model": self.profile.model, "prompt": text, "add_special_tokens": False}
        return (await self.connection.call("/tokenize", body)).get("tokens")

    # The control routes are vLLM's, unless a kind has its own. Each raises NoRouteError where there is none.

    async def pause(self, mode: PauseMode) -> None:
        # A recomputed request is one that is kept while the cache is cleared.
        query = f"mode={'keep' if mode == 'recompute' else mode}&clear_cache={str(mode != 'keep').lower()}"
        await self.control(f"/pause?{query}")

    async def resume(self) -> None:
        await self.control("/resume")

    async def reset_prefix_cache(self, *, running: bool, external: bool) -> None:
        query = f"reset_running_requests={running}&reset_external={external}".lower()
        # vLLM reads the query, and SkyRL's server the body.
        await self.control(f"/reset_prefix_cache?{query}", reset_running_requests=running)

    async def unload_adapter(self, name: str) -> None:
        await self.control("/v1/unload_lora_adapter", lora_name=name)

    async def set_weight_version(self, version: str) -> None:
        await self.control("/update_weight_version", new_version=version, abort_all_requests=False)

    async def load_weights(self, path: str, version: str, *, from_group: bool = False) -> None:
        # Never vLLM's reload_weights RPC: it loads in place, so a failure leaves half of each.
        if not from_group:
            with suppress(NoRouteError):
                return await self.control(
                    "/update_weights_from_disk", model_path=path, weight_version=version
                )
        try:
            await self.control("/update_weights", weight_dir=path)  # prime-rl's vLLM server.
        except RequestError as error:
            if "update_info" in str(error):  # Stock vLLM's route of this name is for NCCL transfers.
                raise NoRouteError(str(error)) from None
            raise
        try:
            with suppress(NoRouteError):  # vLLM keeps the whole cache while any request holds a part of it.
                await self.reset_prefix_cache(running=True, external=False)
        except RequestError as error:  # It is no refusal of the load, which has happened.
            raise BackendError(f"It has kept the KV of the old weights. {error}") from None

    async def control(self, route: str, **body: Any) -> None:
        await self.relay(Call(route, body))

    async def relay(self, call: Call) -> Any:
        """A trainer's own call, or one of ours. Returns the answer."""
        path = f"{call.path}?{call.query}" if call.query else call.path
        body = call.content or (call.fields if call.method == "POST" else None)
        answer = await self.connection.call(path, body, method=call.method)
        if isinstance(answer, dict) and (answer.get("success") is False or answer.get("status") == "error"):
            raise RequestError(f"The upstream {self.url}{call.path} failed: {self.connection.quote(answer)}")
        return answer


def edits_logits(params: SamplingParams) -> bool:
    """Whether anything changes the logits ahead of the temperature."""
    return params.is_constrained or depends_on_output(params)


def given(**fields: Any) -> dict[str, Any]:
    """The fields that are neither None nor empty."""
    return {name: value for name, value in fields.items() if value not in (None, [], {}, ())}
