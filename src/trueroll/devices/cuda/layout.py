"""A batch as the kernels read it: arrays of int32 in one buffer, which goes to the device in one copy."""

from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trueroll.devices.base import Batch, Ints, with_drawn_ids
from trueroll.devices.cuda.kernels import rounding
from trueroll.devices.cuda.launch import upload
from trueroll.devices.cuda.tiles import (
    AttentionTile,
    Gpu,
    attention_tile,
    decode_rows,
    gpu_of,
    parts_of,
    power_of_two,
)

PAGE: int = rounding.PAGE.value
SEGMENT_PAGES: int = rounding.SEGMENT_PAGES.value
MAX_SPLIT = 4096  # Tokens times segments, up to which segments run side by side. Each has its own output.


class Heads(Protocol):
    """What attention needs of a `ModelConfig`. A tower has its own."""

    @property
    def num_attention_heads(self) -> int: ...
    @property
    def num_key_value_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def rms_norm_eps(self) -> float: ...


def head_span(config: Heads) -> int:
    """A head's width, as a tensor core takes it."""
    return max(power_of_two(config.head_dim), 16)


class Padding(NamedTuple):
    """The sizes that a batch grows to. It may have one output for each sequence."""

    tokens: int
    sequences: int
    is_decode: bool  # Each sequence feeds one token, and gets its output.


class TileRun(NamedTuple):
    """Tiles of one size, which one launch of `attend` takes."""

    size: int
    tile: AttentionTile


class Shape(NamedTuple):
    """All that a forward pass's launches depend on. Steps of one shape can replay one CUDA graph."""

    tokens: int
    outputs: int | None  # None if every token has one.
    sequences: int
    tiles: tuple[TileRun, ...]  # Decoding sequences take small tiles, even beside a prefill.
    segments: int  # That a page table covers; a power of two.
    pagings: int  # 2 if the layers with a sliding window have page tables of their own.
    has_axes: bool  # Whether the batch has M-RoPE's positions.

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
    axis_positions: Tensor  # `Batch.positions`, or empty.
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

    def fill_in(self, drawn_ids: Tensor | None) -> None:
        """See `Device.forward`."""
        if drawn_ids is not None:
            self.token_ids.copy_(with_drawn_ids(torch, self.token_ids, drawn_ids))


def lay_out(
    batch: Batch,
    config: Heads,
    gpu: Gpu | None,
    padding: Padding | None = None,
    tile: AttentionTile | None = None,
) -> tuple[Shape, Ints]:
    """With a `tile`, all of the attention takes that one."""
    starts, counts, sequences = batch.starts, batch.counts, len(batch.starts)
    firsts = counts.cumsum() - counts
    owners, offsets = _each_item(counts)
    positions = starts[owners] + offsets
    output_rows = np.flatnonzero(offsets >= (counts - batch.outputs)[owners])
    outputs = None if len(output_rows) == len(positions) else len(output_rows)
    if padding:
        outputs = None if padding.is_decode else padding.sequences
    runs = _tile_runs(batch, firsts, config, gpu, padding, tile)

    used = int(positions.max()) // PAGE + 1
    page_tables = [batch.pages] if batch.window_pages is None else [batch.pages, batch.window_pages]
    shape = Shape(
        tokens=padding.tokens if padding else len(positions),
        outputs=outputs,
        sequences=padding.sequences if padding else sequences,
        tiles=tuple(TileRun(len(tiles), own_tile) for own_tile, tiles in runs),
        segments=power_of_two(parts_of(used, SEGMENT_PAGES)),
        pagings=len(page_tables),
        has_axes=batch.positions is not None,
    )
    sections = _sections(shape)
    packed = np.zeros(max(section.stop for section in sections.values()), np.int32)
    state_slots = np.zeros_like(starts) if batch.slots is None else batch.slots
    arrays: dict[str, NDArray[Any]] = {
        "token_ids": batch.token_ids,
        "positions": positions,
        "owners": owners,
        "output_rows": output_rows,
        "tiles": np.concatenate([tiles for _, tiles in runs]).ravel(),
        "sequences": np.stack([firsts, starts, counts, state_slots], 1).ravel(),
    }
    if batch.positions is not None:
        arrays["axis_positions"] = batch.positions.ravel()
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
    config: Heads,
    device: torch.device,
    *,
    outputs: Ints | None = None,
    pages: Ints | None = None,
    slots: Ints | None = None,
    positions: Ints | None = None,
) -> Layout:
    """For one layer's kernels alone. Attention needs the `pages`, and Gated DeltaNet the `slots`."""
    if pages is None:
        pages = np.zeros((len(starts), parts_of(int((starts + counts).max()), PAGE)), np.int32)
    outputs = counts if outputs is None else outputs
    batch = Batch(np.zeros(0, np.int32), starts, counts, outputs, pages, slots=slots, positions=positions)
    return Layout.on_device(*lay_out(batch, config, gpu_of(device)), device)


def _tile_runs(
    batch: Batch,
    firsts: Ints,
    config: Heads,
    gpu: Gpu | None,
    padding: Padding | None,
    tile: AttentionTile | None,
) -> list[tuple[AttentionTile, Ints]]:
    group, span = config.num_attention_heads // config.num_key_value_heads, head_span(config)
    is_short, narrowest = batch.counts * group <= decode_rows(group), decode_rows(group)
    if gpu is None or tile:  # The interpreter gets few and large tiles.
        tile = tile or AttentionTile(
            min(max(power_of_two(group * int(batch.counts.max())), narrowest), 1024), 4, 1
        )
        return [(tile, _tiles(batch, firsts, np.arange(len(firsts)), tile.rows // group, padding))]
    runs = []
    size = padding.sequences if padding else np.count_nonzero(is_short)
    if is_short.any():
        is_few = size * config.num_key_value_heads <= 2 * gpu.multiprocessors
        tile = attention_tile(gpu, "few" if is_few else "many", group, span)
        tiles = np.zeros((size, 4), np.int32)
        short = np.flatnonzero(is_short)
        tiles[: len(short)] = np.stack([firsts[short], batch.starts[short], batch.counts[short], short], 1)
        runs.append((tile, tiles))
    if not is_short.all():
        tile = attention_tile(gpu, "prefill", group, span)
        runs.append((tile, _tiles(batch, firsts, np.flatnonzero(~is_short), tile.rows // group, padding)))
    return runs


def _tiles(
    batch: Batch, firsts: Ints, sequences: NDArray[np.intp], each: int, padding: Padding | None
) -> Ints:
    """These sequences' tokens, `each` to a tile. Those with the most keys start first."""
    tiled, numbers = _each_item(-(-batch.counts[sequences] // each))
    owners, offsets = sequences[tiled], numbers * each
    sizes = np.minimum(batch.counts[owners] - offsets, each)
    tiles = np.stack([firsts[owners] + offsets, batch.starts[owners] + offsets, sizes, owners], 1)
    tiles = tiles[np.argsort(-tiles[:, 1], kind="stable")]
    if padding is None:
        return tiles
    # A sequence has at most one tile that is not full.
    most = (
        padding.tokens if padding.is_decode else padding.tokens // each + max(power_of_two(len(sequences)), 4)
    )
    return np.pad(tiles, ((0, most - len(tiles)), (0, 0)))


def _each_item(counts: Ints) -> tuple[Ints, Ints]:
    """For `counts[i]` items of each owner i, end to end: their owners, and their numbers within those."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]


def _sections(shape: Shape) -> dict[str, slice]:
    """Each starts at a multiple of 16 bytes, or Triton would compile a kernel for each alignment."""
    sizes = dict.fromkeys(("token_ids", "positions", "owners"), shape.tokens)
    sizes["axis_positions"] = 3 * shape.tokens if shape.has_axes else 0
    sizes["output_rows"] = shape.tokens if shape.outputs is None else shape.outputs
    sizes |= {"tiles": 4 * sum(run.size for run in shape.tiles), "sequences": 4 * shape.sequences}
    for n in range(shape.pagings):
        sizes |= {f"slots{n}": shape.tokens, f"tables{n}": shape.sequences * shape.segments * SEGMENT_PAGES}
    sections, start = {}, 0
    for name, size in sizes.items():
        sections[name] = slice(start, start + size)
        start += parts_of(size, 4) * 4
    return sections
