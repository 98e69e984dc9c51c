"""A device's kernels on torch tensors: all that the autograd functions know of where they run.

Nothing is cached, since an optimiser may write to the weights at any time.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats
from trueroll.devices.cpu.kernels import Kernels, Matrix
from trueroll.models import AttentionSpec, DeltaSpec, ExpertsSpec, ModelConfig
from trueroll.models.checkpoint import as_array
from trueroll.train.head import Product
from trueroll.train.parameters import Source


class TensorKernels(ABC):
    """Results are float32, with the engine's bits, and have no gradient."""

    device: torch.device  # Of every tensor, in and out.
    backward_dtype: torch.dtype  # Of the backward pass's matmuls and attention.
    head_tokens: int  # That the output layer takes at once.

    @abstractmethod
    def merged(self, source: Source) -> Tensor:
        """The weight with its adapter, not yet rounded. Without one, it is the weight itself."""

    @abstractmethod
    def rounded(self, rows: Tensor) -> Tensor:
        """A matrix's rows, as the engine looks them up."""

    @abstractmethod
    def linear(self, x: Tensor, sources: Sequence[Source], add: Tensor | None) -> Tensor: ...

    @abstractmethod
    def multiplier(self, weight: Tensor) -> Product:
        """Packs once, for many products. An output's bits do not depend on which other rows are there."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def swiglu(self, x: Tensor, activation: str) -> Tensor: ...

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor) -> Tensor: ...

    @abstractmethod
    def route(self, logits: Tensor, spec: ExpertsSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each token's experts, in int32, and their weights: [tokens, per_token] each."""

    @abstractmethod
    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """The weighted sum of each token's experts, whose stacked matrices are not yet rounded."""

    @abstractmethod
    def gated_delta(
        self, x: Tensor, lengths: list[int], config: ModelConfig, spec: DeltaSpec, *weights: Tensor
    ) -> Tensor:
        """`weights` are conv1d's, A_log, dt_bias and the norm's."""

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        lengths: list[int],
        config: ModelConfig,
        spec: AttentionSpec,
        norms: Sequence[Tensor],
    ) -> Tensor: ...

    @abstractmethod
    def log_softmax(self, z: Tensor) -> Tensor: ...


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
        self, x: Tensor, lengths: list[int], config: ModelConfig, spec: DeltaSpec, *weights: Tensor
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
        norms: Sequence[Tensor],
    ) -> Tensor:
        head_norms = [self._vector(norm) for norm in norms]
        y = self._kernels.attention(_floats(qkv), lengths, config, spec, head_norms, self._arithmetic)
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
