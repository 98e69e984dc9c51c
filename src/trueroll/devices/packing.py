"""From a checkpoint and an adapter to the weights that a device's kernels hold."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.devices.edits import Array
from trueroll.models import ModelConfig, TowerSpec, tower
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.checkpoint import check_adapters
from trueroll.models.fingerprint import Fingerprint
from trueroll.models.tower_weights import tower_shapes
from trueroll.models.views import View
from trueroll.models.weights import ROUTER_BIAS, bias_of, weight_shapes

Names = tuple[str, ...]  # The tensors that one matrix stacks.
# For each of those: its rows' checksums, and faults, of which one is not 0 if a weight is not finite.
Checks = list[tuple[Array, Array]]


class TowerWeights(NamedTuple):
    matrices: dict[tuple[str, ...], Any]  # By the modules that each stacks.
    norms: dict[str, tuple[Array, Array]]  # A weight and a bias.


class Packer(ABC):
    """Packs each tensor when the forward pass first asks for it. `finish` then checks them all.

    Models that are packed from one base share the matrices that their adapters leave alone.
    """

    def __init__(
        self, config: ModelConfig, base: BaseWeights, adapter: Adapter, tower: TowerSpec | None = None
    ) -> None:
        """It packs the decoder, or else the `tower`."""
        if config.tower:
            adapter = adapter.part(tower=tower is not None)
        whole = base.checkpoint().with_tensors(adapter.tensors)
        self._checkpoint = whole.tower(tower) if tower else whole.text(config)
        self._shapes = tower_shapes(tower) if tower else weight_shapes(config)
        check_adapters(adapter.factors, self._shapes)
        self.buffers: dict[str, NDArray[Any]] = {}  # `finish` fills it.
        self._checks: dict[str, tuple[Array, ...]] = {}  # By name: a vector itself, or a matrix's checks.
        self._config, self._factors = config, adapter.factors
        self._adapted = {*adapter.factors, *adapter.tensors}
        self._shared_matrices = base.shared_matrices
        self._own_matrices: dict[Names, Any] = {}

    def matrix(self, *modules: str, gated: bool = False) -> Any:
        return self._packed(tuple(f"{module}.weight" for module in modules), gated)

    def expert_matrices(self, module: str) -> tuple[Any, Any]:
        return self._packed((f"{module}.gate_up_proj",), True), self._packed((f"{module}.down_proj",), False)

    def vector(self, name: str) -> Array:
        """None if the model has no such tensor."""
        if name not in self._shapes:
            return None
        vector = self._copy_vector(name)
        self._checks[name] = (vector,)
        return vector

    def norm(self, module: str) -> Array:
        weight = self.vector(f"{module}.weight")
        return weight + 1 if self._config.centered_norms else weight

    def finish(self) -> Fingerprint:
        """Refuses weights that are not finite."""
        fingerprint = Fingerprint(self._config, self._checkpoint.name)
        on_host = iter(self._download([array for arrays in self._checks.values() for array in arrays]))
        for name, arrays in self._checks.items():
            values, is_vector = next(on_host), len(arrays) == 1
            is_finite = np.isfinite(values).all() if is_vector else not np.any(next(on_host))
            fingerprint.add(name, values, bool(is_finite))
            if name.endswith(ROUTER_BIAS):
                self.buffers[name] = values.copy()
        return fingerprint

    def _download(self, arrays: list[Array]) -> list[NDArray[Any]]:
        return arrays

    @abstractmethod
    def _copy_vector(self, name: str) -> Array:
        """In float32. It is a copy, since the trainer goes on changing its own."""

    @abstractmethod
    def _pack(self, names: Names, biases: list[Array | None], gated: bool) -> tuple[Any, Checks]:
        """The tensors are merged with their LoRA factors first."""

    def _packed(self, names: Names, gated: bool) -> Any:
        biases = [self.vector(bias_of(name)) for name in names]
        matrices = self._shared_matrices if self._is_shared(names) else self._own_matrices
        if names not in matrices:
            matrices[names] = self._pack(names, biases, gated)
        matrix, checks = matrices[names]
        self._checks.update(zip(names, checks, strict=True))
        return matrix

    def _is_shared(self, names: Names) -> bool:
        return self._adapted.isdisjoint([*names, *map(bias_of, names)])


def pack_tower(packer: Packer, spec: TowerSpec) -> TowerWeights:
    ops = _TowerPacking(packer)
    tower.forward(ops, spec, View(np.empty((spec.merge**2, 0), np.float32), spec.merge, spec.merge))
    return ops.weights


class _TowerPacking:
    """`tower.TowerOps` that compute nothing: each packs the weights that it would read."""

    def __init__(self, packer: Packer) -> None:
        self._packer, self.weights = packer, TowerWeights({}, {})

    def embed(self, table: str, ids: NDArray[np.int32]) -> None:
        self.linear(None, table)

    def linear(self, x: None, *projections: str, add: None = None) -> None:
        self.weights.matrices[projections] = self._packer.matrix(*projections)

    def layer_norm(self, x: None, norm: str) -> None:
        self.weights.norms[norm] = self._packer.vector(f"{norm}.weight"), self._packer.vector(f"{norm}.bias")

    def _weightless(self, *arguments: Any, **options: Any) -> None:
        pass

    constant = gelu = attention = merge = concat = scale_rows = add = _weightless
