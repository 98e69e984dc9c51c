"""Rollouts for tasks: environments, rewards, retries and resuming."""

from typing import TYPE_CHECKING, Any

from trueroll.collect.environment import Environment

if TYPE_CHECKING:
    from trueroll.collect.python_call import FailedRolloutsError, collect_rollouts

__all__ = ["Environment", "FailedRolloutsError", "collect_rollouts"]


def __getattr__(name: str) -> Any:
    # Lazy, since each reward process imports this package.
    if name not in __all__:
        raise AttributeError(f"module 'trueroll.collect' has no attribute {name!r}")
    from trueroll.collect import python_call

    return getattr(python_call, name)
