"""NVIDIA GPUs, through Triton: arithmetic 2, with the CPU's bits. It needs the `cuda` extra."""

from trueroll.devices.cuda.delta import gated_delta
from trueroll.devices.cuda.device import CudaDevice
from trueroll.devices.cuda.experts import mix_experts, route
from trueroll.devices.cuda.ops import (
    Matrix,
    embed,
    gate,
    linear,
    merge_lora,
    pack,
    rms_norm,
    swiglu,
    to_operand,
)
from trueroll.devices.cuda.paged import attention
from trueroll.devices.cuda.sampler import log_softmax

__all__ = [
    "CudaDevice",
    "Matrix",
    "attention",
    "embed",
    "gate",
    "gated_delta",
    "linear",
    "log_softmax",
    "merge_lora",
    "mix_experts",
    "pack",
    "rms_norm",
    "route",
    "swiglu",
    "to_operand",
]
