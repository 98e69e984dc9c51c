"""Towers on the GPU have the CPU's features, and the decoder after them the CPU's logits."""

import numpy as np
import pytest

from tests.support.arrays import normal, same_bits
from tests.support.engines import all_bits, seeded, small_engine
from tests.support.images import png
from tests.support.towers import DISTINCT_TOWERS, image_prompt, tower_folder
from trueroll.core.arithmetic import INT16
from trueroll.devices.cuda.tower import ViewAttention, gelu, layer_norm
from trueroll.models import TowerSpec
from trueroll.models.tower import GELU_POLYNOMIALS
from trueroll.models.views import patch_positions


@pytest.mark.parametrize("width", [24, 150, 1152])
def test_layer_norm_and_gelu(cpu, put, width):
    x, (weight, bias) = 3 * normal(0, 5, width) + 1, normal(1, 2, width)
    x[1, 3], x[2] = 1e30, 1e-39
    ours = layer_norm(put(x), put(weight), put(bias), 1e-6)
    assert same_bits(ours.cpu().numpy(), cpu.layer_norm(x, weight, bias, 1e-6, INT16))
    for kind in GELU_POLYNOMIALS:
        assert same_bits(gelu(put(x), kind).cpu().numpy(), cpu.gelu(x, kind, INT16))


@pytest.mark.parametrize(("rows", "columns"), [(2, 6), (34, 32), (46, 48)])  # One, two and three segments.
def test_attention_within_a_view(cpu, device, put, rows, columns):
    sizes = dict.fromkeys(("layers", "intermediate_size", "output_size", "table_side", "heads"), 1)
    sizes |= {"merge": 2, "hidden_size": 24, "rope_frequencies": (1.0, 0.5, 0.1, 0.05, 0.01, 0.001) * 2}
    spec = TowerSpec(kind="qwen", patch_shape=(), norm_eps=0, placeholder_id=0, **sizes)
    qkv, positions = normal(0, rows * columns, 72), patch_positions(spec, rows, columns)
    ours = ViewAttention(spec, positions, device.torch_device)(put(qkv))
    assert same_bits(ours.cpu().numpy(), cpu.attend_both_ways(np.copy(qkv), positions, spec, INT16))


@pytest.mark.parametrize("name", DISTINCT_TOWERS)
def test_samples_after_an_image_are_the_cpus(name):
    prompt, results = image_prompt(name, [5, 6], png(0, 40, 24), [8]), []
    for device in ("cpu", "cuda"):
        with small_engine(tower_folder(name), device=device, dtype="int16", kv_cache_tokens=1024) as engine:
            samples = engine.generate([prompt], seeded(n=2, max_tokens=3))
            results.append((all_bits(samples), samples[0].weight_versions))
    assert results[0] == results[1]
