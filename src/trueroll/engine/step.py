"""One step: plan, forward, draw, commit.

A GPU works by itself, so there the steps overlap. The next forward pass is planned and launched before the
host has read this step's tokens, and takes them from the device. A draw always follows the commit of the
step before it, so grammars, penalties and stops see every token. A sample that stops has one token fed in
vain.

    host     plan 2, launch it    wait, commit 1    launch draw 2    plan 3, launch it    wait, commit 2
    device   forward 1, draw 1    forward 2 ........................ draw 2 ............. forward 3
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from trueroll.devices import Batch, Cache, Model, Outputs
from trueroll.devices.edits import Array
from trueroll.engine.batches import batch_of
from trueroll.engine.drafts import add_drafts
from trueroll.engine.group import SampleSequence, Weights
from trueroll.engine.images import ImageFeatures
from trueroll.engine.outputs import Due, OutputReader, Pass, StepResult
from trueroll.engine.routing import RoutingPages
from trueroll.engine.scheduling import Copy, Plan, Scheduler
from trueroll.sampling.drawing import StartedDraws, draw_tokens
from trueroll.sampling.plugins import Plugin

_Plan = Plan[SampleSequence]


class _Launched(NamedTuple):
    plan: _Plan
    passes: list[Pass]
    failed: list[SampleSequence]  # If an image could not be read, no pass has run.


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
        self._outputs = OutputReader(self._device, routing, self.token_counts)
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
        dues = [self._outputs.due(own) for own in launched.passes]
        is_scoring = (sequence.group.spec.is_scoring for due in dues for sequence in due.drawn)
        if self._runs_ahead and may_run_ahead() and not any(is_scoring):
            return self._finish_behind_the_next(launched, dues)
        for due in dues:
            if due.drawn:
                draw_tokens(due.draws, due.draw, self._device.sampler.max_draws, self._plugins)
        result = self._outputs.accept(launched.passes, dues)
        self._copy(self.scheduler.commit(launched.plan, result.finished))
        return result

    def _finish_behind_the_next(self, launched: _Launched, dues: list[Due]) -> StepResult:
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
        result = self._outputs.accept(launched.passes, dues)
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
        # A sequence that is past its prompt can only have failed in the draw that is still under way.
        failed = (seq for seq in plan.sequences if seq.state.error and seq.num_computed < seq.prompt_length)
        if self.base.model.tower and (unread := list(failed)):
            return _Launched(plan, [], unread)
        passes = [
            Pass(weights, part, batch, self._forward(weights.model, part, batch, drawn_ids))
            for (weights, part), batch in zip(parts.items(), batches, strict=True)
        ]
        return _Launched(plan, passes, [])

    def _inputs(self, model: Model, plan: _Plan) -> Batch:
        batch = batch_of(plan, self.scheduler.pools)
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
