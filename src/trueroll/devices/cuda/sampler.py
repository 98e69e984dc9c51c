"""The sampler, for logits on a GPU. A batch's draws end there, and their results come back in one copy."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueroll.core import LogprobsMode
from trueroll.devices.cuda.draws import LaunchedDraws, Results, Settings, chunk_grid, launch_draws
from trueroll.devices.cuda.edit_tables import EditTables
from trueroll.devices.cuda.kernels import sampling as kernels
from trueroll.devices.cuda.launch import Download, default_stream, launch, upload
from trueroll.devices.cuda.reports import ModeReports
from trueroll.devices.draws import Bitmasks, Drawing, Draws, HostKernels, Report, Reported, Sampled
from trueroll.devices.edits import EditTable
from trueroll.devices.sampler import Sampler

_SPARE_MASK_WORDS = 24_000
_NARROW_REPORT = 128  # Ids.


class CudaSampler(Sampler):
    xp = torch
    max_draws = 256

    def __init__(self, host_kernels: HostKernels, device: torch.device) -> None:
        super().__init__(host_kernels)
        self.device, self._edit_tables = device, EditTables(device)
        # How much of the masks' room is in use is known only after the copy. So the copy takes what recent
        # batches needed and some more, and a second one is needed only where that falls short.
        self._recent_mask_words = 0

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.device)

    def download(self, array: Tensor) -> NDArray[Any]:
        with default_stream(self.device):
            return np.asarray(array.to("cpu", copy=True).numpy())

    def gather_entries(self, tables: Sequence[EditTable]) -> tuple[Tensor, Tensor]:
        return self._edit_tables.gather(tables)

    def drop_edit_tables(self) -> None:
        """Those that are still in use are sent again."""
        self._edit_tables = EditTables(self.device)

    def buffer(self, name: str, rows: int, vocab_size: int) -> Tensor:
        """torch's allocator keeps the memory between steps."""
        return torch.empty((rows, vocab_size), dtype=torch.float32, device=self.device)

    def restrict(self, logits: Tensor, bitmasks: Bitmasks) -> None:
        rows, mask_bytes = bitmasks.bits.shape
        grid, tile = chunk_grid(logits, rows)
        draws, bits = self.upload(bitmasks.draws), self.upload(bitmasks.bits)
        launch(kernels.restrict, grid, logits, draws, bits, rows, mask_bytes, **tile)

    def sample(self, logits: Tensor, settings: Settings) -> Sampled:
        drawn = launch_draws(logits, settings, with_logprobs=True)
        results = Results.of(self.download(drawn.results))
        words = self.download(drawn.masks[: results.mask_edges[-1]])
        ids, logprobs = zip(
            *(results.ids_and_logprobs(words, draw) for draw in range(len(settings))), strict=True
        )
        offsets = np.array(results.mask_edges) // 2
        return Sampled(*results[:5], offsets, np.concatenate(ids), np.concatenate(logprobs))

    def _start_edited(
        self, raw: Tensor, logits: Tensor, settings: Settings, reports: Sequence[Report | None]
    ) -> Drawing:
        asked = {draw: report for draw, report in enumerate(reports) if report} if any(reports) else {}
        with_logprobs = np.zeros(len(settings), np.bool_)
        with_logprobs[[draw for draw, report in asked.items() if report.mask_logprobs]] = True
        drawn = launch_draws(logits, settings, with_logprobs)
        redrawn = [draw for draw, report in asked.items() if report.redraw]
        redrawn_ids = _redrawn(logits, settings[redrawn]) if redrawn else drawn.token_ids[:0]
        modes = _reports_by_mode(raw, logits, settings, asked, drawn)
        expected_masks = drawn.masks[: self._recent_mask_words + _SPARE_MASK_WORDS]
        download = Download([[drawn.results, redrawn_ids, expected_masks], *(mode.outputs for mode in modes)])

        def finish() -> Draws:
            (columns, unforced, words), *of_modes = download.wait()
            results = Results.of(columns)
            needed = results.mask_edges[-1]
            if needed > len(words):
                words = self.download(drawn.masks[:needed])
            self._recent_mask_words = max(needed, self._recent_mask_words * 15 // 16)

            ok = results.ok.tolist()
            answers = {draw: Reported() for draw in asked if ok[draw]}
            for mode, outputs in zip(modes, of_modes, strict=True):
                mode.read(outputs, results, answers)
            for draw, token_id in zip(redrawn, unforced.tolist(), strict=True):
                if ok[draw]:
                    answers[draw].redrawn_id = token_id
            for draw in np.flatnonzero(with_logprobs & results.ok).tolist():
                answers[draw].mask_logprobs = results.ids_and_logprobs(words, draw)[1].tobytes()
            masks = results.packed_masks(words, with_logprobs)
            return Draws(results.tokens.tolist(), results.logprobs.tolist(), ok, masks, answers)

        return Drawing(drawn.token_ids, finish)


def _redrawn(logits: Tensor, settings: Settings) -> Tensor:
    settings["forced"], settings["want_mask"] = -1, False
    return launch_draws(logits, settings).token_ids


def _reports_by_mode(
    raw: Tensor, logits: Tensor, settings: Settings, reports: dict[int, Report], drawn: LaunchedDraws
) -> list[ModeReports]:
    """Draws that are answered together all cost as much as the widest, so wide reports go apart."""
    by_mode: dict[tuple[LogprobsMode, bool], list[int]] = defaultdict(list)
    for draw, report in reports.items():
        is_narrow = 0 <= (report.top_count or 0) <= _NARROW_REPORT and len(report.named_ids) <= _NARROW_REPORT
        by_mode[report.mode, is_narrow].append(draw)
    return [
        ModeReports(
            mode,
            raw if mode.startswith("raw") else logits,
            settings,
            draws,
            [reports[d] for d in draws],
            drawn,
        )
        for (mode, _), draws in by_mode.items()
    ]
