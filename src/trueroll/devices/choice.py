"""From `--device` to a Device. torch is imported only if a GPU is asked for."""

import logging
import re
from importlib.metadata import PackageNotFoundError, version
from numbers import Real

from packaging.version import Version

from trueroll.core import MissingExtraError, RequestError
from trueroll.core.arithmetic import INT16
from trueroll.core.params import refusal
from trueroll.devices.base import Device
from trueroll.devices.cpu import CpuDevice, Kernels
from trueroll.host.nvidia import visible_gpus

logger = logging.getLogger(__name__)

DEVICE_NAME = re.compile(r"cpu|auto|cuda(?::([0-9]{1,4}))?")
_OLDEST_TRITON = "3.6"
_OLDEST_INTERPRETER = "3.9"


def open_device(
    name: str, kernels: Kernels, dtype: str | None = None, gpu_memory_utilization: float = 0.9
) -> Device:
    """`auto` is the first GPU if it can run `dtype`. If there is a GPU that cannot, a warning says why."""
    if not (isinstance(gpu_memory_utilization, Real) and 0 < gpu_memory_utilization <= 1):
        raise refusal("gpu_memory_utilization", gpu_memory_utilization, "above 0 and at most 1")
    if not (match := DEVICE_NAME.fullmatch(str(name))):
        raise refusal("device", name, "cpu, cuda, cuda:N or auto")
    if name == "cpu":
        return CpuDevice(kernels)
    if name == "auto" and (obstacle := _why_not_the_gpu(dtype)):
        if visible_gpus():
            logger.warning("This machine has a GPU, but --device auto takes the CPU. %s", obstacle)
        return CpuDevice(kernels)
    _require_packages(f"--device {name}")
    from trueroll.devices.cuda.device import CudaDevice
    from trueroll.devices.cuda.launch import INTERPRETED

    if INTERPRETED and _triton_is_older_than(_OLDEST_INTERPRETER):
        raise RequestError(
            f"Triton's interpreter is exact only from {_OLDEST_INTERPRETER} on, and this is Triton "
            f"{version('triton')}. Upgrade it, or unset TRITON_INTERPRET: a GPU needs only {_OLDEST_TRITON}.",
            "device",
        )
    return CudaDevice(kernels, int(match[1] or 0), gpu_memory_utilization)


def _why_not_the_gpu(dtype: str | None) -> str | None:
    """The cause and the way out, or None if the first GPU can run `dtype`."""
    if dtype not in (None, INT16.dtype):
        return f"A GPU runs only int16, and the dtype is {dtype}. Use --dtype int16, or say --device cpu."
    try:
        _require_packages("A GPU")
    except (MissingExtraError, RequestError) as error:
        return str(error)
    from trueroll.devices.cuda.device import why_unusable

    if cause := why_unusable(0):
        needs = "It needs a GPU from Ampere on, and a CUDA build of torch that suits the driver"
        return f"The GPU cannot run, since {cause}. {needs}. To stay on the CPU, say --device cpu."
    return None


def _require_packages(feature: str) -> None:
    try:
        version("torch")
        is_too_old = _triton_is_older_than(_OLDEST_TRITON)
    except PackageNotFoundError:
        raise MissingExtraError(feature, "cuda") from None
    if is_too_old:
        raise RequestError(
            f"{feature} needs Triton {_OLDEST_TRITON} or newer, and {version('triton')} is installed. "
            "Upgrade it with: pip install 'trueroll[cuda]'",
            "device",
        )


def _triton_is_older_than(release: str) -> bool:
    return Version(version("triton")).release < Version(release).release
