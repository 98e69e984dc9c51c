"""One pass over a rollout file, a batch of rows at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trueroll.audit.causes import Diagnosis
from trueroll.audit.checkpoints import Checkpoints
from trueroll.audit.experts import compare_routing
from trueroll.audit.report import VerifyReport
from trueroll.audit.scorers import Scorer, Span
from trueroll.audit.settings import replay_settings
from trueroll.audit.structure import NULL_MASK, STRAY_MASK, Problem, structure_problems
from trueroll.core import DataError, RequestError, Routing, Sample, WeightSpan
from trueroll.core.items import TOKEN_FIELDS
from trueroll.rollouts import Rollout, Turn, read_rollouts
from trueroll.rollouts.reading import stored_rows

_BATCH_TOKENS = 16384
_MASK_BYTES_PER_TOKEN = 256  # What masks count for in a batch, so that memory stays flat under a grammar.
_MISALIGNED_KEPT = 8


class Verifier:
    """`assumed` are settings for rows that another server sampled. Use one verifier for one file."""

    def __init__(self, checkpoints: Checkpoints, assumed: dict[str, Any] | None = None) -> None:
        self.report = VerifyReport(with_model=bool(checkpoints.models))
        self.checkpoints = checkpoints
        self._assumed = assumed or {}
        self._diagnosis = Diagnosis(checkpoints)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.checkpoints.close()

    def verify(self, path: Path, on_progress: Callable[[int], None] = lambda rows: None) -> VerifyReport:
        report = self.report
        broken: set[int] = set()

        def on_error(line: int, reason: str) -> None:
            report.rows += 1
            report.add(Problem("broken_row", reason, line))
            if len(broken) < _MISALIGNED_KEPT:
                broken.add(line)

        def on_cut_short(note: str) -> None:
            report.add(Problem("cut_short", note))

        rollouts = read_rollouts(path, on_error=on_error, on_note=report.note, on_cut_short=on_cut_short)
        for _ in self.check(_text_only(rollouts)):
            on_progress(report.rows)
        if report.with_model and broken and path.is_file():
            spans = [span for rollout in _trimmed(path, broken) for span in self._spans(rollout)]
            for span, scorer, scored in self._score(spans):
                if scorer and isinstance(scored, Sample):
                    self._diagnosis.observe(span, _gaps(span, scored), scorer, trimmed=True)
        report.causes = self._diagnosis.causes()
        return report

    def check(self, rollouts: Iterable[Rollout]) -> Iterator[tuple[Rollout, list[list[float] | None]]]:
        """Adds to the report. Yields each rollout with each turn's gaps, None unless it was scored whole."""
        for batch in _batches(rollouts):
            spans: list[Span] = []
            for rollout in batch:
                self.report.rows += 1
                self.report.turns += len(rollout.turns)
                self.report.tokens += sum(len(turn.token_ids) for turn in rollout.turns)
                for problem in structure_problems(
                    rollout, self.checkpoints.tokenizer, replayed=self.report.with_model
                ):
                    self.report.add(problem)
                    self._diagnosis.observe_problem(problem)
                self._note_limits(rollout)
                spans += self._spans(rollout) if self.report.with_model else []
            found: dict[int, dict[int, list[float]]] = defaultdict(dict)
            for span, scorer, scored in self._score(spans):
                if (gaps := self._account(span, scorer, scored)) is not None:
                    found[id(span.turn)][span.weights.start] = gaps.tolist()
            for rollout in batch:
                parts = (sorted(found[id(turn)].items()) for turn in rollout.turns)
                joined = ([gap for _, gaps in part for gap in gaps] for part in parts)
                whole = zip(joined, rollout.turns, strict=True)
                yield rollout, [gaps if len(gaps) == len(turn.token_ids) else None for gaps, turn in whole]

    def _note_limits(self, rollout: Rollout) -> None:
        for turn in rollout.turns:
            if turn.stale_kv_start is not None and not self.report.with_model:
                self.report.note("Some tokens were sampled on stale KV, so no replay can give their bits.")
            if turn.routed_experts is not None and not Routing.decode(
                turn.routed_experts, turn.routing_shape
            ):
                self.report.note(
                    "Some routed experts are in an unknown encoding or shape, and are not checked."
                )

    def _spans(self, rollout: Rollout) -> Iterator[Span]:
        if rollout.non_text:  # The viewer shows such a row without a gap.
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

    def _score(self, spans: list[Span]) -> Iterator[tuple[Span, Scorer | None, Sample | str]]:
        """Each span with its scores, or with the reason why it has none."""
        groups = defaultdict(list)
        for span in spans:
            groups[self.checkpoints.find(span)].append(span)
        for key, group in groups.items():
            scorer = self.checkpoints.open(key) if key else None
            for span, scored in zip(group, scorer.score(group) if scorer else [""] * len(group), strict=True):
                yield span, scorer, scored

    def _account(self, span: Span, scorer: Scorer | None, scored: Sample | str) -> NDArray[np.float64] | None:
        report = self.report
        if scorer is None:
            report.unverified[span.version] += len(span.token_ids)
            if span.turn.lora_name is not None:
                report.note(
                    "An adapter's turns need --lora-modules NAME=PATH, once for each time it was loaded."
                )
            return None
        if isinstance(scored, str):
            report.add(Problem("unscorable", scored, span.line, span.place))
            return None
        gaps, exact = _gaps(span, scored), span.exact and scorer.fingerprint is not None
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
            self._check_routing(span, scored, exact)
        self._diagnosis.observe(span, gaps, scorer)
        return gaps

    def _check_routing(self, span: Span, scored: Sample, exact: bool) -> None:
        report = self.report
        positions, differing, problem = compare_routing(span, scored.routing, exact)
        report.routing_checked += positions
        report.routing_differing += differing
        if problem:
            report.add(problem)
        elif not positions:
            report.note("Routed experts are checked only by the engine, and where they have its shape.")


def _text_only(rollouts: Iterable[Rollout]) -> Iterator[Rollout]:
    for rollout in rollouts:
        rollout.require_text()
        yield rollout


def _weight_spans(turn: Turn) -> Iterator[WeightSpan]:
    """The turn's own, cut where stale KV begins."""
    stale = turn.stale_kv_start
    for span in turn.weight_versions or [WeightSpan("default", 0, len(turn.token_ids))]:
        if stale is not None and span.start < stale < span.end:
            yield from (span._replace(end=stale), span._replace(start=stale))
        else:
            yield span


def _gaps(span: Span, scored: Sample) -> NDArray[np.float64]:
    """In float64, so that 0 means the very number that the file holds."""
    with np.errstate(invalid="ignore"):
        return np.array(scored.logprobs, np.float64) - span.recorded


def _first_difference(span: Span, scored: Sample, gaps: NDArray[np.float64], exact: bool) -> Problem | None:
    mask, start = span.turn.mask, span.weights.start
    if exact and (mask is None) != (scored.mask is None):
        return Problem("mask", NULL_MASK if mask is None else STRAY_MASK, span.line, span.place, start)
    for offset, token in enumerate(span.token_ids):
        where = span.line, span.place, start + offset
        if gaps[offset] != 0:
            values = f"{span.turn.logprobs[start + offset]!r}, recomputed {scored.logprobs[offset]!r}"
            return Problem("logprob", f"id {token} has logprob {values}", *where)
        if not exact:
            continue
        if mask is not None and scored.mask is not None:
            recorded, replayed = mask.row(start + offset), scored.mask.row(offset)
            if not np.array_equal(recorded, replayed):
                odd = np.setxor1d(recorded, replayed)[:5].tolist()
                sizes = f"the mask has {len(recorded)} ids, recomputed {len(replayed)}"
                return Problem("mask", f"{sizes}; only one of them holds {odd}" if odd else sizes, *where)
        if scored.redrawn_ids and scored.redrawn_ids[offset] != token:
            return Problem(
                "draw", f"the id is {token}, but its seed draws {scored.redrawn_ids[offset]}", *where
            )
    return None


def _batches(rollouts: Iterable[Rollout]) -> Iterator[list[Rollout]]:
    batch, size = [], 0
    for rollout in rollouts:
        batch.append(rollout)
        size += 32  # For the row itself, which may have no tokens.
        for turn in rollout.turns:
            size += len(turn.prompt_token_ids) + len(turn.token_ids)
            size += 0 if turn.mask is None else turn.mask.nbytes // _MASK_BYTES_PER_TOKEN
        if size >= _BATCH_TOKENS:
            yield batch
            batch, size = [], 0
    yield batch


def _trimmed(path: Path, lines: set[int]) -> Iterator[Rollout]:
    """Rows with more ids than logprobs, or fewer, cut to equal lengths. They serve only to find the cause."""
    _, *paired = TOKEN_FIELDS
    for line, row in takewhile(lambda pair: pair[0] <= max(lines), stored_rows(path, lambda note: None)):
        if line not in lines:
            continue
        try:
            for item in row["response"]["output"]:
                if all(item.get(name) for name in paired):
                    count = min(len(item[name]) for name in paired)
                    item |= {name: item[name][:count] for name in paired} | {"sampling_mask": None}
            rollout = Rollout.from_row(row, line)
        except (DataError, LookupError, TypeError, AttributeError):
            continue  # Broken in some other way, which is already reported.
        yield rollout
