"""The kernels as autograd functions: the engine's bits forward, and float gradients backward.

Rounding has the gradient of the identity, so gradients reach the master weights unrounded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from trueroll.devices.tensor_kernels import Source, TensorKernels, TreeAttention
from trueroll.models import AttentionSpec


def unflatten(flat: Sequence[Any]) -> list[Source]:
    """Autograd sees only a function's own arguments, so Sources are passed field by field."""
    return [Source(*flat[at : at + 5]) for at in range(0, len(flat), 5)]


def matrices_of(sources: list[Source]) -> list[Any]:
    return [matrix for source in sources for matrix in (source.weight, source.a, source.b)]


def take(ctx: Any, name: str) -> Any:
    """An attribute of `ctx`, which is freed with the saved tensors. Otherwise a kept loss would hold it."""
    value = getattr(ctx, name)
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        delattr(ctx, name)
    return value


class Defined(Function):
    """The value of `kernel`, with the gradient of `definition`, which is the same function in torch.

    Only the inputs are kept for the backward pass. An input may be None.
    """

    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Tensor], definition: Callable[..., Tensor], *inputs: Any
    ) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.definition = definition
        return kernel(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        inputs = [None if saved is None else saved.detach().requires_grad_(wanted) for saved, wanted in pairs]
        with torch.enable_grad(), torch.autocast(d_y.device.type, enabled=False):
            ctx.definition(*inputs).backward(d_y)
        return None, None, *(None if tensor is None else tensor.grad for tensor in inputs)


def merged(kernels: TensorKernels, source: Source) -> Tensor:
    """The weight with its adapter, not yet rounded."""
    scale = source.scale

    def definition(weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)

    if source.a is None:
        return source.weight
    return Defined.apply(lambda *_: kernels.merged(source), definition, *matrices_of([source]))


def embed(kernels: TensorKernels, source: Source, ids: Tensor, padding_id: int | None) -> Tensor:
    """A table's rows with their adapter, rounded. Only those rows are merged."""
    weight, _, a, b, scale = source

    def rows(table: Tensor) -> Tensor:
        return Lookup.apply(kernels, table, ids, padding_id)

    looked_up = Source(rows(weight), None, a, None if b is None else rows(b), scale)
    return Defined.apply(kernels.rounded, Tensor.float, merged(kernels, looked_up))


def checkpointing(run_layer: Callable[..., Tensor], modules: Any) -> Callable[..., Tensor]:
    """`run_layer`, with gradient checkpointing for each layer whose module in transformers asks for it."""

    def run(ops: Any, spec: Any, index: int, *inputs: Any) -> Tensor:
        module = modules[index]
        is_wrapped = hasattr(module, "checkpoint_fn")  # By FSDP's activation checkpointing.
        if (module.gradient_checkpointing or is_wrapped) and module.training and torch.is_grad_enabled():
            return checkpoint(run_layer, ops, spec, index, *inputs, use_reentrant=False)
        return run_layer(ops, spec, index, *inputs)

    return run


class Lookup(Function):
    """A table's rows. As in transformers, looking up the padding id gives its row no gradient."""

    @staticmethod
    def forward(
        ctx: Any, kernels: TensorKernels, table: Tensor, ids: Tensor, padding_id: int | None
    ) -> Tensor:
        ctx.kernels, ctx.shape, ctx.ids, ctx.padding_id = kernels, table.shape, ids, padding_id
        return table.index_select(0, ids)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[None, Tensor, None, None]:
        d_table = ctx.kernels.zeros(ctx.shape, d_y.device).index_add_(0, ctx.ids, d_y.float())
        if ctx.padding_id is not None:
            d_table[ctx.padding_id] = 0
        return None, d_table, None, None


class Linear(Function):
    """Projections side by side, plus `add`. `flat` holds each one's Source, end to end."""

    @staticmethod
    def forward(ctx: Any, kernels: TensorKernels, x: Tensor, add: Tensor | None, *flat: Any) -> Tensor:
        sources = unflatten(flat)
        # Only the weights' gradients need x.
        kept = x.to(kernels.backward_dtype) if any(ctx.needs_input_grad[3:]) else None
        ctx.save_for_backward(kept, *matrices_of(sources))
        ctx.kernels, ctx.scales = kernels, [source.scale for source in sources]
        return kernels.linear(x, sources, add)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        _, wants_x, wants_add, *wants = ctx.needs_input_grad
        product, d_x, grads = ctx.kernels.product, None, []
        for part, d_part in enumerate(d_y.split([len(weight) for weight in saved[::3]], 1)):
            weight, a, b = saved[3 * part : 3 * part + 3]
            wants_weight, wants_bias, wants_a, wants_b, _ = wants[5 * part : 5 * part + 5]
            d, d_a, d_b = d_part.to(ctx.kernels.backward_dtype), None, None
            if wants_x:
                d_x = product(d, weight, d_x)
            if a is not None:  # Through the rank, never through a matrix of the weight's size.
                narrow = product(d, b) * ctx.scales[part]
                d_a = product(narrow.T, x) if wants_a else None
                d_b = product(d.T, product(x, a.T) * ctx.scales[part]) if wants_b else None
                d_x = product(narrow, a, d_x) if wants_x else None
            d_weight = product(d.T, x) if wants_weight else None
            grads += [d_weight, d_part.sum(0) if wants_bias else None, d_a, d_b, None]
        return None, d_x, d_y if wants_add else None, *grads


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, kernels: TensorKernels, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernels, ctx.eps = kernels, eps
        return kernels.rms_norm(x, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.rms_norm_gradients(*ctx.saved_tensors, ctx.eps, d_y), None


class Swiglu(Function):
    @staticmethod
    def forward(ctx: Any, kernels: TensorKernels, x: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernels, ctx.activation = kernels, activation
        return kernels.swiglu(x, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.kernels.swiglu_gradient(*ctx.saved_tensors, ctx.activation, d_y), None


class Attend(Function):
    """`normed(qkv, head_norms)` applies the head norms for the backward pass. The kernel has its own."""

    @staticmethod
    def forward(
        ctx: Any,
        attention: TreeAttention,
        spec: AttentionSpec,
        normed: Callable[[Tensor, Sequence[Tensor]], Tensor],
        qkv: Tensor,
        *head_norms: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(qkv, *head_norms)
        ctx.attention, ctx.spec, ctx.normed = attention, spec, normed
        return attention.forward(qkv, spec, head_norms)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        qkv, *head_norms = leaves = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        attention = take(ctx, "attention")
        if not head_norms:
            return None, None, None, attention.gradient(qkv, ctx.spec, d_y)
        with torch.enable_grad():
            normed = ctx.normed(qkv, head_norms)
        d_normed = attention.gradient(normed, ctx.spec, d_y)
        return None, None, None, *torch.autograd.grad(normed, leaves, d_normed)
