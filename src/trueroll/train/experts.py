"""A mixture of experts: the engine's kernels forward, and one expert at a time in torch backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import silu

from trueroll.devices.tensor_kernels import TensorKernels
from trueroll.models import ExpertsSpec
from trueroll.train.functions import Defined, matrices_of, unflatten


def softmax_weights(logits: Tensor, ids: Tensor, renormalize: bool) -> Tensor:
    return logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)


def sigmoid_weights(logits: Tensor, ids: Tensor, renormalize: bool) -> Tensor:
    scores = logits.gather(1, ids).sigmoid()
    return scores / (scores.sum(1, keepdim=True) + 1e-20) if renormalize else scores


def route(
    kernels: TensorKernels, logits: Tensor, spec: ExpertsSpec, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights. The choice has no gradient, and so neither has the bias."""
    ids, weights = kernels.route(logits.detach(), spec, bias)
    weigh = sigmoid_weights if spec.sigmoid else softmax_weights

    def definition(logits: Tensor) -> Tensor:
        return weigh(logits, ids.long(), spec.renormalize) * spec.scaling

    return ids, Defined.apply(lambda _: weights, definition, logits)


def balancing_loss(router_logits: Sequence[Tensor], per_token: int) -> Tensor:
    """The Switch Transformer's auxiliary loss, over all layers together as transformers takes it."""
    shares = torch.cat(list(router_logits)).softmax(1)
    tokens, experts = shares.shape
    loads = shares.topk(per_token).indices.flatten().bincount(minlength=experts) / tokens
    return (loads * shares.mean(0)).sum() * experts


class Experts(torch.autograd.Function):
    """`flat` holds the Sources of gate_up_proj and down_proj. The experts' activations are not kept."""

    @staticmethod
    def forward(
        ctx: Any, kernels: TensorKernels, x: Tensor, ids: Tensor, weights: Tensor, *flat: Any
    ) -> Tensor:
        sources = unflatten(flat)
        ctx.save_for_backward(x.to(kernels.backward_dtype), ids, weights, *matrices_of(sources))
        ctx.scales = [source.scale for source in sources]
        return kernels.experts(x, ids, weights, *map(kernels.merged, sources))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, ids, weights, *stacks = ctx.saved_tensors
        wants = matrices_of(unflatten(ctx.needs_input_grad[4:]))
        d_stacks = [torch.zeros_like(s) if wanted else None for s, wanted in zip(stacks, wants, strict=True)]
        d_x, d_weights = torch.zeros_like(d_y), torch.zeros_like(weights)
        # A choice is a place in the flattened ids.
        by_expert = ids.flatten().argsort(stable=True).split(ids.flatten().bincount().tolist())
        for expert, choices in enumerate(by_expert):
            if not len(choices):
                continue
            tokens = choices // ids.shape[1]
            rows, own_weights = x[tokens].requires_grad_(), weights.flatten()[choices].requires_grad_()
            matrices: list[Any] = [
                None if stack is None else stack[expert].detach().to(x.dtype).requires_grad_(wanted)
                for stack, wanted in zip(stacks, wants, strict=True)
            ]
            with torch.enable_grad(), torch.autocast(x.device.type, enabled=False):
                gate, up = _project(rows, matrices[:3], ctx.scales[0]).chunk(2, 1)
                y = _project(silu(gate) * up, matrices[3:], ctx.scales[1])
                (y * own_weights[:, None]).backward(d_y[tokens])
            d_x[tokens] += rows.grad
            d_weights.view(-1)[choices] = own_weights.grad
            for d_stack, matrix in zip(d_stacks, matrices, strict=True):
                if d_stack is not None:
                    d_stack[expert] = matrix.grad
        d_gate_up, d_down = ((d, None, d_a, d_b, None) for d, d_a, d_b in (d_stacks[:3], d_stacks[3:]))
        return None, d_x, None, d_weights, *d_gate_up, *d_down


def _project(x: Tensor, matrices: list[Any], scale: float) -> Tensor:
    weight, a, b = matrices
    y: Tensor = x @ weight.T
    return y if a is None else y + (x @ a.T * scale) @ b.T
