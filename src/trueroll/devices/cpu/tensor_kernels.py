"""`TensorKernels` on the CPU. The C++ core reads the tensors through NumPy views."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats, Ints
from trueroll.devices.cpu.kernels import Kernels
from trueroll.devices.cpu.layers import Matrix, native
from trueroll.devices.cpu.tree_attention import CpuTreeAttention
from trueroll.devices.prefix_tree import PrefixTree
from trueroll.devices.tensor_kernels import Product, Source, TensorKernels, TreeAttention
from trueroll.devices.torch_kernels import TorchKernels
from trueroll.models import ModelConfig, TowerSpec
from trueroll.models.checkpoint import as_array


def _on_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of arrays, as one that takes and gives tensors."""

    def on_tensors(*arguments: Any) -> Any:
        results = function(*map(_to_array, arguments))
        return (
            tuple(map(torch.from_numpy, results)) if isinstance(results, tuple) else torch.from_numpy(results)
        )

    return on_tensors


def _on_tensors(kernel: Callable[..., Any]) -> Any:
    """A method of `Kernels`, as a method of `CpuKernels`."""
    return lambda self, *arguments: _on_arrays(kernel)(self._kernels, *arguments, self._arithmetic)


def on_torch_threads(threads: int | None) -> Kernels:
    """A pass goes back and forth between torch and the kernels, so they share threads where they can."""
    kernels = Kernels(threads)
    team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    # A team of another size would make OpenMP end and start threads at every turn.
    if team is None or kernels.threads != torch.get_num_threads():
        return kernels
    return Kernels(threads, team=ctypes.cast(team, ctypes.c_void_p).value or 0)


class _Attention:
    def __init__(self, attention: CpuTreeAttention) -> None:
        self.forward, self.gradient = _on_arrays(attention.forward), _on_arrays(attention.gradient)


class CpuKernels(TensorKernels):
    device, backward_dtype, head_tokens = torch.device("cpu"), torch.float32, 256

    rounded = _on_tensors(Kernels.rounded)
    rms_norm = _on_tensors(Kernels.rms_norm)
    layer_norm = _on_tensors(Kernels.layer_norm)
    gelu = _on_tensors(Kernels.gelu)
    swiglu = _on_tensors(Kernels.swiglu)
    gate = _on_tensors(Kernels.gate)
    route = _on_tensors(Kernels.route)
    experts = _on_tensors(Kernels.experts)
    gated_delta = _on_tensors(Kernels.gated_delta)

    def __init__(self, kernels: Kernels, arithmetic: Arithmetic) -> None:
        self._kernels, self._arithmetic, self._context = kernels, arithmetic, kernels.context
        # The layers take turns in one matrix of each kind, since fresh memory costs as much as packing it.
        self._spare_matrices: dict[object, Matrix] = {}

    def merged(self, source: Source) -> Tensor:
        if source.a is None:
            return source.weight
        weight, a, b = map(as_array, (source.weight, source.a, source.b))
        if weight.ndim == 2:
            return torch.from_numpy(self._kernels.merge_lora(weight, a, b, source.scale))
        merged = np.empty(weight.shape, np.float32)
        for expert in range(len(weight)):
            merged[expert] = self._kernels.merge_lora(weight[expert], a[expert], b[expert], source.scale)
        return torch.from_numpy(merged)

    def linear(self, x: Tensor, sources: Sequence[Source], add: Tensor | None) -> Tensor:
        parts = [as_array(self.merged(source)) for source in sources]
        vector = partial(self._kernels.vector, arithmetic=self._arithmetic)
        biases = [None if source.bias is None else vector(as_array(source.bias)) for source in sources]
        kind = tuple((part.shape, part.dtype, bias is None) for part, bias in zip(parts, biases, strict=True))
        if matrix := self._spare_matrices.pop(kind, None):
            self._kernels.repack(matrix, parts, biases)
        else:
            matrix = self._kernels.pack(parts, self._arithmetic, biases)
        y = torch.from_numpy(self._kernels.linear(_floats(x), matrix))
        self._spare_matrices[kind] = matrix
        return y if add is None else y.add_(add.detach())

    def multiplier(self, weight: Tensor) -> Product:
        matrix = self._kernels.pack([as_array(weight)], self._arithmetic)
        return lambda x: torch.from_numpy(self._kernels.linear(_floats(x), matrix))

    def attention(self, config: ModelConfig, tree: PrefixTree) -> TreeAttention:
        return _Attention(CpuTreeAttention(self._kernels, self._arithmetic, config, tree))

    def attend_both_ways(self, qkv: Tensor, positions: Ints, spec: TowerSpec) -> Tensor:
        overwritten = _floats(qkv).copy()
        return torch.from_numpy(
            self._kernels.attend_both_ways(overwritten, positions, spec, self._arithmetic)
        )

    def logprobs(self, logits: Tensor, temperatures: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropy = np.empty(columns.shape, np.float32), np.empty(len(logits), np.float32)
        self._context.logprobs(_floats(logits), _floats(temperatures), columns.numpy(), logprobs, entropy)
        return torch.from_numpy(logprobs), torch.from_numpy(entropy)

    def zeros(self, shape: Sequence[int], device: torch.device) -> Tensor:
        # NumPy asks for huge pages. An embedding's gradient takes several times as long to fault in without.
        return torch.from_numpy(np.zeros(shape, np.float32))

    def product(self, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
        # On Arm, torch can reach matrix units that we do not use.
        if not self._kernels.isa.startswith("avx"):
            return TorchKernels().product(a, b, total)
        a, b = a.detach().float(), b.detach().float()
        a, b = a if 1 in a.stride() else a.contiguous(), b if b.stride(1) == 1 else b.contiguous()
        result = np.empty((len(a), b.shape[1]), np.float32) if total is None else total.numpy()
        self._context.product(a.numpy(), b.numpy(), total is not None, result)
        return torch.from_numpy(result) if total is None else total

    def logit_gradient(
        self,
        logits: Tensor,
        temperatures: Tensor,
        columns: Tensor,
        d_logprobs: Tensor,
        d_entropy: Tensor | None,
    ) -> Tensor:
        d_logits = np.empty(logits.shape, np.float32)
        inputs = _floats(logits), _floats(temperatures), columns.numpy()
        self._context.logit_gradient(*inputs, _floats(d_logprobs), _to_array(d_entropy), d_logits)
        return torch.from_numpy(d_logits)

    def swiglu_gradient(self, x: Tensor, activation: str, d_y: Tensor) -> Tensor:
        d_x = np.empty(x.shape, np.float32)
        self._context.swiglu_gradient(native.Activation[activation], _floats(x), _floats(d_y), d_x)
        return torch.from_numpy(d_x)

    def rms_norm_gradients(self, x: Tensor, weight: Tensor, eps: float, d_y: Tensor) -> tuple[Tensor, Tensor]:
        d_x, d_weight = np.empty(x.shape, np.float32), np.empty(weight.shape, np.float32)
        self._context.rms_norm_gradients(_floats(x), _floats(weight), eps, _floats(d_y), d_x, d_weight)
        return torch.from_numpy(d_x), torch.from_numpy(d_weight)


def _to_array(value: Any) -> Any:
    if type(value) in (list, tuple):
        return [*map(_to_array, value)]
    return np.ascontiguousarray(as_array(value)) if isinstance(value, Tensor) else value


def _floats(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(as_array(tensor), np.float32)
