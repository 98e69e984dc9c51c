"""A request's settings in the form that a DrawBatch needs, and what has been drawn for each sample."""

import secrets
from array import array
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from trueroll.core import Alternatives, LogprobsMode, Request, Sample, TruerollError
from trueroll.core.mask_budget import MaskAccount, MaskBudget
from trueroll.devices.draws import DRAW, Report
from trueroll.sampling.constraints import Constraints, ConstraintState
from trueroll.sampling.mask_log import MaskLog
from trueroll.sampling.processors import OutputIds


class SamplingSpec:
    """Shared by a request's samples. With `forced_ids`, those are scored and nothing is drawn."""

    def __init__(
        self,
        request: Request,
        default_mode: LogprobsMode,
        vocab_size: int,
        eos_token_ids: Collection[int],
        forced_ids: Sequence[int] | None = None,
        mask_budget: MaskBudget | None = None,
    ) -> None:
        self.request, self.forced_ids = request, forced_ids
        self.params = params = request.params
        self.is_scoring = forced_ids is not None
        self.mode = mode = params.logprobs_mode or default_mode
        self.prompt_length = len(request.prompt_ids)
        self.output_start = request.output_start or self.prompt_length
        self.seed = params.seed
        if self.seed is None and not self.is_scoring:
            self.seed = secrets.randbits(63)

        self.constraints: Constraints | None = None
        if params.is_constrained:
            stop_ids = {*eos_token_ids, *params.stop_token_ids}
            self.constraints = Constraints(request, stop_ids, vocab_size, self.is_scoring)

        has_filter = params.has_filter(vocab_size)
        self.returns_masks = has_filter and params.return_sampling_mask
        self.mask_account = MaskAccount(mask_budget or MaskBudget())
        self.report = report = Report(
            mode,
            alternatives=params.logprobs is not None or bool(params.logprob_token_ids),
            top_count=params.logprobs,
            named_ids=params.logprob_token_ids,
            mask_logprobs=self.returns_masks and params.return_mask_logprobs,
            redraw=self.is_scoring and self.seed is not None,
        )
        ranks_the_mask = has_filter and report.alternatives and mode.startswith("processed")

        self.settings = settings = np.zeros(1, DRAW)
        settings["temperature"] = params.temperature
        settings["top_k"] = params.top_k if params.top_k < vocab_size else 0
        settings["top_p"], settings["min_p"] = params.top_p, params.min_p
        settings["sglang"] = params.convention == "sglang"
        settings["want_mask"] = self.returns_masks or ranks_the_mask
        settings["seed"] = (self.seed or 0) % 2**64
        settings["forced"] = -1


class SampleState:
    """What is recorded of an accepted token never changes, so another thread may read it."""

    def __init__(self, spec: SamplingSpec, index_in_group: int, tokens: "array[int]") -> None:
        self.spec = spec
        self.index = spec.request.sample_index + index_in_group
        self.tokens = tokens  # The prompt and the accepted output. Its owner appends to it.
        settings = spec.settings.copy()
        settings["sample"] = self.index
        self.settings = settings.tobytes()  # A batch's are joined far faster as bytes than as arrays.
        draw_tells_all = spec.report == Report("processed_logprobs")
        self.report = None if draw_tells_all else spec.report
        self.constraints = ConstraintState(spec.constraints, tokens) if spec.constraints else None
        self.needs_more_than_settings = spec.is_scoring or spec.constraints is not None
        self.processor_output_ids = OutputIds()
        self.error: TruerollError | None = None

        # Per draw.
        self.token_ids: list[int] = []
        self.drawn_logprobs: list[float] = []
        self.masks = MaskLog(spec.mask_account, spec.report.mask_logprobs) if spec.returns_masks else None
        # Per draw, if there is a report.
        self.logprobs: list[float] = []
        self.alternatives: list[Alternatives] = []
        self.redrawn_ids: list[int] = []

    def truncate(self, count: int) -> None:
        """Forget the draws that followed a wrong draft token."""
        for records in (self.token_ids, self.drawn_logprobs, self.logprobs, self.alternatives):
            del records[count:]
        if self.masks is not None:
            self.masks.truncate(count)

    def piece(self, start: int, end: int, **rest: Any) -> Sample:
        """Ask for each token once: its mask is handed over."""
        spec = self.spec
        return Sample(
            index=self.index,
            prompt_token_ids=spec.request.prompt_ids,
            token_ids=self.token_ids[start:end],
            logprobs=(self.logprobs if self.report else self.drawn_logprobs)[start:end],
            logprobs_mode=spec.mode,
            drawn_logprobs=self.drawn_logprobs[start:end],
            mask=None if self.masks is None else self.masks.hand_over(start, end),
            alternatives=self.alternatives[start:end] if spec.report.alternatives else None,
            redrawn_ids=self.redrawn_ids[start:end] if spec.report.redraw else None,
            seed=spec.seed,
            **rest,
        )
