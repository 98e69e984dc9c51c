"""Answers draws' reports on the GPU, so that only the values and ranks that were asked for come back."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueroll.core import Alternatives, Candidate, LogprobsMode
from trueroll.devices.cuda.draws import (
    BUCKET,
    LaunchedDraws,
    Results,
    Settings,
    chunk_grid,
    launch_draws,
    setting_columns,
)
from trueroll.devices.cuda.kernels import filters, ranking
from trueroll.devices.cuda.launch import launch, upload
from trueroll.devices.cuda.tiles import parts_of
from trueroll.devices.draws import Report, Reported
from trueroll.devices.edits import Array
from trueroll.devices.sampler import unfiltered_settings

_candidate = partial(tuple.__new__, Candidate)  # Twice as quick as the constructor, for thousands a step.


class ModeReports:
    """The reports of one logprobs mode. Making it launches the kernels, and `read` takes what they wrote."""

    def __init__(
        self,
        mode: LogprobsMode,
        logits: Tensor,
        settings: Settings,
        draws: list[int],
        reports: Sequence[Report],
        drawn: LaunchedDraws,
    ) -> None:
        self._mode, self._draws, self._reports = mode, draws, reports
        self._logits, vocab_size = logits, logits.shape[1]
        queries = unfiltered_settings(mode, settings[draws])
        own_results = drawn.results[upload(np.array(draws), logits.device)]
        token_ids = own_results[:, :1]
        is_rescored = mode in ("raw_logprobs", "unfiltered_logprobs")
        self._results = launch_draws(logits, queries).results if is_rescored else own_results
        if mode.startswith("processed"):
            queries["want_mask"] = settings["want_mask"][draws]
        self._queries = upload(setting_columns(queries, vocab_size), logits.device)

        counts = np.array([report.top_count or 0 for report in reports])
        self._top_counts = np.where(counts < 0, vocab_size, np.minimum(counts, vocab_size))
        ranked_ids = torch.cat([token_ids, self._named_ids()], 1)
        self._first_top = ranked_ids.shape[1]
        top_keys = ranks = ranked_ids[:, :0]
        asked = ranked_ids
        if self._top_counts.any():
            top_keys = self._top_keys(int(self._top_counts.max()))
            top_ids = _ids_of(top_keys)
            asked = torch.cat([ranked_ids, top_ids], 1)
            # Only the last of the top ids can tie with ids that are not among them.
            last = upload(np.maximum(self._top_counts - 1, 0)[:, None], logits.device)
            ranked_ids = torch.cat([ranked_ids, top_ids.gather(1, last)], 1)
        if any(report.alternatives for report in reports):
            ranks = self._ranks(ranked_ids)
        self.outputs = [self._results, self._values(asked), top_keys, ranks]
        del self._logits  # Their memory can serve the next batch while this one waits to be read.

    def read(self, outputs: Sequence[NDArray[Any]], drawn: Results, answers: dict[int, Reported]) -> None:
        """`outputs` are this object's, on the host. It fills in the `answers` of the draws that have one."""
        results, value_bits, top_keys, ranks = outputs
        values, logprobs = value_bits.view(np.float32).copy(), drawn.logprobs[self._draws]
        if self._mode == "processed_logprobs":
            values[:, 0] = logprobs
        elif self._mode == "processed_logits":  # A mask may exclude the id even if it was not asked for.
            values[logprobs == -np.inf, 0] = -np.inf
        tops = self._tops(top_keys, values[:, self._first_top :], ranks)
        tokens, is_finite = drawn.tokens[self._draws].tolist(), Results.of(results).ok.tolist()
        rows = zip(
            tokens, values[:, : self._first_top].tolist(), ranks.tolist(), tops, is_finite, strict=True
        )
        for draw, report, (token, own_values, own_ranks, top, ok) in zip(
            self._draws, self._reports, rows, strict=True
        ):
            if not ok or draw not in answers:
                continue
            answers[draw].logprob = own_values[0]
            if report.alternatives:
                ids = (token, *report.named_ids)
                chosen, *named = map(_candidate, zip(ids, own_values, own_ranks, strict=False))
                answers[draw].alternatives = Alternatives(chosen, top, tuple(named))

    def _tops(
        self, keys: NDArray[np.int64], values: NDArray[np.float32], ranks: NDArray[np.int64]
    ) -> list[tuple[Candidate, ...]]:
        count, width = keys.shape
        if not width:
            return [()] * count
        ids, levels = _ids_of(keys), keys >> filters.ID_BITS.value
        # An id's rank is the place of the last id that ties with it.
        ends_a_tie = np.diff(levels, axis=1, append=levels[:, -1:] - 1) != 0
        places = np.where(ends_a_tie, np.arange(1, width + 1), width)
        top_ranks = np.minimum.accumulate(places[:, ::-1], axis=1)[:, ::-1]
        last_levels = levels[np.arange(count), np.maximum(self._top_counts - 1, 0)]
        top_ranks = np.where(levels == last_levels[:, None], ranks[:, -1:], top_ranks)

        is_shown = (np.arange(width) < self._top_counts[:, None]) & (levels > _LEVEL_OF_MINUS_INFINITY)
        columns = (column[is_shown].tolist() for column in (ids, values, top_ranks))
        candidates, ends = (
            tuple(map(_candidate, zip(*columns, strict=True))),
            is_shown.sum(1).cumsum().tolist(),
        )
        return [candidates[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def _named_ids(self) -> Tensor:
        named = np.zeros((len(self._reports), max(len(r.named_ids) for r in self._reports)), np.int64)
        if not named.size:
            return self._queries[:, :0]
        for own, report in zip(named, self._reports, strict=True):
            own[: len(report.named_ids)] = report.named_ids
        return upload(named, self._logits.device)

    def _top_keys(self, count: int) -> Tensor:
        """Keys are distinct, so the top `count` lie in the `count` buckets that hold the highest."""
        (_, chunks), tile = chunk_grid(self._logits, len(self._queries))
        keys = self._queries.new_empty((len(self._queries), chunks * tile["CHUNK"]))
        self._launch(ranking.rank_keys, keys.shape[1], keys, len(keys))
        by_bucket = keys.unflatten(1, (BUCKET, -1))
        best = by_bucket.amax(1).topk(min(count, by_bucket.shape[2]), dim=1).indices
        return by_bucket.gather(2, best[:, None].expand(-1, BUCKET, -1)).flatten(1).topk(count, dim=1).values

    def _ranks(self, ids: Tensor) -> Tensor:
        (_, chunks), _ = chunk_grid(self._logits, len(ids))
        by_chunk = ids.new_empty((*ids.shape, chunks))
        self._launch(ranking.count_ranks, self._logits.shape[1], ids, by_chunk, *ids.shape)
        return by_chunk.sum(2)

    def _values(self, ids: Tensor) -> Tensor:
        values = torch.empty_like(ids, dtype=torch.int32)
        self._launch(ranking.reported_values, ids.shape[1], ids, values, *ids.shape)
        return values

    def _launch(self, kernel: Any, columns: int, *arguments: Any) -> None:
        (programs, _), tile = chunk_grid(self._logits, len(self._queries))
        grid, as_logits = (programs, parts_of(columns, tile["CHUNK"])), self._mode.endswith("_logits")
        launch(
            kernel, grid, self._logits, self._queries, self._results, *arguments, AS_LOGITS=as_logits, **tile
        )


def _ids_of(keys: Array) -> Array:
    """As `filters.id_of`."""
    return filters.ID_MASK.value - (keys & filters.ID_MASK.value)


_LEVEL_OF_MINUS_INFINITY = int(np.float32(-np.inf).view(np.int32)) ^ 0x7FFFFFFF  # As in `rank_key`.
