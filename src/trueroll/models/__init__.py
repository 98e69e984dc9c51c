"""Architectures, each written once for every device and for the trainer, and their checkpoints."""

from trueroll.models.checkpoint import Adapters, Checkpoint, NamedTensors
from trueroll.models.config import ModelConfig
from trueroll.models.specs import AttentionSpec, DeltaSpec, ExpertsSpec, LayerSpec, MlpSpec, TowerSpec
