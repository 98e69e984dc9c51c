"""What stands in for a GPU in each of verl's processes: a platform whose device is the CPU."""

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class CpuPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = torch.cpu

    def set_allocator_settings(self, settings):
        pass


torch.cpu.empty_cache = lambda: None
torch.cpu.memory_reserved = torch.cpu.memory_allocated = lambda: 0
set_platform(CpuPlatform())
