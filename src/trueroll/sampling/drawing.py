"""The host's side of a draw: from samples to a DrawBatch, and from its Draws back to the samples."""

from array import array
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np

from trueroll.core import (
    Alternatives,
    BackendError,
    OverloadedError,
    Request,
    RequestError,
    Sample,
    TruerollError,
)
from trueroll.devices.draws import DRAW, DrawBatch, Drawing, Draws, HostKernels, Indices, Report, Reported
from trueroll.devices.sampler import Sampler
from trueroll.sampling.constraints import BatchConstraints
from trueroll.sampling.plugins import Plugin, ProcessorError
from trueroll.sampling.processors import Logits
from trueroll.sampling.state import SampleState, SamplingSpec

DrawFunction = Callable[[DrawBatch], Drawing]  # `Device.draw`, on one forward pass's outputs.


class DueDraws(NamedTuple):
    """`states[i]` is due its token at `positions[i]`, from output `rows[i]` of the forward pass.

    A sample that is scored, or that has draft tokens, is due several, in order.
    """

    states: list[SampleState]
    positions: Indices
    rows: Indices

    def split(self, size: int) -> list[Self]:
        starts = range(0, len(self.states), size)
        return [type(self)(*(column[at : at + size] for column in self)) for at in starts]  # type: ignore[arg-type]


class StartedDraws:
    """One batch of draws, which the device has begun."""

    def __init__(self, due: DueDraws, draw: DrawFunction, plugins: Sequence[Plugin] = ()) -> None:
        self._due, self._draw = due, draw
        self.drawing: Drawing | None = None  # None if memory ran out.
        with suppress(MemoryError):
            self.drawing = draw(_build_batch(due, plugins))

    def record(self) -> None:
        """Wait for them, and record each in its state, or set the state's `error`."""
        draws = None
        with suppress(MemoryError):
            draws = self.drawing.result() if self.drawing else None
        if draws is None:
            for state in self._due.states:
                state.error = state.error or _out_of_memory()
            return
        if not all(draws.ok):
            _fail_undrawable(self._due, draws, self._draw)
        _record(self._due.states, draws)


def draw_tokens(due: DueDraws, draw: DrawFunction, max_draws: int, plugins: Sequence[Plugin] = ()) -> None:
    """Record each draw in its state, or set the state's `error`. With plugins, a state has one draw."""
    try:
        _draw_together(due, draw, max_draws, plugins)
    except ProcessorError as error:
        # Whose row was it? Try each alone.
        if len({state.spec for state in due.states}) > 1:
            for alone in due.split(1):
                try:
                    _draw_together(alone, draw, max_draws, plugins)
                except ProcessorError as own_error:
                    alone.states[0].error = own_error
        # If all passed then, nobody's result can be trusted.
        if not any(state.error for state in due.states):
            for state in due.states:
                state.error = BackendError(str(error))
                state.error.__cause__ = error.__cause__


def score_prompt(
    spec: SamplingSpec, token_ids: Sequence[int], rows: Indices, draw: DrawFunction
) -> list[Alternatives | None]:
    """Prompt logprobs skip every step of the sampler: they are the model's own."""
    settings = np.zeros(len(rows), DRAW)
    settings["row"], settings["forced"] = rows, token_ids
    settings["temperature"] = settings["top_p"] = 1
    mode = "processed_logits" if spec.mode.endswith("_logits") else "processed_logprobs"
    report = Report(mode, True, spec.params.prompt_logprobs, spec.params.logprob_token_ids)  # type: ignore[arg-type]
    draws = draw(DrawBatch(settings, [report] * len(rows))).result()
    if not all(draws.ok):
        raise _broken_model()
    return [draws.reported[number].alternatives for number in range(len(rows))]


def _draw_together(due: DueDraws, draw: DrawFunction, max_draws: int, plugins: Sequence[Plugin]) -> None:
    active = _active_plugins(due, plugins) if plugins else []
    for part in [due] if active else due.split(max_draws):  # A processor's rows are those of the whole step.
        StartedDraws(part, draw, active).record()


def _active_plugins(due: DueDraws, plugins: Sequence[Plugin]) -> list[Plugin]:
    """Tell each of this step's rows. Returns those that have something to do."""
    for state, position in zip(due.states, due.positions.tolist(), strict=True):
        shown = state.processor_output_ids
        shown.extend(state.tokens[state.spec.output_start + len(shown) : position])
    active = [plugin for plugin in plugins if plugin.update(due.states)]
    if active and all(state.spec.params.greedy for state in due.states):
        return [plugin for plugin in active if not plugin.argmax_invariant]
    return active


def _build_batch(due: DueDraws, plugins: Sequence[Plugin]) -> DrawBatch:
    states = due.states
    settings = np.frombuffer(bytearray().join([state.settings for state in states]), DRAW)
    settings["position"], settings["row"] = due.positions, due.rows
    constraints, positions = BatchConstraints(), due.positions.tolist()
    for number in [at for at, state in enumerate(states) if state.needs_more_than_settings]:
        state, position = states[number], positions[number]
        if (forced_ids := state.spec.forced_ids) is not None:
            settings["forced"][number] = forced_ids[position - state.spec.prompt_length]
        if state.constraints and not state.error:
            try:
                constraints.add(number, state.constraints, position)
            except TruerollError as error:
                state.error = error
    processors = [plugin.for_draw() for plugin in plugins]
    return DrawBatch(settings, [state.report for state in states], *constraints.arrays(), processors)


def _fail_undrawable(due: DueDraws, draws: Draws, draw: DrawFunction) -> None:
    """A row that can be drawn from once nothing edits it is the request's fault; any other is the model's."""
    failed = np.flatnonzero(~np.array(draws.ok))
    unedited = np.zeros(len(failed), DRAW)
    unedited["row"], unedited["top_p"], unedited["forced"] = due.rows[failed], 1, -1
    redrawn = draw(DrawBatch(unedited, [None] * len(failed))).result()
    for number, is_sound in zip(failed, redrawn.ok, strict=True):
        state = due.states[number]
        state.error = state.error or (_nothing_left() if is_sound else _broken_model())


def _record(states: list[SampleState], draws: Draws) -> None:
    """What a state with an error records is never read."""
    for state, token_id, logprob, mask in zip(
        states, draws.token_ids, draws.logprobs, draws.masks, strict=True
    ):
        state.token_ids.append(token_id)
        state.drawn_logprobs.append(logprob)
        if state.masks is not None:
            try:
                state.masks.append(mask)
            except TruerollError as error:  # Its traceback would keep this whole batch's masks.
                state.error = state.error or error.with_traceback(None)
    for number, reported in draws.reported.items():
        if not states[number].error:
            try:
                _record_report(states[number], reported)
            except TruerollError as error:
                states[number].error = error.with_traceback(None)


def _record_report(state: SampleState, reported: Reported) -> None:
    if reported.logprob is None:
        raise _broken_model()
    state.logprobs.append(reported.logprob)
    if reported.alternatives:
        state.alternatives.append(reported.alternatives)
    if state.spec.report.redraw:
        state.redrawn_ids.append(reported.redrawn_id)
    if state.masks is not None and state.spec.report.mask_logprobs:
        state.masks.append_logprobs(reported.mask_logprobs)


def _nothing_left() -> RequestError:
    return RequestError(
        "No token can be drawn: the request's restrictions (allowed or banned ids, minimum length, grammar, "
        "bias, logits processors) leave no finite logit, or one that is NaN or infinite. Relax one of them."
    )


def _out_of_memory() -> OverloadedError:
    return OverloadedError("Memory ran out while drawing tokens. Send fewer requests at once, or set top_k.")


def _broken_model() -> BackendError:
    return BackendError("The model gave logits that are NaN or infinite. Check its weights, or try float32.")


def score_logits(
    kernels: HostKernels,
    chunks: Iterable[Logits],
    request: Request,
    output_ids: Sequence[int],
    eos_token_ids: Collection[int] = (),
) -> Sample:
    """Score `output_ids` under the request's settings, from logits computed elsewhere: one row per id."""
    if request.params.grammar or request.params.extra_args:
        raise RequestError("A grammar or a logits processor can only be replayed by Engine.score.")
    sampler, state, done = Sampler(kernels), None, 0

    def draw(batch: DrawBatch) -> Drawing:
        rows = batch.settings["row"]
        return sampler.start(logits[rows], np.arange(len(rows)), batch)

    for chunk in chunks:
        logits = np.ascontiguousarray(chunk, np.float32)
        if done + len(logits) > len(output_ids):
            raise RequestError(f"There are more rows of logits than the {len(output_ids)} output ids.")
        if state is None:
            spec = SamplingSpec(request, "processed_logprobs", logits.shape[1], eos_token_ids, output_ids)
            state = SampleState(spec, 0, array("i", [*request.prompt_ids, *output_ids]))
        rows = np.arange(len(logits))
        with np.errstate(over="ignore", invalid="ignore"):
            due = DueDraws([state] * len(rows), len(request.prompt_ids) + done + rows, rows)
            draw_tokens(due, draw, sampler.max_draws)
        if state.error:
            raise state.error
        done += len(logits)
    if state is None or done < len(output_ids):
        raise RequestError(
            f"There are {done} rows of logits for {len(output_ids)} output ids; give one each."
        )
    return state.piece(0, done)
