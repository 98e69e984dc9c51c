"""The Ray actor that holds one engine. Its methods have the names that verl calls."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from verl.utils import normalize_token_ids
from verl.workers.rollout.replica import RolloutMode, TokenOutput

from trueroll.control.labels import version_asked_for
from trueroll.core import ModelError, Request, RequestError, Sample
from trueroll.engine import Engine
from trueroll.engine.transfer.staging import Arrays, StagedUpdate
from trueroll.verl import settings
from trueroll.verl.seeds import Seeds

_NO_STEP = "default"  # The version of weights that came with no `global_steps`.


class EngineServer:
    def __init__(self, path: str, options: dict[str, Any], config: Any, mode: RolloutMode) -> None:
        self._engine = Engine(path, weight_version=_NO_STEP, **options)
        self._config, self._mode = config, mode
        self._seeds = Seeds(config.seed)
        self._update: StagedUpdate | None = None
        self._is_open = True  # To new requests. Otherwise they wait, or are turned away.
        self._is_rejecting = False
        self._changed = asyncio.Condition()

    async def ready(self) -> None:
        """Ray raises a constructor's error at the first call."""

    async def generate(
        self,
        prompt_ids: Sequence[int],
        sampling_params: dict[str, Any],
        request_id: str,
        priority: int = 0,
        **inputs: Any,
    ) -> TokenOutput:
        for name, value in inputs.items():
            if value is not None and value != []:
                raise RequestError(f"The engine takes token ids only. Remove {name}.", name)
        ids, config = normalize_token_ids(prompt_ids), self._config
        params = settings.sampling_params(sampling_params, config, len(ids), self._engine.info.max_model_len)
        async with self._changed:
            await self._changed.wait_for(lambda: self._is_open or self._is_rejecting)
        version = self._engine.info.weight_version
        if not self._is_open:
            steps = {"global_steps": _step(version)}
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=steps)
        if config.full_determinism and params.seed is None:
            params = replace(params, seed=self._seeds.next(version, request_id, ids))
        request = Request(ids, params, request_id=request_id, priority=priority)
        (sample,) = await self._engine.complete(request)
        return _output(sample, version, bool(sampling_params.get("logprobs")))

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._admit(is_open=False, is_rejecting=reject_request)
        await self._engine.abort()

    async def resume_generation(self) -> None:
        await self._admit(is_open=True, is_rejecting=False)

    async def _admit(self, is_open: bool, is_rejecting: bool) -> None:
        async with self._changed:
            self._is_open, self._is_rejecting = is_open, is_rejecting
            self._changed.notify_all()

    async def sleep(self) -> None:
        """Only a trainer on the same GPU sends weights at each wake, so only then are they discarded."""
        if self._config.free_cache_engine and self._mode != RolloutMode.STANDALONE:
            level = 2 if self._mode == RolloutMode.HYBRID else 1
            await asyncio.to_thread(self._engine.sleep, level, running="wait")

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await asyncio.to_thread(self._engine.wake_up, tags)

    async def clear_kv_cache(self) -> None:
        await self._engine.reset_prefix_cache()

    async def release_kv_cache(self) -> None:
        if self._config.free_cache_engine:
            await asyncio.to_thread(self._engine.sleep, tags=["kv_cache"], running="wait")

    async def resume_kv_cache(self) -> None:
        await self.wake_up(["kv_cache"])

    async def start_profile(self, **options: Any) -> None:
        """verl calls this on every profiled step. The engine has no profiler."""

    async def stop_profile(self) -> None:
        """See `start_profile`."""

    async def begin_update(self, global_steps: int | None) -> None:
        """Drops what an unfinished update has staged."""
        version = _NO_STEP if global_steps is None else str(global_steps)
        self._update = self._engine.begin_update(version=version)

    async def add_bucket(self, bucket: Arrays) -> None:
        await asyncio.to_thread(self._begun().add, bucket)

    async def commit_update(self) -> None:
        await asyncio.to_thread(self._begun().commit)

    def _begun(self) -> StagedUpdate:
        if self._update is None:
            raise ModelError("No update is open. Call begin_update first.")
        return self._update


def _step(label: str) -> int | None:
    version = version_asked_for(label)
    return None if version == _NO_STEP else int(version)


def _output(sample: Sample, version_at_start: str, with_logprobs: bool) -> TokenOutput:
    versions = [span.version for span in sample.weight_versions] or [version_at_start]
    routing = sample.routing
    return TokenOutput(
        token_ids=sample.token_ids,
        log_probs=sample.logprobs if with_logprobs else None,
        routed_experts=None if routing is None else routing.ids.astype(np.int16),
        stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
        extra_fields={
            "global_steps": _step(versions[-1]),
            "min_global_steps": _step(versions[0]),
            "max_global_steps": _step(versions[-1]),
            "num_cached_tokens": sample.cached_tokens,
        },
    )
