"""Tile sizes, by shape and GPU. They follow from registers and shared memory; none has been timed."""

from functools import cache
from typing import NamedTuple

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
    stages: int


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


def matmul_tiles(gpu: Gpu) -> tuple[MatmulTile, MatmulTile, MatmulTile]:
    """Small, medium and large. A stage takes 256 bytes of shared memory for each row and column."""
    small = MatmulTile(16, 32, 4, 5)
    if gpu.shared_bytes >= 227 * 1024:
        return small, MatmulTile(64, 64, 4, 4), MatmulTile(128, 128, 8, 3, descriptors=True)
    if gpu.shared_bytes >= 163 * 1024:
        return small, MatmulTile(64, 64, 4, 4), MatmulTile(128, 64, 8, 4)
    return small, MatmulTile(64, 64, 4, 3), MatmulTile(128, 64, 8, 2)


def matmul_tile(gpu: Gpu | None, rows: int, outputs: int) -> MatmulTile:
    if gpu is None:
        return MatmulTile(
            min(max(power_of_two(rows), 16), 256), min(max(power_of_two(outputs), 16), 4096), 4, 1
        )
    small, medium, large = matmul_tiles(gpu)
    for tile in (large, medium):  # The largest that is over half full, and keeps most of the GPU busy.
        programs = parts_of(rows, tile.rows) * parts_of(outputs, tile.columns)
        if 2 * rows > tile.rows and 3 * programs >= 2 * gpu.multiprocessors:
            return tile
    return small


def expert_tiles(gpu: Gpu) -> tuple[MatmulTile, MatmulTile]:
    """An expert's rows lie apart, which the large tile's descriptors cannot follow."""
    return matmul_tiles(gpu)[:2]


def expert_tile(gpu: Gpu | None, tokens: int, mean_rows: int, outputs: int) -> MatmulTile:
    if gpu is None:
        return matmul_tile(gpu, tokens, outputs)
    small, medium = expert_tiles(gpu)
    return medium if mean_rows > small.rows else small


def recurrence_tile(gpu: Gpu | None, columns: int) -> dict[str, int]:
    """With one warp, a sum over the keys needs no barrier. Few columns give a lone sequence many programs."""
    return {"ROWS": min(power_of_two(columns), 1024)} if gpu is None else {"ROWS": 8, "num_warps": 1}


def attention_tile(gpu: Gpu | None, group: int, span: int, longest: int) -> AttentionTile:
    """`group` query heads share a KV head, and `longest` is the most tokens that a sequence feeds."""
    least = max(power_of_two(group), 16)
    if gpu is None:
        return AttentionTile(min(max(power_of_two(group * longest), least), 1024), 4, 1)
    page_bytes = 2 * 64 * span * 2
    stages = 3 if 4 * page_bytes <= gpu.shared_bytes else 2 if 2 * page_bytes <= gpu.shared_bytes else 1
    if group * longest <= least:
        return AttentionTile(least, 4, stages)
    return AttentionTile(max(64 if span <= 128 else 32, least), 8, min(stages, 2))  # Four warps would spill.
