"""A checkpoint's tensors as the kernels hold them."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats
from trueroll.devices.cpu.kernels import Kernels, weight_memory
from trueroll.devices.cpu.layers import Matrix
from trueroll.host.resources import require_memory
from trueroll.models import Adapters, Checkpoint, Fingerprint, ModelConfig, Sharing
from trueroll.models.checkpoint import as_array, check_adapters
from trueroll.models.weights import is_matrix, weight_shapes


class Packer:
    """Packs each tensor when the forward pass first asks for it, and adds it to the fingerprint."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        arithmetic: Arithmetic,
        kernels: Kernels,
        adapters: Adapters,
        sharing: Sharing,
    ) -> None:
        checkpoint.check(config)
        check_adapters(adapters, config)
        require_memory(checkpoint.held_bytes(config, arithmetic, sharing.reused()), "the weights")
        self.fingerprint = Fingerprint(config, checkpoint.name)
        self._checkpoint, self._adapters, self._sharing = checkpoint, adapters, sharing
        self._arithmetic, self._kernels = arithmetic, kernels
        self._shapes = weight_shapes(config)
        self._matrices: dict[tuple[str, ...], Matrix] = {}
        self._memory = weight_memory(
            [shape for name, shape in self._shapes.items() if is_matrix(name, shape)], arithmetic
        )

    def matrix(self, *modules: str, gated: bool = False) -> Matrix:
        if modules not in self._matrices:
            pack = partial(self._pack, modules, gated)
            self._matrices[modules] = self._sharing.matrix(modules, self.fingerprint, pack)
        return self._matrices[modules]

    def experts(self, module: str) -> tuple[list[Matrix], list[Matrix]]:
        """Each expert's gate_up_proj, and each one's down_proj."""

        def stack(name: str, gated: bool) -> list[Matrix]:
            return self._sharing.matrix(name, self.fingerprint, partial(self._pack_experts, name, gated))

        return stack(f"{module}.gate_up_proj", gated=True), stack(f"{module}.down_proj", gated=False)

    def _pack(self, modules: tuple[str, ...], gated: bool) -> Matrix:
        names = [f"{module}.weight" for module in modules]
        biases = [self.vector(m, "bias") if f"{m}.bias" in self._shapes else None for m in modules]
        parts = [self._merged(name, self._checkpoint.read(name)) for name in names]
        matrix = self._kernels.pack(parts, self._arithmetic, biases, gated=gated, memory=self._memory)
        for name, checksums, finite in zip(names, matrix.checksums, matrix.finite, strict=True):
            self.fingerprint.add(name, checksums, finite)
        return matrix

    def _pack_experts(self, name: str, gated: bool) -> list[Matrix]:
        matrices = []
        for expert, weight in enumerate(self._checkpoint.experts(name)):
            merged = self._merged(name, as_array(weight), expert)
            matrices.append(self._kernels.pack([merged], self._arithmetic, gated=gated, memory=self._memory))
        checksums = np.concatenate([matrix.checksums[0] for matrix in matrices])
        self.fingerprint.add(name, checksums, all(matrix.finite[0] for matrix in matrices))
        return matrices

    def vector(self, module: str, kind: str = "weight") -> Floats:
        name = f"{module}.{kind}"
        values = self._kernels.vector(self._checkpoint.read(name), self._arithmetic)
        self.fingerprint.add(name, values, bool(np.isfinite(values).all()))
        return values

    def _merged(self, name: str, weight: NDArray[Any], *expert: int) -> NDArray[Any]:
        if name not in self._adapters:
            return weight
        a, b, scale = self._adapters[name]
        return self._kernels.merge_lora(weight, as_array(a)[expert], as_array(b)[expert], scale)
