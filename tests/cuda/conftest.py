"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
# A GPU needs Triton 3.6. Before 3.9, the interpreter rounds a fused multiply-add twice.
pytest.importorskip("triton", minversion="3.6" if torch.cuda.is_available() else "3.9")

from tests.cuda.gpus import GPUS
from trueroll.devices.cpu import Kernels
from trueroll.devices.cuda.device import CudaDevice
from trueroll.devices.cuda.tiles import gpu_of


@pytest.fixture(scope="session")
def cpu():
    return Kernels(threads=1)


@pytest.fixture(scope="session")
def device(cpu):
    return CudaDevice(cpu)


@pytest.fixture(scope="session")
def put(device):
    return device.sampler.upload


@pytest.fixture(scope="session")
def gpus(device):
    """The interpreter can stand in for any."""
    gpu = gpu_of(device.torch_device)
    return [gpu] if gpu else list(GPUS.values())
