"""The exact policy: the engine's model definition and kernels, on a transformers model's parameters."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trueroll.core import DataError, PauseMode
from trueroll.core.arithmetic import INT16
from trueroll.core.params import refusal
from trueroll.core.versions import require_transformers
from trueroll.devices.choice import open_device
from trueroll.devices.cpu.kernels import Kernels, check_heads
from trueroll.devices.cpu.tensor_kernels import CpuKernels
from trueroll.devices.selftest import require_exact
from trueroll.devices.tensor_kernels import Source, TensorKernels
from trueroll.models import ModelConfig, decoder
from trueroll.models.weights import output_layer
from trueroll.train.batch import RolloutBatch
from trueroll.train.functions import merged
from trueroll.train.head import Head, Scores
from trueroll.train.master_weights import check_trainable, widen_trainable
from trueroll.train.ops import AutogradOps
from trueroll.train.parameters import base_of, device_of, padding_id, sources_of, text_model
from trueroll.train.shards import class_name, reshard, whole
from trueroll.train.sync import merged_on_host, sync_engine, sync_server

if TYPE_CHECKING:
    from trueroll.engine import Engine

# Older releases of transformers hold Granite's experts in other modules, and scale RoPE in all of OLMo 3's
# layers.
_TRANSFORMERS_SINCE = {"granitemoe": "5.13", "olmo3": "5.13"}


class ExactPolicy(nn.Module):
    """Gives the logprobs of an engine of this `dtype` that holds the same weights, bit for bit.

    It has no parameters but those of `model`, a causal LM from transformers or a PeftModel with LoRA.
    Trainable parameters are converted to float32 in place, whatever the `dtype`, which defaults to `int16`.
    It runs where the model is.
    """

    def __init__(self, model: nn.Module, dtype: str | None = None, *, threads: int | None = None) -> None:
        super().__init__()
        config, sources = self._inspect(model)
        self._host_kernels = Kernels(threads)
        self._arithmetic = config.arithmetic(dtype)
        self._kernels = self._open(device_of(sources))
        check_heads(config, self._arithmetic)
        widen_trainable(model)
        self.model, self.dtype = model, self._arithmetic.dtype

    @property
    def config(self) -> ModelConfig:
        return self._inspect(self.model)[0]

    @property
    def device(self) -> torch.device:
        """That of the model, and so of the scores."""
        return device_of(self._inspect(self.model)[1])

    def forward(
        self, batch: RolloutBatch, *, router_logits: list[Tensor] | None = None, whole_entropy: bool = False
    ) -> Scores:
        """Each router appends its logits to `router_logits`, as [tokens without padding, experts].

        The entropy is that of the distribution drawn from. With `whole_entropy`, it is over the whole
        vocabulary, at the token's temperature but without its mask, penalties or bias.
        """
        config, sources = self._gather()
        if torch.is_grad_enabled():
            check_trainable(self.model)
        if (device := device_of(sources)) != self._kernels.device:  # The model has been moved.
            self._kernels = self._open(device)
        batch = batch.to(device)
        batch._check(config.vocab_size)
        batch._check_dtype(self.dtype)
        limit = config.max_position_embeddings
        if config.model_type == "phi3" and (longest := int(batch.lengths.max())) > limit:
            raise DataError(  # Past it, LongRoPE takes other frequencies, which the engine never does.
                f"A sequence has {longest} tokens, and this model is implemented for {limit}. Leave it out."
            )
        text, kernels = text_model(base_of(self.model)), self._kernels
        ops = AutogradOps(kernels, config, sources, batch, padding_id(text), router_logits)

        def run_layer(ops: AutogradOps, config: ModelConfig, index: int, h: Tensor) -> Tensor:
            layer = text.layers[index]
            is_wrapped = hasattr(layer, "checkpoint_fn")  # By FSDP's activation checkpointing.
            if (layer.gradient_checkpointing or is_wrapped) and layer.training and torch.is_grad_enabled():
                return checkpoint(decoder.layer, ops, config, index, h, use_reentrant=False)
            return decoder.layer(ops, config, index, h)

        hidden = decoder.forward(ops, config, run_layer)
        ops.router_logits = None  # A checkpointed layer routes again in the backward pass.
        # Not rounded yet: packing rounds it, and to round twice would change int16.
        weight = merged(kernels, sources[f"{output_layer(config)}.weight"])
        rows = torch.arange(len(hidden), device=device)
        scores = Head(batch, rows, kernels).scores(hidden, weight)
        if whole_entropy and (len(batch.mask_ids) or batch._edits):
            unfiltered = replace(batch, mask_offsets=torch.zeros_like(batch.mask_offsets), _edits=None)
            return scores._replace(entropy=Head(unfiltered, rows, kernels).scores(hidden, weight).entropy)
        return scores

    def sync(
        self, engine: "Engine | str", *, version: str | None = None, running: PauseMode = "recompute"
    ) -> str:
        """Give the model's weights and its active adapter to an `Engine`, or to the server at this URL.

        Returns the label that the weights got: `version`, or "7+1" if other weights have been "7". With a
        URL under torch.distributed, every rank must call it, and the first rank sends.
        """
        reshard(self.model)
        config, sources = self._inspect(self.model)
        if not isinstance(engine, str):
            return sync_engine(engine, config, sources, dtype=self.dtype, version=version, running=running)
        kernels = self._open(device_of(sources))
        return sync_server(
            engine, config, sources, kernels, dtype=self.dtype, version=version, running=running
        )

    def merged_weights(self) -> dict[str, Tensor]:
        """Whole and on the host, with the active adapter merged as `sync` does it."""
        reshard(self.model)
        _, sources = self._inspect(self.model)
        return merged_on_host(sources, self._open(device_of(sources)))

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        self.model.save_pretrained(*args, **kwargs)

    def _gather(self) -> tuple[ModelConfig, dict[str, Source]]:
        """Under FSDP2, every rank must call it."""
        reshard(self.model)
        config, sources = self._inspect(self.model)
        return config, {name: Source(*map(whole, source)) for name, source in sources.items()}

    @staticmethod
    def _inspect(model: nn.Module) -> tuple[ModelConfig, dict[str, Source]]:
        """On every use, since adapters are switched and embeddings resized in place."""
        base = base_of(model)
        release = _TRANSFORMERS_SINCE.get(base.config.model_type)
        require_transformers(release, f"The exact policy of a {base.config.model_type} model")
        settings = base.config.to_dict() | {"architectures": [class_name(base)], "auto_map": None}
        config = ModelConfig.from_dict(settings, name=base.config.name_or_path or "the model")
        return config, sources_of(base, config)

    def _open(self, model_device: torch.device) -> TensorKernels:
        device = open_device(str(model_device), self._host_kernels)
        if device.name == "cpu":
            return CpuKernels(self._host_kernels, self._arithmetic)
        if (dtype := self._arithmetic.dtype) != INT16.dtype:
            raise refusal("dtype", dtype, "int16 for a model on a GPU; the others run on the CPU")
        from trueroll.devices.cuda.tensor_kernels import CudaKernels

        require_exact(device)
        return CudaKernels(model_device)
