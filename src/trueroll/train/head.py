"""The output layer, for only the ids that each token's mask names, and the distribution over them.

Tokens go in chunks. The backward pass computes each chunk's logits again, so no logits are kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import register_pytree_node

from trueroll.core import RequestError
from trueroll.devices.tensor_kernels import Product, TensorKernels
from trueroll.devices.torch_kernels import TorchKernels
from trueroll.train.batch import RolloutBatch
from trueroll.train.functions import take
from trueroll.train.targets import Targets

_CHUNK_MASK_IDS = 2**21


@dataclass(frozen=True, eq=False)
class Scores:
    """In float32, and shaped like `input_ids`. Entry t describes token t, and is 0 if that is not scored."""

    logprobs: Tensor
    entropy: Tensor
    # With one more axis: the logprobs that the `token_ids` would have had in token t's place.
    token_logprobs: Tensor | None = None
    # With one more axis: the last hidden state of every token but padding, which predicts the next token.
    hidden: Tensor | None = None

    def __iter__(self) -> Iterator[Tensor]:
        """Scores unpack and index as the pair (logprobs, entropy)."""
        return iter((self.logprobs, self.entropy))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int) -> Tensor:
        return (self.logprobs, self.entropy)[index]


# DDP finds a module's outputs as a pytree's leaves. With `static_graph`, it reduces nothing if it finds none.
register_pytree_node(
    Scores, lambda scores: ([*vars(scores).values()], None), lambda fields, _: Scores(*fields)
)

_TORCH = TorchKernels()
_Kernels: TypeAlias = TensorKernels | TorchKernels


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
    targets = _beside("hidden", hidden, batch, len(weight))
    return Head(targets, targets.positions - 1, _TORCH, transform).scores(hidden.flatten(0, 1), weight, bias)


def replay_logits(logits: Tensor, batch: RolloutBatch) -> Scores:
    """The same, for a trainer that has the logits already: one row per entry of `input_ids`, unshifted."""
    targets = _beside("logits", logits, batch, logits.shape[-1])
    return Head(targets, targets.positions - 1, _TORCH).scores(logits.flatten(0, 1), None)


def _beside(name: str, values: Tensor, batch: RolloutBatch, vocab_size: int) -> Targets:
    if values.shape[:-1] != batch.input_ids.shape:
        raise RequestError(
            f"{name} has shape {list(values.shape)}, but input_ids has {list(batch.input_ids.shape)}. "
            "Give one vector per token, unshifted.",
            name,
        )
    batch._check(vocab_size)
    return Targets.of_batch(batch.to(values.device))


class _Chunk:
    """Tokens whose masks are of like width. Its logits are [tokens, columns]."""

    def __init__(self, head: "Head", positions: Tensor, sources: Tensor, width: int) -> None:
        self.targets = targets = head.targets
        self.kernels = head.kernels
        self.transform, self.positions, self.sources = head.transform, positions, sources
        self.temperatures = targets.temperatures.flatten()[positions]
        self.columns: Tensor | slice = slice(None)
        self.ids: Tensor | None = None
        # The ids whose logprobs are wanted: each token itself, and then its `token_ids`.
        asked = targets.input_ids.flatten()[positions, None]
        if targets.token_ids is not None:
            asked = torch.cat([asked, targets.token_ids.flatten(0, 1)[positions]], 1)
        # Each wanted id's column in the edited logits, and whether the token's mask names that id at all.
        self.places, self.found = asked, torch.ones_like(asked, dtype=torch.bool)
        if width:
            starts, ends = targets.mask_offsets[positions, None], targets.mask_offsets[positions + 1, None]
            entries = starts + torch.arange(width, device=starts.device)
            self.padding = entries >= ends
            self.ids = targets.mask_ids[entries.minimum(ends - 1)].long()
            self.columns, self.slots = self.ids.unique(return_inverse=True)
            # Padding repeats an id, and a stable sort keeps it behind the real entry.
            ordered, order = self.ids.sort(dim=1, stable=True)
            ranks = torch.searchsorted(ordered, asked).clamp(max=width - 1)
            self.places, self.found = order.gather(1, ranks), ordered.gather(1, ranks) == asked

    def rows_of(self, weight: Tensor) -> Tensor:
        """The output layer's weights for this chunk's columns."""
        return weight if self.ids is None else weight.index_select(0, self.columns)

    def edited(self, logits: Tensor) -> Tensor:
        """The logits of each token's mask, as the sampler had them before its temperature."""
        edits, positions = self.targets.edits, self.positions
        logits = logits if self.ids is None else logits.gather(1, self.slots)
        logits = self.transform(logits) if self.transform else logits
        if self.ids is not None:
            logits = edits.apply(logits, self.ids, positions) if edits else logits
            return logits.masked_fill(self.padding, -torch.inf)
        if edits:
            ids = edits.touched[edits.touched < logits.shape[1]]
            edited = edits.apply(logits[:, ids], ids.expand(len(logits), -1), positions)
            return logits.index_copy(1, ids, edited)
        return logits

    def scores(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The logprobs of the wanted ids, and the entropy."""
        wanted, entropy = self.kernels.logprobs(self.edited(logits), self.temperatures, self.places)
        return wanted.masked_fill(~self.found, -torch.inf), entropy

    def gradient(self, logits: Tensor, d_wanted: Tensor, d_entropy: Tensor | None) -> Tensor:
        """The logits' gradient, given the gradients of what `scores` returns."""
        with torch.enable_grad():
            edited = self.edited(logits.requires_grad_())
        d_wanted = d_wanted.masked_fill(~self.found, 0)
        d_edited = self.kernels.logit_gradient(
            edited.detach(), self.temperatures, self.places, d_wanted, d_entropy
        )
        return d_edited if edited is logits else torch.autograd.grad(edited, logits, d_edited)[0]


@dataclass(frozen=True)
class Head:
    """The output layer, over one batch. Row `sources[i]` of its inputs predicts the i-th scored token."""

    targets: Targets
    sources: Tensor
    kernels: _Kernels
    transform: Callable[[Tensor], Tensor] | None = None

    def scores(self, inputs: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Scores:
        """With no `weight`, the inputs are logits."""
        wanted, entropy = _Scoring.apply(inputs, weight, bias, replace(self, targets=self.targets.copied()))
        token_logprobs = None if self.targets.token_ids is None else wanted[..., 1:]
        return Scores(wanted[..., 0].clone(), entropy, token_logprobs)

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
                logits = self.kernels.multiplier(chunk.rows_of(weight))(rows)
            yield chunk, logits if bias is None else logits + bias[chunk.columns]

    def _chunks(self) -> Iterator[_Chunk]:
        positions = self.targets.positions
        ordered, order = self.targets.mask_offsets.diff()[positions].sort(descending=True, stable=True)
        widths, start = ordered.tolist(), 0
        masked = len(widths) - widths.count(0)
        while start < len(widths):
            width = widths[start]
            count = min(self.kernels.head_tokens, max(1, _CHUNK_MASK_IDS // max(width, 1)))
            end = min(start + count, masked if width else len(widths))
            yield _Chunk(self, positions[order[start:end]], self.sources[order[start:end]], width)
            start = end


class _Scoring(torch.autograd.Function):
    """Gives the logprobs of each token and of its `token_ids`, along a last axis, and the entropy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Any, bias: Any, head: Head) -> tuple[Tensor, Tensor]:
        # The masks' ids are too large to copy. They are saved so that torch notices an edit in place.
        mask_ids = head.targets.mask_ids
        ctx.save_for_backward(inputs, weight, bias, None if mask_ids.is_inference() else mask_ids)
        ctx.set_materialize_grads(False)
        entropy = head.targets.temperatures.new_zeros(head.targets.input_ids.shape)
        token_ids = head.targets.token_ids
        wanted = entropy.new_zeros(*entropy.shape, 1 if token_ids is None else 1 + token_ids.shape[2])
        ctx.head, ctx.wanted_shape = head, wanted.shape
        with torch.autocast(inputs.device.type, enabled=False):
            for chunk, logits in head.logits(inputs, weight, bias):
                at = chunk.positions
                wanted.flatten(0, 1)[at], entropy.view(-1)[at] = chunk.scores(logits)
        return wanted, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_wanted: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, weight, bias, _ = ctx.saved_tensors
        head = take(ctx, "head")
        wants_inputs, wants_weight, wants_bias, _ = ctx.needs_input_grad
        d_inputs = inputs.new_zeros(inputs.shape) if wants_inputs else None
        d_weight = head.kernels.zeros(weight.shape, weight.device) if wants_weight else None
        d_bias = head.kernels.zeros(bias.shape, bias.device) if wants_bias else None
        if d_wanted is None:
            d_wanted = head.kernels.zeros(ctx.wanted_shape, inputs.device)
        d_wanted, product = d_wanted.flatten(0, 1), head.kernels.product
        with torch.autocast(inputs.device.type, enabled=False):
            for chunk, logits in head.logits(inputs, weight, bias):
                at, rows, columns = chunk.positions, chunk.sources, chunk.columns
                d = chunk.gradient(
                    logits, d_wanted[at], None if d_entropy is None else d_entropy.flatten()[at]
                )
                if d_inputs is not None and weight is None:
                    d_inputs[rows if chunk.ids is None else rows[:, None], columns] = d.to(inputs.dtype)
                elif d_inputs is not None:  # Several tokens may follow one prefix, and so share a row.
                    d_inputs.index_add_(0, rows, product(d, chunk.rows_of(weight)).to(inputs.dtype))
                if d_weight is not None and chunk.ids is None:
                    product(d.T, inputs[rows], d_weight)
                elif d_weight is not None:
                    d_weight.index_add_(0, columns, product(d.T, inputs[rows]))
                if d_bias is not None:
                    d_bias[columns] += d.sum(0)
        return d_inputs, d_weight, d_bias, None
