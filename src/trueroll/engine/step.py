"""One step: plan, forward, draw, commit.

A worked example. A decodes. B prefills a prompt of 4 tokens and wants their logprobs from position 2 on.

              feeds positions   output rows   which predict positions
    A         7                 0             8         drawn
    B         0 1 2 3           1 2 3         2 3 4     2 and 3 are prompt logprobs; 4 is drawn

A GPU works by itself, so there the steps overlap. The next forward pass is planned and launched before the host
has read this step's tokens, and takes them from the device. A draw always follows the commit of the step
before it, so grammars, penalties and stops see every token. A sample that stops has one token fed in vain.

    host     plan 2, launch it    wait, commit 1    launch draw 2    plan 3, launch it    wait, commit 2
    device   forward 1, draw 1    forward 2 ........................ draw 2 ............. forward 3
"""

from array import array
from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.core import TruerollError
from trueroll.devices import Batch, Cache, Model, Outputs
from trueroll.devices.base import Ints
from trueroll.devices.draws import Indices
from trueroll.devices.edits import Array
from trueroll.engine.drafts import add_drafts
from trueroll.engine.group import SampleSequence, Weights, WeightsLabel
from trueroll.engine.images import ImageFeatures
from trueroll.engine.routing import RoutingPages
from trueroll.engine.scheduling import Copy, Plan, Pools, Scheduler
from trueroll.sampling.drawing import DrawFunction, DueDraws, StartedDraws, draw_tokens, score_prompt
from trueroll.sampling.plugins import Plugin

_Plan = Plan[SampleSequence]


class StepResult(NamedTuple):
    updated: list[SampleSequence]  # They have new tokens, or have finished.
    finished: list[SampleSequence]  # Those that have failed count too.


class _Pass(NamedTuple):
    """The forward pass of the part of a plan that runs on one set of weights."""

    weights: Weights
    plan: _Plan
    batch: Batch
    outputs: Outputs | None


class _Launched(NamedTuple):
    plan: _Plan
    passes: list[_Pass]
    failed: list[SampleSequence]  # If an image could not be read, no pass has run.


class _Due(NamedTuple):
    """What is left to do after a pass."""

    drawn: list[SampleSequence]  # The sequence of each draw.
    draws: DueDraws
    draw: DrawFunction
    finished: list[SampleSequence]  # Those that have ended without a draw.


class ModelRunner:
    """Owns the model, the KV cache and the scheduler. Only the engine thread calls it."""

    def __init__(
        self,
        base: Weights,
        scheduler: Scheduler[SampleSequence],
        plugins: list[Plugin],
        speculative_tokens: int,
        routing: RoutingPages | None,
    ) -> None:
        self.scheduler = scheduler
        self.base = base
        self.features = ImageFeatures()
        self.token_counts: Counter[str] = Counter()  # By their names in BackendStats.
        self._plugins, self._speculative_tokens = plugins, speculative_tokens
        self._device, self._routing = base.model.device, routing
        self._cache: Cache | None = None
        self._ahead: _Launched | None = None
        # Drafts and processors need each token before the next pass, and routing comes back with its pass.
        self._runs_ahead = self._device.runs_ahead and not (plugins or speculative_tokens or routing)
        self.take_cache()

    @property
    def is_ahead(self) -> bool:
        """Whether the next step has begun. Until it has ended, sequences may only be added or removed."""
        return self._ahead is not None

    def keep_graphs(self, successors: dict[Model, Model]) -> None:
        if self._cache is not None:
            self._device.keep_graphs(self._cache, successors)

    def release_cache(self) -> None:
        """The next step makes a new one, and computes again whatever KV it needs."""
        self.scheduler.invalidate()
        self._cache = None
        self.features.clear()
        self._device.return_memory()

    def take_cache(self) -> Cache:
        if self._cache is None:
            counts = [pool.count if pool else 1 for pool in self.scheduler.pools]
            self._cache = self._device.new_cache(self.base.model, *counts)
        return self._cache

    def kv_tokens(self) -> tuple[int, int]:
        """In use, and in all. A token that only some layers hold counts for their share of the bytes."""
        pool, model = self.scheduler.pools.pages, self.base.model
        windows = self.scheduler.pools.windows or pool
        share = model.window_bytes_per_token / (model.window_bytes_per_token + model.kv_bytes_per_token)
        used = pool.used + share * (windows.used - pool.used)
        total = pool.count + share * (windows.count - pool.count)
        return round(used * pool.page_size), round(total * pool.page_size)

    def close(self) -> None:
        """A stopped engine may stay referenced, and its KV pool may be most of a GPU."""
        self._cache = self._ahead = None
        self.features.clear()

    def step(self, may_run_ahead: Callable[[], bool]) -> StepResult | None:
        """None if every sequence is blocked."""
        launched, self._ahead = self._ahead or self._launch(self.scheduler.plan()), None
        if launched is None:
            return None
        if launched.failed:
            self.scheduler.invalidate()  # The plan has published pages that will now never be written.
            return StepResult([], [sequence for sequence in launched.failed if sequence.group.unfinished])
        dues = [self._due(own) for own in launched.passes]
        is_scoring = (sequence.group.spec.is_scoring for due in dues for sequence in due.drawn)
        if self._runs_ahead and may_run_ahead() and not any(is_scoring):
            return self._finish_behind_the_next(launched, dues)
        for due in dues:
            if due.drawn:
                draw_tokens(due.draws, due.draw, self._device.sampler.max_draws, self._plugins)
        result = self._accept_all(launched, dues)
        self._copy(self.scheduler.commit(launched.plan, result.finished))
        return result

    def _finish_behind_the_next(self, launched: _Launched, dues: list[_Due]) -> StepResult:
        size = self._device.sampler.max_draws
        started = [StartedDraws(part, due.draw) for due in dues for part in due.draws.split(size)]
        self._copy(self.scheduler.commit(launched.plan, [seq for due in dues for seq in due.finished]))

        drawn = [sequence for due in dues for sequence in due.drawn]
        token_ids = [draws.drawing.token_ids for draws in started if draws.drawing]
        # A slow grammar's sequence sits out steps while its next mask is computed.
        constrained = filter(None, map(attrgetter("state.constraints"), drawn))
        if len(token_ids) == len(started) and not any(
            own.matcher and own.matcher.is_slow for own in constrained
        ):
            drawn_ids = self._device.join(token_ids) if len(token_ids) > 1 else next(iter(token_ids), None)
            ending = [seq for seq in drawn if seq.output_length + 1 == seq.group.max_tokens]
            self._ahead = self.scheduler.plan_ahead(drawn, ending, partial(self._launch, drawn_ids=drawn_ids))

        for draws in started:
            draws.record()
        result = self._accept_all(launched, dues)
        has_fed = self._ahead is not None and not self._ahead.failed
        for sequence in result.finished:
            self.scheduler.finish(sequence, is_fed_ahead=has_fed and not sequence.blocked)
        return result

    def _launch(self, plan: _Plan, drawn_ids: Array | None = None) -> _Launched | None:
        if not plan.sequences and not plan.forked:
            return None
        if self._speculative_tokens:
            add_drafts(self.scheduler, plan, self._speculative_tokens)
        # Adapters are merged, so each needs a pass of its own. All run in every step, and none can starve.
        parts = plan.split(attrgetter("group.weights"))
        batches = [self._inputs(weights.model, part) for weights, part in parts.items()]
        if self.base.model.tower and (failed := [seq for seq in plan.sequences if seq.state.error]):
            return _Launched(plan, [], failed)
        passes = [
            _Pass(weights, part, batch, self._forward(weights.model, part, batch, drawn_ids))
            for (weights, part), batch in zip(parts.items(), batches, strict=True)
        ]
        return _Launched(plan, passes, [])

    def _inputs(self, model: Model, plan: _Plan) -> Batch:
        batch = _batch(plan, self.scheduler.pools)
        if model.tower and any(sequence.images for sequence in plan.sequences):
            return self.features.add_to(batch, model, plan)
        return batch

    def _forward(self, model: Model, plan: _Plan, batch: Batch, drawn_ids: Array | None) -> Outputs | None:
        cache = self.take_cache()
        self._copy(plan.copies)
        if not plan.sequences:
            return None
        if self._routing:
            return self._routing.forward(model, cache, batch)
        return self._device.forward(model, cache, batch, drawn_ids)

    def _copy(self, copies: list[Copy]) -> None:
        cache = self.take_cache()
        for store, source, target in copies:
            cache.copy(store, source, target)
            if store == "pages" and self._routing:
                self._routing.copy_page(source, target)

    def _due(self, own_pass: _Pass) -> _Due:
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
        return _Due(drawn, draws, partial(self._device.draw, weights.model, outputs), finished)

    def _accept_all(self, launched: _Launched, dues: list[_Due]) -> StepResult:
        result = StepResult([], [])
        for own_pass, due in zip(launched.passes, dues, strict=True):
            updated, finished = self._accept(own_pass.weights.label, own_pass.plan, due.drawn, due.finished)
            result.updated.extend(updated)
            result.finished.extend(finished)
        return result

    def _accept(
        self, weights: WeightsLabel, plan: _Plan, drawn: list[SampleSequence], finished: list[SampleSequence]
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
            self.token_counts.update(drafted_tokens=drafted, accepted_tokens=extra, generated_tokens=extra)
        self.token_counts["generated_tokens"] += sum([not seq.group.spec.is_scoring for seq in distinct])
        return StepResult(updated, finished)

    def _count_prefill(self, sequence: SampleSequence, fed: int) -> None:
        self.token_counts["prefilled_tokens"] += min(fed, sequence.prompt_length - sequence.num_computed)
        if not sequence.group.has_run:
            sequence.group.has_run = True
            self.token_counts["cached_tokens"] += sequence.num_computed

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


def _batch(plan: _Plan, pools: Pools) -> Batch:
    starts, counts, outputs = (
        np.frombuffer(array("i", column), np.int32) for column in (plan.starts, plan.counts, plan.outputs)
    )
    token_ids = array("i")
    for at, (sequence, start, count) in enumerate(zip(plan.sequences, plan.starts, plan.counts, strict=True)):
        if count == 1:
            token_ids.append(sequence.tokens[start])
        else:
            token_ids += sequence.tokens[start : start + count]
            token_ids.extend(plan.drafts.get(at, ()))
    pages, window_pages, slots = _padded([sequence.pages for sequence in plan.sequences]), None, None
    if pools.windows:
        window_pages = _padded([sequence.window_pages for sequence in plan.sequences], pages.shape[1])
    if pools.slots:
        slots = np.array([sequence.slot for sequence in plan.sequences], np.int32)
    return Batch(np.frombuffer(token_ids, np.int32), starts, counts, outputs, pages, window_pages, slots)


def _padded(tables: "list[array[int]]", width: int = 0) -> Ints:
    widths = np.fromiter(map(len, tables), np.intp)
    pages = np.zeros((len(tables), widths.max(initial=width)), np.int32)
    pages[np.arange(pages.shape[1]) < widths[:, None]] = np.frombuffer(b"".join(tables), np.int32)
    return pages
