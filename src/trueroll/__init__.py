"""Token-exact rollouts for reinforcement learning on language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trueroll.core import Image, Prompt, Request, Sample, SamplingParams, TruerollError
    from trueroll.engine import Engine
    from trueroll.sampling import LogitsProcessor

__version__ = "0.1.0"
__all__ = [
    "Engine",
    "Image",
    "LogitsProcessor",
    "Prompt",
    "Request",
    "Sample",
    "SamplingParams",
    "TruerollError",
]

_HOMES = {"Engine": "engine", "LogitsProcessor": "sampling"}


def __getattr__(name: str) -> Any:
    # Lazy, so that `trueroll --help` and the gateway never load the kernels.
    if name not in __all__:
        raise AttributeError(f"module 'trueroll' has no attribute {name!r}")
    return getattr(import_module(f"trueroll.{_HOMES.get(name, 'core')}"), name)
