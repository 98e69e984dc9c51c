"""One version of a model's weights, ready to run."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from trueroll.core import ModelError
from trueroll.core.files import ModelFiles
from trueroll.core.params import refusal
from trueroll.kernels.api import PAGE_SIZE, Batch, Floats, Kernels, native
from trueroll.models import decoder
from trueroll.models.checkpoint import Checkpoint, NamedTensors
from trueroll.models.config import ModelConfig
from trueroll.models.packing import Adapters, Packer
from trueroll.models.recorder import Recorder

DTYPES = ("bfloat16", "float32")


class Model:
    """Immutable: an update builds another model, so one that fails leaves this one whole."""

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        dtype: str,
        kernels: Kernels,
        adapters: Adapters | None = None,
    ) -> None:
        self.config, self.dtype, self.kernels = config, dtype, kernels
        self._bf16 = dtype == "bfloat16"
        weights = Packer(checkpoint, config, self._bf16, kernels, adapters or {})
        # First, while little else is in memory: it is the largest tensor.
        self._output_layer = weights.matrix(decoder.output_layer(config))
        recorder = Recorder(config, weights, self._bf16, kernels)
        self._result = int(decoder.forward(recorder, config).buffer)
        self._program = recorder.program
        self.fingerprint = weights.fingerprint()

    @classmethod
    def load(cls, model: str | Path, dtype: str, kernels: Kernels) -> Self:
        if dtype not in DTYPES:
            raise refusal("dtype", dtype, " or ".join(DTYPES))
        return cls(ModelConfig.load(model), Checkpoint.from_files(ModelFiles(model)), dtype, kernels)

    def with_weights(self, source: str | Path | NamedTensors, adapters: Adapters | None = None) -> Self:
        """The same architecture with a folder's weights, or with named arrays or torch tensors."""
        if isinstance(source, str | os.PathLike):
            files = ModelFiles(source)
            if config := files.read_json("config.json"):
                self.check_same(ModelConfig.from_dict(config, name=files.name), files.name)
            checkpoint = Checkpoint.from_files(files)
        else:
            checkpoint = Checkpoint.from_memory(source)
        return type(self)(self.config, checkpoint, self.dtype, self.kernels, adapters)

    @property
    def kv_bytes_per_token(self) -> int:
        return int(self.new_cache(1).page_bytes) // PAGE_SIZE

    def new_cache(self, pages: int) -> Any:
        """KV storage, with `copy_page(source, target)`. A page costs memory only once it is written."""
        config = self.config
        return native.Cache(
            pages, config.num_hidden_layers, config.num_key_value_heads, config.head_dim, self._bf16
        )

    def forward(self, batch: Batch, cache: Any) -> Floats:
        """Stores the batch's KV, and returns the input of `logits` for its outputs: [outputs, hidden].

        Each layer stores all of its KV before it attends, so a sequence may read pages that another
        sequence of the batch writes.
        """
        hidden = np.empty((sum(batch.outputs.tolist()), self.config.hidden_size), np.float32)
        self._program.run(*batch, cache, self._result, hidden)
        return hidden

    def logits(self, hidden: Floats, out: Floats | None = None) -> Floats:
        return self.kernels.linear(hidden, self._output_layer, out)

    def check_same(self, other: ModelConfig, name: str) -> None:
        for key in (spec.name for spec in fields(other) if spec.compare):
            if (theirs := getattr(other, key)) != (ours := getattr(self.config, key)):
                raise ModelError(
                    f"The config of {name} has {key} = {theirs!s:.60}, but the running model has "
                    f"{ours!s:.60}. An update changes weights only; start another engine for this model."
                )
