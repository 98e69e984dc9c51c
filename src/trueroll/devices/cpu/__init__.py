"""The C++ core. Every kernel gives the same bits on any CPU, thread count and batch."""

from trueroll.devices.cpu.device import CpuDevice
from trueroll.devices.cpu.kernels import Kernels, available_isas
