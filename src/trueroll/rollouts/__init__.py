"""The record format: NeMo Gym rollout rows with all that a replay needs. See docs/reference/records.md."""

from trueroll.rollouts.exported import read_exported
from trueroll.rollouts.flat import FlatRow, flatten
from trueroll.rollouts.reading import Rollout, read_rollouts
from trueroll.rollouts.recorder import Recorder
from trueroll.rollouts.rows import FORMAT, episode_rows
from trueroll.rollouts.turn import Turn
from trueroll.rollouts.writer import RolloutWriter

# What the manual shows. The rest is for trueroll's other packages.
__all__ = ["FlatRow", "Rollout", "Turn", "flatten", "read_exported", "read_rollouts"]
