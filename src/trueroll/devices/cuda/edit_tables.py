"""Keeps each sample's `EditTable` on the GPU, so that a step sends only the entries that have changed."""

import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trueroll.devices.cuda.launch import upload
from trueroll.devices.edits import ENTRY_WORDS, EditTable

_ROOM_TO_GROW = 256  # Entries.


@dataclass(slots=True)
class _Region:
    start: int
    capacity: int
    changes_sent: int


class EditTables:
    """Regions are handed out end to end. When none is left, all go, and the tables in use come again."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._used = device, 0
        self._entries: Tensor | None = None
        self._regions: weakref.WeakKeyDictionary[EditTable, _Region] = weakref.WeakKeyDictionary()

    def gather(self, tables: Sequence[EditTable]) -> tuple[Tensor, Tensor]:
        """As `Sampler.gather_entries`."""
        sizes = [len(table.words) // ENTRY_WORDS for table in tables]
        try:
            starts = self._send_changes(tables, sizes)
            if starts is None:
                capacity = 4 * sum(map(_capacity, sizes))
                self._regions.clear()
                self._entries = torch.empty((capacity, ENTRY_WORDS), dtype=torch.int32, device=self._device)
                self._used = 0
                starts = self._send_changes(tables, sizes)
        except BaseException:
            self._regions.clear()  # Some of their changes may not have been sent.
            raise
        assert self._entries is not None
        ends = np.cumsum(sizes)
        counts, shifts = upload(np.array([sizes, starts - (ends - sizes)]), self._device)
        owners = torch.repeat_interleave(counts, output_size=int(ends[-1]))
        return self._entries[torch.arange(len(owners), device=self._device) + shifts[owners]], owners

    def _send_changes(self, tables: Sequence[EditTable], sizes: list[int]) -> list[int] | None:
        """Returns where each table starts; None if there is no room."""
        if self._entries is None:
            return None
        starts, places, words = [], array("i"), array("i")
        for table, size in zip(tables, sizes, strict=True):
            region = self._regions.get(table)
            if region is None or size > region.capacity:
                region = self._regions[table] = _Region(self._used, _capacity(size), 0)
                self._used += region.capacity
                if self._used > len(self._entries):
                    return None
                places.frombytes(np.arange(region.start, region.start + size, dtype=np.int32).tobytes())
                words += table.words
            else:
                for entry in table.changed[region.changes_sent :]:
                    places.append(region.start + entry)
                    words += table.words[ENTRY_WORDS * entry : ENTRY_WORDS * (entry + 1)]
            region.changes_sent = len(table.changed)
            starts.append(region.start)
        if places:
            sent = upload(np.frombuffer(places + words, np.int32), self._device)
            self._entries[sent[: len(places)]] = sent[len(places) :].view(-1, ENTRY_WORDS)
        return starts


def _capacity(size: int) -> int:
    return size + size // 2 + _ROOM_TO_GROW
