"""Tile sizes, by shape and GPU. Registers and shared memory set the candidates, and tuning.py times them."""

from functools import cache
from typing import Any, Literal, NamedTuple

import torch

from trueroll.devices.cuda.launch import INTERPRETED


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90.
    shared_bytes: int  # That one program may have.
    multiprocessors: int


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    descriptors: bool = False  # Tensor descriptors spill before sm_90.


class AttentionTile(NamedTuple):
    rows: int
    warps: int
    stages: int  # With 5, a page's keys and values load while the one before it is multiplied.
    registers: int = 255  # The most for a thread. With fewer, more programs share a multiprocessor.


# Decode of too few sequences to fill the GPU, decode of more, and the tiles of a prompt.
AttentionWork = Literal["few", "many", "prefill"]

TIMED_ROWS = (16, 32, 64, 128, 256, 512, 1024, 4096)  # A matmul takes the tile of the next of these.
chosen: dict[tuple[Gpu, str], Any] = {}  # What was fastest, by `matmul_key` and `attention_key`.


@cache
def gpu_of(device: torch.device) -> Gpu | None:
    """None for the interpreter. Its time goes by the number of programs, so it gets few and large ones."""
    if INTERPRETED:
        return None
    found = torch.cuda.get_device_properties(device)
    return Gpu(
        10 * found.major + found.minor, found.shared_memory_per_block_optin, found.multi_processor_count
    )


def power_of_two(count: int) -> int:
    """The least one that is not below `count`."""
    return 1 << max(count - 1, 0).bit_length()


def parts_of(total: int, size: int) -> int:
    return -(-total // size)


def row_tile(gpu: Gpu | None, rows: int, span: int) -> dict[str, int]:
    """Options for a kernel that reads `span` values of each row. On a GPU they do not depend on `rows`."""
    if gpu is None:
        return {"ROWS": min(power_of_two(rows), max(2**17 // span, 1))}
    return {"ROWS": max(1024 // span, 1), "num_warps": min(max(span // 512, 4), 16)}


def matmul_tiles(gpu: Gpu) -> tuple[MatmulTile, ...]:
    """A small one, a medium one, a large one, and then others that are worth timing.

    A stage takes 256 bytes of shared memory for each row and column.
    """
    small, narrow = MatmulTile(16, 32, 4, 5), MatmulTile(16, 16, 2, 8)
    if gpu.shared_bytes >= 227 * 1024:
        sizes = (64, 64, 4, 6), (128, 128, 8, 3), (64, 32, 4, 8), (64, 128, 4, 4), (128, 64, 8, 4)
        return small, *(MatmulTile(*size, descriptors=True) for size in sizes), narrow
    if gpu.shared_bytes >= 163 * 1024:
        return small, MatmulTile(64, 64, 4, 4), MatmulTile(128, 64, 8, 4), MatmulTile(64, 32, 4, 4), narrow
    return small, MatmulTile(64, 64, 4, 3), MatmulTile(128, 64, 8, 2), MatmulTile(64, 32, 4, 3), narrow


def matmul_key(rows: int, outputs: int, inputs: int) -> str:
    timed = next((timed for timed in TIMED_ROWS if rows <= timed), TIMED_ROWS[-1])
    return f"a matmul of {timed} x {inputs} x {outputs}"


def matmul_tile(gpu: Gpu | None, rows: int, outputs: int, inputs: int = 0) -> MatmulTile:
    if gpu is None:
        return MatmulTile(
            min(max(power_of_two(rows), 16), 256), min(max(power_of_two(outputs), 16), 4096), 4, 1
        )
    if timed := chosen.get((gpu, matmul_key(rows, outputs, inputs))):
        return timed
    small, medium, large, *_ = matmul_tiles(gpu)
    for tile in (large, medium):  # The largest that is over half full, and keeps most of the GPU busy.
        programs = parts_of(rows, tile.rows) * parts_of(outputs, tile.columns)
        if 2 * rows > tile.rows and 3 * programs >= 2 * gpu.multiprocessors:
            return tile
    return small


def expert_tiles(gpu: Gpu) -> tuple[MatmulTile, MatmulTile]:
    """An expert's rows lie apart, which descriptors cannot follow."""
    small, medium, *_ = matmul_tiles(gpu)
    return small, medium._replace(stages=min(medium.stages, 4), descriptors=False)


def expert_tile(gpu: Gpu | None, tokens: int, mean_rows: int, outputs: int) -> MatmulTile:
    if gpu is None:
        return matmul_tile(gpu, tokens, outputs)
    small, medium = expert_tiles(gpu)
    return medium if mean_rows > small.rows else small


def recurrence_tile(gpu: Gpu | None, columns: int) -> dict[str, int]:
    """With one warp, a sum over the keys needs no barrier. Few columns give a lone sequence many programs."""
    return {"ROWS": min(power_of_two(columns), 1024)} if gpu is None else {"ROWS": 8, "num_warps": 1}


def decode_rows(group: int) -> int:
    """`group` query heads share a KV head. A row is one of them, for one token."""
    return max(power_of_two(group), 16)


def attention_tiles(gpu: Gpu, work: AttentionWork, group: int, span: int) -> list[AttentionTile]:
    """The first spills no register, and serves until they are timed."""
    least, page_bytes = decode_rows(group), 2 * 64 * span * 2
    stages = 5 if 4 * page_bytes <= gpu.shared_bytes else 2 if 2 * page_bytes <= gpu.shared_bytes else 1
    shallow = min(stages, 2)
    if work == "prefill":
        rows = max(64 if span <= 128 else 32, least)
        return [AttentionTile(rows, 8, shallow), AttentionTile(rows, 4, shallow)]
    return [
        AttentionTile(least, 4, stages),
        AttentionTile(least, 2, stages),
        AttentionTile(least, 4, shallow, 128),
    ]


def attention_key(work: AttentionWork, group: int, span: int) -> str:
    return f"attention ({work}) of {group} heads of {span}"


def attention_tile(gpu: Gpu, work: AttentionWork, group: int, span: int) -> AttentionTile:
    return chosen.get((gpu, attention_key(work, group, span))) or attention_tiles(gpu, work, group, span)[0]
