"""The C++ core, and a model's specs in its terms."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.core import TruerollError
from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Floats
from trueroll.models import AttentionSpec, DeltaSpec, ExpertsSpec, ModelConfig, TowerSpec

try:
    native: Any = import_module("trueroll.devices.cpu._native")
except ModuleNotFoundError:
    raise TruerollError(
        "trueroll's kernels are not built. In a clone, run: pip install . (it needs a C++ compiler)."
    ) from None


class Matrix(NamedTuple):
    """Packed weights."""

    packed: Any
    checksums: list[NDArray[np.uint32]]  # Per part and row, of the values as they are held.
    finite: list[bool]  # Per part.


def native_dtype(arithmetic: Arithmetic) -> Any:
    return native.Dtype[arithmetic.dtype]


def attention(config: ModelConfig, spec: AttentionSpec, place: int, head_norms: Sequence[Floats]) -> Any:
    """`place` is the layer's in its store. `head_norms` are the query's and the key's, or none."""
    norms = [norm.tolist() for norm in head_norms] or [[], []]
    axes = config.tower.decoder_rope_axes if config.tower else ()
    heads, rope = config.num_attention_heads, native.Rope(spec.rope_frequencies, spec.rope_factor, axes)
    return native.AttentionLayer(
        place, heads, spec.window, rope, spec.score_divisor, *norms, config.rms_norm_eps
    )


def tower_attention(spec: TowerSpec) -> Any:
    rope = native.Rope(spec.rope_frequencies, 1, spec.rope_axes)
    return native.AttentionLayer(0, spec.heads, 0, rope, math.sqrt(spec.head_dim), [], [], 0)


def delta_shape(spec: DeltaSpec) -> Any:
    return native.DeltaShape(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.conv_size)


def delta(config: ModelConfig, spec: DeltaSpec, place: int, weights: Sequence[Floats]) -> Any:
    """`weights` are conv1d.weight, A_log, dt_bias and norm.weight, as a checkpoint has them."""
    vectors = [weight.T.ravel().tolist() for weight in weights]  # The convolution's go tap by tap.
    return native.DeltaLayer(place, delta_shape(spec), *vectors, config.rms_norm_eps)


def router(spec: ExpertsSpec, bias: Floats | None) -> Any:
    groups, biases = (spec.groups, spec.groups_per_token), [] if bias is None else bias.tolist()
    return native.Router(spec.per_token, spec.renormalize, spec.sigmoid, *groups, spec.scaling, biases)


def experts(gate_up: Sequence[Matrix], down: Sequence[Matrix]) -> list[Any]:
    return [native.Expert(first.packed, second.packed) for first, second in zip(gate_up, down, strict=True)]
