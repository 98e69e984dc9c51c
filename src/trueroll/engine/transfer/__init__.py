"""Weights that arrive in buckets, from Python or from a trainer's broadcasts. Only `groups` needs torch."""

from trueroll.engine.transfer.receiver import EngineReceiver
from trueroll.engine.transfer.staging import StagedUpdate

__all__ = ["EngineReceiver", "StagedUpdate"]
