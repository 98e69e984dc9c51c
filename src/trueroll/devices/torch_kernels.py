"""The backward pass's kernels and the output layer's softmax, in torch's own operations.

A GPU uses them, and so does a model that does not run on the engine's kernels. The CPU has faster ones.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from trueroll.devices.tensor_kernels import Product, column_indices

_ACTIVATIONS: dict[str, tuple[Any, Any]] = {
    "silu": (silu, torch.ops.aten.silu_backward),
    "gelu": (partial(gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
}


class TorchKernels:
    """`TensorKernels` describes these methods."""

    backward_dtype, head_tokens = torch.float32, 128

    def multiplier(self, weight: Tensor) -> Product:
        return weight.float().T.__rmatmul__

    def log_softmax(self, z: Tensor) -> Tensor:
        return z.log_softmax(-1)

    def logprobs(self, logits: Tensor, temperatures: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        logprobs = self.log_softmax(logits / temperatures[:, None])
        return logprobs.gather(1, columns), -(logprobs.exp() * _finite(logprobs)).sum(1)

    def logit_gradient(
        self,
        logits: Tensor,
        temperatures: Tensor,
        columns: Tensor,
        d_logprobs: Tensor,
        d_entropy: Tensor | None,
    ) -> Tensor:
        scaled, d_logprobs = logits / temperatures[:, None], d_logprobs / temperatures[:, None]
        probabilities, factors = scaled.softmax(1), -d_logprobs.sum(1, keepdim=True)
        if d_entropy is not None:
            logprobs = _finite(scaled.log_softmax(1))
            entropy = -(probabilities * logprobs).sum(1, keepdim=True)
            factors = factors - (logprobs + entropy) * (d_entropy / temperatures)[:, None]
        return probabilities.mul_(factors).scatter_add_(1, columns, d_logprobs)

    def zeros(self, shape: Sequence[int], device: torch.device) -> Tensor:
        return torch.zeros(shape, dtype=torch.float32, device=device)

    def product(self, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
        with torch.autocast(a.device.type, enabled=False):
            a, b = a.to(self.backward_dtype), b.to(self.backward_dtype)
            if total is None:
                return (a @ b).float()
            return total.addmm_(a, b) if a.dtype == total.dtype else total.add_(a @ b)

    def swiglu_gradient(self, x: Tensor, activation: str, d_y: Tensor) -> Tensor:
        gate, up = x.chunk(2, 1)
        forward, backward = _ACTIVATIONS[activation]
        return torch.cat([backward(d_y * up, gate), forward(gate).mul_(d_y)], 1)

    def rms_norm_gradients(self, x: Tensor, weight: Tensor, eps: float, d_y: Tensor) -> tuple[Tensor, Tensor]:
        scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
        unit, d_unit = x * scale, d_y * weight
        d_x = d_unit.addcmul_(unit, (d_unit * unit).mean(1, keepdim=True), value=-1).mul_(scale)
        return d_x, (d_y * unit).sum(0)


def rope_angles(positions: Tensor, frequencies: Sequence[float], axes: tuple[int, ...]) -> Tensor:
    """[rows, 1, frequencies]. `positions` are [rows], or [rows, 3] with each frequency's axis."""
    read = positions[:, None] if positions.ndim == 1 else positions[:, column_indices(axes, positions.device)]
    return (read * torch.tensor(frequencies, dtype=torch.float32, device=positions.device))[:, None]


def rotated(x: Tensor, angles: Tensor, factor: float = 1.0) -> Tensor:
    """RoPE on [rows, heads, dim]."""
    cos, sin, pairs = angles.cos() * factor, angles.sin() * factor, angles.shape[-1]
    a, b, rest = x.tensor_split([pairs, 2 * pairs], -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)


def _finite(logprobs: Tensor) -> Tensor:
    """For a product with the probabilities, which must not be 0 * -inf."""
    return logprobs.clamp(min=-1e4)
