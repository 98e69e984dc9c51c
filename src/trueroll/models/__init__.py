"""Architectures, each written once for the engine and the trainer, and their checkpoints."""

from trueroll.models.config import ModelConfig
from trueroll.models.model import DTYPES, Model

__all__ = ["DTYPES", "Model", "ModelConfig"]
