"""One forward pass for every family, over whichever `Ops` it is handed.

A device's ops build it into a program; the trainer's run it as autograd functions on the same kernels.
Weights go by the names that they have in a transformers model. `tests/reference/` defines each op's bits.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from typing import Protocol, TypeVar

from trueroll.models.config import ModelConfig
from trueroll.models.specs import AttentionSpec, DeltaSpec, ExpertsSpec, MlpSpec
from trueroll.models.weights import EMBEDDING, NORMS, projections

T = TypeVar("T")  # [tokens, width], in float32
Columns = tuple[int, ...]


class Ops(Protocol[T]):
    """What is rounded, and in which order each sum is taken, is the arithmetic's business.

    Any op may read any value, and a value may be read more than once.
    """

    def embed(self, table: str) -> T: ...

    def rms_norm(self, x: T, norm: str) -> T:
        """With the config's `centered_norms`, the weight is 1 + weight. So are those of `head_norms`."""

    def linear(self, x: T, *projections: str, add: T | None = None) -> T:
        """The projections' outputs side by side: (x @ weight.T + bias) + add."""

    def swiglu(self, x: T, *projections: str) -> T:
        """The config's activation of the first half of linear(x, *projections), times the second half."""

    def attention(self, qkv: T, layer: int, head_norms: tuple[str, str] | None, outputs_only: bool) -> T:
        """Norms and rotates query and key heads, and attends; with `outputs_only`, as `outputs` selects."""

    def gated_delta(self, x: T, layer: int, module: str) -> T:
        """x is q, k, v, z, b and a. Reads the module's conv1d.weight, A_log, dt_bias and norm.weight."""

    def experts(self, x: T, layer: int, router: str, experts: str) -> T:
        """Routes each token, and sums its experts' weighted outputs. It is given every token of a batch.

        Reads the router's weight (and e_score_correction_bias), and the experts' gate_up_proj and down_proj.
        """

    def with_features(self, x: T, level: int) -> T:
        """Level 0 of an image's features replaces the rows of its tokens; a later level is added to them.

        x is not read again.
        """

    def outputs(self, x: T) -> T:
        """The rows of the tokens that need logits. x is not read again."""

    def columns(self, x: T, indices: Columns) -> T:
        """x[:, indices]"""

    def concat(self, *parts: T) -> T:
        """Side by side."""

    def scale(self, x: T, factor: float) -> T:
        """x * float32(factor)"""

    def add(self, x: T, y: T) -> T: ...

    def gate(self, x: T, gates: T) -> T:
        """x * sigmoid(gates), which are as wide as x or of width 1."""


def forward(
    ops: Ops[T], config: ModelConfig, run_layer: Callable[..., T] | None = None, *, images: bool = False
) -> T:
    """The hidden states that the output layer reads: [outputs, hidden]. A trainer may wrap `layer`.

    Without `images`, no token may stand for a part of an image, and `with_features` is never called.
    """
    levels = 1 + len(config.tower.deepstack) if images and config.tower else 0
    h = _scaled(ops, ops.embed(EMBEDDING), config.embedding_scale)
    for index in range(config.num_hidden_layers):
        if index < levels:
            h = ops.with_features(h, index)
        h = (run_layer or layer)(ops, config, index, h)
    return _scaled(ops, ops.rms_norm(h, "model.norm"), config.output_scale)


def layer(ops: Ops[T], config: ModelConfig, index: int, h: T) -> T:
    name, attention, mlp = f"model.layers.{index}", config.layers[index].attention, config.layers[index].mlp
    last = index == config.num_hidden_layers - 1
    # In the last layer, a token that needs no logits only leaves its KV, unless a router is yet to see it.
    early = last and isinstance(attention, AttentionSpec) and not attention.gated and isinstance(mlp, MlpSpec)
    before_attention, after_attention, before_mlp, after_mlp = NORMS[config.norms]

    def normed(x: T, norm: str | None) -> T:
        return x if norm is None else ops.rms_norm(x, f"{name}.{norm}")

    def joined(h: T, x: T, projection: str | None, norm: str | None) -> T:
        """h + norm(projection(x)) * residual_scale"""
        if projection and norm is None and config.residual_scale == 1:
            return ops.linear(x, projection, add=h)
        y = ops.linear(x, projection) if projection else x
        return ops.add(h, _scaled(ops, normed(y, norm), config.residual_scale))

    x = normed(h, before_attention)
    if isinstance(attention, DeltaSpec):
        y = _gated_delta(ops, attention, index, x)
        h = joined(h, y, f"{name}.linear_attn.out_proj", after_attention)
    else:
        y = _attention(ops, config, attention, index, x, early)
        h = joined(ops.outputs(h) if early else h, y, f"{name}.self_attn.o_proj", after_attention)

    x = normed(h, before_mlp)
    if isinstance(mlp, ExpertsSpec):
        h = joined(h, _experts(ops, mlp, index, x), None, after_mlp)
    else:
        h = joined(h, ops.swiglu(x, *projections(name, mlp)), f"{name}.{mlp.module}.down_proj", after_mlp)
    return ops.outputs(h) if last and not early else h


def _attention(ops: Ops[T], config: ModelConfig, spec: AttentionSpec, index: int, x: T, early: bool) -> T:
    name = f"model.layers.{index}"
    modules, norms = projections(name, spec), (f"{name}.self_attn.q_norm", f"{name}.self_attn.k_norm")
    head_norms = norms if spec.head_norms else None
    if spec.width_norms:
        q, k, v = (ops.linear(x, module) for module in modules)
        qkv = ops.concat(ops.rms_norm(q, norms[0]), ops.rms_norm(k, norms[1]), v)
    else:
        qkv = ops.linear(x, *modules)
    if not spec.gated:
        return ops.attention(qkv, index, head_norms, early)
    heads, gates = _gated_columns(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    y = ops.attention(ops.columns(qkv, heads), index, head_norms, False)
    return ops.gate(y, ops.columns(qkv, gates))


def _gated_delta(ops: Ops[T], spec: DeltaSpec, index: int, x: T) -> T:
    name = f"model.layers.{index}"
    inputs = ops.linear(x, *projections(name, spec))
    if spec.interleaved:
        inputs = ops.columns(inputs, _delta_columns(spec))
    return ops.gated_delta(inputs, index, f"{name}.linear_attn")


def _experts(ops: Ops[T], spec: ExpertsSpec, index: int, x: T) -> T:
    name = f"model.layers.{index}"
    routed = ops.experts(x, index, f"{name}.{spec.router}", f"{name}.{spec.module}")
    if spec.shared is None:
        return routed
    inner, down = ops.swiglu(x, *projections(name, spec.shared)), f"{name}.{spec.shared.module}.down_proj"
    if spec.shared_gate is None:
        return ops.linear(inner, down, add=routed)
    return ops.add(routed, ops.gate(ops.linear(inner, down), ops.linear(x, f"{name}.{spec.shared_gate}")))


def _scaled(ops: Ops[T], x: T, factor: float) -> T:
    return x if factor == 1 else ops.scale(x, factor)


@cache
def _gated_columns(heads: int, kv_heads: int, dim: int) -> tuple[Columns, Columns]:
    """Where the queries, keys and values lie, and where the gates."""
    queries, gates = _parts(0, heads, dim, dim)
    return (*queries, *range(2 * heads * dim, 2 * (heads + kv_heads) * dim)), gates


@cache
def _delta_columns(spec: DeltaSpec) -> Columns:
    group = spec.value_heads // spec.key_heads
    qkvz = _parts(0, spec.key_heads, *[spec.key_dim] * 2, *[group * spec.value_dim] * 2)
    ba = _parts(spec.conv_width + spec.output_width, spec.key_heads, group, group)
    return tuple(column for part in (*qkvz, *ba) for column in part)


def _parts(start: int, heads: int, *widths: int) -> list[Columns]:
    """The columns of each part, where from `start` on each head has all its parts side by side."""
    *offsets, stride = accumulate(widths, initial=0)
    return [
        tuple(start + head * stride + offset + i for head in range(heads) for i in range(width))
        for offset, width in zip(offsets, widths, strict=True)
    ]
