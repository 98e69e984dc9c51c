"""From a forward pass's output rows to the draws that are due, and from those to the samples' tokens.

A worked example. A decodes. B prefills a prompt of 4 tokens and wants their logprobs from position 2 on.

              feeds positions   output rows   which predict positions
    A         7                 0             8         drawn
    B         0 1 2 3           1 2 3         2 3 4     2 and 3 are prompt logprobs; 4 is drawn
"""

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.core import TruerollError
from trueroll.devices import Batch, Outputs
from trueroll.devices.base import Device
from trueroll.devices.draws import Indices
from trueroll.engine.group import SampleSequence, Weights, WeightsLabel
from trueroll.engine.routing import RoutingPages
from trueroll.engine.scheduling import Plan
from trueroll.sampling.drawing import DrawFunction, DueDraws, score_prompt


class StepResult(NamedTuple):
    updated: list[SampleSequence]  # They have new tokens, or have finished.
    finished: list[SampleSequence]  # Those that have failed count too.


class Pass(NamedTuple):
    """The forward pass of the part of a plan that runs on one set of weights."""

    weights: Weights
    plan: Plan[SampleSequence]
    batch: Batch
    outputs: Outputs | None


class Due(NamedTuple):
    """What is left to do after a pass."""

    drawn: list[SampleSequence]  # The sequence of each draw.
    draws: DueDraws
    draw: DrawFunction
    finished: list[SampleSequence]  # Those that have ended without a draw.


class OutputReader:
    """It adds the tokens that it has seen to `token_counts`."""

    def __init__(self, device: Device, routing: RoutingPages | None, token_counts: Counter[str]) -> None:
        self._device, self._routing, self._token_counts = device, routing, token_counts

    def due(self, own_pass: Pass) -> Due:
        """Sequences that were removed since the pass was launched hold no pages, and are passed over."""
        weights, plan, batch, outputs = own_pass
        # For each output row: whose it is, and the position that it predicts.
        row_ends = batch.outputs.cumsum()
        owners = np.arange(len(row_ends)).repeat(batch.outputs)
        rows = np.arange(len(owners))
        positions = rows + (batch.starts + batch.counts - row_ends + 1)[owners]

        is_drawn = np.ones(len(rows), np.bool_)
        # A removed sequence is among these, as none of its tokens counts as computed.
        prefills = [at for at, seq in enumerate(plan.sequences) if seq.num_computed < seq.prompt_length]
        for at in prefills:
            own = slice(row_ends[at] - plan.outputs[at], row_ends[at])
            if not plan.sequences[at].pages:
                is_drawn[own] = False
                continue
            self._count_prefill(plan.sequences[at], plan.counts[at])
            is_drawn[own] = self._use_prompt_rows(plan.sequences[at], outputs, rows[own], positions[own])
        drawn = [plan.sequences[at] for at in owners[is_drawn].tolist()]
        positions, rows = positions[is_drawn], rows[is_drawn]

        # A fork draws from the row that its group has kept. Those go after this step's.
        if forks := [fork for fork in plan.forked if fork.pages and not fork.ends_with_prompt()]:
            groups = dict.fromkeys(fork.group for fork in forks)
            row_of = {group: len(owners) + number for number, group in enumerate(groups)}
            kept = [group.last_prompt_output for group in groups]
            outputs = self._device.join(kept if outputs is None else [outputs, *kept])
            drawn += forks
            positions = np.append(positions, [fork.prompt_length for fork in forks])
            rows = np.append(rows, [row_of[fork.group] for fork in forks])

        may_have_ended = [*(plan.sequences[at] for at in prefills), *plan.forked]
        finished = [seq for seq in may_have_ended if seq.pages and (seq.finish_reason or seq.state.error)]
        draws = DueDraws([sequence.state for sequence in drawn], positions, rows)
        return Due(drawn, draws, partial(self._device.draw, weights.model, outputs), finished)

    def accept(self, passes: list[Pass], dues: list[Due]) -> StepResult:
        result = StepResult([], [])
        for own_pass, due in zip(passes, dues, strict=True):
            updated, finished = self._accept_part(
                own_pass.weights.label, own_pass.plan, due.drawn, due.finished
            )
            result.updated.extend(updated)
            result.finished.extend(finished)
        return result

    def _accept_part(
        self,
        weights: WeightsLabel,
        plan: Plan[SampleSequence],
        drawn: list[SampleSequence],
        finished: list[SampleSequence],
    ) -> StepResult:
        distinct = list(dict.fromkeys(drawn))
        updated = distinct + finished
        if self._routing:  # First, as a stream's reader may see a sample end as soon as it accepts a token.
            for sequence in updated:
                sequence.log_routing(self._routing)
        if len(distinct) == len(drawn):
            finished += [seq for seq in distinct if seq.state.error or seq.accept(weights)]
        else:
            drafts = {plan.sequences[at]: draft for at, draft in plan.drafts.items()}
            length_before = sum(seq.output_length for seq in drafts)
            finished += [
                seq for seq in distinct if seq.state.error or seq.accept_several(weights, drafts.get(seq))
            ]
            # Each would have had one token without its draft.
            extra = sum(seq.output_length for seq in drafts) - length_before - len(drafts)
            drafted = sum(map(len, drafts.values()))
            self._token_counts.update(drafted_tokens=drafted, accepted_tokens=extra, generated_tokens=extra)
        self._token_counts["generated_tokens"] += sum([not seq.group.spec.is_scoring for seq in distinct])
        return StepResult(updated, finished)

    def _count_prefill(self, sequence: SampleSequence, fed: int) -> None:
        self._token_counts["prefilled_tokens"] += min(fed, sequence.prompt_length - sequence.num_computed)
        if not sequence.group.has_run:
            sequence.group.has_run = True
            self._token_counts["cached_tokens"] += sequence.num_computed

    def _use_prompt_rows(
        self, sequence: SampleSequence, outputs: Outputs, rows: Indices, positions: Indices
    ) -> NDArray[np.bool_] | bool:
        """For a chunk that holds prompt tokens. Returns which of its rows are to be drawn from."""
        group, in_prompt = sequence.group, positions < sequence.prompt_length
        draw, size = partial(self._device.draw, group.weights.model, outputs), self._device.sampler.max_draws
        try:
            for start in range(0, np.count_nonzero(in_prompt), size):
                part = rows[in_prompt][start : start + size]
                span = slice(positions[start], positions[start] + len(part))
                assert group.prompt_logprobs is not None
                group.prompt_logprobs[span] = score_prompt(group.spec, sequence.tokens[span], part, draw)
        except TruerollError as error:
            sequence.state.error = error
            return False
        if in_prompt.all():  # More of the prompt is to come.
            return False
        if sequence.pending_forks:
            group.last_prompt_output = self._device.keep(outputs, rows[-1])
            return False
        if sequence.ends_with_prompt():
            return False
        return ~in_prompt
