"""Checks on the user's own machine that a device gives the pinned bits."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trueroll.core import BackendError
from trueroll.core.arithmetic import INT16
from trueroll.devices.base import Device, Model
from trueroll.devices.cpu import CpuDevice
from trueroll.devices.selftest.cases import (
    DIGESTS,
    FAMILIES,
    Arrays,
    ModelCases,
    digest,
    draws,
    family_steps,
    sums_at_the_bound,
)
from trueroll.devices.selftest.towers import TOWERS, tower_steps


class Check(NamedTuple):
    name: str
    pinned: str
    compute: Callable[[], Arrays]

    def passes(self) -> bool:
        return digest(self.compute()) == self.pinned


def checks(device: Device, short: bool = False) -> Iterator[Check]:
    model, families = ModelCases(device), FAMILIES
    if isinstance(device, CpuDevice):
        kernels = device.kernels
        matmuls = {"the CPU's tile": lambda x, weights: kernels.linear(x, kernels.pack([weights], INT16))}
    else:
        from trueroll.devices.selftest.gpu import matmuls_of

        matmuls = matmuls_of(device, short)
        if short and device.torch_device.type == "cpu":  # The interpreter would take long to start.
            families = {}
    for tile, multiply in matmuls.items():
        yield Check(f"sums at the bound, {tile}", DIGESTS["sums"], partial(sums_at_the_bound, multiply))
    yield Check("prefill, with a window", DIGESTS["prefill"], model.prefill)
    yield Check("decode, eager", DIGESTS["decode"], model.decode)
    if device.name != "cpu":
        yield Check("decode, from a graph", DIGESTS["decode"], partial(model.decode, replayed=True))
    yield Check("a segment's edge", DIGESTS["edge"], model.segment_edge)
    if not short:
        yield Check("a large batch", DIGESTS["large"], model.large_batch)
    for model_type, (name, *_) in families.items():
        yield Check(name, DIGESTS[model_type], partial(family_steps, device, model_type))
    if not short:
        yield from tower_checks(device)
    yield Check("the sampler", DIGESTS["sampler"], partial(draws, device))


def tower_checks(device: Device) -> Iterator[Check]:
    if device.runs_towers:
        for model_type, (name, *_, pinned) in TOWERS.items():
            yield Check(name, pinned, partial(tower_steps, device, model_type))


def describe(device: Device) -> str:
    """All outside trueroll that could change a bit."""
    if isinstance(device, CpuDevice):
        return f"cpu, {device.kernels.isa}"
    from trueroll.devices.selftest.gpu import describe_gpu

    return describe_gpu(device)


def require_exact(device: Device, *, tower: bool = False) -> None:
    """Run the short form on a GPU, unless it has passed with this driver, this Triton and these kernels.

    Only a model with a `tower` waits for the towers' checks.
    """
    if device.name == "cpu":
        return
    _require(device, "text", checks(device, short=True))
    if tower and device.runs_towers:
        _require(device, "towers", tower_checks(device))


def _require(device: Device, part: str, due: Iterator[Check]) -> None:
    description = describe(device)
    passed = _record_of(f"{description}, {part}")
    if os.path.exists(passed):  # Unlike Path.exists, False in a folder that may not be read.
        return
    for check in due:
        if not check.passes():
            raise BackendError(
                f"{device.name} fails the self-test ({check.name}), so its rollouts would not be exact. "
                f"It is {description}. Use --device cpu, and report the output of: "
                f"trueroll selftest --device {device.name}"
            )
    with suppress(OSError):  # With no cache folder, it runs at every start.
        passed.parent.mkdir(parents=True, exist_ok=True)
        passed.write_text(description + "\n")


def choose_tiles(model: Model) -> None:
    """Time a GPU's tiles at this model's shapes, unless the choice is kept beside the self-test's result."""
    if model.device.name != "cpu":
        from trueroll.devices.cuda.tuning import time_tiles

        time_tiles(model, _record_of(describe(model.device)).with_suffix(".tiles.json"))


def _record_of(description: str) -> Path:
    key, devices = hashlib.sha256(description.encode()), Path(__file__).parents[1]
    for source in sorted([*devices.glob("cuda/**/*.py"), *devices.glob("selftest/*.py")]):
        key.update(source.read_bytes())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "trueroll", "selftest", key.hexdigest()[:32])
