"""`decoder.Ops` as autograd functions."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from trueroll.devices.prefix_tree import PrefixTree
from trueroll.devices.tensor_kernels import Source, TensorKernels, column_indices
from trueroll.models import ModelConfig
from trueroll.models.weights import DELTA_WEIGHTS, ROUTER_BIAS
from trueroll.train.delta import gated_delta
from trueroll.train.experts import mix, route
from trueroll.train.functions import Attend, Defined, Linear, RmsNorm, Swiglu, embed


class Features(NamedTuple):
    rows: Tensor  # The tree's rows that stand for a part of an image.
    values: Tensor  # [rows, the tower's feature_width]


class AutogradOps:
    """Over the rows of a prefix tree. What is one float32 operation is left to torch."""

    def __init__(
        self,
        kernels: TensorKernels,
        config: ModelConfig,
        sources: Mapping[str, Source],
        tree: PrefixTree,
        output_rows: Tensor,
        padding_id: int | None,
        router_logits: list[Tensor] | None,
        features: Features | None,
    ) -> None:
        self._kernels, self._config, self._sources, self._tree = kernels, config, sources, tree
        self._token_ids, self._padding_id = torch.from_numpy(tree.token_ids).to(kernels.device), padding_id
        self._output_rows, self._features = output_rows, features
        self._attention = kernels.attention(config, tree)
        self.router_logits = router_logits

    def embed(self, table: str) -> Tensor:
        return embed(self._kernels, self._sources[f"{table}.weight"], self._token_ids, self._padding_id)

    def rms_norm(self, x: Tensor, norm: str) -> Tensor:
        return RmsNorm.apply(self._kernels, x, self._norm_weight(norm), self._config.rms_norm_eps)

    def linear(self, x: Tensor, *projections: str, add: Tensor | None = None) -> Tensor:
        sources = (self._sources[f"{name}.weight"] for name in projections)
        return Linear.apply(self._kernels, x, add, *chain(*sources))

    def swiglu(self, x: Tensor, *projections: str) -> Tensor:
        return Swiglu.apply(self._kernels, self.linear(x, *projections), self._config.activation)

    def attention(
        self, qkv: Tensor, layer: int, head_norms: tuple[str, str] | None, outputs_only: bool
    ) -> Tensor:
        norms = [self._norm_weight(norm) for norm in head_norms or ()]
        normed = partial(_with_head_norms, self._kernels, self._config)
        y = Attend.apply(self._attention, self._config.attention_layers[layer], normed, qkv, *norms)
        return self.outputs(y) if outputs_only else y

    def gated_delta(self, x: Tensor, layer: int, module: str) -> Tensor:
        config, spec = self._config, self._config.delta_layers[layer]
        return Defined.apply(
            lambda x, *weights: self._kernels.gated_delta(x, self._tree, config, spec, weights),
            partial(gated_delta, tree=self._tree, spec=spec, eps=config.rms_norm_eps),
            x,
            *(self._sources[f"{module}.{name}"].weight for name in DELTA_WEIGHTS),
        )

    def experts(self, x: Tensor, layer: int, router: str, experts: str) -> Tensor:
        spec, logits = self._config.expert_layers[layer], self.linear(x, router)
        if self.router_logits is not None:
            self.router_logits.append(logits)
        bias = self._sources[f"{router}.{ROUTER_BIAS}"].weight if spec.sigmoid else None
        ids, weights = route(self._kernels, logits, spec, bias)
        gate_up, down = self._sources[f"{experts}.gate_up_proj"], self._sources[f"{experts}.down_proj"]
        return mix(self._kernels, x, ids, weights, [gate_up, down])

    def with_features(self, x: Tensor, level: int) -> Tensor:
        assert self._features
        rows, values = self._features
        own = values.split(x.shape[1], 1)[level]
        # On a GPU, index_add is atomic, and so would flush subnormal numbers to zero.
        return x.index_copy(0, rows, x.index_select(0, rows) + own if level else own)

    def outputs(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._output_rows)

    def columns(self, x: Tensor, indices: tuple[int, ...]) -> Tensor:
        return x.index_select(1, column_indices(indices, x.device))

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 1)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return Defined.apply(self._kernels.gate, lambda x, gates: x * gates.sigmoid(), x, gates)

    def _norm_weight(self, norm: str) -> Tensor:
        weight = self._sources[f"{norm}.weight"].weight
        return 1 + weight.float() if self._config.centered_norms else weight


def _with_head_norms(
    kernels: TensorKernels, config: ModelConfig, qkv: Tensor, norms: Sequence[Tensor]
) -> Tensor:
    dim, kv_width = config.head_dim, config.num_key_value_heads * config.head_dim
    *parts, values = qkv.split([config.num_attention_heads * dim, kv_width, kv_width], 1)
    normed = [
        RmsNorm.apply(kernels, part.reshape(-1, dim), norm, config.rms_norm_eps).view(part.shape)
        for part, norm in zip(parts, norms, strict=True)
    ]
    return torch.cat([*normed, values], 1)
