"""A batch as the kernels read it: arrays of int32 in one buffer, which goes to the device in one copy."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueroll.devices.base import Batch, Ints
from trueroll.devices.cuda.kernels import rounding
from trueroll.devices.cuda.launch import upload
from trueroll.devices.cuda.tiles import AttentionTile, Gpu, attention_tile, gpu_of, parts_of, power_of_two
from trueroll.models import ModelConfig

PAGE: int = rounding.PAGE.value
SEGMENT_PAGES: int = rounding.SEGMENT_PAGES.value
MAX_SPLIT = 4096  # Tokens times segments, up to which segments run side by side. Each has its own output.


def head_span(config: ModelConfig) -> int:
    """A head's width, as a tensor core takes it."""
    return max(power_of_two(config.head_dim), 16)


class Shape(NamedTuple):
    """All that a forward pass's launches depend on. Steps of one shape can replay one CUDA graph."""

    tokens: int
    outputs: int
    sequences: int
    tiles: int
    segments: int  # That a page table covers; a power of two.
    pagings: int  # 2 if the layers with a sliding window have page tables of their own.
    tile: AttentionTile

    @property
    def split(self) -> bool:
        return self.segments > 1 and self.tokens * self.segments <= MAX_SPLIT


class Paging(NamedTuple):
    """Where a batch's KV lies in one store."""

    slots: Tensor  # Per token: page * PAGE + its place in it.
    tables: Tensor


class Layout(NamedTuple):
    """Padding is tokens with a slot of -1, and tiles and sequences of no tokens: it touches no cache."""

    shape: Shape
    buffer: Tensor  # The rest are views of it.
    token_ids: Tensor
    positions: Tensor
    owners: Tensor  # Each token's sequence.
    output_rows: Tensor
    tiles: Tensor  # See `attend`.
    sequences: Tensor  # Each is (its first token, that one's position, how many tokens, its state slot).
    full: Paging
    window: Paging

    @classmethod
    def on_device(cls, shape: Shape, packed: Ints, device: torch.device) -> Self:
        buffer = upload(packed, device)
        views = {name: buffer[section] for name, section in _sections(shape).items()}
        pagings = [Paging(views.pop(f"slots{n}"), views.pop(f"tables{n}")) for n in range(shape.pagings)]
        return cls(shape, buffer, **views, full=pagings[0], window=pagings[-1])


def lay_out(batch: Batch, config: ModelConfig, gpu: Gpu | None, padded: int = 0) -> tuple[Shape, Ints]:
    """A batch in which each sequence feeds one token, and gets its output, can be `padded` to more."""
    starts, counts, sequences = batch.starts, batch.counts, len(batch.starts)
    group = config.num_attention_heads // config.num_key_value_heads
    tile = attention_tile(gpu, group, head_span(config), int(counts.max()))
    firsts = counts.cumsum() - counts

    owners, offsets = _each_item(counts)
    positions = starts[owners] + offsets
    output_rows = np.flatnonzero(offsets >= (counts - batch.outputs)[owners])

    each = tile.rows // group
    tiled, numbers = _each_item(-(-counts // each))
    offsets = numbers * each
    sizes = np.minimum(counts[tiled] - offsets, each)
    tiles = np.stack([firsts[tiled] + offsets, starts[tiled] + offsets, sizes, tiled], 1)
    if len(tiles) > sequences:
        tiles = tiles[np.argsort(-tiles[:, 1], kind="stable")]  # Those with the most keys start first.

    used = int(positions.max()) // PAGE + 1
    page_tables = [batch.pages] if batch.window_pages is None else [batch.pages, batch.window_pages]
    shape = Shape(
        tokens=padded or len(positions),
        outputs=padded or len(output_rows),
        sequences=padded or sequences,
        tiles=padded or len(tiles),
        segments=power_of_two(parts_of(used, SEGMENT_PAGES)),
        pagings=len(page_tables),
        tile=tile,
    )
    sections = _sections(shape)
    packed = np.zeros(max(section.stop for section in sections.values()), np.int32)
    state_slots = np.zeros_like(starts) if batch.slots is None else batch.slots
    arrays: dict[str, NDArray[Any]] = {
        "token_ids": batch.token_ids,
        "positions": positions,
        "owners": owners,
        "output_rows": output_rows,
        "tiles": tiles.ravel(),
        "sequences": np.stack([firsts, starts, counts, state_slots], 1).ravel(),
    }
    for n, pages in enumerate(page_tables):
        packed[sections[f"slots{n}"]] = -1
        arrays[f"slots{n}"] = pages[owners, positions // PAGE] * PAGE + positions % PAGE
        packed[sections[f"tables{n}"]].reshape(shape.sequences, -1)[:sequences, :used] = pages[:, :used]
    for name, array in arrays.items():
        packed[sections[name]][: len(array)] = array
    return shape, packed


def without_ids(
    starts: Ints,
    counts: Ints,
    config: ModelConfig,
    device: torch.device,
    *,
    outputs: Ints | None = None,
    pages: Ints | None = None,
    slots: Ints | None = None,
) -> Layout:
    """For one layer's kernels alone. Attention needs the `pages`, and Gated DeltaNet the `slots`."""
    if pages is None:
        pages = np.zeros((len(starts), parts_of(int((starts + counts).max()), PAGE)), np.int32)
    outputs = counts if outputs is None else outputs
    batch = Batch(np.zeros(0, np.int32), starts, counts, outputs, pages, slots=slots)
    return Layout.on_device(*lay_out(batch, config, gpu_of(device)), device)


def _each_item(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` items of each owner i, end to end: their owners, and their numbers within those."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]


def _sections(shape: Shape) -> dict[str, slice]:
    """Each starts at a multiple of 16 bytes, or Triton would compile a kernel for each alignment."""
    sizes = dict.fromkeys(("token_ids", "positions", "owners"), shape.tokens)
    sizes |= {"output_rows": shape.outputs, "tiles": 4 * shape.tiles, "sequences": 4 * shape.sequences}
    for n in range(shape.pagings):
        sizes |= {f"slots{n}": shape.tokens, f"tables{n}": shape.sequences * shape.segments * SEGMENT_PAGES}
    sections, start = {}, 0
    for name, size in sizes.items():
        sections[name] = slice(start, start + size)
        start += parts_of(size, 4) * 4
    return sections
