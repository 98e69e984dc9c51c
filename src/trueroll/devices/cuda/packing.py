"""A checkpoint's tensors as the kernels hold them. Those that are on the GPU already never leave it."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trueroll.devices.cuda import ops
from trueroll.devices.cuda.launch import host_tensor, upload_in_parts
from trueroll.devices.packing import Checks, Names, Packer
from trueroll.models import ModelConfig, TowerSpec
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.weights import DELTA_WEIGHTS, ROUTER_BIAS


class Weights(NamedTuple):
    matrices: dict[tuple[str, ...], ops.Matrix]  # By the modules that each stacks.
    norms: dict[str, Tensor]
    deltas: dict[str, list[Tensor]]
    experts: dict[str, tuple[ops.Matrix, ops.Matrix, Tensor | None]]  # gate_up, down, and the router's bias.


def tensors_of(packed: object) -> list[Tensor]:
    """Of a decoder's or a tower's weights."""
    return [leaf for leaf in tree_leaves(packed) if isinstance(leaf, Tensor)]


class CudaPacker(Packer):
    """`decoder.Ops` that compute nothing: each packs the weights that it would read."""

    def __init__(
        self,
        config: ModelConfig,
        base: BaseWeights,
        adapter: Adapter,
        device: torch.device,
        tower: TowerSpec | None = None,
    ) -> None:
        super().__init__(config, base, adapter, tower)
        self.weights, self._device = Weights({}, {}, {}, {}), device

    def embed(self, table: str) -> None:
        self.linear(None, table)

    def rms_norm(self, x: None, norm: str) -> None:
        self.weights.norms[norm] = self.norm(norm)

    def linear(self, x: None, *projections: str, add: None = None) -> None:
        self.weights.matrices[projections] = self.matrix(*projections)

    def swiglu(self, x: None, *projections: str) -> None:
        self.weights.matrices[projections] = self.matrix(*projections, gated=True)

    def attention(
        self, qkv: None, layer: int, head_norms: tuple[str, str] | None, outputs_only: bool
    ) -> None:
        for norm in head_norms or ():
            self.rms_norm(None, norm)

    def gated_delta(self, x: None, layer: int, module: str) -> None:
        self.weights.deltas[module] = [self.vector(f"{module}.{name}") for name in DELTA_WEIGHTS]

    def experts(self, x: None, layer: int, router: str, experts: str) -> None:
        self.linear(None, router)
        bias = self.vector(f"{router}.{ROUTER_BIAS}")
        self.weights.experts[experts] = (*self.expert_matrices(experts), bias)

    def _weightless(self, *arguments: object) -> None:
        pass

    outputs = with_features = columns = concat = scale = add = gate = _weightless

    def _copy_vector(self, name: str) -> Tensor:
        return self._tensor(self._checkpoint.tensor(name)).to(torch.float32, copy=True).contiguous()

    def _pack(self, names: Names, biases: list[Tensor | None], gated: bool) -> tuple[ops.Matrix, Checks]:
        matrix = ops.pack([self._merged(name) for name in names], biases, gated=gated)
        checks = [(own[:, 0], own[:, 1]) for own in matrix.checks]
        return matrix._replace(checks=[]), checks

    def _download(self, arrays: list[Tensor]) -> list[NDArray[Any]]:
        """In one copy, which is the only time that packing waits for the GPU."""
        words = torch.cat([array.flatten().view(torch.int32) for array in arrays]).cpu().numpy()
        parts = np.split(words, np.cumsum([array.numel() for array in arrays[:-1]]))
        return [
            part.view(np.float32 if array.is_floating_point() else np.int32).reshape(array.shape)
            for part, array in zip(parts, arrays, strict=True)
        ]

    def _merged(self, name: str) -> Tensor:
        weight = self._tensor(self._checkpoint.tensor(name))
        if name not in self._factors:
            return weight
        a, b, scale = self._factors[name]
        return ops.merge_lora(weight, self._tensor(a), self._tensor(b), scale)

    def _tensor(self, source: Any) -> Tensor:
        if isinstance(source, Tensor):
            tensor = source.detach()
        elif (array := np.asarray(source)).dtype == ml_dtypes.bfloat16:
            tensor = host_tensor(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = host_tensor(array)
        return tensor.to(self._device) if tensor.is_cuda else upload_in_parts(tensor, self._device)
