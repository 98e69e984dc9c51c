"""Attention over pages of KV."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from trueroll.devices.cpu.layers import native
from trueroll.devices.cuda.cache import LayerKv
from trueroll.devices.cuda.kernels import attention as kernels
from trueroll.devices.cuda.launch import launch
from trueroll.devices.cuda.layout import PAGE, SEGMENT_PAGES, Heads, Layout, head_span
from trueroll.devices.cuda.ops import launch_rows
from trueroll.devices.tensor_kernels import column_indices
from trueroll.models import AttentionSpec

_NO_WINDOW = 2**31 - 1


@cache  # Never freed, as CUDA graphs point into it. Lengths are powers of two, so there are few.
def rope_table(frequencies: tuple[float, ...], factor: float, positions: int, device: torch.device) -> Tensor:
    """For each position, the cosines and then the sines, as the C++ core computes them."""
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    native.rope_table(frequencies, table, factor)
    with torch.inference_mode(False):
        return torch.from_numpy(table).to(device)


def paged_attention(
    qkv: Tensor,
    layout: Layout,
    kv: LayerKv,
    config: Heads,
    spec: AttentionSpec,
    head_norms: Sequence[Tensor],
    rope_axes: tuple[int, ...] = (),
    causal: bool = True,
) -> Tensor:
    """Stores the batch's KV, and then attends. `head_norms` are the query's and the key's, or none.

    If the layout has M-RoPE's positions, frequency i reads axis `rope_axes[i]`. Unless it is `causal`, the
    batch is one whole sequence, and each query sees all of it.
    """
    shape, tokens = layout.shape, len(qkv)
    heads, kv_heads, dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    span, table_width = head_span(config), shape.segments * SEGMENT_PAGES
    assert qkv.shape == (shape.tokens, (heads + 2 * kv_heads) * dim)

    queries = qkv.new_empty((tokens, heads, span), dtype=torch.float16), qkv.new_empty((tokens, heads))
    frequencies, paging = tuple(spec.rope_frequencies), layout.window if spec.window else layout.full
    table = rope_table(frequencies, spec.rope_factor, table_width * PAGE, qkv.device) if frequencies else None
    positions, axes = layout.positions, None
    if shape.has_axes and rope_axes:
        positions, axes = layout.axis_positions, column_indices(rope_axes, qkv.device)
    launch_rows(
        kernels.store_heads,
        *(tokens * (heads + kv_heads), span),
        *(qkv, *(head_norms or (None, None)), table, positions, axes, paging.slots, *queries, *kv),
        *(tokens, float(config.rms_norm_eps)),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        HALF=len(frequencies),
        SPAN=span,
    )

    y = qkv.new_empty((tokens, heads * dim))
    targets: Sequence[Tensor | None] = y, None, None
    if shape.split:
        targets = [qkv.new_empty((shape.segments, tokens, heads * width)) for width in (dim, 1, 1)]
    all_tiles = layout.tiles.split([4 * run.size for run in shape.tiles])
    for (size, tile), tiles in zip(shape.tiles, all_tiles, strict=True):
        launch(
            kernels.attend,
            (size, kv_heads, shape.segments if shape.split else 1),
            *(*targets, *queries, *kv, tiles, paging.tables, tokens, table_width),
            window=min(spec.window or _NO_WINDOW, _NO_WINDOW),
            scale=float.fromhex("0x1.71547652b82fep0") / spec.score_divisor,  # Scores are in bits: log2(e).
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            DIM=dim,
            SPAN=span,
            ROWS=tile.rows,
            SPLIT=shape.split,
            CAUSAL=causal,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )
    if shape.split:
        arguments = y, *targets, layout.positions, tokens
        launch_rows(kernels.join_segments, tokens * heads, span, *arguments, HEADS=heads, DIM=dim, SPAN=span)
    return y
