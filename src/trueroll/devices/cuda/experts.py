"""A mixture of experts. Tokens are grouped by expert on the GPU, so a step reads each one's weights once."""

from typing import NamedTuple

import torch
from torch import Tensor

from trueroll.devices.cuda import ops
from trueroll.devices.cuda.kernels import experts as kernels
from trueroll.devices.cuda.launch import launch
from trueroll.devices.cuda.ops import Matrix, Operand, floats
from trueroll.devices.cuda.tiles import MatmulTile, expert_tile, gpu_of, parts_of, power_of_two
from trueroll.models import ExpertsSpec

_PAIRS = 1024  # That one program groups.


class Groups(NamedTuple):
    """Each expert's pairs; see kernels/experts.py."""

    counts: Tensor
    members: Tensor  # [experts, tokens]
    per_token: int


def route(logits: Tensor, spec: ExpertsSpec, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each token's experts, in the order of their ids, and their weights: [tokens, per_token] each."""
    tokens, span = len(logits), power_of_two(spec.count)
    assert logits.shape[1] == spec.count
    ids = logits.new_empty((tokens, spec.per_token), dtype=torch.int32)
    weights = torch.empty_like(ids, dtype=torch.float32)
    ops.launch_rows(
        kernels.route,
        *(tokens, span),
        *(floats(logits), None if bias is None else floats(bias), ids, weights, tokens, float(spec.scaling)),
        EXPERTS=spec.count,
        PER_TOKEN=spec.per_token,
        GROUPS=spec.groups,
        GROUPS_PER_TOKEN=spec.groups_per_token,
        SIGMOID=spec.sigmoid,
        RENORMALIZE=spec.renormalize,
        SPAN=span,
    )
    return ids, weights


def mix_experts(
    x: Operand, ids: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, slots: Tensor | None = None
) -> Tensor:
    """The sum of each token's weighted experts. A token whose KV slot is -1 is padding, and gets none."""
    groups = group_by_expert(ids, len(down.integers) // gate_up.inputs, slots)
    inner = grouped_linear(x, gate_up, groups)
    outputs = grouped_linear(ops.to_operand(inner), down, groups)
    y = outputs.new_empty((len(ids), outputs.shape[1]))
    ops.each_row(kernels.mix, y, outputs, floats(weights), y, len(y), groups.per_token)
    return y


def group_by_expert(ids: Tensor, experts: int, slots: Tensor | None = None) -> Groups:
    """A token's ids must differ from each other, as those of `route` do."""
    ids, (tokens, per_token) = ids.int().contiguous(), ids.shape
    counts, members = ids.new_zeros(power_of_two(experts)), ids.new_empty((experts, tokens))
    grid = (parts_of(ids.numel(), _PAIRS),)
    launch(kernels.group_pairs, grid, ids, slots, counts, members, tokens, PER_TOKEN=per_token, SPAN=_PAIRS)
    return Groups(counts, members, per_token)


def grouped_linear(x: Operand, matrix: Matrix, groups: Groups, tile: MatmulTile | None = None) -> Tensor:
    """A row for each pair. x has one for each token if the matrix is gated, and else for each pair."""
    experts, tokens = groups.members.shape
    pairs, outputs = tokens * groups.per_token, len(matrix.integers) // experts
    assert x.integers.shape == (tokens if matrix.gated else pairs, matrix.integers.shape[1])
    y = matrix.steps.new_empty((pairs, outputs // 2 if matrix.gated else outputs))
    tile = tile or expert_tile(gpu_of(y.device), tokens, pairs // experts, outputs)
    # At worst, each expert that has any pair ends with a tile of just one.
    row_tiles = (pairs + min(experts, pairs) * (tile.rows - 1)) // tile.rows
    launch(
        kernels.grouped_linear,
        (row_tiles * parts_of(outputs, tile.columns),),
        *(y, *x, matrix.integers, matrix.steps, groups.counts, groups.members, tokens),
        PER_TOKEN=groups.per_token,
        OUTPUTS=outputs,
        BLOCKS=len(x.steps),
        GATED=matrix.gated,
        SPAN=len(groups.counts),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return y
