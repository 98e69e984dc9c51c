"""The sampler, for logits on a GPU.

A draw with no filter ends there. For one with a filter, the row's best few hundred logits come to the host,
where the CPU's kernel finishes. A whole row comes only if what is kept may reach past those.
Top logprobs and ranks are found in the same way.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueroll.core import Alternatives
from trueroll.devices.cuda.kernels import sampling as kernels
from trueroll.devices.cuda.launch import default_stream, launch, upload
from trueroll.devices.cuda.ops import floats
from trueroll.devices.cuda.tiles import gpu_of, parts_of, power_of_two, row_tile
from trueroll.devices.draws import Bitmasks, HostKernels, Indices, Sampled
from trueroll.devices.ranking import RankedRow, RankQuery
from trueroll.devices.sampler import Sampler

CANDIDATES = 512
_SPARE = 16  # Values past the top logprobs that were asked for, to see where a tie ends.
_NO_MASS_BELOW, _SLACK = -28.0, 0.01  # As in cpu/native/sampler.cpp.


class CudaSampler(Sampler):
    xp = torch
    max_draws = 256

    def __init__(self, host_kernels: HostKernels, device: torch.device) -> None:
        super().__init__(host_kernels)
        self.device = device

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.device)

    def download(self, array: Tensor) -> NDArray[Any]:
        with default_stream(self.device):
            return np.asarray(array.to("cpu", copy=True).numpy())

    def buffer(self, name: str, rows: int, vocab_size: int) -> Tensor:
        """torch's allocator keeps the memory between steps."""
        return torch.empty((rows, vocab_size), dtype=torch.float32, device=self.device)

    def restrict(self, logits: Tensor, bitmasks: Bitmasks) -> None:
        rows, mask_bytes = bitmasks.bits.shape
        grid, tile = _chunks(logits, rows)
        draws, bits = self.upload(bitmasks.draws), self.upload(bitmasks.bits)
        launch(kernels.restrict, grid, logits, draws, bits, rows, mask_bytes, **tile)

    def sample(self, logits: Tensor, settings: NDArray[np.void]) -> Sampled:
        vocab_size = logits.shape[1]
        assert (settings["row"] < len(logits)).all() and (settings["forced"] < vocab_size).all()
        settings = settings.copy()
        settings["top_k"][settings["top_k"] >= vocab_size] = 0
        greedy = settings["temperature"] == 0
        settings["top_k"][greedy], settings["temperature"][greedy] = 1, 1
        filtered = (settings["top_k"] > 0) | (settings["top_p"] < 1) | (settings["min_p"] > 0)
        with_candidates = bool(filtered.any()) and vocab_size > CANDIDATES
        results = _Results(self.download(self._read_rows(logits, settings, with_candidates)))

        sampled = results.unfiltered()
        parts, left = [], (filtered | (settings["want_mask"] != 0)) & sampled.ok
        if with_candidates:
            narrowed, suffice = results.narrowed(settings)
            draws = np.flatnonzero(left & filtered & suffice)
            parts.append((draws, self._sample_candidates(*results.candidates(draws), narrowed[draws])))
            left[draws] = False
        if left.any():
            draws = np.flatnonzero(left)
            own = settings[draws]
            rows, own["row"] = np.unique(own["row"], return_inverse=True)
            parts.append((draws, self.kernels.sample(self.download(logits[self.upload(rows)]), own)))
        return _overlaid(sampled, parts)

    def rank(self, logits: Tensor, queries: Sequence[RankQuery]) -> list[Alternatives]:
        vocab_size = logits.shape[1]
        most = max(query.report.top_count or 0 for query in queries)
        count = min(min(most, CANDIDATES) + _SPARE, vocab_size)
        asked = np.zeros((len(queries), 1 + max(len(query.report.named_ids) for query in queries)), np.int64)
        for own, query in zip(asked, queries, strict=True):
            own[:] = query.token_id
            own[: len(query.report.named_ids)] = query.report.named_ids

        values = logits[self.upload(np.array([query.row for query in queries]))]
        values /= self.upload(np.array([[query.temperature] for query in queries], np.float32))
        ids = torch.cat([values.topk(count, dim=1).indices, self.upload(asked)], 1)
        picked = values.gather(1, ids)
        ranks = [(values >= value).sum(1, keepdim=True) for value in picked[:, count:].split(1, 1)]
        columns = self.download(torch.cat([ids, picked.view(torch.int32), *ranks], 1).int())

        found = []
        for query, row in zip(queries, columns, strict=True):
            own_ids, bits, own_ranks = np.split(row, [ids.shape[1], 2 * ids.shape[1]])
            if _holds_the_top(bits[:count].view(np.float32), query.report.top_count or 0):
                counted = dict(zip(own_ids[count:].tolist(), own_ranks.tolist(), strict=True))
                distinct, at = np.unique(own_ids, return_index=True)
                ranked = RankedRow(bits[at].view(np.float32), vocab_size, distinct, query.normaliser, counted)
                found.append(ranked.alternatives(self.kernels, query))
            else:
                found += super().rank(logits, [query])
        return found

    def _read_rows(self, logits: Tensor, settings: NDArray[np.void], with_candidates: bool) -> Tensor:
        count, vocab_size = len(settings), logits.shape[1]
        columns = np.empty((kernels.SETTINGS.value, count), np.int64)
        for name in ("row", "seed", "position", "sample", "forced", "sglang"):
            columns[getattr(kernels, name.upper()).value] = settings[name].astype(np.int64)
        columns[kernels.TEMPERATURE.value] = settings["temperature"].view(np.int32)
        columns[kernels.TOP_P.value] = np.maximum((settings["top_p"] * 2.0**62).astype(np.int64), 1)
        on_device = self.upload(columns.T)

        tops, sums = _masses(logits, on_device, count)
        width = kernels.RESULTS.value + 2 * CANDIDATES * with_candidates
        results = logits.new_empty((count, width), dtype=torch.int32)
        (programs, chunks), tile = _chunks(logits, count)
        arguments, span = (logits, tops, on_device, sums), power_of_two(chunks)
        launch(kernels.draw_unfiltered, (programs,), *arguments, results, count, width, SPAN=span, **tile)
        if with_candidates:
            best, ids = logits.topk(CANDIDATES, dim=1)
            launch(
                kernels.list_candidates,
                (programs,),
                *(*arguments, best, ids.sort(dim=1).values, results, count),
                VOCAB=vocab_size,
                CHUNKS=chunks,
                SPAN=span,
                COUNT=CANDIDATES,
                ROWS=tile["ROWS"],
            )
        return results

    def _sample_candidates(
        self, ids: NDArray[np.int32], z: NDArray[np.float32], settings: NDArray[np.void]
    ) -> Sampled:
        """The candidates stand in the order of their ids, so the kernel ranks and walks them as it would."""
        forced, matches = settings["forced"].copy(), ids == settings["forced"][:, None]
        settings["row"], settings["temperature"] = np.arange(len(ids)), 1
        settings["forced"] = np.where(forced < 0, -1, matches.argmax(1))
        sampled = self.kernels.sample(z, settings)
        sampled.logprobs[(forced >= 0) & ~matches.any(1)] = -np.inf
        owners = settings["row"].repeat(np.diff(sampled.mask_offsets))
        tokens = np.where(forced < 0, ids[settings["row"], sampled.tokens], forced)
        return sampled._replace(tokens=tokens, mask_ids=ids[owners, sampled.mask_ids])


def log_softmax(logits: Tensor) -> Tensor:
    """The bits of a draw with no filter. A row that could not be drawn from becomes NaN."""
    logits = floats(logits)
    y = torch.empty_like(logits)
    grid, tile = _chunks(logits, len(logits))
    arguments = logits, *_masses(logits, None, len(logits)), y, len(logits)
    launch(kernels.log_softmax, grid, *arguments, SPAN=power_of_two(grid[1]), **tile)
    return y


class _Results(NamedTuple):
    """What the kernels wrote: a row for each draw."""

    columns: NDArray[np.int32]

    @property
    def peak(self) -> NDArray[np.float32]:
        return self.columns[:, kernels.PEAK.value].view(np.float32)

    def unfiltered(self) -> Sampled:
        at = kernels.LOG_TOTAL.value
        return Sampled(
            tokens=self.columns[:, kernels.TOKEN.value],
            logprobs=self.columns[:, kernels.LOGPROB.value].view(np.float32),
            ok=np.isfinite(self.peak),
            peak=self.peak,
            log_total=self.columns[:, at : at + 2].copy().view(np.float64)[:, 0],
            mask_offsets=np.zeros(len(self.columns) + 1, np.int64),
            mask_ids=np.empty(0, np.int32),
            mask_logprobs=np.empty(0, np.float32),
        )

    def candidates(self, draws: Indices | slice) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Their ids, and their z."""
        ids, z = np.split(self.columns[:, kernels.RESULTS.value :], 2, axis=1)
        return ids[draws], z[draws].view(np.float32)

    def narrowed(self, settings: NDArray[np.void]) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
        """Settings that keep the same of the candidates as these do of the row, and where that is certain."""
        narrowed = settings.copy()
        top_k = np.where(settings["top_k"] > 0, settings["top_k"], CANDIDATES)
        # A top-p of the whole row's mass becomes the top-k that the GPU has counted for it.
        alone = (settings["top_k"] == 0) & (settings["min_p"] == 0)
        of_whole_row = (settings["top_p"] < 1) & ((settings["sglang"] != 0) | alone)
        top_k = np.where(of_whole_row, np.minimum(top_k, self.columns[:, kernels.NUCLEUS.value]), top_k)
        narrowed["top_k"], narrowed["top_p"][of_whole_row] = top_k, 1

        # No other id is above the lowest candidate. So they suffice if that one goes, with all of its ties.
        _, z = self.candidates(slice(None))
        lowest = z.min(1)
        with np.errstate(all="ignore"):
            floor = np.maximum(np.log(settings["min_p"]), _NO_MASS_BELOW) - _SLACK
            too_light = lowest - self.peak < floor
        return narrowed, too_light | ((z > lowest[:, None]).sum(1) >= top_k)


def _holds_the_top(best: NDArray[np.float32], top_count: int) -> bool:
    """Whether no id outside a row's `best` values, which fall, can tie with its top. Denormals tie with 0."""
    if top_count == 0 or best[-1] == -np.inf:
        return True
    return 0 < top_count < len(best) and float(best[top_count - 1]) - float(best[-1]) > 2.0**-125


def _chunks(logits: Tensor, rows: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options of a kernel that reads `rows` rows of logits, chunk by chunk."""
    gpu, vocab_size = gpu_of(logits.device), logits.shape[1]
    chunk = min(power_of_two(vocab_size), 2048 if gpu else 16384)
    tile = row_tile(gpu, rows, max(chunk, CANDIDATES))
    grid = parts_of(rows, tile["ROWS"]), parts_of(vocab_size, chunk)
    return grid, {"VOCAB": vocab_size, "CHUNK": chunk, **tile}


def _masses(logits: Tensor, settings: Tensor | None, draws: int) -> tuple[Tensor, Tensor]:
    """Each row's largest logit, or NaN if it holds one; and each draw's mass, by chunk."""
    grid, tile = _chunks(logits, draws)
    tops, sums = logits.amax(1), logits.new_empty((draws, grid[1]), dtype=torch.int64)
    launch(kernels.chunk_masses, grid, logits, tops, settings, sums, draws, **tile)
    return tops, sums


def _overlaid(sampled: Sampled, parts: list[tuple[Indices, Sampled]]) -> Sampled:
    """`sampled`, which has no masks, with each part in the place of its draws."""
    offsets = sampled.mask_offsets
    for draws, part in parts:
        offsets[draws + 1] = np.diff(part.mask_offsets)
    offsets = offsets.cumsum()
    mask_ids, mask_logprobs = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
    for draws, part in parts:
        for name in ("tokens", "logprobs", "ok", "peak", "log_total"):
            getattr(sampled, name)[draws] = getattr(part, name)
        shifts = (offsets[draws] - part.mask_offsets[:-1]).repeat(np.diff(part.mask_offsets))
        places = np.arange(len(shifts)) + shifts
        mask_ids[places], mask_logprobs[places] = part.mask_ids, part.mask_logprobs
    return sampled._replace(mask_offsets=offsets, mask_ids=mask_ids, mask_logprobs=mask_logprobs)
