"""Resuming a sample that was interrupted: whether it can go on, and the request for the rest."""

from dataclasses import replace
from typing import Any

from trueroll.core import BackendInfo, FinishReason, Request, Sample, SamplingParams


def depends_on_output(params: SamplingParams) -> bool:
    """Whether the settings tell output from prompt, so that output cannot be sent on as a longer prompt.

    min_tokens is not among them: it can be lowered by what has been sampled.
    """
    penalised = params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    return bool(penalised or params.grammar or params.extra_args)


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
    """

    def __init__(self, request: Request, index: int, info: BackendInfo) -> None:
        self.request = request
        self.index = index
        self.seed = request.params.seed
        self.output: list[int] = []  # The caller adds to it, or clears it to start again.
        self._info = info

    @property
    def num_output_tokens(self) -> int:
        """With those in the prompt, if `request` itself resumes a sample."""
        start = self.request.output_start
        in_prompt = 0 if start is None else len(self.request.prompt_ids) - start
        return in_prompt + len(self.output)

    def rest(self, **settings: Any) -> Request:
        """The request for what is left of the sample, with these `settings` changed as well."""
        request, params = self.request, self.request.params
        changes: dict[str, Any] = {"n": 1, "seed": self.seed}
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
            params=replace(params, **changes | settings),
            sample_index=self.index,
            output_start=output_start,
        )

    def finish_reason(self) -> FinishReason | None:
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

    def stop_reason(self) -> int | None:
        """The stop id that ends the output, if one does."""
        if self.output and self.output[-1] in self.request.params.stop_token_ids:
            return self.output[-1]
        return None

    def last_piece(self, reason: FinishReason) -> Sample:
        """A piece without tokens that ends the sample."""
        params = self.request.params
        return Sample(
            index=self.index,
            prompt_token_ids=self.request.prompt_ids,
            token_ids=[],
            logprobs=[],
            logprobs_mode=params.logprobs_mode or self._info.logprobs_mode,
            alternatives=None if params.logprobs is None else [],
            seed=self.seed,
            lora_name=self.request.lora_name,
            finish_reason=reason,
            stop_reason=self.stop_reason(),
        )
