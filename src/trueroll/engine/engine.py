"""The engine as its users see it."""

import asyncio
import threading
import weakref
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trueroll.chat import TextStream, Tokenizer, add_text
from trueroll.control.labels import Labels
from trueroll.control.operations import MEMORY_TAGS
from trueroll.core import (
    Backend,
    BackendInfo,
    BackendStats,
    ContextLengthError,
    LogprobsMode,
    ModelError,
    PauseMode,
    Prompt,
    Request,
    RequestError,
    Sample,
    SamplingParams,
)
from trueroll.core.errors import needs_tokenizer
from trueroll.core.params import check_choice, is_integer, refusal, token_id_tuple
from trueroll.core.request import check_vocabulary
from trueroll.devices import Batch, Model
from trueroll.devices.choice import open_device
from trueroll.devices.cpu import Kernels
from trueroll.devices.selftest import choose_tiles, require_exact
from trueroll.engine import sleep
from trueroll.engine.adapters import ServedWeights
from trueroll.engine.group import SampleSequence, SequenceGroup, Weights
from trueroll.engine.images import ImageInputs, ImageIntake, last_features
from trueroll.engine.limits import Capacity, check_sizes
from trueroll.engine.loop import NO_WEIGHTS, EngineLoop
from trueroll.engine.prompts import Params, Prompts, PromptType, has_images, request_of, to_requests
from trueroll.engine.routing import RoutingPages, routing_shape
from trueroll.engine.scheduling import Scheduler
from trueroll.engine.step import ModelRunner
from trueroll.engine.transfer.gpu_room import GpuRoom
from trueroll.engine.transfer.staging import StagedUpdate
from trueroll.host.resources import mask_budget
from trueroll.models import ModelConfig, NamedTensors
from trueroll.sampling.grammar import GrammarCompiler
from trueroll.sampling.plugins import Plugin, find_processors
from trueroll.sampling.processors import Logits, ProcessorConfig
from trueroll.sampling.state import SamplingSpec
from trueroll.sampling.thinking import ThinkingBudget
from trueroll.vision import ImageLimits

_LOGITS_CHUNK = 128  # Tokens.


class Engine(Backend, AbstractContextManager["Engine"]):
    """Bit-exact sampling and scoring on a CPU or a GPU. Any thread or event loop may call it."""

    def __init__(
        self,
        model: str | Path,
        *,
        device: str = "cpu",
        dtype: str | None = None,
        threads: int | None = None,
        isa: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 256,
        max_num_batched_tokens: int | None = None,
        kv_cache_tokens: int | None = None,
        gpu_memory_utilization: float = 0.9,
        enable_prefix_caching: bool = True,
        logprobs_mode: LogprobsMode = "processed_logprobs",
        skip_tokenizer_init: bool = False,
        logits_processors: Iterable[str | type] | None = None,
        chat_template: str | Path | None = None,
        parse_control_tokens: bool = False,
        speculative_tokens: int = 0,
        weight_version: str = "default",
        trust_remote_code: bool = False,
        mask_memory_mb: int | None = None,
        lora_modules: Mapping[str, str | Path] | None = None,
        enable_return_routed_experts: bool = False,
        image_limits: ImageLimits | None = None,
    ) -> None:
        check_sizes(
            max_model_len=max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            kv_cache_tokens=kv_cache_tokens,
            mask_memory_mb=mask_memory_mb,
        )
        if not is_integer(speculative_tokens) or speculative_tokens < 0:
            raise refusal("speculative_tokens", speculative_tokens, "a whole number from 0 (off)")
        check_choice("logprobs_mode", logprobs_mode, LogprobsMode)
        _check_version(weight_version)
        if skip_tokenizer_init and chat_template is not None:
            raise needs_tokenizer("--chat-template", "chat_template")
        processors = find_processors(logits_processors)

        self.kernels = Kernels(threads=threads, isa=isa)
        opened = open_device(device, self.kernels, dtype, gpu_memory_utilization)
        config = ModelConfig.load(model)
        arithmetic = config.arithmetic(dtype)
        if speculative_tokens and config.delta_layers:
            wanted = "0 for a model with linear attention, whose state cannot take back a wrong guess"
            raise refusal("speculative_tokens", speculative_tokens, wanted)
        if enable_return_routed_experts and not config.expert_layers:
            wanted = f"false for this {config.model_type} model, which has no experts"
            raise refusal("enable_return_routed_experts", True, wanted)
        batched_tokens = max_num_batched_tokens or opened.default_batched_tokens
        require_exact(opened, tower=config.tower is not None)
        loaded = Model.load(model, arithmetic, opened)
        choose_tiles(loaded)
        tokenizer = (
            None
            if skip_tokenizer_init
            else Tokenizer.load(model, chat_template, parse_control_tokens, trust_remote_code)
        )
        self._to_requests = partial(to_requests, tokenizer=tokenizer, image_limits=image_limits)
        self.tokenizer, self._images = tokenizer, ImageIntake(model, loaded, image_limits)
        self._served = ServedWeights(loaded, weight_version, lora_modules or {})  # Before the cache is sized.
        capacity = Capacity.plan(loaded, max_model_len, kv_cache_tokens, max_num_seqs, batched_tokens)
        routing = RoutingPages(loaded, capacity.pools.pages.count) if enable_return_routed_experts else None
        self.mask_budget = mask_budget(mask_memory_mb)
        vocab_size = loaded.config.vocab_size
        listed = dict.fromkeys([*loaded.config.eos_token_ids, tokenizer.eos_token_id if tokenizer else None])
        eos_token_ids = tuple(token for token in listed if token is not None and 0 <= token < vocab_size)
        facts: dict[str, Any] = {
            "model": str(model),
            "vocab_size": vocab_size,
            "max_model_len": capacity.max_model_len,
            "max_num_seqs": max_num_seqs,
            "eos_token_ids": eos_token_ids,
        }
        processor_config = ProcessorConfig(**facts, tokenizer=tokenizer)
        self._plugins = [Plugin(cls, processor_config, opened.torch_device) for cls in processors]
        grammars = GrammarCompiler(tokenizer.to_json, vocab_size, eos_token_ids) if tokenizer else None
        self._info = BackendInfo(
            **facts,
            kind="trueroll",
            length_flag=capacity.flag,
            reads_output_start=True,
            returns_mask_logprobs=True,
            returns_routed_experts=routing is not None,
            routing_shape=routing_shape(config),
            logprobs_mode=logprobs_mode,
            arithmetic=loaded.arithmetic.version,
            dtype=loaded.dtype,
            architecture=loaded.config.summary(),
            enforces_thinking_budget=any(issubclass(cls, ThinkingBudget) for cls in processors),
            logits_processors=tuple(plugin.name for plugin in self._plugins),
        )
        scheduler: Scheduler[SampleSequence] = Scheduler(
            capacity.pools, max_num_seqs, batched_tokens, enable_prefix_caching
        )
        # A processor sees one token of each sample in a step, which leaves no room for drafts.
        drafts = 0 if processors else speculative_tokens
        runner = ModelRunner(self._served.base, scheduler, self._plugins, drafts, routing)
        self.loop = EngineLoop(runner, grammars, self._images)
        self._updating = threading.Lock()
        self._labels = Labels(weight_version, _identity(loaded))
        weakref.finalize(self, self.loop.close)  # Also at exit, lest the thread be in a kernel then.

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Abort what is running, stop the engine thread and free the KV cache."""
        self.loop.close()
        self.model.device.return_memory()

    @property
    def model(self) -> Model:
        """The weights now in use."""
        return self._served.base.model

    # Sampling and scoring.

    def generate(
        self, prompts: Prompts, params: Params = None, *, lora_name: str | None = None
    ) -> list[Sample]:
        """Samples with text, by prompt and then by index.

        A prompt is ids, text, messages (which may hold images), a `Prompt` or a `Request`.
        """
        groups = [self._group(request) for request in self._to_requests(prompts, params, lora_name=lora_name)]
        return self._with_text(groups, self._wait(groups))

    async def agenerate(
        self, prompts: Prompts, params: Params = None, *, lora_name: str | None = None
    ) -> list[Sample]:
        read = partial(self._to_requests, prompts, params, lora_name=lora_name)
        requests = await asyncio.to_thread(read) if has_images(prompts) else read()
        groups = [self._group(request) for request in requests]
        return self._with_text(groups, await self._await(groups))

    def astream(
        self, prompt: PromptType, params: SamplingParams | None = None, *, lora_name: str | None = None
    ) -> AsyncGenerator[Sample, None]:
        """Pieces of one prompt's samples, with text. `Sample.gather` joins them; closing it aborts."""
        request, *more = self._to_requests(prompt, params, lora_name=lora_name)
        if more:
            raise RequestError(f"astream takes one prompt, not {len(more) + 1}; open a stream for each.")
        return self._stream_with_text(request, self.tokenizer) if self.tokenizer else self.stream(request)

    def score(
        self,
        prompt_ids: Sequence[int] | Prompt,
        output_ids: Sequence[int],
        params: SamplingParams | None = None,
        *,
        lora_name: str | None = None,
        ban_placeholders: bool = True,
    ) -> Sample:
        """The logprobs and masks that `generate` gives these output ids, bit for bit; -inf outside a mask.

        After a prompt with images, `generate` bans the placeholders. So does this, by default.
        """
        request = request_of(prompt_ids, params or SamplingParams(), lora_name)
        return self.score_batch([(request, output_ids)], ban_placeholders=ban_placeholders)[0]

    def score_batch(
        self, items: Iterable[tuple[Request, Sequence[int]]], *, ban_placeholders: bool = True
    ) -> list[Sample]:
        """`score` for many (request, output ids). `n`, `max_tokens` and stops play no part."""
        groups = [
            self._group(request, self._checked_output(request, ids), ban_placeholders)
            for request, ids in items
        ]
        return self._wait(groups)

    def logits(
        self, prompt_ids: Sequence[int] | Prompt, output_ids: Sequence[int], *, lora_name: str | None = None
    ) -> Iterator[Logits]:
        """The model's own logits before each output id, as float32 [rows, vocabulary] chunks."""
        request = request_of(prompt_ids, SamplingParams(max_tokens=0))
        tokens = np.array([*request.prompt_ids, *self._checked_output(request, output_ids)][:-1], np.int32)
        self.require_weights()
        if "weights" in self.loop.asleep:
            raise RequestError("The engine's weights are asleep. Call wake_up first.")
        model, device = self._served[lora_name].model, self.model.device
        images, features_of = None, last_features(model)
        if request.images:
            self._images.check(model)
            images = self._images.prepare(request)
        pages = np.arange(len(tokens) // model.page_size + 1, dtype=np.int32)
        cache = device.new_cache(model, len(pages), window_pages=len(pages), slots=1)
        for start in range(0, len(tokens), _LOGITS_CHUNK):
            fed = tokens[start : start + _LOGITS_CHUNK]
            rows = np.clip(start + len(fed) - len(request.prompt_ids) + 1, 0, len(fed))
            starts, counts, wanted = np.array([[start], [len(fed)], [rows]], np.int32)
            batch = Batch(fed, starts, counts, wanted, pages[None], slots=np.zeros(1, np.int32))
            if images:
                inputs = ImageInputs(batch)
                inputs.add(0, images, features_of)
                batch = inputs.batch(model)
            outputs = device.forward(model, cache, batch)
            if rows:
                yield device.sampler.download(device.logits(model, outputs))

    def update_weights(
        self,
        weights: str | Path | NamedTensors,
        *,
        version: str | None = None,
        running: PauseMode = "recompute",
        adapters: Mapping[str, Any] | None = None,
    ) -> None:
        """Swap in a folder's weights, or named tensors. On any error the old weights go on serving.

        Without a `version`, or with one that other weights have had, the label gets a count: "7+1". Requests
        frozen by `pause` follow that pause's mode, and others `running`. `adapters` maps a weight's name to
        LoRA's (A, B, scale). Live adapters are merged into the new weights, and change with them. Named
        tensors must hold every parameter, and buffers that they leave out keep their values. Weights with
        none of a vision tower's tensors keep the tower that is in use.
        """
        check_choice("running", running, PauseMode)
        if version is not None:
            _check_version(version)
        with self._updating:
            model = self.model.with_weights(weights, adapters=adapters)
            models = self._served.merged_into(model)
            self._swap(models, self._labels.assign(version, _identity(model)), running)

    def relabel(self, version: str) -> None:
        """Give the weights in use another version."""
        _check_version(version)
        with self._updating:
            label = self._labels.assign(version, self._labels.identity)
            self.loop.call(self.loop.relabel, self._served, label)

    def begin_update(self, *, version: str | None = None, running: PauseMode = "recompute") -> StagedUpdate:
        """`update_weights` for tensors that come in buckets. Nothing changes until it is committed."""
        check_choice("running", running, PauseMode)
        return StagedUpdate(
            partial(self.update_weights, version=version, running=running), GpuRoom.of(self.model)
        )

    def add_adapter(
        self, name: str, path: str | Path, *, replace: bool = False, running: PauseMode = "recompute"
    ) -> None:
        """Serve a PEFT folder, on the base now in use, to requests with this `lora_name`.

        With `replace`, a name in use gets a weight update, which touches only its own requests.
        """
        check_choice("running", running, PauseMode)
        with self._updating:
            self.require_weights()
            swap = partial(self._swap, label=self._labels.current, running=running)
            self._served.add(name, path, swap if replace else None)

    def remove_adapter(self, name: str) -> None:
        """Requests that have been accepted finish with it, and new ones are refused."""
        with self._updating:
            stats, is_away = self.stats(), self.model.packed is None or "weights" in self.loop.asleep
            if is_away and stats.running + stats.waiting:  # Nothing would bring its weights back for them.
                raise RequestError("Requests are waiting for weights that are asleep. Unload it afterwards.")
            self._served.remove(name)

    def fingerprint(self, lora_name: str | None = None, *, images: bool = False) -> str:
        """That of the base or of an adapter, as a sample's `weight_versions` give it.

        With `images`, it is that of a sample whose prompt has images, which covers the vision tower too.
        """
        weights = self._served[lora_name]
        if not images:
            return weights.label.fingerprint
        self._images.check(weights.model)
        return _identity(weights.model)

    def _swap(self, models: Mapping[Weights, Model], label: str, running: PauseMode) -> None:
        self.loop.call(self.loop.swap, models, label, running, after_drain=running == "wait")

    def release_kv(self) -> None:
        """Free the KV cache once the running requests have finished. The next request takes it again."""
        self.loop.call(self.loop.runner.release_cache, after_drain=True)

    def sleep(
        self, level: int = 1, *, tags: Collection[str] | None = None, running: PauseMode = "abort"
    ) -> None:
        """Stop until `wake_up`, and free the KV cache; new requests wait. Level 0 only stops.

        Level 1 moves a GPU's weights to the host. Level 2 discards them, so an update must follow. `tags`
        limits it to "weights" or "kv_cache". Requests that are kept compute their KV again.
        """
        if not is_integer(level) or not 0 <= level <= 2:
            raise refusal("level", level, "0, 1 or 2")
        check_choice("running", running, PauseMode)
        named = sleep.checked_tags(tags or MEMORY_TAGS)
        given_up = named if level else frozenset({"scheduling"})
        command = partial(sleep.fall_asleep, tags=given_up, discard=level == 2, running=running)
        self._with_all_weights(command, after_drain=running == "wait")

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Take back these, or all. Requests run once all are back; without weights they are refused."""
        self._with_all_weights(partial(sleep.wake, tags=sleep.checked_tags(tags or None)))

    @property
    def is_sleeping(self) -> bool:
        return bool(self.loop.asleep)

    def discard_weights(self) -> None:
        """Requests are refused until the next update."""
        self._with_all_weights(sleep.discard_weights, after_drain=True)

    def require_weights(self) -> None:
        if self.model.packed is None:
            raise ModelError(NO_WEIGHTS)

    def _with_all_weights(self, command: Callable[..., None], after_drain: bool = False) -> None:
        def attempt() -> MemoryError | None:
            try:
                command(self.loop, self._served)
            except MemoryError as error:  # To raise it there would stop the engine thread.
                return error
            return None

        with self._updating:
            if error := self.loop.call(attempt, after_drain=after_drain):
                raise error

    # The Backend interface.

    @property
    def info(self) -> BackendInfo:
        info, label, paths = self._info, self._served.base.label, self._served.paths
        if (info.weight_version, info.fingerprint, info.image_fingerprint) != label or info.adapters != paths:
            self._info = info = replace(
                info,
                weight_version=label.version,
                fingerprint=label.fingerprint,
                image_fingerprint=label.image_fingerprint,
                placeholder_ids=self._images.placeholder_ids(self.model),
                adapters=paths,
            )
        return info

    async def stream(self, request: Request) -> AsyncGenerator[Sample, None]:
        group = self._group(request)
        event = group.attach_to_running_loop(streaming=True)
        unfinished = group.size
        with self.loop.running([group]):
            while unfinished:
                await event.wait()
                event.clear()
                for piece in group.new_pieces():
                    unfinished -= piece.finish_reason is not None
                    yield piece
                if group.error:
                    raise group.error

    async def complete(self, request: Request) -> list[Sample]:
        return await self._await([self._group(request)])

    async def abort(self, request_ids: Collection[str] | None = None) -> int:
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        named = None if ids is None else set(ids)
        return int(await asyncio.wrap_future(self.loop.post(lambda: self.loop.abort(named), mid_step=True)))

    def stats(self) -> BackendStats:
        return self.loop.stats()

    def failure(self) -> str | None:
        return self.loop.failure

    async def pause(self, mode: PauseMode = "abort") -> None:
        check_choice("mode", mode, PauseMode)
        await self._command(lambda: self.loop.pause(mode))
        if mode == "wait":
            await self._command(lambda: None, after_drain=True)

    async def resume(self) -> None:
        await self._command(self.loop.resume)

    async def reset_prefix_cache(self, *, running: bool = False) -> None:
        """With `running`, running requests compute their KV again too. Images' features are dropped."""
        scheduler = self.loop.scheduler
        await self._command(scheduler.invalidate if running else scheduler.clear_cache)
        await self._command(self.loop.runner.features.clear)

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    # Admission and waiting.

    def _group(
        self, request: Request, forced_ids: Sequence[int] | None = None, ban_placeholders: bool = True
    ) -> SequenceGroup:
        info, params = self._info, request.params
        if forced_ids is None:
            request.check_fits(info.vocab_size, info.max_model_len, info.length_flag)
        weights = self._served[request.lora_name]
        banned: tuple[int, ...] = ()
        if request.images:
            self._images.check(weights.model)
            banned = self._images.placeholder_ids(weights.model) if ban_placeholders else ()
            request = replace(request, params=params.banning(banned))
        if request.return_routed_experts and not info.returns_routed_experts:
            wanted = "false: this engine runs no mixture of experts"
            if info.routing_shape:
                wanted = "false, or start the engine with --enable-return-routed-experts"
            raise refusal("return_routed_experts", True, wanted)
        if params.extra_args and not self._plugins:
            raise RequestError(
                f"extra_args holds {next(iter(params.extra_args))!r:.80}, but no logits processor is "
                "loaded to read it. Remove it, or give --logits-processors.",
                "extra_args",
            )
        if params.stop and self.tokenizer is None and forced_ids is None:
            raise needs_tokenizer("A stop string (stop)", "stop")
        for plugin in self._plugins:
            plugin.validate(params)
        if params.grammar and self.tokenizer is None:
            raise needs_tokenizer("Structured output (grammar)", "grammar")
        spec = SamplingSpec(
            request, info.logprobs_mode, info.vocab_size, info.eos_token_ids, forced_ids, self.mask_budget
        )
        return SequenceGroup(spec, info, self.tokenizer, weights, banned)

    def _checked_output(self, request: Request, output_ids: Sequence[int]) -> tuple[int, ...]:
        ids, info = token_id_tuple("output_ids", output_ids), self._info
        if (length := len(request.prompt_ids) + len(ids)) > info.max_model_len:
            raise ContextLengthError(length, info.max_model_len, info.length_flag)
        request.check_fits(info.vocab_size, length + 1)
        check_vocabulary("output_ids", max(ids, default=0), info.vocab_size)
        return ids

    def _wait(self, groups: list[SequenceGroup]) -> list[Sample]:
        samples = []
        with self.loop.running(groups):
            for group in groups:
                assert isinstance(group.event, threading.Event)
                while not group.event.wait(0.1):  # A signal that lands just before a wait does not end it.
                    pass
                samples += group.samples()
        return samples

    async def _await(self, groups: list[SequenceGroup]) -> list[Sample]:
        events, samples = [group.attach_to_running_loop(streaming=False) for group in groups], []
        with self.loop.running(groups):
            for group, event in zip(groups, events, strict=True):
                await event.wait()
                samples += group.samples()
        return samples

    async def _command(self, command: Callable[[], Any], *, after_drain: bool = False) -> Any:
        return await asyncio.wrap_future(self.loop.post(command, after_drain=after_drain))

    async def _stream_with_text(self, request: Request, tokenizer: Tokenizer) -> AsyncGenerator[Sample, None]:
        texts: dict[int, TextStream] = defaultdict(partial(TextStream, tokenizer, request))
        async with aclosing(self.stream(request)) as pieces:
            async for piece in pieces:
                yield texts[piece.index].apply(piece)

    def _with_text(self, groups: list[SequenceGroup], samples: list[Sample]) -> list[Sample]:
        requests = [group.request for group in groups for _ in range(group.size)]
        pairs = zip(samples, requests, strict=True)
        return [add_text(sample, self.tokenizer, request) for sample, request in pairs]


def _identity(model: Model) -> str:
    """The fingerprint of all its weights."""
    return model.image_fingerprint or model.fingerprint


def _check_version(version: object) -> None:
    if not isinstance(version, str):
        raise refusal("version", version, "a string")
