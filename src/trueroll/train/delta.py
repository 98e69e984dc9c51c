"""Gated DeltaNet in torch, for the backward pass: the chunked form of the engine's recurrence.

With the state S, each token computes u = beta * (v - k @ (decay * S)), then S = decay * S + outer(k, u), and
gives q @ S. Within a chunk, the u of all tokens solve one triangular system (Yang et al., arXiv:2412.06464).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu, softplus
from torch.utils.checkpoint import checkpoint

from trueroll.models import DeltaSpec

_CHUNK = 64
# Between blocks of this many tokens only the state is kept, and the rest is computed again.
_BLOCK = 8 * _CHUNK


def gated_delta(x: Tensor, weights: list[Tensor], spec: DeltaSpec, eps: float) -> Tensor:
    """x is [sequences, tokens, width], and `weights` are conv1d's, A_log, dt_bias and the norm's."""
    taps = spec.conv_size - 1
    state = x.new_zeros(len(x), spec.value_heads, spec.key_dim, spec.value_dim)
    before, outputs = x.new_zeros(len(x), taps, spec.conv_width), []
    for block in x.split(_BLOCK, 1):
        y, before, state = checkpoint(_block, block, before, state, weights, spec, eps, use_reentrant=False)
        outputs.append(y)
    return torch.cat(outputs, 1)


def _block(
    x: Tensor, before: Tensor, state: Tensor, weights: list[Tensor], spec: DeltaSpec, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`before` holds the convolution's inputs of the tokens just before this block."""
    conv, a_log, dt_bias, norm = weights
    tokens, heads, keys = x.shape[1], spec.value_heads, spec.key_heads * spec.key_dim
    qkv, z, b, a = x.split([spec.conv_width, spec.output_width, heads, heads], 2)
    seen = torch.cat([before, qkv], 1)
    convolved = torch.stack([seen[:, tap : tap + tokens] for tap in range(spec.conv_size)], 3)
    q, k, v = silu((convolved * conv[:, 0]).sum(3)).split([keys, keys, spec.output_width], 2)
    q, k = (_unit(part.unflatten(2, (spec.key_heads, -1))) for part in (q, k))
    q, k = (part.repeat_interleave(heads // spec.key_heads, 2) for part in (q * spec.key_dim**-0.5, k))
    log_decay, beta = -a_log.exp() * softplus(a + dt_bias), b.sigmoid()
    parts = q, k, v.unflatten(2, (heads, -1)), log_decay[..., None], beta[..., None]
    y, state = _recur(state, *map(_chunked, parts))
    y = rms_norm(y[:, :tokens], norm.shape, norm, eps).flatten(2)
    return y * silu(z), seen[:, tokens:].clone(), state


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _chunked(x: Tensor) -> Tensor:
    """[sequences, tokens, heads, dim] as [chunks, sequences, heads, chunk, dim], padded with zeros."""
    return pad(x, (0, 0, 0, 0, 0, -x.shape[1] % _CHUNK)).unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4)


def _recur(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The outputs, as [sequences, tokens, heads, value_dim], and the last state."""
    from_start = log_decay.cumsum(-2).exp()
    # [i, j]: the decay from token j to token i. It is summed afresh, as two long sums would cancel.
    between = log_decay.expand(*log_decay.shape[:-1], _CHUNK).tril(-1).cumsum(-2).exp().tril()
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
