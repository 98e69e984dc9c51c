"""Rollouts for a file of tasks: environments, rewards, retries and resuming. See docs/collect.md."""

from trueroll.collect.environment import Environment

__all__ = ["Environment"]
