"""The sampler's one order, and the distribution that each kind of logprob belongs to.

    1. grammar                                         -> raw_logits, raw_logprobs
    2. allowed ids, then edits.py, around the processors that can change the argmax; then slot processors
    3. temperature, then argmax-invariant processors   -> unfiltered_logprobs (temperature 1 if greedy)
    4. min-p, top-k, top-p (in the kernel)             -> processed_logits, processed_logprobs, the mask
    5. the draw, from (seed, sample index, position)

Every step treats each row by itself, so a row's bits do not depend on its batch.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import LogprobsMode
from trueroll.core.mask import WIDE, PackedRow, pack_row
from trueroll.devices.draws import (
    DRAW,
    Bitmasks,
    DrawBatch,
    Drawing,
    Draws,
    HostKernels,
    HostProcessor,
    Indices,
    Report,
    Reported,
    Sampled,
)
from trueroll.devices.edits import ENTRY_WORDS, ID, Array, EditTable, LogitEdits
from trueroll.devices.ranking import RankedRow, RankQuery

_MASK_IDS_PER_CALL = 2**23  # The kernel returns masks as ids, and each may hold the whole vocabulary.


class Sampler:
    """For logits in host memory. A GPU keeps the edits, and overrides the primitives and the rest."""

    xp: Any = np
    max_draws = 128  # In one batch, unless a logits processor needs more. Each takes a row of logits.

    def __init__(self, kernels: HostKernels) -> None:
        self.kernels = kernels
        self._buffers: dict[str, Array] = {}

    # The primitives.

    def upload(self, array: NDArray[Any]) -> Array:
        return array

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def restrict(self, logits: Array, bitmasks: Bitmasks) -> None:
        self.kernels.restrict(logits, bitmasks)

    def sample(self, logits: Array, settings: NDArray[np.void]) -> Sampled:
        """Temperature, and steps 4 and 5."""
        return self.kernels.sample(logits, settings)

    def gather_entries(self, tables: Sequence[EditTable]) -> tuple[Array, Array]:
        """Their entries end to end, as [entries, ENTRY_WORDS], and the number of the table of each."""
        entries = np.frombuffer(b"".join([table.words for table in tables]), np.int32).reshape(
            -1, ENTRY_WORDS
        )
        return entries, np.arange(len(tables)).repeat([len(table.words) // ENTRY_WORDS for table in tables])

    def buffer(self, name: str, rows: int, vocab_size: int) -> Array:
        """Room for logits, kept between steps: fresh memory would cost a page fault for every 4 kB."""
        if name not in self._buffers or len(self._buffers[name]) < rows:
            self._buffers[name] = self.xp.empty((rows, vocab_size), dtype=self.xp.float32)
        return self._buffers[name][:rows]

    # The order.

    def start(self, logits: Array, rows: Indices, batch: DrawBatch) -> Drawing:
        """Draw i is from `logits[rows[i]]`. The logits are overwritten."""
        settings, raw = batch.settings.copy(), logits
        if batch.grammars or batch.allowed_ids or batch.edits or batch.processors:
            own_rows = np.arange(len(rows))  # Draws that share a row may each edit it differently.
            if not np.array_equal(rows, own_rows):
                logits, rows = logits[self.upload(rows)], own_rows
            raw = self._edit(logits, settings["temperature"], batch)
        settings["row"] = rows
        return self._start_edited(raw, logits, settings, batch.reports)

    def _start_edited(
        self, raw: Array, logits: Array, settings: NDArray[np.void], reports: Sequence[Report | None]
    ) -> Drawing:
        """Steps 4 and 5, and the reports."""
        draws, size = Draws(), len(settings)
        if settings["want_mask"].any():
            size = max(_MASK_IDS_PER_CALL // logits.shape[1], 1)
        for start in range(0, len(settings), size):
            part = slice(start, start + size)
            sampled = self.sample(logits, settings[part])
            draws.token_ids += sampled.tokens.tolist()
            draws.logprobs += sampled.logprobs.tolist()
            draws.ok += sampled.ok.tolist()
            draws.masks += _packed_masks(sampled)
            if any(reports[part]):
                reported = self._report(raw, logits, settings[part], reports[part], sampled)
                draws.reported |= {start + draw: answer for draw, answer in reported.items()}
        return Drawing(np.array(draws.token_ids, np.int32), lambda: draws)

    def _edit(self, logits: Array, temperatures: NDArray[np.float32], batch: DrawBatch) -> Array:
        """Steps 1 to 3, in place. Returns the raw logits, which are valid only if a draw reports them."""
        if batch.grammars:
            self.restrict(logits, batch.grammars)
        raw = logits
        if any(report.mode.startswith("raw") for report in filter(None, batch.reports)):
            raw = self.buffer("raw", *logits.shape)
            raw[:] = logits

        if batch.allowed_ids:
            self.restrict(logits, batch.allowed_ids)
        if batch.edits:
            entries, owners = self.gather_entries(batch.edits.tables)
            edited = self.upload(batch.edits.draws)[owners], entries[:, ID]
            edits = LogitEdits.of_entries(self.xp, entries, self.upload(batch.edits.settings)[owners])
            logits[edited] = edits.before_processors(self.xp, logits[edited])
        late = [processor for processor in batch.processors if processor.after_penalties]
        invariant = [processor for processor in batch.processors if processor.argmax_invariant]
        self._process(logits, [p for p in batch.processors if not (p.after_penalties or p.argmax_invariant)])
        if batch.edits:
            logits[edited] = edits.after_processors(self.xp, logits[edited])
        self._process(logits, late)

        if invariant:
            # They must see the temperature, so it is applied here and not in the kernel, to the same bits.
            greedy = temperatures == 0
            greedy_logits = logits[self.upload(greedy)]
            logits /= self.upload(np.where(greedy, np.float32(1), temperatures)[:, None])
            temperatures[~greedy] = 1
            self._process(logits, invariant)
            logits[self.upload(greedy)] = greedy_logits
        return raw

    def _process(self, logits: Array, processors: Sequence[HostProcessor]) -> None:
        for processor in processors:
            rows = slice(None) if len(processor.draws) == len(logits) else self.upload(processor.draws)
            given = logits[rows] if processor.on_device else self.download(logits[rows])
            processor.apply(given)
            logits[rows] = given if processor.on_device else self.upload(given)

    def _report(
        self, raw: Array, logits: Array, settings: Any, reports: Sequence[Report | None], sampled: Sampled
    ) -> dict[int, Reported]:
        asked = {draw: report for draw, report in enumerate(reports) if report and sampled.ok[draw]}
        answers = {draw: Reported() for draw in asked}
        if redrawn := [draw for draw, report in asked.items() if report.redraw]:
            free = settings[redrawn]
            free["forced"], free["want_mask"] = -1, False
            for draw, token_id in zip(redrawn, self.sample(logits, free).tokens.tolist(), strict=True):
                answers[draw].redrawn_id = token_id

        for mode in {report.mode for report in asked.values()}:
            members = {draw: report for draw, report in asked.items() if report.mode == mode}
            source = raw if mode.startswith("raw") else logits
            for draw, query in self._score(mode, source, settings, members, sampled):
                mask = slice(sampled.mask_offsets[draw], sampled.mask_offsets[draw + 1])
                answer, ids, values = answers[draw], sampled.mask_ids[mask], sampled.mask_logprobs[mask]
                answer.logprob = query.value
                if query.report.mask_logprobs:
                    answer.mask_logprobs = values.tobytes()
                if not query.report.alternatives:
                    continue
                if not (mode.startswith("processed") and len(ids)):
                    values = source[query.row]
                    values = values if query.temperature == 1 else values / query.temperature
                    ranked = RankedRow(values, len(values), None, query.normaliser)
                elif mode == "processed_logits":
                    ranked = RankedRow(source[query.row][ids] / query.temperature, source.shape[1], ids)
                else:
                    ranked = RankedRow(values, source.shape[1], ids)
                answer.alternatives = ranked.alternatives(self.kernels, query)
        return answers

    def _score(
        self, mode: LogprobsMode, logits: Array, settings: Any, reports: dict[int, Report], sampled: Sampled
    ) -> Iterator[tuple[int, RankQuery]]:
        """Each draw's token in this mode's distribution. A draw is left out if that is not finite."""
        draws = list(reports)
        chosen = unfiltered_settings(mode, settings[draws])
        chosen["forced"] = sampled.tokens[draws]
        scored, places = sampled, draws
        if mode in ("raw_logprobs", "unfiltered_logprobs"):
            scored, places = self.sample(logits, chosen), list(range(len(draws)))
        values, is_logit = scored.logprobs[places], mode.endswith("_logits")
        if is_logit:
            values = logits[chosen["row"], chosen["forced"]] / chosen["temperature"]
        if mode == "processed_logits":
            values[sampled.logprobs[draws] == -np.inf] = -np.inf  # A forced id outside the mask.
        tokens = chosen[["row", "temperature", "forced"]].tolist()
        for draw, place, token, value in zip(draws, places, tokens, values.tolist(), strict=True):
            if scored.ok[place]:
                row, temperature, token_id = token
                normaliser = () if is_logit else (scored.peak.item(place), scored.log_total.item(place))
                yield draw, RankQuery(row, temperature, token_id, value, normaliser, reports[draw])


def unfiltered_settings(mode: LogprobsMode, settings: NDArray[np.void]) -> NDArray[np.void]:
    """Draws from the same rows with no filter, at the temperature that this mode's values have."""
    unfiltered = np.zeros(len(settings), DRAW)
    unfiltered["row"] = settings["row"]
    unfiltered["top_p"] = unfiltered["temperature"] = 1
    if not mode.startswith("raw"):
        unfiltered["temperature"] = np.where(settings["temperature"] == 0, 1, settings["temperature"])
    return unfiltered


def _packed_masks(sampled: Sampled) -> list[PackedRow]:
    if not len(sampled.mask_ids):
        return [b""] * len(sampled.tokens)
    if (sampled.mask_offsets[1:] - sampled.mask_offsets[:-1]).max() > WIDE:
        return [pack_row(sampled.mask_ids[start:end]) for start, end in pairwise(sampled.mask_offsets)]
    ids, edges = sampled.mask_ids.tobytes(), sampled.mask_offsets * sampled.mask_ids.itemsize
    return [ids[start:end] for start, end in pairwise(edges.tolist())]
