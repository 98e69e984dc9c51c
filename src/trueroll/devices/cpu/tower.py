"""A vision tower on the host. Its ops are few and large, so each is a call of its own into the C++ core."""

import numpy as np

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats, Ints
from trueroll.devices.cpu.kernels import Kernels
from trueroll.devices.packing import TowerWeights
from trueroll.models.specs import TowerSpec
from trueroll.models.tower import Gelu


class CpuTowerOps:
    """`tower.TowerOps` on NumPy arrays. Copies, and single sums and products, are NumPy's."""

    def __init__(
        self, kernels: Kernels, arithmetic: Arithmetic, spec: TowerSpec, weights: TowerWeights
    ) -> None:
        self._kernels, self._arithmetic, self._spec, self._weights = kernels, arithmetic, spec, weights

    def constant(self, values: Floats) -> Floats:
        return values

    def embed(self, table: str, ids: Ints) -> Floats:
        return self._kernels.embed(ids, self._weights.matrices[table,])

    def linear(self, x: Floats, *projections: str, add: Floats | None = None) -> Floats:
        return self._kernels.linear(x, self._weights.matrices[projections], add=add)

    def layer_norm(self, x: Floats, norm: str) -> Floats:
        weight, bias = self._weights.norms[norm]
        return self._kernels.layer_norm(x, weight, bias, self._spec.norm_eps, self._arithmetic)

    def gelu(self, x: Floats, kind: Gelu) -> Floats:
        return self._kernels.gelu(x, kind, self._arithmetic, out=x)

    def attention(self, qkv: Floats, positions: Ints) -> Floats:
        return self._kernels.attend_both_ways(qkv, positions, self._spec, self._arithmetic)

    def merge(self, x: Floats, count: int) -> Floats:
        return x.reshape(len(x) // count, -1)

    def concat(self, *parts: Floats) -> Floats:
        return np.hstack(parts)

    def scale_rows(self, x: Floats, factors: Floats) -> Floats:
        return x * factors[:, None]

    def add(self, x: Floats, y: Floats) -> Floats:
        return x + y
