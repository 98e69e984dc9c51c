"""Logprobs with gradients, over the distributions that the sampler drew from.

See docs/reference/training.md.
"""

from typing import TYPE_CHECKING, Any

from trueroll.core.errors import needs_extra

with needs_extra("trueroll.train", "train"):
    import torch

from trueroll.train.batch import RolloutBatch
from trueroll.train.head import Scores, replay_hidden, replay_logits
from trueroll.train.importance import Mismatch, importance_weights, mismatch
from trueroll.train.policy import ExactPolicy
from trueroll.train.routing import RoutingReplay, replay_routing

if TYPE_CHECKING:
    from trueroll.train.trl.grpo import GRPOTrainer as GRPOTrainer
    from trueroll.train.trl.rloo import RLOOTrainer as RLOOTrainer

__all__ = [
    "ExactPolicy",
    "Mismatch",
    "RolloutBatch",
    "RoutingReplay",
    "Scores",
    "importance_weights",
    "mismatch",
    "replay_hidden",
    "replay_logits",
    "replay_routing",
]


def __getattr__(name: str) -> Any:
    # Lazy, since TRL is an extra of its own.
    if name == "GRPOTrainer":
        from trueroll.train.trl.grpo import GRPOTrainer

        return GRPOTrainer
    if name == "RLOOTrainer":
        from trueroll.train.trl.rloo import RLOOTrainer

        return RLOOTrainer
    raise AttributeError(f"module 'trueroll.train' has no attribute {name!r}")
