"""Launches the kernels of a batch of draws, and reads what they wrote. Nothing here waits for the GPU."""

from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueroll.core.mask import WIDE, Bitmap, PackedRow, pack_row
from trueroll.devices.cuda.kernels import filters
from trueroll.devices.cuda.kernels import sampling as kernels
from trueroll.devices.cuda.launch import launch, upload
from trueroll.devices.cuda.ops import floats
from trueroll.devices.cuda.tiles import gpu_of, parts_of, power_of_two, row_tile

BUCKET = 128  # Ids in each part of a row. The largest of each part bound the top k from below.
_LEAST_CHUNK = 256  # With fewer ids than threads, Triton 3.6 takes a minute to compile `find_cut`.
_NO_TOP_P = 2**62

Settings = NDArray[np.void]  # Of DRAW.


class LaunchedDraws(NamedTuple):
    results: Tensor  # int64 [draws, RESULTS]
    masks: Tensor  # See `draw_filtered`. It has room for the widest masks that the settings allow.

    @property
    def token_ids(self) -> Tensor:
        return self.results[:, kernels.TOKEN.value]


def launch_draws(logits: Tensor, settings: Settings, with_logprobs: Any = False) -> LaunchedDraws:
    """`with_logprobs` says, for each draw or for all, whether a mask comes with the logprob of each id."""
    count, vocab_size = len(settings), logits.shape[1]
    assert (settings["row"] < len(logits)).all() and (settings["forced"] < vocab_size).all()
    columns = setting_columns(settings, vocab_size, with_logprobs)
    top_k, forms = columns[:, kernels.TOP_K.value], columns[:, kernels.MASK.value]
    takes_a_cut = (columns[:, kernels.FILTERED.value] != 0) | (forms != kernels.NO_MASK.value)
    top_p_comes_first = (settings["sglang"] != 0) | ((top_k == 0) & (settings["min_p"] == 0))

    on_device, tops, sums = upload(columns, logits.device), logits.amax(1), None
    results = logits.new_zeros((count, kernels.RESULTS.value), dtype=torch.int64)
    masks = logits.new_empty(max(_mask_room(top_k, forms, vocab_size), 1), dtype=torch.int32)
    (programs, chunks), tile = chunk_grid(logits, count)
    rows, span = (logits, tops, on_device), _span_of(chunks)
    if not takes_a_cut.all() or (top_p_comes_first & (settings["top_p"] < 1)).any():
        sums = _chunk_masses(*rows, count)
    if not takes_a_cut.all():
        launch(kernels.draw_unfiltered, (programs,), *rows, sums, results, count, SPAN=span, **tile)
    if takes_a_cut.any():
        buckets = vocab_size // BUCKET
        bucket_tops = _bucket_tops(logits, buckets) if buckets and top_k.any() else None
        candidates = logits.new_empty((count, vocab_size), dtype=torch.int64)
        tile |= {"num_warps": 8, "maxnreg": 128}  # One program walks a whole row.
        arguments = sums, bucket_tops, candidates, results, count
        launch(filters.find_cut, (programs,), *rows, *arguments, BUCKETS=buckets, SPAN=span, **tile)
        mask_ends = results[:, kernels.MASK_WORDS.value].cumsum(0)
        launch(
            filters.draw_filtered, (programs,), *rows, candidates, results, mask_ends, masks, count, **tile
        )
    return LaunchedDraws(results, masks)


def setting_columns(settings: Settings, vocab_size: int, with_logprobs: Any = False) -> NDArray[np.int64]:
    """The settings as the kernels read them. A greedy draw is top-k 1."""
    greedy = settings["temperature"] == 0
    top_k = np.where(greedy, 1, np.where(settings["top_k"] < vocab_size, settings["top_k"], 0))
    form = np.where(with_logprobs, kernels.MASK_WITH_LOGPROBS.value, kernels.PACKED_MASK.value)
    columns = np.empty((len(settings), kernels.SETTINGS.value), np.int64)
    for name in ("row", "seed", "position", "sample", "forced", "sglang"):
        columns[:, getattr(kernels, name.upper()).value] = settings[name]
    columns[:, kernels.TEMPERATURE.value] = np.where(greedy, 1, settings["temperature"]).view(np.int32)
    columns[:, kernels.TOP_K.value] = top_k
    columns[:, kernels.TOP_P.value] = np.maximum(settings["top_p"] * float(_NO_TOP_P), 1)
    columns[:, kernels.MIN_P.value] = settings["min_p"].view(np.int64)
    columns[:, kernels.FILTERED.value] = (top_k > 0) | (settings["top_p"] < 1) | (settings["min_p"] > 0)
    columns[:, kernels.MASK.value] = np.where(settings["want_mask"], form, kernels.NO_MASK.value)
    return columns


class Results(NamedTuple):
    """`LaunchedDraws.results` on the host. Each array has an entry for each draw."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    ok: NDArray[np.bool_]
    peak: NDArray[np.float32]
    log_total: NDArray[np.float64]
    kept: NDArray[np.int64]  # How many ids its filters keep.
    mask_edges: list[int]  # Where its mask starts among the words of all, and then where the last ends.

    @classmethod
    def of(cls, columns: NDArray[np.int64]) -> Self:
        peak = columns[:, kernels.PEAK.value].astype(np.int32).view(np.float32)
        return cls(
            tokens=columns[:, kernels.TOKEN.value].astype(np.int32),
            logprobs=columns[:, kernels.LOGPROB.value].astype(np.int32).view(np.float32),
            ok=np.isfinite(peak),
            peak=peak,
            log_total=columns[:, kernels.LOG_TOTAL.value].view(np.float64),
            kept=columns[:, kernels.KEPT.value],
            mask_edges=[0, *columns[:, kernels.MASK_WORDS.value].cumsum().tolist()],
        )

    def ids_and_logprobs(
        self, words: NDArray[np.int32], draw: int
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """For a mask that came with its logprobs."""
        start, end = self.mask_edges[draw : draw + 2]
        middle = (start + end) // 2
        return words[start:middle], words[middle:end].view(np.float32)

    def packed_masks(self, words: NDArray[np.int32], with_logprobs: NDArray[np.bool_]) -> list[PackedRow]:
        data = words[: self.mask_edges[-1]].tobytes()
        masks: list[Any] = [data[4 * start : 4 * end] for start, end in pairwise(self.mask_edges)]
        for draw in np.flatnonzero(with_logprobs | (self.kept > WIDE)).tolist():
            if with_logprobs[draw]:
                masks[draw] = pack_row(self.ids_and_logprobs(words, draw)[0])
            elif masks[draw]:
                masks[draw] = Bitmap.of_bits(masks[draw].rstrip(b"\0"), int(self.kept[draw]))
        return masks


def log_softmax(logits: Tensor) -> Tensor:
    """The bits of a draw with no filter. A row that could not be drawn from becomes NaN."""
    logits = floats(logits)
    y, tops = torch.empty_like(logits), logits.amax(1)
    grid, tile = chunk_grid(logits, len(logits))
    sums = _chunk_masses(logits, tops, None, len(logits))
    launch(kernels.log_softmax, grid, logits, tops, sums, y, len(logits), SPAN=_span_of(grid[1]), **tile)
    return y


def chunk_grid(logits: Tensor, rows: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid and the options of a kernel that reads `rows` rows of logits, chunk by chunk."""
    gpu, vocab_size = gpu_of(logits.device), logits.shape[1]
    chunk = min(max(power_of_two(vocab_size), _LEAST_CHUNK), 2048 if gpu else 16384)
    tile = row_tile(gpu, rows, max(chunk, 1024))
    grid = parts_of(rows, tile["ROWS"]), parts_of(vocab_size, chunk)
    return grid, {"VOCAB": vocab_size, "CHUNK": chunk, **tile}


def _span_of(chunks: int) -> int:
    """Triton 3.6 cannot compile a running sum over fewer values than a thread holds."""
    return max(power_of_two(chunks), 16)


def _chunk_masses(logits: Tensor, tops: Tensor, settings: Tensor | None, draws: int) -> Tensor:
    grid, tile = chunk_grid(logits, draws)
    sums = logits.new_empty((draws, grid[1]), dtype=torch.int64)
    launch(kernels.chunk_masses, grid, logits, tops, settings, sums, draws, **tile)
    return sums


def _bucket_tops(logits: Tensor, buckets: int) -> Tensor:
    by_bucket = logits[:, : buckets * BUCKET].unflatten(1, (BUCKET, buckets))
    return by_bucket.amax(1).sort(1, descending=True).values


def _mask_room(top_k: NDArray[np.int64], forms: NDArray[np.int64], vocab_size: int) -> int:
    """In words."""
    most_ids = np.where(top_k > 0, top_k, vocab_size)
    packed = np.where(most_ids > WIDE, max(WIDE, parts_of(vocab_size, 32)), most_ids)
    listed = 2 * most_ids[forms == kernels.MASK_WITH_LOGPROBS.value]
    return int(packed[forms == kernels.PACKED_MASK.value].sum() + listed.sum())
