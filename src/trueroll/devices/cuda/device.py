"""A model on one GPU."""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from trueroll.core import RequestError
from trueroll.core.arithmetic import INT16, Arithmetic
from trueroll.core.params import refusal
from trueroll.devices.base import FEATURE_CACHE_BYTES, Batch, Cache, Device, Model, Store, Tower
from trueroll.devices.cpu.kernels import Kernels, check_heads
from trueroll.devices.cuda import ops
from trueroll.devices.cuda.cache import Stores, kv_bytes_per_token
from trueroll.devices.cuda.exchange import exchange_places
from trueroll.devices.cuda.forward import ImageRows, forward
from trueroll.devices.cuda.graphs import MAX_TOKENS, RECORDING, Graphs, padding_for
from trueroll.devices.cuda.launch import INTERPRETED, default_stream
from trueroll.devices.cuda.layout import MAX_SPLIT, PAGE, Layout, lay_out
from trueroll.devices.cuda.packing import CudaPacker, tensors_of
from trueroll.devices.cuda.sampler import CudaSampler
from trueroll.devices.cuda.tiles import gpu_of
from trueroll.devices.cuda.tower import CudaTowerOps
from trueroll.devices.draws import DrawBatch, Drawing, Draws
from trueroll.devices.packing import pack_tower
from trueroll.host.resources import DeviceMemoryError, Room, megabytes
from trueroll.models import DeltaSpec, LayerSpec, MlpSpec, ModelConfig, decoder, tower
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.tower_weights import tower_shapes
from trueroll.models.views import View
from trueroll.models.weights import output_layer, weight_shapes

_IMAGE_PATCHES = 2**14  # Those of a 4-megapixel image. A larger one fails alone if memory runs out.


class CudaCache:
    """The stores, and the graphs that point into them. Dropping it frees both."""

    def __init__(self, config: ModelConfig, stores: Stores, device: torch.device) -> None:
        self.stores, self.graphs = stores, Graphs(config, stores, device)

    def copy(self, store: Store, source: int, target: int) -> None:
        getattr(self.stores, store).copy(source, target)


class CudaDevice(Device):
    default_batched_tokens = 8192
    commits_kv_on_use = INTERPRETED
    runs_ahead = True
    sampler: CudaSampler

    def __init__(self, kernels: Kernels, index: int = 0, memory_utilization: float = 0.9) -> None:
        self.name, self._memory_utilization = f"cuda:{index}", memory_utilization
        if not INTERPRETED and (cause := why_unusable(index)):
            raise RequestError(f"The device {self.name} cannot run: {cause}. Use --device cpu.", "device")
        self.torch_device = torch.device("cpu" if INTERPRETED else self.name)
        self.sampler = CudaSampler(kernels, self.torch_device)
        self._graphs: weakref.WeakSet[Graphs] = weakref.WeakSet()  # Of every cache.
        self._reading_weights = threading.Lock()  # No thread launches a pass while weights change places.
        self.return_memory()  # That of an earlier engine which failed, or was dropped without being closed.

    def load(self, config: ModelConfig, arithmetic: Arithmetic, base: BaseWeights, adapter: Adapter) -> Model:
        if arithmetic != INT16:
            raise refusal("dtype", arithmetic.dtype, "int16 on a GPU; the others run with --device cpu")
        check_heads(config, arithmetic)
        if not INTERPRETED:  # The caller may still be writing the tensors, on a stream of its own.
            torch.cuda.current_stream(self.torch_device).synchronize()
        with self._working("packing the weights"):
            packer = CudaPacker(config, base, adapter, self.torch_device)
            packer.linear(None, output_layer(config))  # First, while there is most room: it is the largest.
            decoder.forward(packer, config)
            fingerprint = packer.finish().hexdigest()
        return Model(
            config=config,
            arithmetic=arithmetic,
            device=self,
            fingerprint=fingerprint,
            page_size=PAGE,
            kv_bytes_per_token=kv_bytes_per_token(config, windowed=False),
            window_bytes_per_token=kv_bytes_per_token(config, windowed=True),
            state_bytes=4 * sum(spec.state_floats for spec in config.delta_layers.values()),
            packed=packer.weights,
            base=base,
            buffers=packer.buffers,
        )

    def load_tower(
        self, config: ModelConfig, arithmetic: Arithmetic, base: BaseWeights, adapter: Adapter
    ) -> Tower:
        assert config.tower
        with self._working("packing the weights"):
            packer = CudaPacker(config, base, adapter, self.torch_device, config.tower)
            weights = pack_tower(packer, config.tower)
            return Tower(fingerprint=packer.finish().tower_hexdigest(), packed=weights, base=base)

    def encode(self, model: Model, view: View) -> Tensor:
        spec = model.config.tower
        assert spec and model.tower
        with self._working("reading an image"):
            return tower.forward(CudaTowerOps(spec, model.tower.packed, self.torch_device), spec, view)

    def kv_room(self, model: Model, batched_tokens: int) -> Room:
        if INTERPRETED:
            return super().kv_room(model, batched_tokens)
        self.return_memory()
        free, total = torch.cuda.mem_get_info(self.torch_device)
        return kv_room(model.config, batched_tokens, self._memory_utilization, free, total)

    def new_cache(self, model: Model, pages: int, window_pages: int, slots: int) -> CudaCache:
        with self._working("making the KV cache"):
            stores = Stores(model.config, pages, window_pages, slots, self.torch_device)
            cache = CudaCache(model.config, stores, self.torch_device)
        with self._reading_weights:
            self._graphs.add(cache.graphs)
        return cache

    def return_memory(self) -> None:
        """Without this, torch cuts lasting tensors out of the cache's block, and no new cache fits."""
        self.sampler.drop_edit_tables()
        with RECORDING:
            torch.cuda.empty_cache()

    def move_weights(self, model: Model, *, to_host: bool) -> None:
        with self._reading_weights, self._working("moving the weights"):
            for graphs in self._graphs:  # `Engine.logits` has a cache of its own, which outlasts a sleep.
                graphs.clear()
            for tensor in tensors_of([model.packed, model.tower and model.tower.packed]):
                tensor.data = tensor.data.to("cpu" if to_host else self.torch_device)
        self.return_memory()

    def keep_graphs(self, cache: Cache, successors: dict[Model, Model]) -> None:
        assert isinstance(cache, CudaCache)
        recorded = {old: new for old, new in successors.items() if cache.graphs.point_into(old)}
        # With no memory for the exchange, the new weights stay where they are, and get graphs of their own.
        with self._reading_weights, suppress(DeviceMemoryError), self._working("moving the weights"):
            exchange_places(recorded.items())
            for graphs in self._graphs:
                graphs.follow_weights(recorded if graphs is cache.graphs else {})

    def forward(self, model: Model, cache: Cache, batch: Batch, drawn_ids: Tensor | None = None) -> Tensor:
        assert isinstance(cache, CudaCache)
        # The kernels check no index, and a stray one would spoil another request's KV.
        lowest_id = 0 if drawn_ids is None else -len(drawn_ids)
        assert lowest_id <= batch.token_ids.min() <= batch.token_ids.max() < model.config.vocab_size
        assert batch.slots is not None or not model.state_bytes
        padding = padding_for(batch)
        shape, packed = lay_out(batch, model.config, gpu_of(self.torch_device), padding)
        with self._reading_weights, self._working("running the model"):
            if padding:
                result = cache.graphs.run(model, shape, packed, drawn_ids)
            else:
                layout, images = Layout.on_device(shape, packed, self.torch_device), None
                layout.fill_in(drawn_ids)
                if batch.feature_rows is not None:
                    images = ImageRows(self.sampler.upload(batch.feature_rows), batch.features)
                result = forward(model, cache.stores, layout, images)
            if batch.routing is not None:
                assert result.routing is not None
                batch.routing[:] = result.routing[: len(batch.token_ids)].cpu().numpy()
            return result.outputs[: batch.outputs.sum()].clone()  # A graph overwrites its own.

    def logits(self, model: Model, outputs: Tensor, out: Tensor | None = None) -> Tensor:
        with self._reading_weights, self._working("computing logits"):
            return ops.linear(outputs, model.packed.matrices[output_layer(model.config),], out)

    def draw(self, model: Model, outputs: Tensor, batch: DrawBatch) -> Drawing:
        with self._working("drawing tokens"):
            drawing = super().draw(model, outputs, batch)

        def result() -> Draws:
            with self._working("drawing tokens"):
                return drawing.result()

        return drawing._replace(result=result)

    @contextmanager
    def _working(self, task: str) -> Iterator[None]:
        """A tensor that was made in a caller's inference mode could not be written by the engine's thread."""
        try:
            with torch.inference_mode(False), default_stream(self.torch_device):
                yield
        except torch.OutOfMemoryError as error:
            raise DeviceMemoryError(
                f"The GPU {self.name} ran out of memory while {task}. Lower --gpu-memory-utilization or "
                "--max-num-batched-tokens, stop what else uses it, or use a smaller model."
            ) from error.with_traceback(None)  # Its frames would keep their tensors.


def kv_room(config: ModelConfig, batched_tokens: int, utilization: float, free: int, total: int) -> Room:
    """What the engine's share of a GPU leaves for KV, once the weights are on it."""
    shapes = weight_shapes(config) | (tower_shapes(config.tower) if config.tower else {})
    weights = 2 * sum(map(math.prod, shapes.values()))
    share = int(utilization * total) - weights
    limit = f"--gpu-memory-utilization {utilization}"
    if free < share:
        limit = f"the GPU's free memory, {megabytes(free)}"
    room = min(share, free) - _working_bytes(config, batched_tokens)
    # An update packs new weights beside the old, from tensors that may have come over NCCL. A tighter fit
    # takes those through the host, and the tightest serves without updates.
    if room > 4 * weights:
        room -= 2 * weights
    elif room > 1.25 * weights:
        room -= weights
    return Room(max(room, 0), limit)


def _working_bytes(config: ModelConfig, batched_tokens: int) -> int:
    """An estimate from the shapes: a step's activations and logits, doubled for the allocator's waste."""
    queries = config.num_attention_heads * config.head_dim
    widest = max(_working_width(config, layer) for layer in config.layers)
    tokens = batched_tokens + min(batched_tokens, MAX_TOKENS)  # The graphs have a pool of their own.
    activations = tokens * (3 * config.hidden_size + widest) + MAX_SPLIT * queries
    logits = 3 * CudaSampler.max_draws * config.vocab_size  # With an int64 rank key for each.
    images = 0
    if config.tower:
        images = FEATURE_CACHE_BYTES + 4 * _IMAGE_PATCHES * (
            8 * config.tower.hidden_size + 2 * config.tower.intermediate_size
        )
    return 2 * 4 * (activations + logits) + images


def _working_width(config: ModelConfig, layer: LayerSpec) -> int:
    """The floats that one token needs within a layer."""
    attention, mlp = layer.attention, layer.mlp
    if isinstance(attention, DeltaSpec):
        width = 3 * attention.conv_width + 4 * attention.output_width
    else:
        width = (9 if attention.gated else 5) * config.num_attention_heads * config.head_dim
    if isinstance(mlp, MlpSpec):
        return width + 2 * mlp.intermediate_size
    shared = 2 * mlp.shared.intermediate_size if mlp.shared else 0
    return width + shared + 2 * mlp.count + mlp.per_token * (2 * mlp.intermediate_size + config.hidden_size)


def why_unusable(index: int) -> str | None:
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    if index >= torch.cuda.device_count():
        return f"the last GPU of this machine is cuda:{torch.cuda.device_count() - 1}"
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"it is an sm_{major}{minor}, and the kernels need sm_80 (Ampere) or newer"
    return None
