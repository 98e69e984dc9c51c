"""One forward pass for every vision tower, over whichever `TowerOps` it is handed.

It takes one `View` at a time: a tile of SmolVLM's, or a whole image of Qwen's. So an image's features depend
on nothing but its pixels. `tests/reference/` defines each op's bits.
"""

from collections.abc import Callable
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from trueroll.models.specs import TowerSpec
from trueroll.models.tower_weights import (
    MODULES,
    QWEN_DEEPSTACK_MERGERS,
    QWEN_MERGER,
    SIGLIP_NORM,
    SIGLIP_PROJECTION,
)
from trueroll.models.views import View, patch_positions, table_taps

T = TypeVar("T")  # [rows, width], in float32
Gelu = Literal["tanh", "erf"]

# Either GELU is x * sigmoid(x * p(x * x)). These are the coefficients of p, the highest first. The one for
# erf is a fit, which stays within 1e-7 of x * Phi(x).
GELU_POLYNOMIALS: dict[Gelu, tuple[float, ...]] = {
    "tanh": (0.07135481627, 1.595769122),
    "erf": (
        3.6187282e-09,
        -2.672938e-07,
        7.946228e-06,
        -0.00011055589,
        -6.5909495e-05,
        0.07266782,
        1.5957689,
    ),
}


class TowerOps(Protocol[T]):
    """NumPy arrays among the arguments are made on the host, and no gradient flows to them."""

    def constant(self, values: NDArray[np.float32]) -> T: ...

    def embed(self, table: str, ids: NDArray[np.int32]) -> T:
        """These rows of the table, rounded as the decoder's embedding is."""

    def linear(self, x: T, *projections: str, add: T | None = None) -> T:
        """The projections' outputs side by side: (x @ weight.T + bias) + add."""

    def layer_norm(self, x: T, norm: str) -> T:
        """The RMS norm of x less its mean, plus the norm's bias."""

    def gelu(self, x: T, kind: Gelu) -> T:
        """x is not read again."""

    def attention(self, qkv: T, positions: NDArray[np.int32]) -> T:
        """Every query sees every key, once both are rotated by `positions`. qkv is not read again."""

    def merge(self, x: T, count: int) -> T:
        """Each `count` rows side by side, as one: a reshape."""

    def concat(self, *parts: T) -> T:
        """Side by side."""

    def scale_rows(self, x: T, factors: NDArray[np.float32]) -> T:
        """x * factors[:, None]"""

    def add(self, x: T, y: T) -> T: ...


def forward(ops: TowerOps[T], spec: TowerSpec, view: View, run_layer: Callable[..., T] | None = None) -> T:
    """The features of the view's tokens: [tokens, spec.feature_width]. A trainer may wrap `layer`."""
    positions, merged = patch_positions(spec, view.rows, view.columns), spec.merge**2
    learned = _learned_positions(ops, spec, view)
    h = ops.linear(ops.constant(view.patches), MODULES[spec.kind].patches, add=learned)
    deepstack: list[T] = []
    for index in range(spec.layers):
        h = (run_layer or layer)(ops, spec, index, h, positions)
        if index in spec.deepstack:
            merger = f"{QWEN_DEEPSTACK_MERGERS}.{len(deepstack)}"
            deepstack.append(_merger_mlp(ops, merger, ops.layer_norm(ops.merge(h, merged), f"{merger}.norm")))
    if spec.kind == "siglip":
        return ops.linear(ops.merge(ops.layer_norm(h, SIGLIP_NORM), merged), SIGLIP_PROJECTION)
    features = _merger_mlp(ops, QWEN_MERGER, ops.merge(ops.layer_norm(h, f"{QWEN_MERGER}.norm"), merged))
    return ops.concat(features, *deepstack)


def layer(ops: TowerOps[T], spec: TowerSpec, index: int, h: T, positions: NDArray[np.int32]) -> T:
    modules = MODULES[spec.kind]
    name, (before_attention, before_mlp), (up, down) = f"{modules.layers}.{index}", modules.norms, modules.mlp

    x = ops.layer_norm(h, f"{name}.{before_attention}")
    qkv = ops.linear(x, *(f"{name}.{projection}" for projection in modules.qkv))
    h = ops.linear(ops.attention(qkv, positions), f"{name}.{modules.output}", add=h)

    x = ops.layer_norm(h, f"{name}.{before_mlp}")
    return ops.linear(ops.gelu(ops.linear(x, f"{name}.{up}"), "tanh"), f"{name}.{down}", add=h)


def _learned_positions(ops: TowerOps[T], spec: TowerSpec, view: View) -> T:
    table = MODULES[spec.kind].positions
    first, *others = table_taps(spec, view.rows, view.columns)
    total = ops.scale_rows(ops.embed(table, first.ids), first.weights)
    for tap in others:
        total = ops.add(total, ops.scale_rows(ops.embed(table, tap.ids), tap.weights))
    return total


def _merger_mlp(ops: TowerOps[T], merger: str, x: T) -> T:
    return ops.linear(ops.gelu(ops.linear(x, f"{merger}.linear_fc1"), "erf"), f"{merger}.linear_fc2")
