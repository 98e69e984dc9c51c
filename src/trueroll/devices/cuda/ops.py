"""The kernels on torch tensors, with the bits of `cpu.Kernels` in int16. Activations are float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from trueroll.devices.cuda.kernels import matmul, rounding
from trueroll.devices.cuda.launch import launch
from trueroll.devices.cuda.tiles import MatmulTile, gpu_of, matmul_tile, parts_of, power_of_two, row_tile

BLOCK: int = rounding.BLOCK.value
_SPAN = 1024  # Of a row, for a program that need not see all of it.


class Matrix(NamedTuple):
    """Packed weights."""

    integers: Tensor  # float16 [outputs, inputs padded to whole blocks]
    steps: Tensor
    bias: Tensor | None
    inputs: int
    gated: bool
    checks: list[Tensor]  # Per part, int32 [rows, 2]: each row's checksum, and 1 if it is not finite.


class Operand(NamedTuple):
    """A matmul's input, rounded."""

    integers: Tensor  # float16 [rows, inputs padded to whole blocks]
    steps: Tensor  # [blocks, rows]


def pack(parts: Sequence[Tensor], biases: Sequence[Tensor | None] = (), *, gated: bool = False) -> Matrix:
    """Stack `[outputs, inputs]` weights, or one part's experts. A gated matrix is its gates, then its ups."""
    run = sum(part.shape[-2] for part in parts) // 2 if gated else None
    parts = [part.flatten(0, -2) for part in parts]
    outputs, inputs, device = sum(map(len, parts)), parts[0].shape[1], parts[0].device
    integers = torch.empty((outputs, parts_of(inputs, BLOCK) * BLOCK), dtype=torch.float16, device=device)
    steps = torch.empty(outputs, dtype=torch.float32, device=device)
    checks, first, every = [], 0, 2 if gated else 1
    for part in parts:
        rows = len(part)
        checks.append(torch.empty((rows, 2), dtype=torch.int32, device=device))
        arguments = _weights(part), integers, steps, checks[-1], rows, inputs, first, every, run or rows
        launch_rows(matmul.pack, rows, BLOCK, *arguments)
        first += 1 if gated else rows
    bias = None
    if any(given is not None for given in biases):
        pairs = zip(parts, biases, strict=True)
        bias = torch.cat([steps.new_zeros(len(part)) if own is None else floats(own) for part, own in pairs])
        bias = bias.view(every, -1).T.flatten().contiguous()
    return Matrix(integers, steps, bias, inputs, gated, checks)


def merge_lora(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """weight + (b @ a) * scale in float32; for experts, each with its own a and b."""
    if weight.dim() == 3:
        return torch.stack([merge_lora(*own, scale) for own in zip(weight, a, b, strict=True)])
    (rows, width), merged = weight.shape, weight.new_empty(weight.shape, dtype=torch.float32)
    arguments = _weights(weight), floats(a), floats(b), merged, rows, width, len(a), float(scale)
    launch_rows(matmul.merge_lora, rows, BLOCK, *arguments, parts=parts_of(width, BLOCK))
    return merged


def embed(ids: Tensor, table: Matrix) -> Tensor:
    """The table's rows, as `pack` rounded them. The ids must be in it."""
    y = table.steps.new_empty((len(ids), table.inputs))
    each_row(matmul.embed, y, ids.contiguous(), table.integers, table.steps, y, len(y))
    return y


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    each_row(matmul.rms_norm, y, floats(x), floats(weight), y, len(y), float(eps), whole_rows=True)
    return y


def swiglu(x: Tensor, activation: str = "silu") -> Tensor:
    """activation(gate) * up, where a row of x holds its gates and then its ups."""
    y = x.new_empty((len(x), x.shape[1] // 2), dtype=torch.float32)
    each_row(matmul.swiglu, y, floats(x), y, len(y), activation == "gelu")
    return y


def gate(x: Tensor, gates: Tensor) -> Tensor:
    """x * sigmoid(gates), which are as wide as x or of width 1."""
    assert gates.shape in (x.shape, (len(x), 1))
    y = x.new_empty(x.shape, dtype=torch.float32)
    each_row(matmul.gate, y, floats(x), floats(gates), y, len(y), gates.shape[1] == 1)
    return y


def to_operand(x: Tensor, norm: Tensor | None = None, eps: float = 0.0) -> Operand:
    """With the weight of a `norm`, x goes through `rms_norm` first."""
    rows, blocks = len(x), parts_of(x.shape[1], BLOCK)
    integers = x.new_empty((rows, blocks * BLOCK), dtype=torch.float16)
    steps = x.new_empty((blocks, rows), dtype=torch.float32)
    arguments = floats(x), None if norm is None else floats(norm), integers, steps, rows, float(eps)
    each_row(matmul.to_operand, x, *arguments, whole_rows=norm is not None)
    return Operand(integers, steps)


def linear(
    x: Tensor | Operand,
    matrix: Matrix,
    out: Tensor | None = None,
    *,
    add: Tensor | None = None,
    activation: str = "silu",
    tile: MatmulTile | None = None,
) -> Tensor:
    """(x @ weights.T + bias) + add. A gated matrix gives activation(gate) * up."""
    assert isinstance(x, Operand) or x.shape[1] == matrix.inputs
    integers, steps = x if isinstance(x, Operand) else to_operand(x)
    rows, (outputs, padded) = len(integers), matrix.integers.shape
    shape = rows, outputs // 2 if matrix.gated else outputs
    out = matrix.steps.new_empty(shape) if out is None else out
    assert integers.shape[1] == padded and out.shape == shape and out.is_contiguous()
    if not rows:
        return out
    tile = tile or matmul_tile(gpu_of(out.device), rows, outputs, padded)
    inputs, weights = integers, matrix.integers
    residual = None if add is None else floats(add)
    if tile.descriptors:
        inputs = TensorDescriptor.from_tensor(integers, [tile.rows, BLOCK])
        weights = TensorDescriptor.from_tensor(matrix.integers, [tile.columns, BLOCK])
    launch(
        matmul.linear,
        (parts_of(rows, tile.rows) * parts_of(outputs, tile.columns),),
        *(out, inputs, steps, weights, matrix.steps, matrix.bias, residual, rows),
        OUTPUTS=outputs,
        BLOCKS=padded // BLOCK,
        GATED=matrix.gated,
        GELU=activation == "gelu",
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DESCRIPTORS=tile.descriptors,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def launch_rows(kernel: Any, rows: int, span: int, *arguments: Any, parts: int = 1, **options: Any) -> None:
    """Launches a kernel whose programs each take `span` values of some rows. A row has `parts` such spans."""
    tile = row_tile(gpu_of(arguments[0].device), rows, span)
    launch(kernel, (parts_of(rows, tile["ROWS"]), parts), *arguments, **options, **tile)


def each_row(kernel: object, like: Tensor, *arguments: object, whole_rows: bool = False) -> None:
    """Launches a kernel whose programs share out the rows and columns of `like`."""
    rows, width = like.shape
    span = max(power_of_two(width if whole_rows else min(width, _SPAN)), BLOCK)
    launch_rows(kernel, rows, span, *arguments, parts=parts_of(width, span), WIDTH=width, SPAN=span)


def floats(x: Tensor) -> Tensor:
    return x.detach().float().contiguous()


def _weights(weights: Tensor) -> Tensor:
    weights = weights.detach().contiguous()
    return weights.view(torch.int16) if weights.dtype == torch.bfloat16 else weights
