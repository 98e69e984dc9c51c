"""A trainer's engine or server: its samples, and the weights that it holds."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from accelerate.utils import gather_object

from trueroll.core import BackendInfo, Request, Sample, SamplingParams
from trueroll.engine import Engine
from trueroll.engine.prompts import to_requests
from trueroll.host.threads import DaemonThreads
from trueroll.train.checksum import checksum
from trueroll.train.parameters import base_of, sources_of, tower_sources
from trueroll.train.policy import ExactPolicy
from trueroll.train.remote import RemoteEngine
from trueroll.train.shards import reshard
from trueroll.train.trl.ranks import Ranks
from trueroll.train.trl.settings import server_url

_REMOTE_CALLS = DaemonThreads(256, "trueroll-sample")


class _Synced(NamedTuple):
    step: int
    label: str  # The sampler's name for the weights. It never gives other weights the same one.
    checksum: bytes | None  # Of the model at that time, if one was taken.


class Sampler:
    """`args` is TRL's config."""

    def __init__(self, engine: Engine | RemoteEngine, policy: ExactPolicy, args: Any) -> None:
        self.engine = engine
        self._policy, self._seed = policy, args.seed
        self._target = engine if isinstance(engine, Engine) else server_url(args)
        self._ranks = Ranks(args.process_index)
        self._seeds: dict[bool, tuple[int, np.random.Generator]] = {}
        self._synced = _Synced(-1, "", None)
        self._drawn: WeakValueDictionary[int, Sample] = WeakValueDictionary()  # By `id`.

    @property
    def info(self) -> BackendInfo:
        return self.engine.info

    @property
    def eos_token_ids(self) -> Sequence[int]:
        return self.info.eos_token_ids

    def together(self, step: int) -> AbstractContextManager[None]:
        """All ranks enter. Inside, their k-th calls of `sample` draw what one process would."""
        return self._ranks.together(self._step_seeds(step))

    def sample(self, prompts: Sequence[Any], step: int, params: SamplingParams) -> list[Sample]:
        parts = self._ranks.split(prompts, self._step_seeds(step))
        if not parts:
            return []
        settings = [replace(params, n=part.n, seed=part.seed) for part in parts]
        requests = to_requests([part.prompt for part in parts], settings, self.engine.tokenizer)
        pairs = zip(requests, parts, strict=True)
        requests = [replace(request, sample_index=part.sample_index) for request, part in pairs]
        if isinstance(self.engine, Engine):
            samples = self.engine.generate(requests)
        else:
            samples = self.engine.generate(requests, label=self._synced.label)
        self.note_drawn(samples)
        return samples

    def shared_seed(self, step: int) -> int:
        """The same on every rank, if all of them call it."""
        return int(self._step_seeds(step).integers(2**63))

    async def complete(self, request: Request) -> list[Sample]:
        """For an environment's rollouts, which do not wait for each other's turns."""
        if isinstance(self.engine, Engine):
            return await self.engine.complete(request)
        # The server's own refusal would not come back as a ContextLengthError.
        request.check_fits(self.info.vocab_size, self.info.max_model_len)
        return await asyncio.wrap_future(
            _REMOTE_CALLS.submit(self.engine.generate, [request], label=self._synced.label)
        )

    def note_drawn(self, samples: Sequence[Sample]) -> None:
        """These were drawn with the trainer's own settings."""
        self._drawn.update({id(sample): sample for sample in samples})

    def is_on_policy(self, sample: Sample, step: int) -> bool:
        """Whether the weights of this step drew all of the sample."""
        labels = {span.version for span in sample.weight_versions}
        return step == self._synced.step and labels == {self._synced.label}

    def has_policys_logprobs(self, sample: Sample, step: int) -> bool:
        """A Sample that `sample` did not return may have been drawn with other settings."""
        return self._drawn.get(id(sample)) is sample and self.is_on_policy(sample, step)

    def sync(self, step: int, *, may_repeat: bool) -> None:
        """Gives the sampler the model's weights, unless it is known to hold them. Every rank must call it.

        A checkpoint or a callback can change the weights within a step, so a checksum decides. A checksum
        reads every weight, so it is kept only if the caller says that a sync at this step `may_repeat`.
        """
        may_hold = self._synced.step == step and self._synced.checksum is not None
        current = _checksum(self._policy) if may_hold or may_repeat else None
        label = self._synced.label
        # A server is not asked, but `sample` refuses any other label from it.
        has_label = not isinstance(self.engine, Engine) or self.engine.info.weight_version == label
        if not all(gather_object([may_hold and has_label and current == self._synced.checksum])):
            self._synced = _Synced(-1, "", None)  # In case the update fails half way.
            label = self._policy.sync(self._target, version=str(step))
        self._synced = _Synced(step, label, current if may_repeat else None)

    def release_kv(self) -> None:
        """Makes room for the policy's pass, on a GPU that both use."""
        if isinstance(self.engine, Engine):
            device = self.engine.model.device
            if device.name != "cpu" and device.torch_device == self._policy.device:
                self.engine.release_kv()

    def _step_seeds(self, step: int) -> np.random.Generator:
        training = self._policy.model.training
        if training not in self._seeds or self._seeds[training][0] != step:
            self._seeds[training] = step, np.random.default_rng([self._seed, training, step])
        return self._seeds[training][1]


def _checksum(policy: ExactPolicy) -> bytes:
    reshard(policy.model)
    base, config = base_of(policy.model), policy.config
    return checksum((sources_of(base, config) | tower_sources(base, config)).values())
