"""Rollouts for a file of tasks: environments, rewards, retries and resuming.

See docs/reference/collect.md.
"""

from trueroll.collect.environment import Environment

__all__ = ["Environment"]
