"""The self-test's parts that only a GPU has."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton

from trueroll.devices.base import Device, Floats
from trueroll.devices.cuda import ops
from trueroll.devices.cuda.experts import group_by_expert, grouped_linear
from trueroll.devices.cuda.launch import INTERPRETED
from trueroll.devices.cuda.tiles import Gpu, MatmulTile, expert_tiles, gpu_of, matmul_tiles
from trueroll.devices.selftest.cases import Multiply

_H100 = Gpu(90, 227 * 1024, 132)


def matmuls_of(device: Device, short: bool) -> dict[str, Multiply]:
    """One for each tile that this GPU uses: they take different instructions, and load in different ways."""
    upload, download = device.sampler.upload, device.sampler.download

    def multiply(tile: MatmulTile, x: Floats, weights: Floats) -> Floats:
        return download(ops.linear(upload(x), ops.pack([upload(weights)]), tile=tile))

    def by_experts(tile: MatmulTile, x: Floats, weights: Floats) -> Floats:
        """Two experts have the same weights, and each gets some of the rows."""
        groups = group_by_expert(upload((np.arange(len(x))[:, None] % 3 == 0).astype(np.int32)), 2)
        matrix = ops.pack([upload(np.stack([weights, weights]))])
        return download(grouped_linear(ops.to_operand(upload(x)), matrix, groups, tile))

    gpu, matmuls = gpu_of(device.torch_device) or _H100, dict[str, Multiply]()
    for name, tiles, run in (
        ("tiles of", matmul_tiles(gpu), multiply),
        ("experts'", expert_tiles(gpu), by_experts),
    ):
        for tile in tiles[1:2] if INTERPRETED and short else tiles:  # The interpreter is slow on small tiles.
            matmuls[f"{name} {tile.rows} x {tile.columns}"] = partial(run, tile)
    return matmuls


def describe_gpu(device: Device) -> str:
    software = f"Triton {triton.__version__}, torch {torch.__version__}"
    if INTERPRETED:
        return f"the interpreter, with no GPU, {software}"
    gpu = torch.cuda.get_device_properties(device.torch_device)
    # torch cannot tell the driver's version, but the path of the library that it has loaded does.
    mapped = Path("/proc/self/maps").read_text().split()
    driver = ", ".join(sorted({path for path in mapped if "/libcuda.so" in path}))
    return f"{gpu.name} {gpu.uuid}, {driver}, {software}"
