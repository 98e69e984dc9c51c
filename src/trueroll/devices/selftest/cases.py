"""What the self-test computes, in int16, and the digests that every device must give for it.

A digest never changes, as arithmetic 2 never does. The inputs come from SHAKE-128, by exact operations.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core.arithmetic import INT16
from trueroll.devices.base import Batch, Cache, Device, Floats, Model
from trueroll.devices.draws import DRAW
from trueroll.models import Checkpoint, ModelConfig
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.weights import weight_shapes

Arrays = list[NDArray[Any]]
Multiply = Callable[[Floats, Floats], Floats]  # x @ weights.T

DIGESTS = {
    "sums": "094290af6f529e3cd5c068164bbcf5b2",
    "prefill": "dd96622a3a31cd17c34b20eb69ce2a07",
    "decode": "85506db76c56191bdf7f887a2036eb9d",
    "edge": "f929f4e24d7735c3c1bc5f88f8b6a1dd",
    "large": "3c2462660cf790878a01e03cf0acf8bb",
    "gemma3_text": "1653f231c60cdabcb90e6df1e64826e8",
    "glm4_moe": "17588043059ca7c3e816d46413514d06",
    "qwen3_next": "ca55dd610ecc998901b79488afb60887",
    "sampler": "33f843f4a5b06f669a7721cc2bb6fb25",
}
_CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 200,
    "hidden_size": 136,
    "intermediate_size": 144,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "rope_theta": 10000.0,
    "use_sliding_window": True,
    "sliding_window": 70,
    "max_window_layers": 1,  # Only the second layer has the window.
}
_SMALL = {"vocab_size": 200, "hidden_size": 136, "intermediate_size": 40, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 24}
# Between them, these families take every kernel, and each branch of the router. Values are a check's name,
# how many tokens its long sequence starts with, and the config.
FAMILIES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "gemma3_text": (
        "GELU, and heads of 256",
        70,
        {"head_dim": 256, "sliding_window": 9, "sliding_window_pattern": 2},
    ),
    "glm4_moe": (
        "experts, in groups",
        300,  # Several programs group its tokens at once.
        {"head_dim": 64, "n_routed_experts": 6, "num_experts_per_tok": 4, "n_group": 3, "topk_group": 2}
        | {"routed_scaling_factor": 2.5},
    ),
    "qwen3_next": (
        "Gated DeltaNet, with experts",
        6,
        {"head_dim": 128, "full_attention_interval": 2, "mlp_only_layers": [0], "norm_topk_prob": False}
        | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
        | {"num_experts": 5, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 24},
    ),
}
_DRAWS: Sequence[dict[str, float]] = (
    {},
    {"temperature": 0.7},
    {"temperature": 0},
    {"forced": 4321},
    {"top_k": 50, "top_p": 0.95, "want_mask": 1},
    {"top_p": 0.5, "sglang": 1, "want_mask": 1},
    {"min_p": 0.2, "temperature": 1.3, "want_mask": 1},
    {"top_p": 0.99, "temperature": 4, "want_mask": 1},  # Keeps more than a GPU's candidates.
)
# A sequence's part of a step: its first position, how many tokens it feeds, and its page table.
_Feed = tuple[int, int, list[int]]


def digest(arrays: Arrays) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]


def sums_at_the_bound(multiply: Multiply) -> Arrays:
    """Each block of a row of x is parallel to that of one row of weights, so their sum is nearly ±2**24."""
    block = uniform("block", 136, 128)
    block[::2] *= abs(block[::2]) * abs(block[::2])  # Outliers, which become integers above 2048.
    weights = np.stack([np.roll(block, shift, 1) for shift in range(6)], 1)
    x = (weights * np.sign(uniform("signs", 136, 6, 1)))[:130]
    return [multiply(x.reshape(len(x), -1), weights.reshape(len(weights), -1))]


def draws(device: Device) -> Arrays:
    settings = np.zeros(len(_DRAWS), DRAW)
    for number, own in enumerate(_DRAWS):
        defaults = {"seed": 2**63 + number, "position": 9, "temperature": 1, "top_p": 1, "forced": -1}
        for name, value in {**defaults, "row": number // 2, **own}.items():
            settings[name][number] = value
    logits = uniform("logits", len(_DRAWS) // 2, 5000) * uniform("spread", 5000) * np.float32(12)
    sampled = device.sampler.sample(device.sampler.upload(logits), settings)
    return [sampled.tokens.astype(np.int32), sampled.logprobs, sampled.mask_ids, sampled.mask_logprobs]


def family_steps(device: Device, model_type: str) -> Arrays:
    """Prefill, and then two steps of decode; a GPU replays the second from a graph."""
    _, tokens, settings = FAMILIES[model_type]
    model = _load(device, {"model_type": model_type, **_SMALL, **settings})
    cache, table = device.new_cache(model, 7, 7, 7), [2, 3, 4, 5, 6]
    logits = [_step(model, cache, (0, tokens, table), (0, 2, [0]), (0, 1, [1]))]
    for n in range(2):
        logits.append(_step(model, cache, (1 + n, 1, [1]), (tokens + n, 1, table), (2 + n, 1, [0])))
    return logits


class ModelCases:
    """Steps of a small Qwen3. Each case has a new cache, in which pages 0 and 1 hold a prompt."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def prefill(self) -> Arrays:
        cache = self._cache()
        logits = _step(self._model, cache, (128, 70, [0, 1, 3, 2]), (0, 5, [4]))
        return [np.frombuffer(self._model.fingerprint.encode(), np.uint8), logits]

    def decode(self, replayed: bool = False) -> Arrays:
        """A GPU runs the first step of a shape eagerly, and replays later ones from its graph."""
        cache = self._cache()
        if replayed:
            _step(self._model, cache, *[(0, 1, [page]) for page in (5, 6, 7, 8)])
        return [_step(self._model, cache, (128, 1, [0, 1, 2]), (64, 1, [0, 3]), (0, 1, [4]))]

    def segment_edge(self) -> Arrays:
        """The first segment ends at position 1,024. To get there at once, the page table repeats itself."""
        cache, table = self._cache(), [0, 1] * 7 + [0, 2, 3]
        feeds = (960, 70, table), (1030, 1, table), (1031, 1, table)
        return [_step(self._model, cache, feed) for feed in feeds]

    def large_batch(self) -> Arrays:
        """With this many tokens, a GPU takes a sequence's segments in turn, and not side by side."""
        others = [(0, 500, list(range(first, first + 8))) for first in (4, 12, 20, 28)]
        return [_step(self._model, self._cache(), (960, 70, [0, 1] * 7 + [0, 2, 3]), *others)]

    @cached_property
    def _model(self) -> Model:
        return _load(self._device, _CONFIG)

    def _cache(self) -> Cache:
        cache = self._device.new_cache(self._model, 36, 36, 1)
        _step(self._model, cache, (0, 128, [0, 1]))
        return cache


def _load(device: Device, settings: dict[str, Any]) -> Model:
    config = ModelConfig.from_dict(settings)
    return device.load(config, INT16, random_weights(weight_shapes(config)), Adapter())


def random_weights(shapes: dict[str, tuple[int, ...]]) -> BaseWeights:
    tensors = {
        name: uniform(name, *shape) / np.float32(4) + np.float32(len(shape) == 1)  # Norms are near 1.
        for name, shape in shapes.items()
    }
    return BaseWeights(Checkpoint.from_memory(tensors))


def _step(model: Model, cache: Cache, *feeds: _Feed) -> Floats:
    """The logits of each sequence's last 8 tokens. Its state slot has the number of its first page."""
    starts, counts, tables = zip(*feeds, strict=True)
    ids = [(p * p + table[-1]) % 200 for at, count, table in feeds for p in range(at, at + count)]
    pages = [table + [0] * (max(map(len, tables)) - len(table)) for table in tables]
    columns = ids, starts, counts, np.minimum(counts, 8), pages
    slots = np.array([table[0] for table in tables], np.int32) if model.state_bytes else None
    batch = Batch(*(np.array(column, np.int32) for column in columns))._replace(slots=slots)
    outputs = model.device.forward(model, cache, batch)
    return model.device.sampler.download(model.device.logits(model, outputs))


def uniform(name: str, *shape: int) -> Floats:
    """In (-1, 1), and never 0."""
    integers = np.frombuffer(hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2")
    return ((integers.reshape(shape) + 0.5) / 2**15).astype(np.float32)
