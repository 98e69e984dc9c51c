"""What layers keep of earlier tokens: pages of KV, and slots of state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trueroll.devices.cuda.launch import INTERPRETED
from trueroll.devices.cuda.layout import PAGE, Heads, head_span
from trueroll.models import DeltaSpec, ModelConfig


class LayerKv(NamedTuple):
    keys: Tensor
    key_steps: Tensor
    values: Tensor
    value_steps: Tensor


class LayerState(NamedTuple):
    """See kernels/delta.py."""

    recent: Tensor
    matrices: Tensor


class PagedKv:
    """It starts as zeros: slots that were never written are masked, but must be finite."""

    def __init__(self, config: Heads, layers: int, pages: int, device: torch.device) -> None:
        shape = layers, 2, pages, config.num_key_value_heads, PAGE
        self._integers = _zeros((*shape, head_span(config)), "float16", device)
        self._steps = _zeros(shape, "float32", device)
        pairs = zip(self._integers, self._steps, strict=True)
        self.layers = [LayerKv(integers[0], steps[0], integers[1], steps[1]) for integers, steps in pairs]

    def copy(self, source: int, target: int) -> None:
        if self.layers:
            for tensor in (self._integers, self._steps):
                tensor[:, :, target] = tensor[:, :, source]


class States:
    """For layers whose specs are equal."""

    def __init__(self, specs: Sequence[DeltaSpec], slots: int, device: torch.device) -> None:
        self._tensors = []
        if specs:
            spec = specs[0]
            shapes = (spec.conv_size - 1, spec.conv_width), (spec.value_heads, spec.key_dim, spec.value_dim)
            self._tensors = [_zeros((len(specs), slots, *shape), "float32", device) for shape in shapes]
        self.layers = [LayerState(*tensors) for tensors in zip(*self._tensors, strict=True)]

    def copy(self, source: int, target: int) -> None:
        for tensor in self._tensors:
            tensor[:, target] = tensor[:, source]


class Stores:
    """The three stores of a `Cache`, and each layer's part of one."""

    def __init__(
        self, config: ModelConfig, pages: int, window_pages: int, slots: int, device: torch.device
    ) -> None:
        full, windowed = config.kv_layers(windowed=False), config.kv_layers(windowed=True)
        self.pages = PagedKv(config, len(full), pages, device)
        self.window_pages = PagedKv(config, len(windowed), window_pages, device)
        self.slots = States(list(config.delta_layers.values()), slots, device)
        self.kv = dict(zip(full + windowed, self.pages.layers + self.window_pages.layers, strict=True))
        self.states = dict(zip(config.delta_layers, self.slots.layers, strict=True))


def kv_bytes_per_token(config: ModelConfig, windowed: bool) -> int:
    layers = len(config.kv_layers(windowed=windowed))
    return layers * 2 * config.num_key_value_heads * (2 * head_span(config) + 4)


def _zeros(shape: tuple[int, ...], dtype: str, device: torch.device) -> Tensor:
    if INTERPRETED:  # NumPy's cost no memory until they are written.
        return torch.from_numpy(np.zeros(shape, dtype))
    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
