"""Attention over the rows of a prefix tree, on NumPy arrays."""

from collections.abc import Sequence

import numpy as np

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats
from trueroll.devices.cpu import layers
from trueroll.devices.cpu.cache import kv_store
from trueroll.devices.cpu.kernels import Kernels, page_size
from trueroll.devices.prefix_tree import PrefixTree
from trueroll.models import AttentionSpec, ModelConfig


class CpuTreeAttention:
    """`TreeAttention` describes these methods."""

    def __init__(
        self, kernels: Kernels, arithmetic: Arithmetic, config: ModelConfig, tree: PrefixTree
    ) -> None:
        self._kernels, self._arithmetic, self._config = kernels, arithmetic, config
        paged = tree.paged(page_size(arithmetic))
        cache = kv_store(config, arithmetic, paged.page_count, layers=1)
        paths = np.concatenate([branch.path for branch in tree.branches], dtype=np.int32)
        positions = None if tree.rope_positions is None else tree.rope_positions[paged.rows]
        self._native = layers.native.TreeAttention(
            kernels.context, cache, paged.starts, paged.counts, paged.outputs, paged.pages, paths, positions
        )

    def forward(self, qkv: Floats, spec: AttentionSpec, head_norms: Sequence[Floats]) -> Floats:
        norms = [self._kernels.vector(norm, self._arithmetic) for norm in head_norms]
        y = np.empty((len(qkv), self._config.num_attention_heads * self._config.head_dim), np.float32)
        self._native.forward(layers.attention(self._config, spec, 0, norms), qkv, y)
        return y

    def gradient(self, qkv: Floats, spec: AttentionSpec, d_y: Floats) -> Floats:
        d_qkv = np.empty(qkv.shape, np.float32)
        self._native.backward(layers.attention(self._config, spec, 0, ()), qkv, d_y, d_qkv)
        return d_qkv
