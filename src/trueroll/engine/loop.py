"""The engine thread. Other threads only post commands, which run between steps."""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trueroll.control.labels import adapter_label
from trueroll.core import BackendError, BackendStats, OverloadedError, PauseMode, TruerollError
from trueroll.devices import Model
from trueroll.engine.group import SampleSequence, SequenceGroup, Weights, WeightsLabel
from trueroll.engine.images import ImageIntake
from trueroll.engine.outputs import StepResult
from trueroll.engine.step import ModelRunner
from trueroll.host.resources import out_of_memory_message
from trueroll.sampling.grammar import GrammarCompiler

logger = logging.getLogger(__name__)


class _Command(NamedTuple):
    run: Callable[[], Any]
    result: Future[Any]
    awaits_drain: bool = False
    # It only adds or ends requests, so it may run while the device is at work on the next step.
    mid_step: bool = False


NO_WEIGHTS = "The engine's weights were discarded, as a sleep at level 2 does. Update the weights first."


class EngineLoop:
    def __init__(self, runner: ModelRunner, grammars: GrammarCompiler | None, images: ImageIntake) -> None:
        self._images = images
        self.runner, self.scheduler, self._grammars = runner, runner.scheduler, grammars
        self.after_step: Callable[[], None] | None = None  # Called on this thread; to measure or to hold it.
        self.failure: str | None = None
        self.asleep: frozenset[str] = frozenset()  # The tags that have yet to wake. Until then nothing runs.
        self._inbox: deque[_Command] = deque()
        self._posted = threading.Condition()
        self._groups: dict[SequenceGroup, None] = {}  # Every request that is owed an answer.
        self._deferred: dict[SequenceGroup, None] = {}  # Arrived during a pause or a drain.
        self._after_drain: deque[_Command] = deque()
        self._pause: PauseMode | None = None
        self._to_wake: set[SequenceGroup] = set()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="trueroll-engine", daemon=True)
        self._thread.start()

    # For any thread.

    def post(
        self, command: Callable[[], Any], *, after_drain: bool = False, mid_step: bool = False
    ) -> Future[Any]:
        """With `after_drain`, new requests are held back and the running ones finish first."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # Once posted, it cannot be called back.
        with self._open():
            self._inbox.append(_Command(command, future, after_drain, mid_step))
            self._posted.notify()
        return future

    def call(self, command: Callable[..., Any], *arguments: Any, after_drain: bool = False) -> Any:
        return self.post(partial(command, *arguments), after_drain=after_drain).result()

    @contextmanager
    def running(self, groups: list[SequenceGroup]) -> Iterator[None]:
        """Start them in the same step, so that they share what prefix they have. Leaving aborts them."""
        try:
            with self._open():  # From now on they can be aborted, though they may not be ready yet.
                self._groups.update(dict.fromkeys(groups))
            ready = [group for group in groups if not _needs_preparing(group)]
            self.post(
                lambda: self._deferred.update({group: None for group in ready if group.unfinished}),
                mid_step=True,
            )
            for group in filter(_needs_preparing, groups):
                self._start_once_prepared(group)
            yield
        finally:  # After Ctrl-C, or if a request has failed.
            self._cancel(groups)

    def _start_once_prepared(self, group: SequenceGroup) -> None:
        """Returns at once. A grammar that does not compile, or an image that is refused, fails the group."""
        request = group.request
        stores: dict[Future[Any], Callable[[Any], None]] = {}  # Where the result of each goes.
        if request.params.grammar:
            assert self._grammars
            compiling = self._grammars.submit(
                request.params.grammar, request.prompt_ids[group.spec.output_start :]
            )
            stores[compiling] = partial(setattr, group.spec.constraints, "matcher")
        if request.images:
            stores[self._images.submit(request)] = partial(setattr, group, "images")

        def take(work: Future[Any]) -> None:
            if error := work.exception():
                assert isinstance(error, TruerollError)
                self._end(group, error)
                return
            stores[work](work.result())
            if not group.background_work:
                self._deferred[group] = None

        def await_all() -> None:
            for work in stores:
                self._after_work(group, work, partial(take, work))

        self.post(await_all, mid_step=True)

    def _cancel(self, groups: Iterable[SequenceGroup]) -> None:
        """Nobody will read them any more, whether or not they have ended."""
        unfinished = []
        for group in groups:
            if group.unfinished:
                unfinished.append(group)
            else:
                group.release()
        if unfinished:
            self._post_if_open(lambda: self._drop(unfinished))

    def close(self) -> None:
        with suppress(BackendError), self._open():
            self.post(partial(self.abort, None))
            self.failure = "The engine is closed. Create a new Engine."
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def stats(self) -> BackendStats:
        scheduler, runner = self.scheduler, self.runner
        kv_tokens_used, kv_tokens_total = runner.kv_tokens()
        running = len(scheduler.running)
        return BackendStats(
            running=running,
            waiting=max(sum([group.unfinished for group in self.unanswered()]) - running, 0),
            paused=self._pause is not None,
            kv_tokens_used=kv_tokens_used,
            kv_tokens_total=kv_tokens_total,
            preemptions=scheduler.preemptions,
            **runner.token_counts.copy(),
        )

    @contextmanager
    def _open(self) -> Iterator[None]:
        """Holds the lock, if the thread is there to take a command."""
        if os.getpid() != self._process:  # Before the lock, which a forked child may inherit as held.
            raise BackendError("An Engine does not survive a fork. Create one in this process.")
        with self._posted:
            if self.failure:
                raise BackendError(self.failure)
            yield

    def _post_if_open(self, command: Callable[[], Any]) -> None:
        with suppress(BackendError):  # A stopped engine has ended every group already.
            self.post(command, mid_step=True)

    def unanswered(self) -> list[SequenceGroup]:
        with self._posted:
            return list(self._groups)

    # Commands.

    def abort(self, request_ids: Collection[str] | None) -> int:
        return self._end_where(lambda group: request_ids is None or group.request.request_id in request_ids)

    def abort_started(self) -> None:
        self._end_where(lambda group: group.in_scheduler)

    def pause(self, mode: PauseMode) -> None:
        self._pause = mode
        if mode == "abort":
            self.abort_started()

    def resume(self) -> None:
        self._pause = None

    def swap(self, models: Mapping[Weights, Model], version: str, running: PauseMode) -> None:
        """`version` is the base's label. Requests on other weights go on undisturbed."""
        mode = self._pause if self._frozen else running
        self.runner.keep_graphs({weights.model: model for weights, model in models.items()})
        for weights, model in models.items():
            label = WeightsLabel.of(adapter_label(version, weights.loads), model)
            self._swap(weights, model, label, mode)
        if self.runner.base in models:
            self.scheduler.clear_cache()

    def relabel(self, relabelled: Iterable[Weights], version: str) -> None:
        for weights in relabelled:
            weights.label = weights.label._replace(version=adapter_label(version, weights.loads))

    def _swap(self, weights: Weights, model: Model, label: WeightsLabel, mode: PauseMode | None) -> None:
        def runs_on_them(sequence: SampleSequence) -> bool:
            return sequence.group.weights is weights

        def is_changed(sequence: SampleSequence) -> bool:
            """If the weights that it goes through are the same, its KV is still valid."""
            request = sequence.group.request
            return runs_on_them(sequence) and label.fingerprint_for(request) != old.fingerprint_for(request)

        old = weights.label
        if mode == "abort":
            self._end_where(lambda group: group.in_scheduler and group.weights is weights)
        is_disturbed = is_changed if mode == "keep" else runs_on_them
        self.scheduler.invalidate(keep_running=mode == "keep", only=is_disturbed)
        # Prompt logprobs never mix two sets of weights: a prefill that was under way starts anew.
        for sequence in filter(is_disturbed, self.scheduler.waiting):
            if not sequence.output_length and len(sequence.group.sequences) == 1:
                sequence.logits_from = sequence.group.logits_from
        if _tower_of(model) != _tower_of(weights.model):
            self.runner.features.clear()
        weights.model, weights.label = model, label
        for sequence in filter(is_changed, self.scheduler.running + self.scheduler.waiting):
            sequence.key_pages_by_weights()

    # The thread.

    @property
    def _frozen(self) -> bool:
        return bool(self.asleep) or self._pause in ("recompute", "keep")

    def _run(self) -> None:
        try:
            with np.errstate(over="ignore", invalid="ignore"):  # The sampler reports such rows.
                while not self.failure or self._inbox:  # The last command of a closed engine aborts all.
                    self._step_or_wait()
        except BaseException as error:
            if message := out_of_memory_message(error):
                failure = f"The engine has stopped. {message}"
            else:
                logger.exception("The engine thread failed.")
                failure = f"The engine has stopped ({type(error).__name__}: {error}). Start it again."
            with self._posted:
                self.failure = failure
        assert self.failure
        self.runner.close()
        for group in self.unanswered():
            group.error = BackendError(self.failure)
            self._retire(group)
        self._wake()
        for command in (*self._inbox, *self._after_drain):
            command.result.set_exception(BackendError(self.failure))

    def _step_or_wait(self) -> None:
        if self._inbox or self._after_drain:
            self._run_commands()
        if self.runner.base.model.packed is None and not self._frozen and self.scheduler.has_work():
            self._end_where(lambda group: group.in_scheduler, refusal=NO_WEIGHTS)
            self._wake()
            return
        result = None if self._frozen else self.runner.step(self._may_run_ahead)
        if result is None:
            self.wait_for_command()
            return
        self._deliver(result)
        if self.after_step:
            self.after_step()

    def _may_run_ahead(self) -> bool:
        """A command that needs the engine at rest waits for the step that has begun, and for no other."""
        with self._posted:
            return all(command.mid_step for command in self._inbox)

    def wait_for_command(self) -> None:
        with self._posted:
            self._posted.wait_for(lambda: self._inbox or self.failure)

    def _run_commands(self) -> None:
        """A command stays queued until it has run, so that its caller hears if the thread dies in it."""
        while True:
            drained = self._frozen or not self.scheduler.has_work()
            queue = self._after_drain if self._after_drain and drained else self._inbox
            if not queue or (self.runner.is_ahead and not queue[0].mid_step):
                break
            command = queue[0]
            if command.awaits_drain:
                self._after_drain.append(command._replace(awaits_drain=False))
            else:
                command.result.set_result(command.run())
            queue.popleft()
            if self._deferred and not (self._pause or self.asleep or self._after_drain):
                self._start_deferred()
        self._wake()

    def _start_deferred(self) -> None:
        for group in self._deferred:
            self.runner.token_counts["prompt_tokens"] += len(group.request.prompt_ids)
            group.parent.key_pages_by_weights()
            self.scheduler.add(group.parent)
            group.in_scheduler = True
        self._deferred.clear()

    def _deliver(self, result: StepResult) -> None:
        for sequence in result.updated:
            if (unread := sequence.group.unread) is not None:
                unread.append(sequence)
                self._to_wake.add(sequence.group)
        for sequence in result.finished:
            group = sequence.group
            if sequence.state.error:
                self._end(group, sequence.state.error)
            elif group.unfinished:
                sequence.forget_tokens()
                group.unfinished -= 1
                if not group.unfinished:
                    self._retire(group)
        for sequence in result.updated:
            if sequence.state.constraints:
                self._block_on_slow_grammar(sequence)
        self._wake()

    def _block_on_slow_grammar(self, sequence: SampleSequence) -> None:
        """Its next mask is then computed on another thread, while the other sequences go on."""
        assert sequence.state.constraints
        if sequence.group.unfinished and (prefetch := sequence.state.constraints.prefetch_grammar()):
            sequence.blocked = True
            self._after_work(sequence.group, prefetch, partial(setattr, sequence, "blocked", False))

    def _after_work(self, group: SequenceGroup, work: Future[Any], command: Callable[[], None]) -> None:
        """Run `command` between steps once `work` is done. If the group ends first, `work` is cancelled."""

        def go_on() -> None:
            group.background_work.discard(work)
            if group.unfinished:
                command()

        if group.unfinished:
            group.background_work.add(work)
            work.add_done_callback(lambda _: self._post_if_open(go_on))
        else:
            work.cancel()

    def _drop(self, groups: list[SequenceGroup]) -> None:
        for group in groups:
            self._end(group)
            group.release()

    def _end_where(self, is_chosen: Callable[[SequenceGroup], bool], refusal: str | None = None) -> int:
        groups = list(filter(is_chosen, self.unanswered()))
        for group in groups:
            self._end(group, OverloadedError(refusal) if refusal else None)
        return len(groups)

    def _end(self, group: SequenceGroup, error: TruerollError | None = None) -> None:
        """Abort it with what it has, or fail it."""
        if not group.unfinished:
            return
        group.error = error
        self._deferred.pop(group, None)
        while group.parent.pending_forks and not error:  # Each of the n samples is answered, if empty.
            group.parent.fork(group.size - 1 - group.parent.pending_forks).forget_tokens()
            group.parent.pending_forks -= 1
        for sequence in group.sequences:
            self.scheduler.remove(sequence)
            if not error and not sequence.finish_reason:
                sequence.end("abort")
                if group.unread is not None:
                    group.unread.append(sequence)
        self._retire(group)

    def _retire(self, group: SequenceGroup) -> None:
        group.unfinished, group.last_features = 0, None
        while group.background_work:
            group.background_work.pop().cancel()
        self._to_wake.add(group)
        with self._posted:
            self._groups.pop(group, None)

    def _wake(self) -> None:
        """One call into each event loop, however many requests have something new."""
        by_loop: dict[asyncio.AbstractEventLoop, list[SequenceGroup]] = {}
        for group in self._to_wake:
            if group.event_loop:
                by_loop.setdefault(group.event_loop, []).append(group)
            else:
                group.event.set()
        self._to_wake.clear()
        for event_loop, groups in by_loop.items():
            try:
                event_loop.call_soon_threadsafe(_set_events, groups)
            except RuntimeError:  # That loop is closed, so nobody is left to read.
                self._cancel(groups)


def _needs_preparing(group: SequenceGroup) -> bool:
    return bool(group.request.params.grammar or group.request.images)


def _tower_of(model: Model) -> str | None:
    return model.tower.fingerprint if model.tower else None


def _set_events(groups: list[SequenceGroup]) -> None:
    for group in groups:
        group.event.set()
