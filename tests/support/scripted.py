"""A backend that emits given ids, for cases that a real model cannot be made to produce."""

import asyncio

from trueroll.control.base import Control
from trueroll.control.updates import Updates
from trueroll.core import Alternatives, Backend, BackendInfo, Candidate, Mask, Sample, WeightSpan
from trueroll.protocols.wire import StatusError


class ScriptedBackend(Backend):
    """`script` is a list of replies (id lists), used in turn, or a function (request, sample index) -> ids.

    A reply streams in pieces of `chunk` tokens. It ends in "length" if max_tokens cuts it or its last id is
    no stop id. The logprob at position t is -(t + 1) / 8.
    """

    def __init__(self, script, *, chunk=1, **info):
        replies = None if callable(script) else iter(script)
        self.script = script if callable(script) else lambda request, index: next(replies)
        self.chunk = chunk
        self.requests = []
        defaults = {
            "model": "scripted",
            "kind": "scripted",
            "vocab_size": 49152,
            "max_model_len": 8192,
            "eos_token_ids": (2,),
            "logprobs_mode": "processed_logprobs",
        }
        self._info = BackendInfo(**defaults | info)

    @property
    def info(self):
        return self._info

    @info.setter
    def info(self, info):
        self._info = info

    async def abort(self, request_ids=None):
        return 0

    async def stream(self, request):
        request.check_fits(self.info.vocab_size, self.info.max_model_len)
        self.requests.append(request)
        stops = {*self.info.eos_token_ids, *request.params.stop_token_ids}
        for index in range(request.sample_index, request.sample_index + request.params.n):
            ids = list(self.script(request, index))[: request.output_limit(self.info.max_model_len)]
            for start in range(0, max(len(ids), 1), self.chunk):
                await asyncio.sleep(0)
                finish = None
                if start + self.chunk >= len(ids):
                    finish = "stop" if ids and ids[-1] in stops else "length"
                yield self.piece(request, index, ids[start : start + self.chunk], start, finish)

    def piece(self, request, index, ids, start, finish):
        params = request.params
        logprobs = [-(start + offset + 1) / 8 for offset in range(len(ids))]
        chosen = [Candidate(token, logprob, 1) for token, logprob in zip(ids, logprobs, strict=True)]
        masked = params.return_sampling_mask and params.has_filter(self.info.vocab_size)
        return Sample(
            index=index,
            prompt_token_ids=request.prompt_ids,
            prompt_images=request.images,
            token_ids=ids,
            logprobs=logprobs,
            logprobs_mode=params.logprobs_mode or self.info.logprobs_mode,
            drawn_logprobs=logprobs,
            mask=Mask.from_rows([[token, token + 1] for token in ids]) if masked else None,
            alternatives=None
            if params.logprobs is None
            else [Alternatives(one, (one,) if params.logprobs else ()) for one in chosen],
            weight_versions=[WeightSpan(self.info.weight_version, 0, len(ids))] if ids else [],
            seed=params.seed,
            finish_reason=finish,
        )


class NoControl(Control):
    """For a backend that can only sample."""

    expects_adapters = False

    def __init__(self):
        super().__init__(Updates(), patience=60)

    def activity(self):
        return "serving", ""

    async def _perform(self, operation):
        raise StatusError(404, "This backend cannot be paused or updated.")
