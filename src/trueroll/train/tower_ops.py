"""`tower.TowerOps` as autograd functions."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, pad, scaled_dot_product_attention

from trueroll.devices.tensor_kernels import Source, TensorKernels
from trueroll.devices.torch_kernels import rope_angles, rotated
from trueroll.models import TowerSpec
from trueroll.models.tower import Gelu
from trueroll.train.functions import Defined, Linear, embed

_APPROXIMATIONS = {"tanh": "tanh", "erf": "none"}  # torch's names for the two GELUs.


class AutogradTowerOps:
    """What is one float32 operation is left to torch."""

    def __init__(self, kernels: TensorKernels, spec: TowerSpec, sources: Mapping[str, Source]) -> None:
        self._kernels, self._spec, self._sources = kernels, spec, sources

    def constant(self, values: NDArray[Any]) -> Tensor:
        """A copy, since the backward pass reads it and the array may be a view of the trainer's tensor."""
        return torch.tensor(values, device=self._kernels.device)

    def embed(self, table: str, ids: NDArray[np.int32]) -> Tensor:
        return embed(self._kernels, self._sources[f"{table}.weight"], self.constant(ids).long(), None)

    def linear(self, x: Tensor, *projections: str, add: Tensor | None = None) -> Tensor:
        sources = (self._sources[f"{name}.weight"] for name in projections)
        return Linear.apply(self._kernels, x, add, *chain(*sources))

    def layer_norm(self, x: Tensor, norm: str) -> Tensor:
        source, eps = self._sources[f"{norm}.weight"], self._spec.norm_eps

        def definition(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return layer_norm(x, weight.shape, weight.float(), bias.float(), eps)

        def kernel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return self._kernels.layer_norm(x, weight, bias, eps)

        return Defined.apply(kernel, definition, x, source.weight, source.bias)

    def gelu(self, x: Tensor, kind: Gelu) -> Tensor:
        definition = partial(gelu, approximate=_APPROXIMATIONS[kind])
        return Defined.apply(lambda x: self._kernels.gelu(x, kind), definition, x)

    def attention(self, qkv: Tensor, positions: NDArray[np.int32]) -> Tensor:
        kernels, spec = self._kernels, self._spec
        definition = partial(_attend, positions=positions, spec=spec, dtype=kernels.backward_dtype)
        return Defined.apply(lambda qkv: kernels.attend_both_ways(qkv, positions, spec), definition, qkv)

    def merge(self, x: Tensor, count: int) -> Tensor:
        return x.reshape(len(x) // count, -1)

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def scale_rows(self, x: Tensor, factors: NDArray[np.float32]) -> Tensor:
        return x * self.constant(factors)[:, None]

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


def _attend(qkv: Tensor, positions: NDArray[np.int32], spec: TowerSpec, dtype: torch.dtype) -> Tensor:
    dim = spec.head_dim
    q, k, v = qkv.unflatten(1, (3, spec.heads, dim)).unbind(1)
    if spec.rope_frequencies:
        angles = rope_angles(
            torch.tensor(positions, device=qkv.device), spec.rope_frequencies, spec.rope_axes
        )
        q, k = rotated(q, angles), rotated(k, angles)
    # torch's fused kernels, which never hold all the scores, take [batch, heads, tokens, a multiple of 8].
    q, k, v = (pad(x.transpose(0, 1)[None].to(dtype), (0, -dim % 8)) for x in (q, k, v))
    y = scaled_dot_product_attention(q, k, v, scale=dim**-0.5)
    return y[0, ..., :dim].transpose(0, 1).flatten(1).float()
