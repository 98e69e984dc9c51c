"""A name for a model's weights, as an arithmetic holds them. It detects mistakes, not forgery."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import ModelError
from trueroll.models.config import ModelConfig
from trueroll.models.tower_weights import tower_shapes
from trueroll.models.weights import weight_shapes


class Fingerprint:
    """The same on every device, however the weights were stored.

    Records hold it. So a new setting may enter `hexdigest` only where it differs from its default.
    """

    def __init__(self, config: ModelConfig, checkpoint_name: str) -> None:
        self._config, self._checkpoint_name = config, checkpoint_name
        self.digests: dict[str, bytes] = {}

    def add(self, name: str, values: NDArray[Any], finite: bool) -> None:
        """`values` are a vector's own, or a checksum for each row of a matrix, expert after expert.

        A centered norm's are those of the checkpoint, without the 1.
        """
        if not finite:
            raise ModelError(
                f"{self._checkpoint_name} has a NaN or an infinity in {name}. Use sound weights."
            )
        self.digests[name] = values.tobytes()

    def hexdigest(self) -> str:
        config = self._config
        assert self.digests.keys() == weight_shapes(config).keys()
        attention = list(config.attention_layers.values())
        windows, frequencies = [spec.window for spec in attention], attention[0].rope_frequencies
        constants = [config.num_attention_heads, config.rms_norm_eps, *windows, *frequencies]
        digest = hashlib.sha256(np.array(constants, "<f4").tobytes())
        return self._finish(digest, _unusual(config))

    def tower_hexdigest(self) -> str:
        """In place of `hexdigest`, if the tensors that were added are the tower's."""
        spec = self._config.tower
        assert spec and self.digests.keys() == tower_shapes(spec).keys()
        settings = (
            "heads",
            "merge",
            "norm_eps",
            "placeholder_id",
            "rope_frequencies",
            "deepstack",
            "decoder_rope_axes",
        )
        return self._finish(hashlib.sha256(), ((name, getattr(spec, name)) for name in settings))

    def _finish(self, digest: Any, settings: Iterator[tuple[str, Any]]) -> str:
        for name, value in settings:
            digest.update(name.encode() + np.array(value, "<f4").tobytes())
        for name in sorted(self.digests):
            digest.update(name.encode() + self.digests[name])
        return str(digest.hexdigest()[:32])


def image_fingerprint(decoder: str, tower: str) -> str:
    """Of the weights behind a rollout with images, from the fingerprints of the two parts."""
    return hashlib.sha256(f"{decoder} {tower}".encode()).hexdigest()[:32]


def _unusual(config: ModelConfig) -> Iterator[tuple[str, Any]]:
    """The settings that differ from a Llama's, but for those that the tensors' names and sizes tell."""
    settings: list[tuple[str, Any, Any]] = [
        ("centered_norms", config.centered_norms, False),
        ("gelu", config.activation == "gelu", False),
        ("scales", (config.embedding_scale, config.residual_scale, config.output_scale), (1, 1, 1)),
    ]
    first = next(iter(config.attention_layers.values()))
    for index, spec in config.attention_layers.items():
        settings += [
            (f"{index}.rope_frequencies", spec.rope_frequencies, first.rope_frequencies),
            (f"{index}.rope_factor", spec.rope_factor, 1),
            (f"{index}.score_divisor", spec.score_divisor, math.sqrt(config.head_dim)),
        ]
    yield from ((name, value) for name, value, usual in settings if value != usual)
    for index, delta in config.delta_layers.items():
        yield f"{index}.key_heads", delta.key_heads
    for index, moe in config.expert_layers.items():
        yield (
            f"{index}.router",
            (moe.per_token, moe.renormalize, moe.groups, moe.groups_per_token, moe.scaling),
        )
