"""Architectures, each written once for every device and for the trainer, and their checkpoints."""

from trueroll.models.checkpoint import Adapters, Checkpoint, NamedTensors
from trueroll.models.config import AttentionSpec, LayerSpec, MlpSpec, ModelConfig
from trueroll.models.fingerprint import Fingerprint
from trueroll.models.sharing import Sharing

__all__ = [
    "Adapters",
    "AttentionSpec",
    "Checkpoint",
    "Fingerprint",
    "LayerSpec",
    "MlpSpec",
    "ModelConfig",
    "NamedTensors",
    "Sharing",
]
