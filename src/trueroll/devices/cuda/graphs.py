"""CUDA graphs for decode and for short prefills. A step is padded to one of a few shapes, and replayed."""

import gc
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from trueroll.devices.base import Batch, Ints, Model
from trueroll.devices.cuda.cache import Stores
from trueroll.devices.cuda.forward import Result, forward
from trueroll.devices.cuda.launch import INTERPRETED, staged
from trueroll.devices.cuda.layout import Layout, Padding, Shape
from trueroll.devices.cuda.packing import tensors_of
from trueroll.devices.cuda.tiles import parts_of, power_of_two
from trueroll.models import ModelConfig

# Past this, the GPU's work on a step outlasts the launches of the next, and padding would only add to it.
MAX_TOKENS = 2048
RECORDING = threading.Lock()  # Meanwhile, no other engine may record, or empty the allocator's cache.


def padding_for(batch: Batch) -> Padding | None:
    """None for a batch that no graph serves."""
    tokens, sequences = len(batch.token_ids), len(batch.counts)
    if tokens > MAX_TOKENS or batch.features is not None or batch.outputs.sum() > sequences:
        return None
    if tokens == sequences and batch.outputs.all():
        size = _rounded_up(tokens, 16)
        return Padding(size, size, is_decode=True)
    tokens = _rounded_up(tokens, 64 if tokens <= 512 else 256)
    return Padding(tokens, min(max(power_of_two(sequences), 16), tokens), is_decode=False)


def _rounded_up(count: int, step: int) -> int:
    """To a power of two up to `step`, and to a multiple of it from there."""
    return power_of_two(count) if count <= step else parts_of(count, step) * step


class _Graph(NamedTuple):
    layout: Layout
    replay: Callable[[], None]


@dataclass
class _Recordings:
    """The graphs that point into one set of weights."""

    model: "weakref.ref[Model]"  # Weak: old weights must be freed at once.
    addresses: list[int]
    graphs: dict[Shape, _Graph] = field(default_factory=dict)
    # Their kernels are compiled and loaded, which a recording must not do. A shape that comes only once is
    # never recorded.
    seen: set[Shape] = field(default_factory=set)


class Graphs:
    """Those of one KV cache."""

    def __init__(self, config: ModelConfig, stores: Stores, device: torch.device) -> None:
        self._recordings: weakref.WeakKeyDictionary[Model, _Recordings] = weakref.WeakKeyDictionary()
        self._pool: object = None
        self._stores, self._device = stores, device
        # Outside the graphs' pool. No graph then leaves anything in that, and they can share it in any order.
        self._outputs = torch.empty((MAX_TOKENS, config.hidden_size), dtype=torch.float32, device=device)
        self._routing: Tensor | None = None
        if specs := list(config.expert_layers.values()):
            shape = MAX_TOKENS, len(specs), specs[0].per_token
            self._routing = torch.empty(shape, dtype=torch.int32, device=device)

    def __len__(self) -> int:
        return sum(len(recordings.graphs) for recordings in self._recordings.values())

    def clear(self) -> None:
        self._recordings.clear()

    def point_into(self, model: Model) -> bool:
        return model in self._recordings and bool(self._recordings[model].graphs)

    def run(self, model: Model, shape: Shape, packed: Ints, drawn_ids: Tensor | None) -> Result:
        """What `forward` gives for the batch, valid until the next call."""
        if model not in self._recordings:
            self._recordings[model] = _Recordings(weakref.ref(model), _addresses(model))
        recordings = self._recordings[model]
        if shape not in recordings.seen:
            recordings.seen.add(shape)
            layout = Layout.on_device(shape, packed, self._device)
            layout.fill_in(drawn_ids)
            return forward(model, self._stores, layout)
        if shape not in recordings.graphs:
            recordings.graphs[shape] = self._graph(recordings, Layout.on_device(shape, packed, self._device))
        layout, replay = recordings.graphs[shape]
        layout.buffer.copy_(staged(packed, self._device), non_blocking=True)
        layout.fill_in(drawn_ids)
        replay()
        return self._result(shape)

    def follow_weights(self, successors: dict[Model, Model]) -> None:
        """After tensors have moved. Graphs go to the model that now lies where they point, if any."""
        before = dict(self._recordings)
        self._recordings.clear()
        for model, recordings in before.items():
            heir = successors.get(model, model)
            if _addresses(heir) == recordings.addresses:
                recordings.model, self._recordings[heir] = weakref.ref(heir), recordings

    def _result(self, shape: Shape) -> Result:
        routing = None if self._routing is None else self._routing[: shape.tokens]
        return Result(self._outputs[: shape.outputs or shape.tokens], routing)

    def _graph(self, recordings: _Recordings, layout: Layout) -> _Graph:
        # If `step` held `self` or the recordings, only the cycle collector could free the cache.
        stores, result, owner = self._stores, self._result(layout.shape), weakref.proxy(recordings)

        def step() -> None:
            for lasting, tensor in zip(result, forward(owner.model(), stores, layout), strict=True):
                if lasting is not None and tensor is not None:
                    lasting.copy_(tensor)

        if INTERPRETED:
            return _Graph(layout, step)
        if not len(self):  # A pool goes with its last graph.
            self._pool = torch.cuda.graph_pool_handle()
        return _Graph(layout, record(step, self._device, self._pool))


def record(step: Callable[[], object], device: torch.device, pool: object = None) -> Callable[[], None]:
    """Runs nothing. Other threads may go on using the GPU, as one does that packs new weights."""
    graph = torch.cuda.CUDAGraph()
    with RECORDING, torch.cuda.stream(_recording_stream(device)):
        torch.cuda.empty_cache()  # While recording, the allocator cannot free its cache to make room.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        collecting = gc.isenabled()
        gc.disable()  # Collecting an old graph would spoil the recording.
        try:
            step()
        finally:
            if collecting:
                gc.enable()
            graph.capture_end()
    return graph.replay  # type: ignore[no-any-return]


def _addresses(model: Model) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors_of(model.packed)]


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot record. The allocator reuses memory only within a stream, so there is one."""
    return torch.cuda.Stream(device)
