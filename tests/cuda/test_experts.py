"""Routing and the grouped matmul give the reference's bits."""

from dataclasses import replace

import numpy as np
import pytest

from tests.cuda.arrays import same, uneven, with_faults
from tests.cuda.gpus import tiles_of
from tests.reference import exact_sums
from tests.reference import experts as reference
from tests.support.arrays import normal
from trueroll.devices.cuda import ops
from trueroll.devices.cuda.experts import group_by_expert, grouped_linear, mix_experts, route
from trueroll.devices.cuda.tiles import expert_tiles
from trueroll.models import ExpertsSpec

SOFTMAX = ExpertsSpec(count=12, per_token=3, intermediate_size=8, renormalize=False)
ROUTERS = {
    "softmax": SOFTMAX,
    "renormalized": replace(SOFTMAX, count=512, per_token=10, renormalize=True),
    "all": replace(SOFTMAX, count=2, per_token=2),
    "sigmoid": replace(SOFTMAX, sigmoid=True, scaling=2.5),
    "groups": replace(SOFTMAX, sigmoid=True, renormalize=True, groups=4, groups_per_token=2, scaling=1.8),
}


@pytest.mark.parametrize("spec", ROUTERS.values(), ids=ROUTERS)
def test_routing_with_ties_and_extremes(put, spec):
    logits = np.vstack([uneven(0, 20, spec.count), normal(1, 21, spec.count).round()])
    bias = normal(2, spec.count).round() / 4 if spec.sigmoid else None
    ids, weights = route(put(logits), spec, None if bias is None else put(bias))
    wanted_ids, wanted_weights = reference.route(logits, spec, bias)
    assert ids.tolist() == wanted_ids.tolist() and same(weights, wanted_weights)


@pytest.mark.parametrize("spec", ROUTERS.values(), ids=ROUTERS)
def test_a_faulty_token_gets_real_experts_and_stays_faulty(put, spec):
    """An id out of range, or one given twice, would make the grouping write out of bounds."""
    logits, bias = normal(0, 3, spec.count), put(normal(1, spec.count)) if spec.sigmoid else None
    logits[:, -1] = np.nan, np.inf, -np.inf
    ids, weights = route(put(logits), spec, bias)
    assert ids.tolist() == [[*range(spec.per_token)]] * 3 and weights.isnan().all()


def mixture(tokens, hidden=136, inner=20):
    """Nearly every token has expert 0, and none has expert 3."""
    ids = np.sort([[0 if token % 9 else 4, 1 + token % 2] for token in range(tokens)]).astype(np.int32)
    gate_up, down = normal(1, 5, 2 * inner, hidden), normal(2, 5, hidden, inner)
    return uneven(0, tokens, hidden), ids, normal(3, tokens, 2), gate_up, down


def mixed(put, x, ids, weights, gate_up, down, slots=None):
    matrices = ops.pack([put(gate_up)], gated=True), ops.pack([put(down)])
    return mix_experts(ops.to_operand(put(x)), put(ids), put(weights), *matrices, slots)


@pytest.mark.parametrize("tokens", [7, 600])
def test_the_mix_of_experts(put, tokens):
    inputs = mixture(tokens, inner=130)
    assert same(mixed(put, *inputs), reference.mix(*inputs, exact_sums.linear))


def test_a_gpus_tiles_give_the_same(put, gpus):
    inputs = x, ids, _, gate_up, _ = mixture(21, hidden=40)
    with tiles_of(gpus[0]):
        assert same(mixed(put, *inputs), reference.mix(*inputs, exact_sums.linear))
    operands = ops.to_operand(put(x)), ops.pack([put(gate_up)], gated=True), group_by_expert(put(ids), 5)
    small, medium = (grouped_linear(*operands, tile) for tile in expert_tiles(gpus[0]))
    assert same(small, medium.cpu().numpy())


def test_a_fault_stays_with_its_token(put):
    x, *rest = mixture(10)
    wanted = reference.mix(x, *rest, exact_sums.linear)
    wanted[6:8] = np.nan
    assert same(mixed(put, with_faults(x), *rest), wanted)


def test_padding_goes_to_no_expert(put):
    groups = group_by_expert(put(np.int32([[0, 2], [1, 2], [1, 3]])), 4, put(np.int32([0, 7, -1])))
    assert groups.counts.tolist() == [1, 1, 2, 0] and sorted(groups.members[2, :2].tolist()) == [1, 3]


def test_no_tokens(put):
    x, ids, weights, gate_up, down = mixture(7)
    assert route(put(normal(0, 0, 12)), SOFTMAX)[0].shape == (0, 3)
    assert mixed(put, x[:0], ids[:0], weights[:0], gate_up, down).shape == (0, 136)
