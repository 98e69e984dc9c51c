"""A mixture of experts, in either arithmetic: all but the matmuls are single float32 operations."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tests.reference.chains import F32, Floats, exp, fused, swiglu, times_sigmoid, tree_sum
from trueroll.models import ExpertsSpec


def best(x: Floats, count: int) -> NDArray[np.bool_]:
    """Marks the largest of each row. Ties go to the lower index."""
    return np.argsort(np.argsort(-x, kind="stable")) < count


def route(logits: Floats, spec: ExpertsSpec, bias: Floats | None = None) -> tuple[NDArray[np.intp], Floats]:
    """Each token's experts, in the order of their ids, and their weights: [tokens, per_token] each."""
    if spec.sigmoid:
        scores = times_sigmoid(F32(1), logits)
        merits = scores if bias is None else scores + bias
    else:
        scores, merits = exp(logits - logits.max(1, keepdims=True)), logits
    if spec.groups_per_token < spec.groups:  # A group is as good as the sum of its best two.
        grouped = merits.reshape(len(logits), spec.groups, -1)
        allowed = best(np.sort(grouped)[..., -2:].sum(-1), spec.groups_per_token)
        merits = np.where(allowed[..., None], grouped, F32(-np.inf)).reshape(logits.shape)
    chosen = best(merits, spec.per_token)
    if spec.renormalize:
        scores = scores / (tree_sum(np.where(chosen, scores, F32(0))) + F32(1e-20))
    elif not spec.sigmoid:
        scores = scores / tree_sum(scores)
    ids = chosen.nonzero()[1].reshape(len(logits), spec.per_token)
    return ids, np.take_along_axis(scores, ids, 1) * F32(spec.scaling)


def mix(
    x: Floats,
    ids: NDArray[np.intp],
    weights: Floats,
    gate_up: Floats,
    down: Floats,
    linear: Callable[[Floats, Floats], Floats],
) -> Floats:
    """From 0, each token adds its experts' weighted outputs in the order of their ids."""
    y = np.zeros_like(x)
    for expert in np.unique(ids):
        tokens, places = np.nonzero(ids == expert)
        gate, up = np.split(linear(x[tokens], gate_up[expert]), 2, axis=1)
        y[tokens] = fused(linear(swiglu(gate, up), down[expert]), weights[tokens, places, None], y[tokens])
    return y
