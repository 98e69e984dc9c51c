"""Each family's program gives the reference's logits and routing, on every instruction set."""

import numpy as np
import pytest

from tests.support.engines import prompt
from tests.support.families import FAMILIES, family_folder, family_tensors
from tests.support.reference import ReferenceOps
from trueroll.core.arithmetic import FLOAT32, INT16
from trueroll.devices.base import Batch, Model
from trueroll.devices.cpu import CpuDevice, Kernels, available_isas
from trueroll.models import ModelConfig

pytestmark = pytest.mark.slow

IDS = prompt(75)  # More than a page, and than any window.
CHUNKS = [(0, 2), (2, 66), (66, 67), (67, 75)]


def ints(*values):
    return np.array(values, np.int32)


def routing_for(config, tokens):
    specs = list(config.expert_layers.values())
    return np.full((tokens, len(specs), specs[0].per_token), -1, np.int32) if specs else None


def batch_of(start, end, routing):
    """Each store numbers its pages in its own way."""
    count = end - start
    sequence = (ints(*IDS[start:end]), ints(start), ints(count), ints(count))
    return Batch(*sequence, ints([2, 0, 1]), ints([4, 3, 0]), ints(1), routing)


@pytest.mark.parametrize("arithmetic", [INT16, FLOAT32], ids=["int16", "float32"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_the_references_logits_and_routing(family, arithmetic):
    config = ModelConfig.load(family_folder(family))
    reference = ReferenceOps(config, family_tensors(family), IDS, arithmetic)
    expected = reference.logits()
    for isa in available_isas():
        device = CpuDevice(Kernels(2, isa))
        model = Model.load(family_folder(family), arithmetic, device)
        cache = device.new_cache(model, 3, window_pages=5, slots=2)
        for start, end in CHUNKS:
            routing = routing_for(config, end - start)
            logits = device.logits(model, device.forward(model, cache, batch_of(start, end, routing)))
            assert logits.tobytes() == expected[start:end].tobytes(), isa
            for place, layer in enumerate(config.expert_layers):
                assert (routing[:, place] == reference.routing[layer][start:end]).all(), isa


@pytest.mark.parametrize(
    "change",
    [
        {"slots": None},
        {"slots": ints(2)},
        *({"routing": np.empty(shape, np.int32)} for shape in [(1, 3, 3), (2, 2, 3), (2, 3, 2)]),
    ],
)
def test_slots_and_routing_are_checked_at_the_boundary(change):
    model = Model.load(family_folder("qwen3_next"), INT16, device := CpuDevice(Kernels(1)))
    cache = device.new_cache(model, 3, window_pages=3, slots=2)
    batch = batch_of(0, 2, routing_for(model.config, 2))
    device.forward(model, cache, batch)
    with pytest.raises(ValueError, match=r"slot|routing"):
        device.forward(model, cache, batch._replace(**change))
