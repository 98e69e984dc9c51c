"""A model on this machine's cores."""

from typing import Any, NamedTuple

import numpy as np

from trueroll.core.arithmetic import Arithmetic
from trueroll.devices.base import Batch, Cache, Device, Floats, Model
from trueroll.devices.cpu.kernels import Kernels, Matrix, check_heads, new_cache, page_size
from trueroll.devices.cpu.packing import Packer
from trueroll.devices.cpu.program import build_program
from trueroll.devices.sampler import Sampler
from trueroll.models import Adapters, Checkpoint, ModelConfig, Sharing, decoder


class _Packed(NamedTuple):
    program: Any  # The forward pass, up to the output layer.
    output_layer: Matrix


class CpuDevice(Device):
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.sampler = Sampler(kernels)

    def load(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        arithmetic: Arithmetic,
        adapters: Adapters,
        sharing: Sharing | None = None,
    ) -> Model:
        check_heads(config, arithmetic)
        weights = Packer(checkpoint, config, arithmetic, self.kernels, adapters, sharing or Sharing())
        # First, while little else is in memory: it is the largest tensor.
        output_layer = weights.matrix(decoder.output_layer(config))
        program = build_program(config, weights, arithmetic, self.kernels)
        return Model(
            config=config,
            arithmetic=arithmetic,
            device=self,
            fingerprint=weights.fingerprint.hexdigest(),
            page_size=page_size(arithmetic),
            kv_bytes_per_token=_new_cache(config, arithmetic, 1).page_bytes // page_size(arithmetic),
            packed=_Packed(program, output_layer),
        )

    def new_cache(self, model: Model, pages: int) -> Cache:
        """A page costs memory only once it is written."""
        return _new_cache(model.config, model.arithmetic, pages)

    def forward(self, model: Model, cache: Cache, batch: Batch) -> Floats:
        outputs = np.empty((batch.outputs.sum(), model.config.hidden_size), np.float32)
        model.packed.program.run(*batch[:5], cache, outputs)
        return outputs

    def logits(self, model: Model, outputs: Floats, out: Floats | None = None) -> Floats:
        return self.kernels.linear(outputs, model.packed.output_layer, out)


def _new_cache(config: ModelConfig, arithmetic: Arithmetic, pages: int) -> Any:
    return new_cache(pages, config.num_hidden_layers, config.num_key_value_heads, config.head_dim, arithmetic)
