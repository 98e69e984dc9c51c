"""What stands in for a GPU in each of verl's processes: a platform whose device is the CPU."""

import os

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


def init_process_group(backend=None, *, init=torch.distributed.init_process_group, **options):
    """verl names one backend for the host and one for the device, and torch refuses the CPU twice."""
    init("gloo", **options)


torch.distributed.init_process_group = init_process_group
torch.cpu.empty_cache = lambda: None
torch.cpu.memory_reserved = torch.cpu.memory_allocated = lambda: 0
torch.cpu.max_memory_reserved = torch.cpu.max_memory_allocated = lambda: 0
torch.cpu.mem_get_info = lambda: (0, 0)
os.environ["VERL_ENGINE_DEVICE"] = "cuda"  # verl registers no training engine for the CPU.
set_platform(CpuPlatform())
