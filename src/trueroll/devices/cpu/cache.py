"""The three stores of a `Cache`, on the host. A page or a slot costs memory only once it is written."""

from typing import Any

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Store
from trueroll.devices.cpu.layers import delta_shape, native, native_dtype
from trueroll.models import ModelConfig


def kv_store(config: ModelConfig, arithmetic: Arithmetic, pages: int, layers: int) -> Any:
    return native.Cache(pages, layers, config.num_key_value_heads, config.head_dim, native_dtype(arithmetic))


class CpuCache:
    def __init__(
        self, config: ModelConfig, arithmetic: Arithmetic, pages: int, window_pages: int, slots: int
    ) -> None:
        self.full = kv_store(config, arithmetic, pages, len(config.kv_layers(windowed=False)))
        self.window = kv_store(config, arithmetic, window_pages, len(config.kv_layers(windowed=True)))
        deltas = list(config.delta_layers.values())
        self.states = native.States(slots, len(deltas), delta_shape(deltas[0]).state_floats if deltas else 0)

    def copy(self, store: Store, source: int, target: int) -> None:
        if store == "slots":
            self.states.copy(source, target)
        else:
            (self.full if store == "pages" else self.window).copy_page(source, target)
