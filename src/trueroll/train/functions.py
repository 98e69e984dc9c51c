"""The kernels as autograd functions: the engine's bits forward, and torch's own operations backward.

Rounding has the gradient of the identity, so gradients reach the master weights unrounded.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.nn.functional import gelu, silu

from trueroll.devices.tensor_kernels import Source, TensorKernels
from trueroll.train.head import add_product

_ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "silu": (silu, torch.ops.aten.silu_backward),
    "gelu": (partial(gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
}


def unflatten(flat: Sequence[Any]) -> list[Source]:
    """Autograd sees only a function's own arguments, so Sources are passed field by field."""
    return [Source(*flat[at : at + 5]) for at in range(0, len(flat), 5)]


def matrices_of(sources: list[Source]) -> list[Any]:
    return [matrix for source in sources for matrix in (source.weight, source.a, source.b)]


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


class Linear(Function):
    """Projections side by side, plus `add`. `flat` holds each one's Source, end to end."""

    @staticmethod
    def forward(ctx: Any, kernels: TensorKernels, x: Tensor, add: Tensor | None, *flat: Any) -> Tensor:
        sources = unflatten(flat)
        ctx.save_for_backward(x.to(kernels.backward_dtype), *matrices_of(sources))
        ctx.scales = [source.scale for source in sources]
        return kernels.linear(x, sources, add)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        _, wants_x, wants_add, *wants = ctx.needs_input_grad
        d_x, grads = torch.zeros_like(x, dtype=torch.float32) if wants_x else None, []
        with torch.autocast(x.device.type, enabled=False):
            for part, d_part in enumerate(d_y.split([len(weight) for weight in saved[::3]], 1)):
                weight, a, b = saved[3 * part : 3 * part + 3]
                wants_weight, wants_bias = wants[5 * part : 5 * part + 2]
                d, d_a, d_b = d_part.to(x.dtype), None, None
                if d_x is not None:
                    add_product(d_x, d, weight.to(x.dtype))
                if a is not None:  # Through the rank, never through a matrix of the weight's size.
                    a, b = a.to(x.dtype), b.to(x.dtype)
                    narrow = d @ b * ctx.scales[part]
                    d_a, d_b = narrow.T @ x, d.T @ (x @ a.T * ctx.scales[part])
                    if d_x is not None:
                        add_product(d_x, narrow, a)
                d_weight, d_bias = d.T @ x if wants_weight else None, d_part.sum(0) if wants_bias else None
                grads += [d_weight, d_bias, d_a, d_b, None]
        return None, d_x, d_y if wants_add else None, *grads


class RmsNorm(Function):
    """Written out, since autograd through torch's `rms_norm` takes several times as long on a CPU."""

    @staticmethod
    def forward(ctx: Any, kernels: TensorKernels, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return kernels.rms_norm(x, weight, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        scale = (x.square().mean(1, keepdim=True) + ctx.eps).rsqrt()
        unit, d_unit = x * scale, d_y * weight
        d_x = d_unit.addcmul_(unit, (d_unit * unit).mean(1, keepdim=True), value=-1).mul_(scale)
        return None, d_x, (d_y * unit).sum(0) if ctx.needs_input_grad[2] else None, None


class Swiglu(Function):
    @staticmethod
    def forward(ctx: Any, kernels: TensorKernels, x: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.activation = activation
        return kernels.swiglu(x, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[None, Tensor, None]:
        (x,) = ctx.saved_tensors
        gate, up = x.chunk(2, 1)
        activation, activation_backward = _ACTIVATIONS[ctx.activation]
        d_gate, d_up = activation_backward(d_y * up, gate), activation(gate).mul_(d_y)
        return None, torch.cat([d_gate, d_up], 1), None
