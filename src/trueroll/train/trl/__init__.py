"""TRL's trainers on the engine and the exact policy."""

from trueroll.core import MissingExtraError

try:
    import trl
except ModuleNotFoundError:
    raise MissingExtraError("trueroll.train.GRPOTrainer", "trl") from None
