"""Resuming an interrupted sample: what it has so far, whether it goes on, and the request for the rest.

The pool resumes a sample whose upstream broke off, and the server resumes a chat that a pause aborted.
"""

from typing import Any

from trueroll.core import BackendInfo, FinishReason, Request, Sample, SamplingParams
from trueroll.core.frozen import replace


def depends_on_output(params: SamplingParams) -> bool:
    """Whether the settings tell output from prompt, so that output cannot be sent on as a longer prompt.

    min_tokens is not among them: it can be lowered by what has been sampled.
    """
    return bool(params.has_penalty or params.grammar or params.extra_args)


def can_resume(request: Request, info: BackendInfo, *, has_routing: bool = False) -> bool:
    """Whether a sample can go on from its output so far. `has_routing`: that came with its routed experts."""
    if info.chat_only:
        return False
    wants_routing = request.return_routed_experts or info.returns_routed_experts
    if wants_routing and not has_routing:
        return False  # The next attempt would route that output again, and perhaps to other experts.
    return info.reads_output_start or not depends_on_output(request.params)


class PartialSample:
    """One sample of `request`, over the attempts that it takes.

    With the prompt [1, 2], max_tokens 5, and an attempt that ended after [7, 8], the rest is a request for
    one sample with the prompt [1, 2, 7, 8], output_start 2 and max_tokens 3.

    The caller sends `rest()`, and passes each piece that comes back through `add`. If the attempt is
    interrupted, `decide` says whether to send `rest()` again.
    """

    def __init__(self, request: Request, index: int, info: BackendInfo) -> None:
        self.request = request
        self.index = index
        self.output: list[int] = []
        self.resumed = False  # Whether the current attempt goes on from earlier output.
        self._info = info
        self._seed = request.params.seed
        self._num_routed_tokens = 0  # The output tokens whose routed experts have come.

    @property
    def num_output_tokens(self) -> int:
        """With those in the prompt, if `request` itself resumes a sample."""
        start = self.request.output_start
        in_prompt = 0 if start is None else len(self.request.prompt_ids) - start
        return in_prompt + len(self.output)

    def rest(self, **settings: Any) -> Request:
        """The request for what is left of the sample, with these `settings` changed as well."""
        request, params = self.request, self.request.params
        changes: dict[str, Any] = {"n": 1, "seed": self._seed}
        prompt_ids, output_start = request.prompt_ids, request.output_start
        if self.output:
            output_start = output_start or len(prompt_ids)
            prompt_ids = (*prompt_ids, *self.output)
            changes["prompt_logprobs"] = None  # The first attempt gave them.
            if params.max_tokens is not None:
                changes["max_tokens"] = params.max_tokens - len(self.output)
        return replace(
            request,
            prompt_ids=prompt_ids,
            params=params.with_settings(**changes | settings),
            sample_index=self.index,
            output_start=output_start,
        )

    def add(self, piece: Sample) -> Sample:
        """Notes a piece of the current attempt, and returns it as a piece of the whole sample."""
        self.output += piece.token_ids
        if self._seed is None:
            self._seed = piece.seed
        if piece.routed_experts is not None:
            self._num_routed_tokens = len(self.output)
        if not self.resumed:
            return piece
        prompt_ids = self.request.prompt_ids  # To the backend, the earlier output was prompt too.
        cached_tokens = min(piece.cached_tokens, len(prompt_ids))
        return replace(piece, prompt_token_ids=prompt_ids, cached_tokens=cached_tokens)

    def decide(self, *, may_retry: bool, may_restart: bool) -> FinishReason | None:
        """After an interruption: the reason with which the sample ends, or None if it gets another attempt.

        If `may_restart`, output that cannot be resumed is dropped. The caller must then drop its pieces,
        and can tell so by `resumed` being false.
        """
        if reason := self._lost_finish_reason():
            return reason
        if not may_retry:
            return "abort"
        has_routing = self._num_routed_tokens == len(self.output)
        if self.output and not can_resume(self.request, self._info, has_routing=has_routing):
            if not may_restart:
                return "abort"
            self.output, self._num_routed_tokens = [], 0
        self.resumed = bool(self.output)
        return None

    def _lost_finish_reason(self) -> FinishReason | None:
        """Set if the output is complete, and only the backend's word that it had finished was lost."""
        if not self.output:
            return None
        params, last = self.request.params, self.output[-1]
        if last in params.stop_token_ids:
            return "stop"
        if last in self._info.eos_token_ids and not params.ignore_eos:
            return "stop"
        if len(self.output) >= self.request.output_limit(self._info.max_model_len):
            return "length"
        return None

    def end(self, reason: FinishReason, piece: Sample | None = None) -> Sample:
        """`piece` as the sample's last piece. By default that is a piece without tokens."""
        params = self.request.params
        piece = piece or Sample(
            index=self.index,
            prompt_token_ids=self.request.prompt_ids,
            prompt_images=self.request.images,
            banned_placeholder_ids=self._info.placeholder_ids if self.request.images else (),
            token_ids=[],
            logprobs=[],
            logprobs_mode=params.logprobs_mode or self._info.logprobs_mode,
            alternatives=None if params.logprobs is None else [],
            seed=self._seed,
            lora_name=self.request.lora_name,
        )
        ends_on_stop_id = reason == "stop" and self.output[-1] in params.stop_token_ids
        return replace(piece, finish_reason=reason, stop_reason=self.output[-1] if ends_on_stop_id else None)
