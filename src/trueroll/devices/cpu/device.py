"""A model on this machine's cores."""

from typing import Any, NamedTuple

import numpy as np

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Batch, Cache, Device, Floats, Ints, Model, Tower, with_drawn_ids
from trueroll.devices.cpu.cache import CpuCache
from trueroll.devices.cpu.kernels import Kernels, check_heads, page_size
from trueroll.devices.cpu.layers import Matrix
from trueroll.devices.cpu.packing import CpuPacker
from trueroll.devices.cpu.program import build_program
from trueroll.devices.cpu.tower import CpuTowerOps
from trueroll.devices.packing import pack_tower
from trueroll.devices.sampler import Sampler
from trueroll.models import ModelConfig, tower
from trueroll.models.adapter import Adapter
from trueroll.models.base import BaseWeights
from trueroll.models.views import View
from trueroll.models.weights import output_layer


class _Packed(NamedTuple):
    program: Any  # The forward pass, up to the output layer.
    output_layer: Matrix


class CpuDevice(Device):
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.sampler = Sampler(kernels)

    def load(self, config: ModelConfig, arithmetic: Arithmetic, base: BaseWeights, adapter: Adapter) -> Model:
        check_heads(config, arithmetic)
        weights = CpuPacker(config, base, adapter, arithmetic, self.kernels)
        # First, while little else is in memory: it is the largest tensor.
        head = weights.matrix(output_layer(config))
        program = build_program(config, weights, arithmetic, self.kernels)
        smallest, page = CpuCache(config, arithmetic, 1, 1, 1), page_size(arithmetic)
        return Model(
            config=config,
            arithmetic=arithmetic,
            device=self,
            fingerprint=weights.finish().hexdigest(),
            page_size=page,
            kv_bytes_per_token=smallest.full.page_bytes // page,
            window_bytes_per_token=smallest.window.page_bytes // page,
            state_bytes=smallest.states.slot_bytes,
            packed=_Packed(program, head),
            base=base,
            buffers=weights.buffers,
        )

    def load_tower(
        self, config: ModelConfig, arithmetic: Arithmetic, base: BaseWeights, adapter: Adapter
    ) -> Tower:
        assert config.tower
        packer = CpuPacker(config, base, adapter, arithmetic, self.kernels, config.tower)
        weights = pack_tower(packer, config.tower)
        return Tower(fingerprint=packer.finish().tower_hexdigest(), packed=weights, base=base)

    def encode(self, model: Model, view: View) -> Floats:
        spec = model.config.tower
        assert spec and model.tower
        return tower.forward(
            CpuTowerOps(self.kernels, model.arithmetic, spec, model.tower.packed), spec, view
        )

    def new_cache(self, model: Model, pages: int, window_pages: int, slots: int) -> Cache:
        return CpuCache(model.config, model.arithmetic, pages, window_pages, slots)

    def forward(self, model: Model, cache: Cache, batch: Batch, drawn_ids: Ints | None = None) -> Floats:
        assert isinstance(cache, CpuCache)
        if drawn_ids is not None:
            batch = batch._replace(token_ids=with_drawn_ids(np, batch.token_ids, drawn_ids))
        if batch.window_pages is None:
            batch = batch._replace(window_pages=batch.pages)
        outputs = np.empty((batch.outputs.sum(), model.config.hidden_size), np.float32)
        model.packed.program.run(*batch, cache.full, cache.window, cache.states, outputs)
        return outputs

    def logits(self, model: Model, outputs: Floats, out: Floats | None = None) -> Floats:
        return self.kernels.linear(outputs, model.packed.output_layer, out)
