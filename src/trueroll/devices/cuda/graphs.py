"""CUDA graphs for decode. A step's batch is padded to one of a few sizes, and copied into a static buffer."""

import gc
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from trueroll.devices.base import Batch, Ints, Model
from trueroll.devices.cuda.cache import Stores
from trueroll.devices.cuda.forward import Result, forward
from trueroll.devices.cuda.launch import INTERPRETED, staged
from trueroll.devices.cuda.layout import Layout, Shape
from trueroll.devices.cuda.tiles import parts_of, power_of_two
from trueroll.models import ModelConfig

MAX_BATCH = 1024
RECORDING = threading.Lock()  # Meanwhile, no other engine may record, or empty the allocator's cache.


def padded_size(batch: Batch) -> int:
    """0 for a batch that no graph serves. The sizes are 1, 2, 4, 8, 16, and then multiples of 16."""
    size = len(batch.counts)
    if size > MAX_BATCH or len(batch.token_ids) != size or not batch.outputs.all():
        return 0
    return power_of_two(size) if size <= 16 else parts_of(size, 16) * 16


class _Graph(NamedTuple):
    inputs: Tensor
    replay: Callable[[], None]


class Graphs:
    """Those of one KV cache. They point into a model's weights, so each model has its own."""

    def __init__(self, config: ModelConfig, stores: Stores, device: torch.device) -> None:
        # Weak: old weights must be freed at once.
        self._graphs: weakref.WeakKeyDictionary[Model, dict[Shape, _Graph]] = weakref.WeakKeyDictionary()
        self._pool: object = None
        self._stores, self._device = stores, device
        # Outside the graphs' pool. No graph then leaves anything in that, and they can share it in any order.
        self._outputs = torch.empty((MAX_BATCH, config.hidden_size), dtype=torch.float32, device=device)
        self._routing: Tensor | None = None
        if specs := list(config.expert_layers.values()):
            shape = MAX_BATCH, len(specs), specs[0].per_token
            self._routing = torch.empty(shape, dtype=torch.int32, device=device)

    def __len__(self) -> int:
        return sum(map(len, self._graphs.values()))

    def run(self, model: Model, shape: Shape, packed: Ints) -> Result:
        """What `forward` gives for the batch, valid until the next call."""
        if not len(self):  # A pool goes with its last graph.
            self._pool = None
        graphs = self._graphs.setdefault(model, {})
        routing = None if self._routing is None else self._routing[: shape.tokens]
        result = Result(self._outputs[: shape.outputs], routing)
        if graph := graphs.get(shape):
            graph.inputs.copy_(staged(packed, self._device), non_blocking=True)
            graph.replay()
            return result

        layout, weak_model = Layout.on_device(shape, packed, self._device), weakref.ref(model)
        stores = self._stores  # If `step` held `self`, only the cycle collector could free the cache.

        def step() -> None:
            fresh = forward(weak_model(), stores, layout)  # type: ignore[arg-type]
            for lasting, tensor in zip(result, fresh, strict=True):
                if lasting is not None and tensor is not None:
                    lasting.copy_(tensor)

        step()  # This also compiles and loads its kernels, which a recording must not do.
        graphs[shape] = _Graph(layout.buffer, step if INTERPRETED else self._record(step))
        return result

    def _record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Runs nothing. Other threads may go on using the GPU, as one does that packs new weights."""
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self._device)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with RECORDING, torch.cuda.stream(stream):
            torch.cuda.empty_cache()  # While recording, the allocator cannot free its cache to make room.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            collecting = gc.isenabled()
            gc.disable()  # Collecting an old graph would spoil the recording.
            try:
                step()
            finally:
                if collecting:
                    gc.enable()
                graph.capture_end()
        return graph.replay  # type: ignore[no-any-return]


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot record. The allocator reuses memory only within a stream, so there is one."""
    return torch.cuda.Stream(device)
