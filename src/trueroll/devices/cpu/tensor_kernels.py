"""`TensorKernels` on the CPU. The C++ core reads the tensors through NumPy views."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map, tree_map_only

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats
from trueroll.devices.cpu.kernels import Kernels
from trueroll.devices.cpu.layers import Matrix
from trueroll.devices.tensor_kernels import Product, Source, TensorKernels
from trueroll.models.checkpoint import as_array


def _on_tensors(kernel: Callable[..., Any]) -> Any:
    """A method of `Kernels`, as a method of `CpuKernels` that takes and gives tensors."""

    def method(self: "CpuKernels", *arguments: Any) -> Any:
        arrays = tree_map_only(Tensor, lambda tensor: np.ascontiguousarray(as_array(tensor)), arguments)
        return tree_map(torch.from_numpy, kernel(self._kernels, *arrays, self._arithmetic))

    return method


class CpuKernels(TensorKernels):
    device, backward_dtype, head_tokens = torch.device("cpu"), torch.float32, 128

    rounded = _on_tensors(Kernels.rounded)
    rms_norm = _on_tensors(Kernels.rms_norm)
    swiglu = _on_tensors(Kernels.swiglu)
    gate = _on_tensors(Kernels.gate)
    route = _on_tensors(Kernels.route)
    experts = _on_tensors(Kernels.experts)
    gated_delta = _on_tensors(Kernels.gated_delta)
    attention = _on_tensors(Kernels.attention)

    def __init__(self, kernels: Kernels, arithmetic: Arithmetic) -> None:
        self._kernels, self._arithmetic = kernels, arithmetic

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
        y = self._kernels.linear(_floats(x), self._pack(sources))
        if add is not None:
            y += _floats(add)
        return torch.from_numpy(y)

    def multiplier(self, weight: Tensor) -> Product:
        matrix = self._pack([Source(weight)])
        return lambda x: torch.from_numpy(self._kernels.linear(_floats(x), matrix))

    def log_softmax(self, z: Tensor) -> Tensor:
        return torch.from_numpy(self._kernels.log_softmax(_floats(z)))

    def _pack(self, sources: Sequence[Source]) -> Matrix:
        parts = [as_array(self.merged(source)) for source in sources]
        vector = partial(self._kernels.vector, arithmetic=self._arithmetic)
        biases = [None if source.bias is None else vector(as_array(source.bias)) for source in sources]
        return self._kernels.pack(parts, self._arithmetic, biases)


def _floats(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(as_array(tensor), np.float32)
