"""Inputs for the kernels, and ways to compare their outputs."""

from dataclasses import replace

import numpy as np

from tests.support.tiny import tiny_config
from trueroll.devices.cpu.tree_attention import CpuTreeAttention
from trueroll.devices.prefix_tree import PrefixTree
from trueroll.models import ModelConfig


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def same_bits(a, b):
    return a.dtype == b.dtype == np.float32 and a.shape == b.shape and a.tobytes() == b.tobytes()


def attention_shape(heads, kv_heads, rates, window=0):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 2 * len(rates)}
    config = ModelConfig.from_dict(tiny_config(**sizes, rms_norm_eps=1e-6))
    return config, replace(config.layers[0].attention, window=window, rope_frequencies=rates.tolist())


def apart(*lengths):
    """A tree of sequences that share nothing, whose rows lie in this order."""
    return PrefixTree([np.full(length, len(lengths) - number) for number, length in enumerate(lengths)])


def tree_attention(kernels, qkv, tree, config, spec, norms, arithmetic):
    return CpuTreeAttention(kernels, arithmetic, config, tree).forward(qkv, spec, norms)


def by_head(attend, qkv, lengths, heads):
    """attend(q, k, v) for each head of each sequence in `qkv`, which is [tokens, all heads, dim]."""
    kv_heads = (qkv.shape[1] - heads) // 2

    def one(rows, head):
        kv_head = heads + head * kv_heads // heads
        return attend(rows[:, head], rows[:, kv_head], rows[:, kv_head + kv_heads])

    sequences = np.split(qkv, np.cumsum(lengths)[:-1])
    return np.vstack([np.hstack([one(rows, head) for head in range(heads)]) for rows in sequences])
