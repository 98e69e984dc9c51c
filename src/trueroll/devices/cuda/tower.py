"""A vision tower on a GPU."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trueroll.devices.base import Floats, Ints
from trueroll.devices.cuda import ops
from trueroll.devices.cuda.cache import PagedKv
from trueroll.devices.cuda.kernels import tower as kernels
from trueroll.devices.cuda.launch import upload
from trueroll.devices.cuda.layout import PAGE, without_ids
from trueroll.devices.cuda.paged import paged_attention
from trueroll.devices.cuda.tiles import parts_of
from trueroll.devices.packing import TowerWeights
from trueroll.models import AttentionSpec, TowerSpec
from trueroll.models.tower import GELU_POLYNOMIALS, Gelu


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    arguments = *map(ops.floats, (x, weight, bias)), y, len(y), float(eps)
    ops.each_row(kernels.layer_norm, y, *arguments, whole_rows=True)
    return y


def gelu(x: Tensor, kind: Gelu) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    ops.each_row(kernels.gelu, y, ops.floats(x), y, len(y), GELU_POLYNOMIALS[kind])
    return y


class _Heads(NamedTuple):
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float = 0.0  # A tower's heads have no norms.


class ViewAttention:
    """The attention within one view, for every layer: a sequence whose queries all see all of its keys."""

    def __init__(self, spec: TowerSpec, positions: Ints, device: torch.device) -> None:
        self._heads, self._axes = _Heads(spec.heads, spec.heads, spec.head_dim), spec.rope_axes
        self._spec = AttentionSpec(
            window=0, rope_frequencies=spec.rope_frequencies, score_divisor=math.sqrt(spec.head_dim)
        )
        starts, counts = np.array([[0], [len(positions)]], np.int32)
        pages = np.arange(parts_of(len(positions), PAGE), dtype=np.int32)
        self._layout = without_ids(
            starts, counts, self._heads, device, pages=pages[None], positions=positions
        )
        self._layout.positions.fill_(len(positions) - 1)  # Every query attends as the last token does.
        (self._kv,) = PagedKv(self._heads, 1, len(pages), device).layers

    def __call__(self, qkv: Tensor) -> Tensor:
        arguments = ops.floats(qkv), self._layout, self._kv, self._heads, self._spec
        return paged_attention(*arguments, head_norms=(), rope_axes=self._axes, causal=False)


class CudaTowerOps:
    """`tower.TowerOps` for one view. Copies, and single sums and products, are torch's."""

    def __init__(self, spec: TowerSpec, weights: TowerWeights, device: torch.device) -> None:
        self._spec, self._weights, self._device = spec, weights, device
        self._attention: ViewAttention | None = None

    def constant(self, values: Floats) -> Tensor:
        return upload(values, self._device)

    def embed(self, table: str, ids: Ints) -> Tensor:
        return ops.embed(upload(ids, self._device), self._weights.matrices[table,])

    def linear(self, x: Tensor, *projections: str, add: Tensor | None = None) -> Tensor:
        return ops.linear(x, self._weights.matrices[projections], add=add)

    def layer_norm(self, x: Tensor, norm: str) -> Tensor:
        weight, bias = self._weights.norms[norm]
        return layer_norm(x, weight, bias, self._spec.norm_eps)

    def gelu(self, x: Tensor, kind: Gelu) -> Tensor:
        return gelu(x, kind)

    def attention(self, qkv: Tensor, positions: Ints) -> Tensor:
        self._attention = self._attention or ViewAttention(self._spec, positions, self._device)
        return self._attention(qkv)

    def merge(self, x: Tensor, count: int) -> Tensor:
        return x.reshape(len(x) // count, -1)

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def scale_rows(self, x: Tensor, factors: Floats) -> Tensor:
        return x * self.constant(factors[:, None])

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y
