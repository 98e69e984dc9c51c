"""One pass over a rollout file, a batch of rows at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.audit.causes import Diagnosis
from trueroll.audit.checkpoints import Checkpoints
from trueroll.audit.experts import check_routing
from trueroll.audit.report import VerifyReport
from trueroll.audit.scorers import Scorer, Span
from trueroll.audit.settings import replay_settings
from trueroll.audit.structure import NULL_MASK, STRAY_MASK, Problem, structure_problems
from trueroll.core import DataError, Prompt, RequestError, Routing, Sample, WeightSpan
from trueroll.rollouts import Rollout, Turn, read_rollouts
from trueroll.rollouts.locating import ImageFault, image_fault, located
from trueroll.rollouts.records import Paths

_BATCH_TOKENS = 16384
_BYTES_PER_TOKEN = 256  # What masks and images count for in a batch, so that memory stays flat.


class Verifier:
    """`assumed` are settings for rows that another server sampled. Use one verifier for one file."""

    def __init__(self, checkpoints: Checkpoints, assumed: dict[str, Any] | None = None) -> None:
        self.report = VerifyReport(with_model=bool(checkpoints.models))
        self.checkpoints = checkpoints
        self._assumed = assumed or {}
        self._diagnosis = Diagnosis(checkpoints)

    def verify(self, path: Paths, on_progress: Callable[[int], None] = lambda rows: None) -> VerifyReport:
        report = self.report

        def on_error(line: int, reason: str) -> None:
            report.rows += 1
            report.add(Problem("broken_row", reason, line))

        def on_cut_short(note: str) -> None:
            report.add(Problem("cut_short", note))

        rollouts = read_rollouts(path, on_error=on_error, on_note=report.note, on_cut_short=on_cut_short)
        for rollout, _ in self.check(rollouts):
            self._located(rollout).require_whole()  # This raises what `check` has passed over.
            on_progress(report.rows)
        report.causes = self._diagnosis.causes()
        return report

    def check(self, rollouts: Iterable[Rollout]) -> Iterator[tuple[Rollout, list[list[float | None]]]]:
        """Adds to the report. Yields each rollout with each turn's gaps, None for a token not scored."""
        for batch in _batches(map(self._located_if_possible, rollouts)):
            spans: list[Span] = []
            gaps: dict[int, list[float | None]] = {}
            for rollout in batch:
                self._check_structure(rollout)
                spans += self._spans(rollout)
                gaps |= {id(turn): [None] * len(turn.token_ids) for turn in rollout.turns}
            for span, found in self._score(spans):
                gaps[id(span.turn)][span.weights.start : span.weights.end] = found.tolist()
            for rollout in batch:
                yield rollout, [gaps[id(turn)] for turn in rollout.turns]

    def _located(self, rollout: Rollout) -> Rollout:
        if not rollout.has_unplaced_images:
            return rollout
        processors = map(self.checkpoints.image_processor, self.checkpoints.models)
        return located(rollout, next(filter(None, processors), None))

    def _located_if_possible(self, rollout: Rollout) -> Rollout:
        with suppress(DataError):
            return self._located(rollout)
        return rollout

    def _check_structure(self, rollout: Rollout) -> None:
        report = self.report
        report.rows += 1
        report.turns += len(rollout.turns)
        for problem in structure_problems(rollout, self.checkpoints.tokenizer, replayed=report.with_model):
            report.add(problem)
            self._diagnosis.observe_problem(problem)
        for turn in rollout.turns:
            report.tokens += len(turn.token_ids)
            if turn.stale_kv_start is not None and not report.with_model:
                report.note("Some tokens were sampled on stale KV, so no replay can give their bits.")
            is_unreadable = not Routing.decode(turn.routed_experts, turn.routing_shape)
            if turn.routed_experts is not None and is_unreadable:
                report.note("Some routed experts are in an unknown encoding or shape, and are not checked.")

    def _spans(self, rollout: Rollout) -> Iterator[Span]:
        if not self.report.with_model or rollout.non_text:  # The viewer shows such a row without a gap.
            return
        for place, turn in enumerate(rollout.turns):
            try:
                params = replay_settings(rollout, turn, self._assumed)
            except RequestError as error:
                self.report.add(Problem("settings", str(error), rollout.line, place))
                continue
            if self._assumed and turn.from_engine:
                self.report.note("--assume does not apply to the engine's rows, which hold their settings.")
            if params.logprobs_mode != "processed_logprobs":
                self.report.note(f"Replayed as {params.logprobs_mode}, not as the distribution drawn from.")
            for weights in _weight_spans(turn):
                if (span := Span(rollout.line, place, turn, params, weights)).token_ids:
                    if turn.from_engine and not span.stale and not span.exact:
                        self.report.note(
                            f"Rows of arithmetic {turn.arithmetic} need their own release for equal bits."
                        )
                    yield span

    def _score(self, spans: list[Span]) -> Iterator[tuple[Span, NDArray[np.float64]]]:
        """Yields each span that can be scored with its gaps, and reports the others."""
        by_source = defaultdict(list)
        for span in spans:
            if source := self.checkpoints.find(span):
                by_source[source].append(span)
                continue
            self.report.unverified[span.version] += len(span.token_ids)
            if span.turn.lora_name is not None:
                self.report.note("An adapter's turns need --lora-modules NAME=PATH, once for each load.")
        for source, found in by_source.items():
            group = [span for span in found if self._check_images(span, source.model)]
            scorer = self.checkpoints.open(source)
            for span, scored in zip(group, scorer.score(group), strict=True):
                if isinstance(scored, Problem):
                    self.report.add(scored)
                else:
                    yield span, self._compare(span, scorer, scored)

    def _check_images(self, span: Span, model: str) -> bool:
        """Whether the model would see the recorded pixels. If not, a gap would say nothing of its weights."""
        if not (images := span.turn.images):
            return True
        fault: ImageFault | None = ImageFault("image", f"the turn has images, and {model!r} takes none here")
        if processor := self.checkpoints.image_processor(model):
            fault = image_fault(Prompt(span.turn.prompt_token_ids, images), processor)
        if fault is not None:
            self.report.add(problem := span.problem(*fault))
            self._diagnosis.observe_problem(problem)
        elif span.resized_elsewhere:
            self.report.note("Another server resized some images, so their pixels are not checked.")
        return fault is None

    def _compare(self, span: Span, scorer: Scorer, scored: Sample) -> NDArray[np.float64]:
        report = self.report
        gaps, exact = span.gaps(scored), span.exact and scorer.fingerprint is not None
        report.scorers.add(scorer.name)
        report.gap.add(gaps)
        if exact:
            report.masks_checked += len(gaps) if scored.mask is not None else 0
            report.draws_checked += len(scored.redrawn_ids or ())
        elif span.exact:
            report.note("Masks and seeded draws are checked by the engine only.")
        if span.stale:
            report.stale_tokens += len(gaps)
        elif difference := _first_difference(span, scored, gaps, exact):
            report.first_difference = min(
                report.first_difference or difference, difference, key=Problem.order
            )
            if exact:
                report.add(difference)
        if span.turn.routed_experts is not None and not span.stale:
            check_routing(span, scored.routing, exact, report)
        self._diagnosis.observe(span, gaps, scorer)
        return gaps


def _weight_spans(turn: Turn) -> Iterator[WeightSpan]:
    """The turn's own, cut where stale KV begins."""
    stale = turn.stale_kv_start
    for span in turn.weight_versions or [WeightSpan("default", 0, len(turn.token_ids))]:
        if stale is not None and span.start < stale < span.end:
            yield from (span._replace(end=stale), span._replace(start=stale))
        else:
            yield span


def _first_difference(span: Span, scored: Sample, gaps: NDArray[np.float64], exact: bool) -> Problem | None:
    mask, start = span.turn.mask, span.weights.start
    if exact and (mask is None) != (scored.mask is None):
        return span.problem("mask", NULL_MASK if mask is None else STRAY_MASK, start)
    for offset, token in enumerate(span.token_ids):
        position = start + offset
        if gaps[offset] != 0:
            values = f"{span.turn.logprobs[position]!r}, recomputed {scored.logprobs[offset]!r}"
            return span.problem("logprob", f"id {token} has logprob {values}", position)
        if not exact:
            continue
        if mask is not None and scored.mask is not None:
            recorded, replayed = mask.row(position), scored.mask.row(offset)
            if not np.array_equal(recorded, replayed):
                odd = np.setxor1d(recorded, replayed)[:5].tolist()
                sizes = f"the mask has {len(recorded)} ids, recomputed {len(replayed)}"
                detail = f"{sizes}; only one of them holds {odd}" if odd else sizes
                return span.problem("mask", detail, position)
        if scored.redrawn_ids and (redrawn := scored.redrawn_ids[offset]) != token:
            return span.problem("draw", f"the id is {token}, but its seed draws {redrawn}", position)
    return None


def _batches(rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    batch, size = [], 0
    for rollout in rollouts:
        batch.append(rollout)
        size += 32  # For the row itself, which may have no tokens.
        for turn in rollout.turns:
            size += len(turn.prompt_token_ids) + len(turn.token_ids)
            size += 0 if turn.mask is None else turn.mask.nbytes // _BYTES_PER_TOKEN
            size += sum(len(span.image.data) for span in turn.images) // _BYTES_PER_TOKEN
        if size >= _BATCH_TOKENS:
            yield batch
            batch, size = [], 0
    yield batch
