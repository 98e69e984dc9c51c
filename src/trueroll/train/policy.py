"""The exact policy: the engine's model definition and kernels, on a transformers model's parameters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trueroll.core import DataError, ModelError, PauseMode, RequestError
from trueroll.core.arithmetic import INT16
from trueroll.core.params import refusal
from trueroll.core.versions import require_transformers
from trueroll.devices.choice import open_device
from trueroll.devices.cpu.kernels import check_heads
from trueroll.devices.cpu.tensor_kernels import CpuKernels, on_torch_threads
from trueroll.devices.selftest import require_exact
from trueroll.devices.tensor_kernels import Source, TensorKernels
from trueroll.models import ModelConfig, TowerSpec, decoder
from trueroll.models.weights import output_layer
from trueroll.train.batch import RolloutBatch
from trueroll.train.features import TowerFeatures
from trueroll.train.functions import checkpointing, merged
from trueroll.train.head import Head, Scores
from trueroll.train.master_weights import check_trainable, widen_trainable
from trueroll.train.ops import AutogradOps, Features
from trueroll.train.parameters import (
    base_of,
    device_of,
    padding_id,
    placeholder_ids,
    sources_of,
    text_model,
    tower_module,
    tower_sources,
)
from trueroll.train.sequences import Sequences, TreeImages, split_ids
from trueroll.train.shards import WholeSources, class_name, on_any_rank, reshard
from trueroll.train.sync import merged_on_host, sync_engine, sync_server
from trueroll.train.targets import Masks, Targets, ban_placeholders, read_tensors
from trueroll.train.views import PixelInputs, ShownView, recorded_views

if TYPE_CHECKING:
    from trueroll.engine import Engine

# Older releases of transformers hold Granite's experts in other modules, and scale RoPE in all of OLMo 3's
# layers.
_TRANSFORMERS_SINCE = {"granitemoe": "5.13", "olmo3": "5.13"}


class ExactPolicy(nn.Module):
    """Gives the logprobs of an engine of this `dtype` that holds the same weights, bit for bit.

    It has no parameters but those of `model`, a causal LM or a vision-language model from transformers, or a
    PeftModel with LoRA.
    Trainable parameters are converted to float32 in place, whatever the `dtype`, which defaults to `int16`.
    It runs where the model is.
    """

    def __init__(self, model: nn.Module, dtype: str | None = None, *, threads: int | None = None) -> None:
        super().__init__()
        config, sources = self._inspect(model)
        self._host_kernels = on_torch_threads(threads)
        self._arithmetic = config.arithmetic(dtype)
        self._kernels = self._open(device_of(sources), tower_module(base_of(model), config) is not None)
        self._tower_features = TowerFeatures(self._kernels)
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
        self,
        batch: RolloutBatch,
        *,
        token_ids: Tensor | None = None,
        hidden: bool = False,
        whole_entropy: bool = False,
        router_logits: list[Tensor] | None = None,
    ) -> Scores:
        """Scores the batch's sampled tokens as they were drawn. The options are those of `score`."""
        config, sources = self._begin_pass()
        batch = batch.to(self._kernels.device)
        batch._check(config.vocab_size)
        batch._check_dtype(self.dtype)
        targets = Targets.of_batch(batch).with_token_ids(token_ids, config.vocab_size)
        real, lengths = batch.attention_mask, batch.lengths.tolist()
        shown: list[list[ShownView]] = []
        if any(batch.images):
            spec, processor = self._require_tower(config), batch.image_processor(self.model)
            sequences = zip(split_ids(batch.input_ids, real, lengths), batch.images, strict=True)
            shown = [recorded_views(spec, processor, ids, spans) for ids, spans in sequences]
        return self._run(config, sources, targets, real, lengths, shown, hidden, whole_entropy, router_logits)

    def score(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        loss_mask: Tensor | None = None,
        temperature: float | Tensor = 1.0,
        masks: Masks | None = None,
        token_ids: Tensor | None = None,
        hidden: bool = False,
        whole_entropy: bool = False,
        router_logits: list[Tensor] | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        pixel_attention_mask: Tensor | None = None,
    ) -> Scores:
        """Scores a trainer's own tensors, which are [rows, tokens]. Entry t describes token t.

        Rows may be padded on either side, and hold several sequences where `position_ids` start again.
        `loss_mask` picks the tokens to score: by default all but each sequence's first. `masks` are their
        sampling masks, as [rows, tokens, k] padded with -1, or as CSR offsets and ids.

        `token_ids` [rows, tokens, k] ask for `token_logprobs`, and `hidden` for the last hidden states. The
        entropy is that of the distribution drawn from. With `whole_entropy`, it is over the whole
        vocabulary, at the token's temperature but without its mask, penalties or bias. Each router appends
        its logits to `router_logits`, as [tokens without padding, experts].

        The last three arguments are transformers'. They have the engine's pixels if they come from
        `batch.model_inputs` or from the processor's Pillow back end. An image's placeholders are not scored.
        """
        config, sources = self._begin_pass()
        if isinstance(input_ids, Tensor):
            input_ids = input_ids.to(self._kernels.device)
        tensors = input_ids, attention_mask, position_ids, loss_mask, temperature, masks
        targets, real, lengths = read_tensors(*tensors, config.vocab_size)
        pixels = PixelInputs(pixel_values, image_grid_thw, pixel_attention_mask)
        shown: list[list[ShownView]] = []
        if any(tensor is not None for tensor in pixels):
            shown = pixels.shown_in(self._require_tower(config), split_ids(targets.input_ids, real, lengths))
            has_images, banned = [bool(views) for views in shown], placeholder_ids(base_of(self.model))
            targets = ban_placeholders(
                targets, real, lengths, has_images, banned, has_loss_mask=loss_mask is not None
            )
        targets = targets.with_token_ids(token_ids, config.vocab_size)
        return self._run(config, sources, targets, real, lengths, shown, hidden, whole_entropy, router_logits)

    def sync(
        self, engine: "Engine | str", *, version: str | None = None, running: PauseMode = "recompute"
    ) -> str:
        """Give the model's weights and its active adapter to an `Engine`, or to the server at this URL.

        Returns the label that the weights got: `version`, or "7+1" if other weights have been "7". With a
        URL under torch.distributed, every rank must call it, and the first rank sends.
        """
        config, sources = self._shards_with_tower()
        if not isinstance(engine, str):
            return sync_engine(engine, config, sources, dtype=self.dtype, version=version, running=running)
        kernels = self._kernels_for(sources)
        return sync_server(
            engine,
            config,
            sources,
            kernels,
            self._host_kernels,
            dtype=self.dtype,
            version=version,
            running=running,
        )

    def merged_weights(self) -> dict[str, Tensor]:
        """Whole and on the host, with the active adapter merged as `sync` does it."""
        _, sources = self._shards_with_tower()
        return merged_on_host(sources, self._kernels_for(sources))

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        self.model.save_pretrained(*args, **kwargs)

    def _begin_pass(self) -> tuple[ModelConfig, WholeSources]:
        config, sources = self._shards()
        if torch.is_grad_enabled():
            check_trainable(self.model)
        self._kernels_for(sources)
        return config, WholeSources(sources)

    def _shards(self) -> tuple[ModelConfig, dict[str, Source]]:
        """The parameters as the optimiser holds them: whole, or under FSDP2 this rank's shards."""
        reshard(self.model)
        return self._inspect(self.model)

    def _shards_with_tower(self) -> tuple[ModelConfig, dict[str, Source]]:
        config, sources = self._shards()
        return config, sources | tower_sources(base_of(self.model), config)

    def _require_tower(self, config: ModelConfig) -> TowerSpec:
        if config.tower_refusal:
            raise ModelError(
                f"The policy runs only the text model, so it takes no images. {config.tower_refusal}"
            )
        base = base_of(self.model)
        if config.tower is None or tower_module(base, config) is None:
            raise RequestError(
                f"There are images, and the policy's {class_name(base)} has no vision tower that the engine "
                "runs. Load SmolVLM, Idefics3, Qwen3-VL or Qwen3.5 with AutoModelForImageTextToText.",
                "images",
            )
        return config.tower

    def _kernels_for(self, sources: dict[str, Source]) -> TensorKernels:
        """Opens the kernels again if the model has been moved."""
        if (device := device_of(sources)) != self._kernels.device:
            self._kernels = self._open(device, tower_module(base_of(self.model), self.config) is not None)
            self._tower_features = TowerFeatures(self._kernels)
        return self._kernels

    def _run(
        self,
        config: ModelConfig,
        sources: WholeSources,
        targets: Targets,
        real: Tensor,
        lengths: list[int],
        shown: Sequence[Sequence[ShownView]],
        hidden: bool,
        whole_entropy: bool,
        router_logits: list[Tensor] | None,
    ) -> Scores:
        """The `real` tokens are sequences of these lengths. Under FSDP2, every rank must call it."""
        limit = config.max_position_embeddings
        if config.model_type == "phi3" and (longest := max(lengths)) > limit:
            raise DataError(  # Past it, LongRoPE takes other frequencies, which the engine never does.
                f"A sequence has {longest} tokens, and this model is implemented for {limit}. Leave it out."
            )
        needs_all_tokens = hidden or router_logits is not None
        scored = None if needs_all_tokens else targets.loss_mask
        sequences = Sequences.of(targets.input_ids, real, lengths, scored, config.tower, shown)
        token_rows = sequences.rows[real.flatten()]
        predicting_rows = sequences.previous_rows[targets.positions]
        output_rows = (token_rows if hidden else predicting_rows).unique()
        with torch.autocast(real.device.type, enabled=False):
            outputs, tree_router_logits = self._decode(config, sources, sequences, output_rows)
            # Not rounded yet: packing rounds it, and to round twice would change int16.
            weight = merged(self._kernels, sources[f"{output_layer(config)}.weight"])
        if router_logits is not None:
            router_logits += [logits.index_select(0, token_rows) for logits in tree_router_logits]
        head = Head(targets, torch.searchsorted(output_rows, predicting_rows), self._kernels)
        scores = head.scores(outputs, weight)
        if whole_entropy and (len(targets.mask_ids) or targets.edits):
            unfiltered = replace(head, targets=targets.unfiltered()).scores(outputs, weight)
            scores = replace(scores, entropy=unfiltered.entropy)
        if hidden:
            # transformers scales the logits, where the decoder scales what the output layer reads.
            states = outputs.index_select(0, token_rows) / config.output_scale
            zeros = states.new_zeros(*real.shape, states.shape[1])
            scores = replace(scores, hidden=zeros.index_put(real.nonzero(as_tuple=True), states))
        return scores

    def _decode(
        self, config: ModelConfig, sources: WholeSources, sequences: Sequences, output_rows: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """What the output layer reads at these rows of the tree, and each router's logits at all rows."""
        text, router_logits = text_model(base_of(self.model)), list[Tensor]()
        tree, features = sequences.tree, self._features(config, sequences.images)
        ops = AutogradOps(
            self._kernels, config, sources, tree, output_rows, padding_id(text), router_logits, features
        )
        run_layer = checkpointing(decoder.layer, text.layers)
        with sources.keeping_shards():
            outputs = decoder.forward(ops, config, run_layer, images=features is not None)
        ops.router_logits = None  # A checkpointed layer routes again in the backward pass.
        return outputs, router_logits

    def _features(self, config: ModelConfig, images: TreeImages) -> Features | None:
        """None if the pass has no images, on this rank or on any that shares the tower's shards."""
        base = base_of(self.model)
        module = tower_module(base, config)
        if config.tower is None or module is None or not on_any_rank(bool(images.views), module):
            return None
        shards = tower_sources(base, config)
        device = device_of({"lm_head.weight": Source(base.lm_head.weight), **shards})
        distinct = self._tower_features.of(images.views, base, config.tower, shards)
        rows, numbers = (torch.from_numpy(array).to(device) for array in (images.rows, images.features))
        return Features(rows, distinct.index_select(0, numbers))

    @staticmethod
    def _inspect(model: nn.Module) -> tuple[ModelConfig, dict[str, Source]]:
        """On every use, since adapters are switched and embeddings resized in place."""
        base = base_of(model)
        release = _TRANSFORMERS_SINCE.get(base.config.model_type)
        require_transformers(release, f"The exact policy of a {base.config.model_type} model")
        settings = base.config.to_dict() | {"architectures": [class_name(base)], "auto_map": None}
        config = ModelConfig.from_dict(settings, name=base.config.name_or_path or "the model")
        return config, sources_of(base, config)

    def _open(self, model_device: torch.device, has_tower: bool) -> TensorKernels:
        device = open_device(str(model_device), self._host_kernels)
        if device.name == "cpu":
            return CpuKernels(self._host_kernels, self._arithmetic)
        if (dtype := self._arithmetic.dtype) != INT16.dtype:
            raise refusal("dtype", dtype, "int16 for a model on a GPU; the others run on the CPU")
        from trueroll.devices.cuda.tensor_kernels import CudaKernels

        require_exact(device, tower=has_tower)
        return CudaKernels(model_device)
