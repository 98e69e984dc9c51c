"""A checkpoint's tensors as the C++ core holds them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats
from trueroll.devices.cpu.kernels import Kernels, weight_memory
from trueroll.devices.packing import Checks, Names, Packer
from trueroll.host.resources import require_memory
from trueroll.models import ModelConfig, TowerSpec
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.checkpoint import as_array
from trueroll.models.weights import is_matrix


class CpuPacker(Packer):
    """Stacked experts become a list, with a matrix for each expert."""

    def __init__(
        self,
        config: ModelConfig,
        base: BaseWeights,
        adapter: Adapter,
        arithmetic: Arithmetic,
        kernels: Kernels,
        tower: TowerSpec | None = None,
    ) -> None:
        super().__init__(config, base, adapter, tower)
        reused = {name for names in self._shared_matrices if self._is_shared(names) for name in names}
        require_memory(self._checkpoint.held_bytes(self._shapes.keys() - reused, arithmetic), "the weights")
        self._arithmetic, self._kernels = arithmetic, kernels
        matrix_shapes = [shape for name, shape in self._shapes.items() if is_matrix(name, shape)]
        self._memory = weight_memory(matrix_shapes, arithmetic)

    def _copy_vector(self, name: str) -> Floats:
        return self._kernels.vector(self._checkpoint.read(name), self._arithmetic)

    def _pack(self, names: Names, biases: list[Floats | None], gated: bool) -> tuple[Any, Checks]:
        if len(self._shapes[names[0]]) == 3:
            return self._pack_experts(names[0], gated)
        parts = [self._merged(name, self._checkpoint.read(name)) for name in names]
        matrix = self._kernels.pack(parts, self._arithmetic, biases, gated=gated, memory=self._memory)
        return matrix, [
            (sums, not finite) for sums, finite in zip(matrix.checksums, matrix.finite, strict=True)
        ]

    def _pack_experts(self, name: str, gated: bool) -> tuple[Any, Checks]:
        matrices = []
        for expert, weight in enumerate(self._checkpoint.experts(name)):
            merged = self._merged(name, as_array(weight), expert)
            matrices.append(self._kernels.pack([merged], self._arithmetic, gated=gated, memory=self._memory))
        checksums = np.concatenate([matrix.checksums[0] for matrix in matrices])
        return matrices, [(checksums, not all(matrix.finite[0] for matrix in matrices))]

    def _merged(self, name: str, weight: NDArray[Any], *expert: int) -> NDArray[Any]:
        if name not in self._factors:
            return weight
        a, b, scale = self._factors[name]
        return self._kernels.merge_lora(weight, as_array(a)[expert], as_array(b)[expert], scale)
