"""Giving an engine's memory to a trainer that shares its device, and taking it back.

These are commands, for the engine thread. Each returns its MemoryError, which raised would stop the thread.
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
) -> MemoryError | None:
    if running == "abort":
        loop.abort_started()
    loop.asleep |= tags
    if tags & MEMORY_TAGS:  # The cache goes with the weights too, as its CUDA graphs point into them.
        loop.runner.release_cache()
    if "weights" not in tags:
        return None
    if discard:
        discard_weights(loop, served)
        return None
    return _move(loop, served, to_host=True)


def wake(loop: EngineLoop, served: Iterable[Weights], tags: frozenset[str]) -> MemoryError | None:
    if "weights" in tags & loop.asleep and (error := _move(loop, served, to_host=False)):
        return error
    if "kv_cache" in tags & loop.asleep:
        try:
            loop.runner.take_cache()
        except MemoryError as error:
            return error
    loop.asleep -= tags
    return None


def discard_weights(loop: EngineLoop, served: Iterable[Weights]) -> None:
    """What is left of a model is enough to pack the next."""
    for weights in served:
        weights.model = replace(weights.model, packed=None, base=None)
    loop.runner.release_cache()


def _move(loop: EngineLoop, served: Iterable[Weights], to_host: bool) -> MemoryError | None:
    try:
        for weights in {*served, *loop.weights_in_use()}:
            if weights.model.packed is not None:
                weights.model.device.move_weights(weights.model, to_host=to_host)
    except MemoryError as error:
        return error
    return None
