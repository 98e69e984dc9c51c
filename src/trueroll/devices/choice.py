"""From `--device` to a Device. torch is imported only if a GPU is asked for."""

import re
from importlib.metadata import PackageNotFoundError, version
from numbers import Real

from trueroll.core import MissingExtraError
from trueroll.core.arithmetic import INT16
from trueroll.core.params import refusal
from trueroll.devices.base import Device
from trueroll.devices.cpu import CpuDevice, Kernels

DEVICE_NAME = re.compile(r"cpu|auto|cuda(?::([0-9]{1,4}))?")
_OLDEST_TRITON = (3, 6)


def open_device(
    name: str, kernels: Kernels, dtype: str | None = None, gpu_memory_utilization: float = 0.9
) -> Device:
    """`auto` is the first GPU, if there is one that can run `dtype` and the `cuda` extra is installed."""
    if not (isinstance(gpu_memory_utilization, Real) and 0 < gpu_memory_utilization <= 1):
        raise refusal("gpu_memory_utilization", gpu_memory_utilization, "above 0 and at most 1")
    if not (match := DEVICE_NAME.fullmatch(str(name))):
        raise refusal("device", name, "cpu, cuda, cuda:N or auto")
    if match[0] == "cpu" or (name == "auto" and not (dtype in (None, INT16.dtype) and _has_gpu())):
        return CpuDevice(kernels)
    if not _has_extra():
        raise MissingExtraError(f"--device {name}", "cuda")
    from trueroll.devices.cuda.device import CudaDevice

    return CudaDevice(kernels, int(match[1] or 0), gpu_memory_utilization)


def _has_extra() -> bool:
    try:
        version("torch")
        return tuple(map(int, re.findall(r"\d+", version("triton")))) >= _OLDEST_TRITON
    except PackageNotFoundError:
        return False


def _has_gpu() -> bool:
    if not _has_extra():
        return False
    from trueroll.devices.cuda.device import why_unusable

    return why_unusable(0) is None
