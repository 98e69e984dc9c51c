"""TRL's trainers on the engine and the exact policy."""

from trueroll.core.errors import needs_extra

with needs_extra("Training with TRL", "trl"):
    import trl
