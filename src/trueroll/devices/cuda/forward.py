"""The forward pass. It only allocates and launches, and never waits for the GPU, so a graph can record it."""

from typing import NamedTuple

import torch
from torch import Tensor

from trueroll.devices.base import Model
from trueroll.devices.cuda import ops
from trueroll.devices.cuda.cache import Stores
from trueroll.devices.cuda.delta import cached_delta
from trueroll.devices.cuda.experts import mix_experts, route
from trueroll.devices.cuda.layout import Layout
from trueroll.devices.cuda.packing import Weights
from trueroll.devices.cuda.paged import paged_attention
from trueroll.devices.tensor_kernels import column_indices
from trueroll.models import ModelConfig, decoder


class Result(NamedTuple):
    outputs: Tensor
    routing: Tensor | None  # [tokens, layers with experts, k]


class ImageRows(NamedTuple):
    """The tokens that stand for parts of images, and the features of each."""

    rows: Tensor
    features: Tensor


def forward(model: Model, stores: Stores, layout: Layout, images: ImageRows | None = None) -> Result:
    step = _Ops(model.config, model.packed, stores, layout, images)
    outputs = step.plain(decoder.forward(step, model.config, images=images is not None))
    return Result(outputs, torch.stack(step.routing, 1) if step.routing else None)


class _Value(NamedTuple):
    rows: Tensor
    norm: Tensor | None = None  # The weight of an RMS norm that is still due. The next matmul applies it.


class _Ops:
    """Copies, and single sums and products, are torch's: IEEE leaves those one value."""

    def __init__(
        self, config: ModelConfig, weights: Weights, stores: Stores, layout: Layout, images: ImageRows | None
    ) -> None:
        self._config, self._weights, self._layout, self._images = config, weights, layout, images
        self._rope_axes = config.tower.decoder_rope_axes if config.tower else ()
        self._kv, self._states, self._eps = stores.kv, stores.states, config.rms_norm_eps
        self.routing: list[Tensor] = []

    def plain(self, x: _Value) -> Tensor:
        return x.rows if x.norm is None else ops.rms_norm(x.rows, x.norm, self._eps)

    def embed(self, table: str) -> _Value:
        return _Value(ops.embed(self._layout.token_ids, self._weights.matrices[table,]))

    def rms_norm(self, x: _Value, norm: str) -> _Value:
        return _Value(self.plain(x), self._weights.norms[norm])

    def linear(self, x: _Value, *projections: str, add: _Value | None = None) -> _Value:
        matrix, residual = self._weights.matrices[projections], None if add is None else self.plain(add)
        return _Value(ops.linear(self._operand(x), matrix, add=residual))

    def swiglu(self, x: _Value, *projections: str) -> _Value:
        matrix = self._weights.matrices[projections]
        return _Value(ops.linear(self._operand(x), matrix, activation=self._config.activation))

    def attention(
        self, qkv: _Value, layer: int, head_norms: tuple[str, str] | None, outputs_only: bool
    ) -> _Value:
        norms = [self._weights.norms[norm] for norm in head_norms or ()]
        spec = self._config.attention_layers[layer]
        arguments = self.plain(qkv), self._layout, self._kv[layer], self._config, spec, norms
        y = _Value(paged_attention(*arguments, self._rope_axes))
        return self.outputs(y) if outputs_only else y

    def gated_delta(self, x: _Value, layer: int, module: str) -> _Value:
        spec, weights = self._config.delta_layers[layer], self._weights.deltas[module]
        return _Value(
            cached_delta(self.plain(x), self._layout, self._states[layer], spec, weights, self._eps)
        )

    def experts(self, x: _Value, layer: int, router: str, experts: str) -> _Value:
        spec, operand = self._config.expert_layers[layer], self._operand(x)
        gate_up, down, bias = self._weights.experts[experts]
        ids, weights = route(ops.linear(operand, self._weights.matrices[router,]), spec, bias)
        self.routing.append(ids)
        return _Value(mix_experts(operand, ids, weights, gate_up, down, self._layout.full.slots))

    def with_features(self, x: _Value, level: int) -> _Value:
        assert self._images
        h, (rows, features) = self.plain(x), self._images
        own = features.split(h.shape[1], 1)[level]
        h[rows] = h[rows] + own if level else own  # `index_add_` would flush denormals.
        return _Value(h)

    def outputs(self, x: _Value) -> _Value:
        if self._layout.shape.outputs is None:
            return x
        return x._replace(rows=x.rows.index_select(0, self._layout.output_rows))

    def columns(self, x: _Value, indices: decoder.Columns) -> _Value:
        return _Value(self.plain(x).index_select(1, column_indices(indices, x.rows.device)))

    def concat(self, *parts: _Value) -> _Value:
        return _Value(torch.cat([self.plain(part) for part in parts], 1))

    def scale(self, x: _Value, factor: float) -> _Value:
        return _Value(self.plain(x) * factor)

    def add(self, x: _Value, y: _Value) -> _Value:
        return _Value(self.plain(x) + self.plain(y))

    def gate(self, x: _Value, gates: _Value) -> _Value:
        return _Value(ops.gate(self.plain(x), self.plain(gates)))

    def _operand(self, x: _Value) -> ops.Operand:
        return ops.to_operand(x.rows, x.norm, self._eps)
