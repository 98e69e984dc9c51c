"""Gated DeltaNet, on the states of a cache's slots."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trueroll.devices.cuda.cache import LayerState, States
from trueroll.devices.cuda.kernels import delta as kernels
from trueroll.devices.cuda.launch import launch, upload
from trueroll.devices.cuda.layout import Layout, without_ids
from trueroll.devices.cuda.ops import floats, launch_rows
from trueroll.devices.cuda.tiles import gpu_of, parts_of, power_of_two, recurrence_tile
from trueroll.devices.prefix_tree import PrefixTree, begin_level
from trueroll.models import DeltaSpec, ModelConfig


def cached_delta(
    x: Tensor, layout: Layout, state: LayerState, spec: DeltaSpec, weights: Sequence[Tensor], eps: float
) -> Tensor:
    """A row of x is a token's q, k, v, z, b and a. Each sequence's slot moves on by its tokens."""
    conv, a_log, dt_bias, norm = weights
    gpu, (tokens, width), heads = gpu_of(x.device), x.shape, spec.value_heads
    assert (tokens, width) == (layout.shape.tokens, spec.conv_width + spec.output_width + 2 * heads)
    qkv = _convolved(x, layout, state.recent, spec, conv)

    decays, betas, span = x.new_empty((tokens, heads)), x.new_empty((tokens, heads)), power_of_two(heads)
    arguments = x, a_log, dt_bias, decays, betas, tokens
    launch_rows(kernels.gates, tokens, span, *arguments, WIDTH=width, HEADS=heads, SPAN=span)

    outputs, tile = x.new_empty((tokens, spec.output_width)), recurrence_tile(gpu, spec.output_width)
    launch(
        kernels.recur,
        (parts_of(spec.output_width, tile["ROWS"]), layout.shape.sequences),
        *(outputs, qkv, decays, betas, state.matrices, layout.sequences),
        KEY_HEADS=spec.key_heads,
        HEADS=heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        **tile,
    )

    y, span = torch.empty_like(outputs), power_of_two(spec.value_dim)
    launch_rows(
        kernels.gate_heads,
        *(tokens * heads, span),
        *(x, outputs, norm, y, tokens, float(eps)),
        WIDTH=width,
        CONV=spec.conv_width,
        HEADS=heads,
        VALUE_DIM=spec.value_dim,
        SPAN=span,
    )
    return y


def _convolved(x: Tensor, layout: Layout, recent: Tensor, spec: DeltaSpec, conv: Tensor) -> Tensor:
    tokens, sequences = len(x), layout.shape.sequences
    qkv, span = x.new_empty((tokens, spec.conv_width)), max(spec.key_dim, 256)
    sizes = {"WIDTH": x.shape[1], "CONV": spec.conv_width, "TAPS": spec.conv_size, "SPAN": span}
    parts = parts_of(spec.conv_width, span)
    launch_rows(
        kernels.convolve,
        *(tokens, span),
        *(x, conv, recent, layout.positions, layout.owners, layout.sequences, qkv, tokens),
        query_scale=1 / math.sqrt(spec.key_dim),
        KEY_HEADS=spec.key_heads,
        KEY_DIM=spec.key_dim,
        parts=parts,
        **sizes,
    )
    arguments = x, recent, layout.sequences, sequences
    launch_rows(kernels.keep_inputs, sequences, span, *arguments, parts=parts, **sizes)
    return qkv


def gated_delta(
    x: Tensor, tree: PrefixTree, config: ModelConfig, spec: DeltaSpec, weights: Sequence[Tensor]
) -> Tensor:
    """Over the tree's rows. `weights` are conv1d's, A_log, dt_bias and the norm's."""
    levels, x, weights = tree.levels(), floats(x), [*map(floats, weights)]
    states = States([spec], sum(map(len, levels)), x.device)
    y = x.new_empty((len(x), spec.output_width))
    for level in levels:
        rows, starts, counts, slots = begin_level(level, states.copy)
        layout, places = without_ids(starts, counts, config, x.device, slots=slots), upload(rows, x.device)
        y[places] = cached_delta(x[places], layout, states.layers[0], spec, weights, config.rms_norm_eps)
    return y
