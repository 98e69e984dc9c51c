"""A quick copy of a frozen dataclass. Each piece of a stream is copied on its way to the client."""

from typing import Any, TypeVar

T = TypeVar("T")


def replace(instance: T, /, **changes: Any) -> T:
    """As `dataclasses.replace`, for a class that has a `__post_init__` and no cached property."""
    fields = vars(instance) | changes
    if len(fields) > len(vars(instance)):
        raise TypeError(f"{type(instance).__name__} has no field {min(changes.keys() - vars(instance))}")
    copy: Any = object.__new__(type(instance))
    object.__setattr__(copy, "__dict__", fields)
    copy.__post_init__()
    return copy
