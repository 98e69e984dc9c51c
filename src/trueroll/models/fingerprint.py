"""A name for a model's weights, as an arithmetic holds them. It detects mistakes, not forgery."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import ModelError
from trueroll.models.config import ModelConfig
from trueroll.models.decoder import weight_shapes


class Fingerprint:
    """The same on every device, however the weights were stored.

    Records hold it. So a new setting may enter `hexdigest` only where it differs from its default.
    """

    def __init__(self, config: ModelConfig, checkpoint_name: str) -> None:
        self._config, self._checkpoint_name = config, checkpoint_name
        self.digests: dict[str, bytes] = {}

    def add(self, name: str, values: NDArray[Any], finite: bool) -> None:
        """`values` are a vector's own, or a checksum for each row of a matrix."""
        if not finite:
            raise ModelError(
                f"{self._checkpoint_name} has a NaN or an infinity in {name}. Use sound weights."
            )
        self.digests[name] = values.tobytes()

    def hexdigest(self) -> str:
        config = self._config
        assert self.digests.keys() == weight_shapes(config).keys()
        windows = [layer.attention.window for layer in config.layers]
        frequencies = config.layers[0].attention.rope_frequencies
        constants = [config.num_attention_heads, config.rms_norm_eps, *windows, *frequencies]
        digest = hashlib.sha256(np.array(constants, "<f4").tobytes())
        for name in sorted(self.digests):
            digest.update(name.encode() + self.digests[name])
        return digest.hexdigest()[:32]
