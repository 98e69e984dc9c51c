"""Giving an engine's memory to a trainer that shares its device, and taking it back.

These are commands for the engine thread. After a MemoryError, each can be tried again.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import get_args

from trueroll.control.operations import MEMORY_TAGS, SleepTag
from trueroll.core import PauseMode
from trueroll.core.params import check_choice
from trueroll.engine.group import Weights
from trueroll.engine.loop import EngineLoop


def checked_tags(tags: Collection[str] | None) -> frozenset[str]:
    """None is all."""
    named = get_args(SleepTag) if tags is None else [tags] if isinstance(tags, str) else tags
    for tag in named:
        check_choice("tags", tag, SleepTag)
    return frozenset(named)


def fall_asleep(
    loop: EngineLoop, served: Iterable[Weights], tags: frozenset[str], discard: bool, running: PauseMode
) -> None:
    if running == "abort":
        loop.abort_started()
    loop.asleep |= tags
    if tags & MEMORY_TAGS:  # The cache goes with the weights too, as its CUDA graphs point into them.
        loop.runner.release_cache()
    if "weights" in tags and discard:
        discard_weights(loop, served)
    elif "weights" in tags:
        _move(loop, served, to_host=True)


def wake(loop: EngineLoop, served: Iterable[Weights], tags: frozenset[str]) -> None:
    if "weights" in tags & loop.asleep:
        _move(loop, served, to_host=False)
    if "kv_cache" in tags & loop.asleep:
        loop.runner.take_cache()
    loop.asleep -= tags


def discard_weights(loop: EngineLoop, served: Iterable[Weights]) -> None:
    """What is left of a model is enough to pack the next. Its tower stays, since an update may have none."""
    for weights in served:
        weights.model = replace(weights.model, packed=None, base=None)
    loop.runner.release_cache()


def _move(loop: EngineLoop, served: Iterable[Weights], to_host: bool) -> None:
    in_use = (group.weights for group in loop.unanswered())  # A request may outlive its adapter's unload.
    for weights in {*served, *in_use}:
        if weights.model.packed is not None:
            weights.model.device.move_weights(weights.model, to_host=to_host)
