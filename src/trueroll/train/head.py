"""The output layer, for only the ids that each token's mask names, and the distribution over them.

Tokens go in chunks. The backward pass computes each chunk's logits again, so no logits are kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trueroll.core import RequestError
from trueroll.devices.tensor_kernels import Product, TensorKernels
from trueroll.train.batch import RolloutBatch

_CHUNK_MASK_IDS = 2**21


class Scores(NamedTuple):
    """Shaped like the batch's `input_ids`, in float32, with 0 for tokens that were not sampled."""

    logprobs: Tensor
    entropy: Tensor


class _TorchKernels:
    """What the output layer needs of `TensorKernels`, for a model that does not run on the engine's."""

    backward_dtype, head_tokens = torch.float32, 128

    def multiplier(self, weight: Tensor) -> Product:
        return weight.float().T.__rmatmul__

    def log_softmax(self, z: Tensor) -> Tensor:
        return z.log_softmax(-1)


_TORCH = _TorchKernels()


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, where a and b may be narrower than the total."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        total += a @ b


def replay_hidden(
    hidden: Tensor,
    weight: Tensor,
    batch: RolloutBatch,
    *,
    bias: Tensor | None = None,
    transform: Callable[[Tensor], Tensor] | None = None,
) -> Scores:
    """Logprobs and entropy from the last hidden states and the output layer's `weight` [vocabulary, hidden].

    `hidden` has a vector per entry of `batch.input_ids`, unshifted. `transform` is what the model does to
    each logit, such as a soft cap.
    """
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1]:
        raise RequestError(
            f"weight has shape {list(weight.shape)}; it must be [vocabulary, {hidden.shape[-1]}]."
        )
    batch = _beside("hidden", hidden, batch, len(weight))
    return Head(batch, sampled(batch) - 1, _TORCH, transform).scores(hidden.flatten(0, 1), weight, bias)


def replay_logits(logits: Tensor, batch: RolloutBatch) -> Scores:
    """The same, for a trainer that has the logits already: one row per entry of `input_ids`, unshifted."""
    batch = _beside("logits", logits, batch, logits.shape[-1])
    return Head(batch, sampled(batch) - 1, _TORCH).scores(logits.flatten(0, 1), None)


def sampled(batch: RolloutBatch) -> Tensor:
    """The flat positions of the tokens to score."""
    return batch.loss_mask.flatten().nonzero()[:, 0]


def _beside(name: str, values: Tensor, batch: RolloutBatch, vocab_size: int) -> RolloutBatch:
    if values.shape[:-1] != batch.input_ids.shape:
        raise RequestError(
            f"{name} has shape {list(values.shape)}, but input_ids has {list(batch.input_ids.shape)}. "
            "Give one vector per token, unshifted.",
            name,
        )
    batch._check(vocab_size)
    return batch.to(values.device)


class _Chunk:
    """Tokens whose masks are of like width. Its logits are [tokens, columns]."""

    def __init__(self, head: "Head", positions: Tensor, sources: Tensor, width: int) -> None:
        self.batch = batch = head.batch
        self.transform, self.positions, self.sources = head.transform, positions, sources
        self.columns: Tensor | slice = slice(None)
        self.ids: Tensor | None = None
        if width:
            starts, ends = batch.mask_offsets[positions, None], batch.mask_offsets[positions + 1, None]
            entries = starts + torch.arange(width, device=starts.device)
            self.padding = entries >= ends
            self.ids = batch.mask_ids[entries.minimum(ends - 1)].long()
            self.columns, self.slots = self.ids.unique(return_inverse=True)

    def scores(self, logits: Tensor, log_softmax: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        """The logprobs, and then the entropy, which a backward pass may not need."""
        edits, positions = self.batch._edits, self.positions
        chosen = self.batch.input_ids.flatten()[positions, None]
        logits = logits if self.ids is None else logits.gather(1, self.slots)
        logits = self.transform(logits) if self.transform else logits
        if self.ids is not None:
            logits = edits.apply(logits, self.ids, positions) if edits else logits
            logits = logits.masked_fill(self.padding, -torch.inf)
            chosen = (self.ids == chosen).byte().argmax(1, keepdim=True)  # The first: padding repeats an id.
        elif edits:
            ids = edits.touched[edits.touched < logits.shape[1]]
            edited = edits.apply(logits[:, ids], ids.expand(len(logits), -1), positions)
            logits = logits.index_copy(1, ids, edited)
        logprobs = log_softmax(logits / self.batch.temperatures.flatten()[positions, None])
        yield logprobs.gather(1, chosen)[:, 0]
        yield -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(1)  # The clamp keeps 0 * -inf out.


@dataclass(frozen=True)
class Head:
    """The output layer, over one batch. Row `sources[i]` of its inputs predicts the i-th sampled token."""

    batch: RolloutBatch
    sources: Tensor
    kernels: TensorKernels | _TorchKernels
    transform: Callable[[Tensor], Tensor] | None = None

    def scores(self, inputs: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Scores:
        """With no `weight`, the inputs are logits."""
        return Scores(*_Scoring.apply(inputs, weight, bias, self))

    def logits(self, inputs: Tensor, weight: Any, bias: Any) -> Iterator[tuple[_Chunk, Tensor]]:
        whole: Product | None = None
        for chunk in self._chunks():
            rows = inputs[chunk.sources].float()
            if weight is None:
                logits = rows[:, chunk.columns]
            elif chunk.ids is None:
                whole = whole or self.kernels.multiplier(weight)
                logits = whole(rows)
            else:
                logits = self.kernels.multiplier(weight[chunk.columns])(rows)
            yield chunk, logits if bias is None else logits + bias[chunk.columns]

    def _chunks(self) -> Iterator[_Chunk]:
        positions = sampled(self.batch)
        ordered, order = self.batch.mask_offsets.diff()[positions].sort(descending=True, stable=True)
        widths, start = ordered.tolist(), 0
        masked = len(widths) - widths.count(0)
        while start < len(widths):
            width = widths[start]
            count = min(self.kernels.head_tokens, max(1, _CHUNK_MASK_IDS // max(width, 1)))
            end = min(start + count, masked if width else len(widths))
            yield _Chunk(self, positions[order[start:end]], self.sources[order[start:end]], width)
            start = end


class _Scoring(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Any, bias: Any, head: Head) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(inputs, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.head = head
        logprobs, entropy = torch.zeros_like(head.batch.logprobs), torch.zeros_like(head.batch.logprobs)
        with torch.autocast(inputs.device.type, enabled=False):
            for chunk, logits in head.logits(inputs, weight, bias):
                at = chunk.positions
                logprobs.view(-1)[at], entropy.view(-1)[at] = chunk.scores(logits, head.kernels.log_softmax)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, weight, bias = saved = ctx.saved_tensors
        d_inputs, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=None if tensor is inputs else torch.float32) if needed else None
            for tensor, needed in zip(saved, ctx.needs_input_grad, strict=False)
        )
        used = [(place, grad.flatten()) for place, grad in enumerate(grads) if grad is not None]
        dtype = ctx.head.kernels.backward_dtype
        with torch.autocast(inputs.device.type, enabled=False):
            for chunk, logits in ctx.head.logits(inputs, weight, bias) if used else ():
                with torch.enable_grad():
                    scores = [
                        *islice(chunk.scores(logits.requires_grad_(), _TORCH.log_softmax), used[-1][0] + 1)
                    ]
                    total = sum((scores[place] * grad[chunk.positions]).sum() for place, grad in used)
                (d,) = torch.autograd.grad(total, logits)
                rows, columns = chunk.sources, chunk.columns
                if d_inputs is not None and weight is None:
                    d_inputs[rows if chunk.ids is None else rows[:, None], columns] = d.to(inputs.dtype)
                elif d_inputs is not None:
                    d_inputs[rows] = (d.to(dtype) @ weight[columns].to(dtype)).to(inputs.dtype)
                if d_weight is not None and chunk.ids is None:
                    add_product(d_weight, d.T.to(dtype), inputs[rows].to(dtype))
                elif d_weight is not None:
                    d_weight[columns] += d.T.to(dtype) @ inputs[rows].to(dtype)
                if d_bias is not None:
                    d_bias[columns] += d.sum(0)
        return d_inputs, d_weight, d_bias, None
