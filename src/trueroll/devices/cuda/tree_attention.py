"""Attention over a prefix tree: the engine's kernel forward, and torch's backward."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trueroll.devices.buckets import by_length, padded
from trueroll.devices.cuda.cache import PagedKv
from trueroll.devices.cuda.launch import upload
from trueroll.devices.cuda.layout import PAGE, without_ids
from trueroll.devices.cuda.ops import floats
from trueroll.devices.cuda.paged import paged_attention
from trueroll.devices.prefix_tree import PrefixTree, Rows
from trueroll.devices.torch_kernels import rope_angles, rotated
from trueroll.models import AttentionSpec, ModelConfig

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


class CudaTreeAttention:
    """`TreeAttention` describes these methods. The backward pass attends in `dtype`."""

    def __init__(
        self, config: ModelConfig, tree: PrefixTree, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._config, self._tree, self._dtype = config, tree, dtype
        paged = tree.paged(PAGE)
        self._rope_axes = config.tower.decoder_rope_axes if config.tower else ()
        fed_positions = None if tree.rope_positions is None else tree.rope_positions[paged.rows]
        self._layout = without_ids(
            paged.starts,
            paged.counts,
            config,
            device,
            outputs=paged.outputs,
            pages=paged.pages,
            positions=fed_positions,
        )
        (self._kv,) = PagedKv(config, 1, paged.page_count, device).layers
        self._fed_rows = upload(paged.rows, device)
        self._positions = upload(
            tree.positions if tree.rope_positions is None else tree.rope_positions, device
        )
        self._buckets: dict[int, list[_Bucket]] = {}  # By window.

    def forward(self, qkv: Tensor, spec: AttentionSpec, head_norms: Sequence[Tensor]) -> Tensor:
        fed, norms = floats(qkv).index_select(0, self._fed_rows), [*map(floats, head_norms)]
        y = paged_attention(fed, self._layout, self._kv, self._config, spec, norms, self._rope_axes)
        return y.index_select(0, self._layout.output_rows)

    def gradient(self, qkv: Tensor, spec: AttentionSpec, d_y: Tensor) -> Tensor:
        qkv = qkv.detach().requires_grad_()
        with torch.enable_grad():
            heads = self._heads(qkv, spec)
        d_heads, d_y = [torch.zeros_like(part) for part in heads], d_y.reshape(heads[0].shape)
        if spec.window not in self._buckets:
            self._buckets[spec.window] = [*_buckets(self._tree, spec.window, qkv.device)]
        for bucket in self._buckets[spec.window]:
            rows = bucket.queries, bucket.keys, bucket.keys
            q, k, v = (part.detach()[own].requires_grad_() for part, own in zip(heads, rows, strict=True))
            with torch.enable_grad(), torch.autocast(qkv.device.type, enabled=False):
                y = self._attend(q, k, v, spec, bucket.offsets)
                found = torch.autograd.grad(y, (q, k, v), d_y[bucket.queries] * bucket.own[..., None, None])
            for total, own, gradient in zip(d_heads, rows, found, strict=True):
                total.index_add_(0, own.flatten(), gradient.flatten(0, 1))
        return torch.autograd.grad(heads, qkv, d_heads)[0]

    def _heads(self, qkv: Tensor, spec: AttentionSpec) -> tuple[Tensor, ...]:
        """The queries, keys and values after RoPE, each as [rows, heads, dim]."""
        heads, kv_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        q, k, v = qkv.unflatten(1, (-1, self._config.head_dim)).split([heads, kv_heads, kv_heads], 1)
        angles = rope_angles(self._positions, spec.rope_frequencies, self._rope_axes)
        return rotated(q, angles, spec.rope_factor), rotated(k, angles, spec.rope_factor), v

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, offsets: Tensor | None) -> Tensor:
        """All are [blocks, tokens, heads, dim]."""
        dim = self._config.head_dim
        q, k, v = (x.transpose(1, 2).to(self._dtype) for x in (q, k, v))
        # The fused kernel for masks takes neither shared KV heads nor every width. torch would fall back on
        # one that holds all the scores.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        q, k, v = (pad(x, (0, -dim % 8)) for x in (q, k, v))
        seen = None
        if offsets is not None:
            places = partial(torch.arange, device=q.device)
            # A padding query stands at the last key, so that it sees something.
            query_places = (offsets[:, None] + places(q.shape[2])).clamp(max=k.shape[2] - 1)
            distance = query_places[:, None, :, None] - places(k.shape[2])
            seen = (distance >= 0) & (distance < (spec.window or k.shape[2]))
        y = scaled_dot_product_attention(q, k, v, seen, is_causal=seen is None, scale=1 / spec.score_divisor)
        return y[..., :dim].transpose(1, 2).float()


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
