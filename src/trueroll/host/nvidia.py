"""What NVIDIA's driver says about this machine. It answers without torch, and beside a CPU build of torch."""

import ctypes
from itertools import product

_MAX_NVLINKS = 18  # Of one GPU, from nvml.h.


def visible_gpus() -> int:
    """The GPUs that CUDA would give this process, so CUDA_VISIBLE_DEVICES counts."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value


def has_gpus_without_nvlink() -> bool:
    """Whether the machine has several GPUs, visible or not, and none of them has an active NVLink."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    if nvml.nvmlInit_v2():
        return False
    try:
        count, gpu = ctypes.c_uint(), ctypes.c_void_p()
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        for index, link in product(range(count.value), range(_MAX_NVLINKS)):
            is_active = ctypes.c_int()  # It stays 0 if the GPU has no such link.
            if not nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu)):
                nvml.nvmlDeviceGetNvLinkState(gpu, link, ctypes.byref(is_active))
            if is_active.value:
                return False
        return count.value > 1
    finally:
        nvml.nvmlShutdown()
