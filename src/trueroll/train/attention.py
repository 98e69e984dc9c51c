"""Attention over a prefix tree: the engine's kernel forward, and torch's backward."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention

from trueroll.devices.prefix_tree import PrefixTree, Rows
from trueroll.devices.tensor_kernels import TensorKernels
from trueroll.models import AttentionSpec, ModelConfig
from trueroll.train.buckets import by_length, padded

# Queries that need a mask attend in blocks of this many, so that no mask grows with the length squared.
_QUERY_BLOCK = 512
# A bucket's keys are copied from the tree, and this bounds the copy.
_BUCKET_KEYS = 2**15


class _Block(NamedTuple):
    """Consecutive queries of one branch, and the keys that they may see. The last of both is one token."""

    queries: Rows
    keys: Rows
    own: int  # How many of the last queries are the branch's own. Other branches answer for the rest.


class _Bucket(NamedTuple):
    """Blocks of like size, padded on the right."""

    queries: Tensor  # [blocks, queries]: their rows.
    keys: Tensor
    own: Tensor  # [blocks, queries]
    offsets: Tensor | None  # Each first query's place among its keys. None if plain causal attention serves.


class TreeAttention:
    """What the attention layers share in one pass."""

    def __init__(self, kernels: TensorKernels, config: ModelConfig, tree: PrefixTree) -> None:
        self.kernels, self.config, self.tree = kernels, config, tree
        self._buckets: dict[int, list[_Bucket]] = {}  # By window.

    def __call__(self, qkv: Tensor, spec: AttentionSpec, head_norms: list[Tensor]) -> Tensor:
        return _Attend.apply(self, spec, qkv, *head_norms)

    def gradients(
        self, qkv: Tensor, spec: AttentionSpec, head_norms: list[Tensor], d_y: Tensor
    ) -> tuple[Tensor, ...]:
        """Those of `qkv` and of the head norms. Attention's weights were not kept, and are computed again."""
        leaves = [tensor.detach().float().requires_grad_() for tensor in (qkv, *head_norms)]
        with torch.enable_grad():
            heads = self._heads(leaves[0], spec, leaves[1:])
        d_heads, d_y = [torch.zeros_like(part) for part in heads], d_y.view_as(heads[0])
        if spec.window not in self._buckets:
            self._buckets[spec.window] = [*_buckets(self.tree, spec.window, qkv.device)]
        for bucket in self._buckets[spec.window]:
            rows = bucket.queries, bucket.keys, bucket.keys
            q, k, v = (part.detach()[own].requires_grad_() for part, own in zip(heads, rows, strict=True))
            with torch.enable_grad():
                y = self._attend(q, k, v, spec, bucket.offsets)
            found = torch.autograd.grad(y, (q, k, v), d_y[bucket.queries] * bucket.own[..., None, None])
            for total, own, gradient in zip(d_heads, rows, found, strict=True):
                total.index_add_(0, own.flatten(), gradient.flatten(0, 1))
        return torch.autograd.grad(heads, leaves, d_heads)  # type: ignore[no-any-return]

    def _heads(self, qkv: Tensor, spec: AttentionSpec, norms: list[Tensor]) -> tuple[Tensor, ...]:
        """The queries, keys and values after norms and RoPE, each as [rows, heads, dim]."""
        config, kv_heads = self.config, self.config.num_key_value_heads
        q, k, v = qkv.unflatten(1, (-1, config.head_dim)).split(
            [config.num_attention_heads, kv_heads, kv_heads], 1
        )
        if norms:
            q, k = (rms_norm(x, w.shape, w, config.rms_norm_eps) for x, w in zip((q, k), norms, strict=True))
        positions = torch.from_numpy(self.tree.positions).to(qkv.device)
        angles = positions[:, None, None] * qkv.new_tensor(spec.rope_frequencies)
        cos, sin = angles.cos() * spec.rope_factor, angles.sin() * spec.rope_factor
        pairs = len(spec.rope_frequencies)

        def rotate(x: Tensor) -> Tensor:
            a, b, rest = x.tensor_split([pairs, 2 * pairs], -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

        return rotate(q), rotate(k), v

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, offsets: Tensor | None) -> Tensor:
        """All are [blocks, tokens, heads, dim]."""
        dim, dtype = self.config.head_dim, self.kernels.backward_dtype
        q, k, v = (x.transpose(1, 2).to(dtype) for x in (q, k, v))
        if dtype != torch.float32:
            # A GPU's fused kernel for masks takes neither shared KV heads nor every width. torch would fall
            # back on one that holds all the scores.
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
            q, k, v = (pad(x, (0, -dim % 8)) for x in (q, k, v))
        seen = None
        if offsets is not None:
            places = partial(torch.arange, device=q.device)
            # A padding query stands at the last key, so that it sees something.
            query_places = (offsets[:, None] + places(q.shape[2])).clamp(max=k.shape[2] - 1)
            distance = query_places[:, None, :, None] - places(k.shape[2])
            seen = (distance >= 0) & (distance < (spec.window or k.shape[2]))
        y = scaled_dot_product_attention(
            q,
            k,
            v,
            seen,
            is_causal=seen is None,
            scale=1 / spec.score_divisor,
            enable_gqa=q.shape[1] != k.shape[1],
        )
        return y[..., :dim].transpose(1, 2).float()


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attention: TreeAttention, spec: AttentionSpec, qkv: Tensor, *norms: Tensor
    ) -> Tensor:
        ctx.save_for_backward(qkv, *norms)
        ctx.attention, ctx.spec = attention, spec
        return attention.kernels.attention(qkv, attention.tree, attention.config, spec, norms)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        qkv, *norms = ctx.saved_tensors
        with torch.autocast(qkv.device.type, enabled=False):
            return None, None, *ctx.attention.gradients(qkv, ctx.spec, norms, d_y.contiguous())


def _buckets(tree: PrefixTree, window: int, device: torch.device) -> Iterator[_Bucket]:
    causal, masked = [], []
    for start, path in tree.branches:
        own = len(path) - start
        if start <= own // 2 and not 0 < window < len(path):
            # The causal kernel skips half of its scores, which pays for a few queries too many.
            causal.append(_Block(path, path, own))
            continue
        for first in range(start, len(path), _QUERY_BLOCK):
            end, first_key = min(first + _QUERY_BLOCK, len(path)), max(first - window + 1, 0) if window else 0
            masked.append(_Block(path[first:end], path[first_key:end], end - first))
    for blocks in (causal, masked):
        for like_queries in by_length(blocks, lambda block: len(block.queries)):
            for like in by_length(like_queries, lambda block: len(block.keys), _BUCKET_KEYS):
                queries, real = padded([block.queries for block in like])
                keys, _ = padded([block.keys for block in like])
                borrowed = np.array([len(block.queries) - block.own for block in like])
                is_own = real & (np.arange(real.shape[1]) >= borrowed[:, None])
                offsets = torch.tensor(
                    [len(block.keys) - len(block.queries) for block in like], device=device
                )
                tensors = (torch.from_numpy(array).to(device) for array in (queries, keys, is_own))
                yield _Bucket._make([*tensors, None if blocks is causal else offsets])
