"""A mixture of experts: the engine's kernels forward, and their definition in torch backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from trueroll.devices.tensor_kernels import Source, TensorKernels
from trueroll.models import ExpertsSpec
from trueroll.train.functions import Defined, matrices_of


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


def mix(kernels: TensorKernels, x: Tensor, ids: Tensor, weights: Tensor, sources: list[Source]) -> Tensor:
    """The weighted sum of each token's experts. `sources` are those of gate_up_proj and down_proj."""
    gate_up_scale, down_scale = (source.scale for source in sources)

    def kernel(x: Tensor, weights: Tensor, *_: Any) -> Tensor:
        return kernels.experts(x, ids, weights, *map(kernels.merged, sources))

    def definition(x: Tensor, weights: Tensor, *matrices: Any) -> Tensor:
        choices = ids.flatten().argsort(stable=True)  # Places in the flattened ids, sorted by expert.
        tokens, counts = choices // ids.shape[1], ids.flatten().bincount().tolist()
        rows = x.index_select(0, tokens).to(kernels.backward_dtype)
        gate, up = _project(rows, counts, matrices[:3], gate_up_scale).chunk(2, 1)
        y = _project(silu(gate) * up, counts, matrices[3:], down_scale)
        return torch.zeros_like(x).index_add(0, tokens, y * weights.flatten()[choices, None])

    return Defined.apply(kernel, definition, x, weights, *matrices_of(sources))


def _project(rows: Tensor, counts: list[int], matrices: Sequence[Any], scale: float) -> Tensor:
    """The first `counts[0]` rows go through expert 0, and so on. `matrices` are the weight, a and b."""

    def product(rows: Tensor, stack: Tensor) -> Tensor:
        pairs = zip(rows.split(counts), stack, strict=False)
        return torch.cat([own @ matrix.to(own.dtype).T for own, matrix in pairs if len(own)])

    weight, a, b = matrices
    y = product(rows, weight)
    return y if a is None else y + product(product(rows, a) * scale, b)
