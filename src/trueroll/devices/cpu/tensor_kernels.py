"""`TensorKernels` on the CPU. The C++ core reads the tensors through NumPy views."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats
from trueroll.devices.cpu.kernels import Kernels
from trueroll.devices.cpu.layers import Matrix
from trueroll.devices.tensor_kernels import Product, Source, TensorKernels
from trueroll.models import AttentionSpec, DeltaSpec, ExpertsSpec, ModelConfig
from trueroll.models.checkpoint import as_array


class CpuKernels(TensorKernels):
    device, backward_dtype, head_tokens = torch.device("cpu"), torch.float32, 128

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

    def rounded(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._kernels.rounded(as_array(rows), self._arithmetic))

    def linear(self, x: Tensor, sources: Sequence[Source], add: Tensor | None) -> Tensor:
        y = self._kernels.linear(_floats(x), self._pack(sources))
        if add is not None:
            y += _floats(add)
        return torch.from_numpy(y)

    def multiplier(self, weight: Tensor) -> Product:
        matrix = self._pack([Source(weight)])
        return lambda x: torch.from_numpy(self._kernels.linear(_floats(x), matrix))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = self._kernels.rms_norm(_floats(x), self._vector(weight), eps, self._arithmetic)
        return torch.from_numpy(y)

    def swiglu(self, x: Tensor, activation: str) -> Tensor:
        return torch.from_numpy(self._kernels.swiglu(_floats(x), self._arithmetic, activation))

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return torch.from_numpy(self._kernels.gate(_floats(x), _floats(gates), self._arithmetic))

    def route(self, logits: Tensor, spec: ExpertsSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        vector = None if bias is None else self._vector(bias)
        ids, weights = self._kernels.route(_floats(logits), spec, vector, self._arithmetic)
        return torch.from_numpy(ids), torch.from_numpy(weights)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        y = self._kernels.experts(
            _floats(x), as_array(ids), _floats(weights), as_array(gate_up), as_array(down), self._arithmetic
        )
        return torch.from_numpy(y)

    def gated_delta(
        self, x: Tensor, lengths: list[int], config: ModelConfig, spec: DeltaSpec, weights: Sequence[Tensor]
    ) -> Tensor:
        vectors = [self._vector(weight) for weight in weights]
        y = self._kernels.gated_delta(_floats(x), lengths, config, spec, vectors, self._arithmetic)
        return torch.from_numpy(y)

    def attention(
        self,
        qkv: Tensor,
        lengths: list[int],
        config: ModelConfig,
        spec: AttentionSpec,
        head_norms: Sequence[Tensor],
    ) -> Tensor:
        vectors = [self._vector(norm) for norm in head_norms]
        y = self._kernels.attention(_floats(qkv), lengths, config, spec, vectors, self._arithmetic)
        return torch.from_numpy(y)

    def log_softmax(self, z: Tensor) -> Tensor:
        return torch.from_numpy(self._kernels.log_softmax(_floats(z)))

    def _vector(self, values: Tensor) -> Floats:
        return self._kernels.vector(as_array(values), self._arithmetic)

    def _pack(self, sources: Sequence[Source]) -> Matrix:
        parts = [as_array(self.merged(source)) for source in sources]
        biases = [None if source.bias is None else self._vector(source.bias) for source in sources]
        return self._kernels.pack(parts, self._arithmetic, biases)


def _floats(tensor: Tensor) -> Floats:
    return np.ascontiguousarray(as_array(tensor), np.float32)
