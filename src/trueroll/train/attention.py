"""Attention in torch, for the backward pass."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention

from trueroll.models import AttentionSpec, ModelConfig

# Under a window, queries attend in blocks of this many, so that no mask grows with the length squared.
_QUERY_BLOCK = 512


def attend(
    qkv: Tensor, norms: list[Tensor], spec: AttentionSpec, config: ModelConfig, dtype: torch.dtype
) -> Tensor:
    """`norms` are the weights of the query and key heads' norms, where the model has them."""
    length, kv_heads = qkv.shape[1], config.num_key_value_heads
    heads = qkv.unflatten(2, (-1, config.head_dim)).transpose(1, 2)  # [sequences, heads, tokens, dim]
    q, k, v = heads.split([config.num_attention_heads, kv_heads, kv_heads], 1)
    if norms:
        q, k = (rms_norm(x, w.shape, w, config.rms_norm_eps) for x, w in zip((q, k), norms, strict=True))
    angles = torch.arange(length, device=qkv.device)[:, None] * qkv.new_tensor(spec.rope_frequencies)
    cos, sin = angles.cos() * spec.rope_factor, angles.sin() * spec.rope_factor
    pairs = len(spec.rope_frequencies)

    def rotate(x: Tensor) -> Tensor:
        a, b, rest = x.tensor_split([pairs, 2 * pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    q, k, v = (x.to(dtype) for x in (rotate(q), rotate(k), v))
    if dtype != torch.float32:
        # A GPU's fused kernel for masks takes neither shared KV heads nor every width. torch would fall back
        # on one that holds all the scores.
        k, v = (x.repeat_interleave(config.num_attention_heads // kv_heads, 1) for x in (k, v))
        q, k, v = (pad(x, (0, -config.head_dim % 8)) for x in (q, k, v))
    y = _causal(q, k, v, spec.window, 1 / spec.score_divisor)
    return y[..., : config.head_dim].transpose(1, 2).flatten(2).float()


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> Tensor:
    sdpa = partial(scaled_dot_product_attention, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    length = q.shape[2]
    if not 0 < window < length:
        return sdpa(q, k, v, is_causal=True)
    positions, blocks = torch.arange(length, device=q.device), []
    for start in range(0, length, _QUERY_BLOCK):
        queries = slice(start, start + _QUERY_BLOCK)
        keys = slice(max(start - window + 1, 0), queries.stop)
        distance = positions[queries, None] - positions[keys]
        seen = (distance >= 0) & (distance < window)
        blocks.append(sdpa(q[:, :, queries], k[:, :, keys], v[:, :, keys], seen))
    return torch.cat(blocks, 2)
