"""The self-test's cases for vision towers: an image's features, and the decoder's steps after them."""

import math
from typing import Any

import numpy as np

from trueroll.core.arithmetic import INT16
from trueroll.devices.base import Batch, Device, Model
from trueroll.devices.selftest.cases import Arrays, random_weights, uniform
from trueroll.models import ModelConfig
from trueroll.models.adapter import Adapter
from trueroll.models.tower_weights import tower_shapes
from trueroll.models.views import View, token_positions
from trueroll.models.weights import weight_shapes

_TEXT = {"vocab_size": 200, "hidden_size": 136, "intermediate_size": 40, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
_SIGLIP = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 48}
_QWEN: dict[str, Any] = {"hidden_size": 144, "num_heads": 2, "depth": 1, "out_hidden_size": 136}
_QWEN |= {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]}
# Values are a check's name, the view's rows and columns of patches, the vision_config and the digest.
TOWERS: dict[str, tuple[str, tuple[int, int], dict[str, Any], str]] = {
    "idefics3": ("a tower of tiles", (12, 12), _SIGLIP, "1e8f552068f0d6bd72eff63d44236606"),
    "qwen3_vl": (
        "a tower with M-RoPE and DeepStack",
        (10, 14),
        _QWEN,
        "8c1148faf782bc83aeb983c4fd653919",
    ),
}


def tower_steps(device: Device, model_type: str) -> Arrays:
    """A prefill with an image in it, and then two steps of decode; a GPU replays the second from a graph."""
    model, (rows, columns) = _load(device, model_type), TOWERS[model_type][1]
    spec = model.config.tower
    assert spec and model.image_fingerprint
    patches = uniform("patches", rows * columns, math.prod(spec.patch_shape))
    features = device.encode(model, View(patches, rows, columns))
    results = [np.frombuffer(model.image_fingerprint.encode(), np.uint8), device.sampler.download(features)]

    prompt_length = 3 + len(features) + 2
    ids = np.arange(prompt_length + 2, dtype=np.int32)
    positions = token_positions(spec, len(ids), [(3, rows, columns)])
    cache = device.new_cache(model, 1, 1, 1)
    for start, end in ((0, prompt_length), (prompt_length, prompt_length + 1), (prompt_length + 1, len(ids))):
        starts, counts, outputs = np.array([[start], [end - start], [1]], np.int32)
        batch = Batch(ids[start:end], starts, counts, outputs, np.zeros((1, 1), np.int32))
        if spec.decoder_rope_axes:
            batch = batch._replace(positions=positions[start:end])
        if start == 0:
            batch = batch._replace(feature_rows=ids[3 : 3 + len(features)], features=features)
        results.append(device.sampler.download(device.logits(model, device.forward(model, cache, batch))))
    return results


def _load(device: Device, model_type: str) -> Model:
    vision = {"intermediate_size": 136, "patch_size": 4, **TOWERS[model_type][2]}
    config = ModelConfig.from_dict({"model_type": model_type, "text_config": _TEXT, "vision_config": vision})
    assert config.tower
    base = random_weights(weight_shapes(config) | tower_shapes(config.tower))
    return Model.pack(device, config, INT16, base, Adapter())
