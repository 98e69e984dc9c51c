"""Ops along sequences that lie end to end: the engine's kernel forward, a definition in torch backward."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

# The backward pass pads sequences together if they are at least this share of the longest among them.
_LIKE_LENGTH = 0.75


class _Bucket(NamedTuple):
    rows: Tensor  # [sequences, longest]: each token's row. Padding repeats the last, which no token sees.
    real: Tensor


class Sequences:
    """What every layer shares in one pass."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self._device = lengths, device

    @cached_property
    def buckets(self) -> list[_Bucket]:
        lengths = torch.tensor(self.lengths)
        starts = lengths.cumsum(0) - lengths
        waiting = lengths.argsort(descending=True, stable=True)
        buckets = []
        while len(waiting):
            longest = int(lengths[waiting[0]])
            taken = lengths[waiting] >= _LIKE_LENGTH * longest
            members, waiting, positions = waiting[taken, None], waiting[~taken], torch.arange(longest)
            rows = starts[members] + positions.minimum(lengths[members] - 1)
            buckets.append(_Bucket(rows.to(self._device), (positions < lengths[members]).to(self._device)))
        return buckets


class Causal(torch.autograd.Function):
    """`kernel(x, weights)` takes [tokens, width], and `definition` takes [sequences, tokens, width]."""

    @staticmethod
    def forward(
        ctx: Any,
        kernel: Callable[[Tensor, list[Tensor]], Tensor],
        definition: Callable[[Tensor, list[Tensor]], Tensor],
        sequences: Sequences,
        x: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, *weights)
        ctx.definition, ctx.sequences = definition, sequences
        return kernel(x, list(weights))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        # Attention weights and states were not kept, so they are rebuilt from the forward pass's own input.
        x, *weights = (tensor.detach().float() for tensor in ctx.saved_tensors)
        d_x = torch.empty_like(x)
        for bucket in ctx.sequences.buckets:
            padded = x[bucket.rows]
            with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
                for leaf in (padded, *weights):
                    leaf.requires_grad_()
                ctx.definition(padded, weights).backward(d_y[bucket.rows] * bucket.real[..., None])
            d_x[bucket.rows[bucket.real]] = padded.grad[bucket.real]
        return None, None, None, d_x, *(weight.grad for weight in weights)
