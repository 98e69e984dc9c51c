"""The CPU's towers, and the decoder after them, against the definitions in tests/reference."""

import math

import numpy as np
import pytest

from tests.reference import chains, exact_sums, towers
from tests.support.images import png
from tests.support.reference import ReferenceOps, ReferenceTowerOps
from tests.support.towers import (
    DISTINCT_TOWERS,
    decoder_tensors,
    image_prompt,
    tower_folder,
    tower_processor,
    tower_tensors,
)
from trueroll.core.arithmetic import ARITHMETICS, FLOAT32, INT16
from trueroll.devices import Batch, Model
from trueroll.devices.cpu import CpuDevice, Kernels
from trueroll.devices.cpu.kernels import available_isas
from trueroll.models import TowerSpec
from trueroll.models.prompt_images import PromptImages
from trueroll.models.tower import GELU_POLYNOMIALS


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize("arithmetic", ARITHMETICS, ids=lambda arithmetic: arithmetic.dtype)
def test_layer_norm_and_gelu_equal_their_definitions(isa, arithmetic):
    kernels, x = Kernels(1, isa), 3 * noise(5, 150) + 1
    weight, bias = (kernels.vector(vector, arithmetic) for vector in noise(2, 150))
    rms_norm = (exact_sums if arithmetic == INT16 else chains).rms_norm
    expected = towers.layer_norm(x, weight, bias, 1e-6, rms_norm)
    assert kernels.layer_norm(x, weight, bias, 1e-6, arithmetic).tobytes() == expected.tobytes()
    for kind, polynomial in GELU_POLYNOMIALS.items():
        assert kernels.gelu(x, kind, arithmetic).tobytes() == towers.gelu(x, polynomial).tobytes()


def test_the_erf_gelu_is_as_close_as_float32_allows():
    x = np.float32([[*np.linspace(-12, 12, 4001), -1e4, 1e4, -1e30, 1e30]])
    truth = np.array([[value * math.erfc(-value / math.sqrt(2)) / 2 for value in x[0].tolist()]])
    assert np.allclose(Kernels(1).gelu(x, "erf", FLOAT32), truth, rtol=2e-7, atol=1e-7)
    assert not np.allclose(Kernels(1).gelu(x, "tanh", FLOAT32), truth, rtol=2e-7, atol=1e-4)


@pytest.mark.parametrize("arithmetic", ARITHMETICS, ids=lambda arithmetic: arithmetic.dtype)
def test_attention_both_ways_equals_its_definition(arithmetic):
    patches = 1100 if arithmetic == INT16 else 100  # Past a segment of int16's, and ending inside a page.
    sizes = dict.fromkeys(("layers", "intermediate_size", "output_size", "merge", "table_side", "heads"), 1)
    spec = TowerSpec(kind="siglip", hidden_size=24, patch_shape=(), norm_eps=0, placeholder_id=0, **sizes)
    qkv, positions = noise(patches, 72), np.zeros((patches, 3), np.int32)
    if arithmetic == INT16:
        expected = exact_sums.attend(*np.split(qkv, 3, axis=1), causal=False)
    else:
        expected = chains.attend(*np.split(qkv, 3, axis=1), arithmetic, causal=False)
    for threads in (1, 3):
        ours = Kernels(threads).attend_both_ways(qkv.copy(), positions, spec, arithmetic)
        assert ours.tobytes() == expected.tobytes()


@pytest.mark.parametrize("arithmetic", [INT16, FLOAT32], ids=lambda arithmetic: arithmetic.dtype)
@pytest.mark.parametrize("name", DISTINCT_TOWERS)
def test_features_and_the_logits_after_them_equal_the_reference(name, arithmetic):
    device = CpuDevice(Kernels(2))
    model = Model.load(tower_folder(name), arithmetic, device)
    config, prompt = model.config, image_prompt(name, [5, 6, 7], png(0, 80, 24), [8, 9])
    images, ids = PromptImages(config.tower, tower_processor(name), prompt), np.int32(prompt.token_ids)
    views = [placed.view(config.tower) for placed in images.views]

    features = np.vstack([device.encode(model, view) for view in views])
    reference = ReferenceTowerOps(config, tower_tensors(name), arithmetic)
    assert features.tobytes() == np.vstack([reference.encode(view) for view in views]).tobytes()

    inputs = {
        "positions": images.positions(0, len(ids)) if config.tower.decoder_rope_axes else None,
        "feature_rows": np.concatenate([placed.tokens for placed in images.views]),
        "features": features,
    }
    columns = np.int32([[0], [len(ids)], [len(ids)]])
    batch = Batch(ids, *columns, np.int32([[0, 1, 2]]), slots=np.int32([0]), **inputs)
    logits = device.logits(model, device.forward(model, device.new_cache(model, 3, 3, 1), batch))
    expected = ReferenceOps(config, decoder_tensors(name), ids, arithmetic, **inputs).logits()
    assert logits.tobytes() == expected.tobytes()
