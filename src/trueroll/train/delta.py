"""Gated DeltaNet in torch, for the backward pass: the chunked form of the engine's recurrence.

With the state S, each token computes u = beta * (v - k @ (decay * S)), then S = decay * S + outer(k, u), and
gives q @ S. Within a chunk, the u of all tokens solve one triangular system (Yang et al., arXiv:2412.06464).
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus
from torch.utils.checkpoint import checkpoint

from trueroll.devices.buckets import by_length, padded
from trueroll.devices.prefix_tree import PrefixTree
from trueroll.models import DeltaSpec

_CHUNK = 64
# Between blocks of this many tokens only the state is kept, and the rest is computed again.
_BLOCK = 8 * _CHUNK


def gated_delta(x: Tensor, *weights: Tensor, tree: PrefixTree, spec: DeltaSpec, eps: float) -> Tensor:
    """x has a row for each of the tree's, and `weights` are conv1d's, A_log, dt_bias and the norm's."""
    levels = tree.levels(_BLOCK)
    buckets = [bucket for level in levels for bucket in by_length(level, lambda segment: len(segment.rows))]
    paddings = [padded([segment.rows for segment in bucket]) for bucket in buckets]
    rows = torch.from_numpy(np.concatenate([own.ravel() for own, _ in paddings])).to(x.device)
    # One gather for all, since the gradient of each gather is as large as x.
    blocks = x.index_select(0, rows).split([own.size for own, _ in paddings])
    # By segment, what it leaves behind: the convolution's last inputs, and the state.
    state_shape = spec.value_heads, spec.key_dim, spec.value_dim
    ends = {-1: (x.new_zeros(spec.conv_size - 1, spec.conv_width), x.new_zeros(state_shape))}
    floats, outputs, reals = [weight.float() for weight in weights], [], []
    for bucket, block, (_, is_real) in zip(buckets, blocks, paddings, strict=True):
        real = torch.from_numpy(is_real).to(x.device)
        before, state = map(torch.stack, zip(*(ends[segment.parent] for segment in bucket), strict=True))
        inputs = block.unflatten(0, real.shape), real, before, state
        y, before, state = checkpoint(_block, *inputs, floats, spec, eps, use_reentrant=False)
        ends |= {
            segment.number: end for segment, end in zip(bucket, zip(before, state, strict=True), strict=True)
        }
        outputs.append(y[real])
        reals.append(real.flatten())
    return torch.cat(outputs).index_select(0, rows[torch.cat(reals)].argsort())


def _block(
    x: Tensor, real: Tensor, before: Tensor, state: Tensor, weights: list[Tensor], spec: DeltaSpec, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """x is [segments, tokens, width]. `before` holds the convolution's inputs of the tokens before it."""
    conv, a_log, dt_bias, norm = weights
    tokens, heads, keys = x.shape[1], spec.value_heads, spec.key_heads * spec.key_dim
    qkv, z, b, a = x.split([spec.conv_width, spec.output_width, heads, heads], 2)
    seen = torch.cat([before, qkv], 1)
    convolved = torch.stack([seen[:, tap : tap + tokens] for tap in range(spec.conv_size)], 3)
    q, k, v = silu((convolved * conv[:, 0]).sum(3)).split([keys, keys, spec.output_width], 2)
    q, k = (_unit(part.unflatten(2, (spec.key_heads, -1))) for part in (q, k))
    q, k = (part.repeat_interleave(heads // spec.key_heads, 2) for part in (q * spec.key_dim**-0.5, k))
    # Padding neither decays the state nor writes to it.
    log_decay = -a_log.exp() * softplus(a + dt_bias) * real[..., None]
    beta = b.sigmoid() * real[..., None]
    parts = q, k, v.unflatten(2, (heads, -1)), log_decay[..., None], beta[..., None]
    y, state = _recur(state, *map(_chunked, parts))
    y = rms_norm(y[:, :tokens], norm.shape, norm, eps).flatten(2)
    last_inputs = real.sum(1, keepdim=True) + torch.arange(spec.conv_size - 1, device=x.device)
    return y * silu(z), seen.take_along_dim(last_inputs[..., None], 1), state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _chunked(x: Tensor) -> Tensor:
    """[sequences, tokens, heads, dim] as [chunks, sequences, heads, chunk, dim], padded with zeros."""
    chunk = min(_CHUNK, x.shape[1])  # A tree has many segments of a token or two.
    return pad(x, (0, 0, 0, 0, 0, -x.shape[1] % chunk)).unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4)


def _recur(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, as [sequences, tokens, heads, value_dim], and the last state."""
    from_start = log_decay.cumsum(-2).exp()
    # [i, j]: the decay from token j to token i. It is summed afresh, as two long sums would cancel.
    between = log_decay.expand(*log_decay.shape[:-1], log_decay.shape[-2]).tril(-1).cumsum(-2).exp().tril()
    system = beta * between * (k @ k.mT)
    # u = written - erased @ S, for the S at the chunk's start.
    written, erased = (
        torch.linalg.solve_triangular(system, beta * side, upper=False, unitriangular=True)
        for side in (v, from_start * k)
    )
    to_end = k.mT * between[..., -1:, :]
    starts, updates = [], []
    for own_written, own_erased, own_keys, decay in zip(
        written, erased, to_end, from_start[..., -1:, :], strict=True
    ):
        starts.append(state)
        updates.append(own_written - own_erased @ state)
        state = decay * state + own_keys @ updates[-1]
    y = (from_start * q) @ torch.stack(starts) + (between * (q @ k.mT)) @ torch.stack(updates)
    return y.permute(1, 0, 3, 2, 4).flatten(1, 2), state
