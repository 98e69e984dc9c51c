"""verl's actor and reference on the exact policy, which `actor.strategy=trueroll` selects.

verl's FSDP2 engine still loads the model, and owns the optimiser and the checkpoints. The passes are
`ExactPolicy.score`, which reads the float32 shards itself, so FSDP's mixed precision never applies.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch import Tensor, nn
from verl.utils import fsdp_utils, tensordict_utils
from verl.utils.device import get_device_id
from verl.utils.model import extract_multi_modal_inputs
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.engine.utils import postprocess_batch_func
from verl.workers.utils.padding import no_padding_2_padding

from trueroll.core import RequestError
from trueroll.core.params import refusal
from trueroll.train.master_weights import widen_trainable
from trueroll.train.policy import ExactPolicy
from trueroll.verl import micro_batches

logger = logging.getLogger(__name__)

# Each option that needs the whole logits, and the setting that turns it on.
_NEEDS_LOGITS = {
    "calculate_sum_pi_squared": "actor.calculate_sum_pi_squared",
    "distillation_use_topk": "distillation_loss.loss_settings.use_topk",
}
_MEDIA = {"pixel_values", "pixel_values_videos", "input_features"}  # Of images, videos and audio.


class ExactEngine(FSDPEngineWithLMHead):
    """An engine in verl's sense: the model that a training worker holds."""

    _has_sampler_weights = False  # True from a sync until the next optimiser step.

    def _build_module(self) -> nn.Module:
        # The model's own attention never runs, so verl's default must not demand FlashAttention.
        self.model_config.hf_config._attn_implementation = "eager"
        return super()._build_module()

    def _build_fsdp_module(self, module: nn.Module) -> nn.Module:
        if self.engine_config.forward_only:
            module.requires_grad_(False)
            self._is_offload_param = True  # Like verl's own reference, it waits on the host between passes.
        widen_trainable(module)
        weights = module.state_dict()
        fsdp_utils.apply_fsdp2(module, {"mesh": self.device_mesh}, self.engine_config)
        fsdp_utils.fsdp2_load_full_state_dict(module, weights, self.device_mesh)
        self._policy = ExactPolicy(module)
        return module

    def to(self, device: str, model: bool = True, optimizer: bool = True, grad: bool = True) -> None:
        """verl never moves a reference, because FSDP's hooks fetch its layers. They do not run here."""
        if not self.engine_config.forward_only:
            super().to(device, model, optimizer, grad)
        elif model and device == "cpu":
            fsdp_utils.offload_fsdp_model_to_cpu(self.module)
        elif model:
            fsdp_utils.load_fsdp_model_to_gpu(self.module)

    def forward_backward_batch(
        self, data: TensorDict, loss_function: Callable[..., Any] | None, forward_only: bool = False
    ) -> dict[str, Any]:
        for option, setting in _NEEDS_LOGITS.items():
            if _option(data, option):
                raise refusal(setting, True, "false, or use actor.strategy=fsdp2, which has the logits")
        media = extract_multi_modal_inputs(data.get("multi_modal_inputs", []))
        if names := sorted(media.keys() & _MEDIA):
            raise RequestError(
                f"The batch has {names[0]}, and strategy=trueroll takes only text. Use strategy=fsdp2.",
                names[0],
            )
        # verl's losses divide by the mini-batch's counts, so the gradient does not depend on the split.
        token_count = self._reduce(int(data["loss_mask"].sum()), dist.ReduceOp.SUM)
        ranks = self.get_data_parallel_size()
        tensordict_utils.assign_non_tensor(data, batch_num_tokens=token_count, dp_size=ranks, sp_size=1)

        checks_bits = self._has_sampler_weights and not forward_only and "rollout_log_probs" in data
        splits, outputs, exact_count = self._split(data), [], 0
        for rows in splits:
            batch = tensordict_utils.index_select_tensor_dict(data, rows).to(get_device_id())
            with torch.set_grad_enabled(not forward_only):
                loss, output = self.forward_step(batch, loss_function, forward_only)
            if checks_bits:
                exact_count += _count_exact(output["model_output"]["log_probs"], batch)
            if not forward_only:
                loss.backward()
                if not _option(data, "return_model_output"):
                    del output["model_output"]
            outputs.append(output)

        # verl puts the rows back in their order only for a dynamic split.
        as_dynamic = tensordict_utils.get_tensordict({}, {"use_dynamic_bsz": True})
        result = postprocess_batch_func(outputs, splits, as_dynamic)
        if checks_bits and token_count:
            result["metrics"]["trueroll/exact_fraction"] = [self._exact_fraction(exact_count, token_count)]
        return result

    def forward_step(
        self, micro_batch: TensorDict, loss_function: Callable[..., Any] | None, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        scores = self._score(micro_batch)
        loss, metrics = torch.zeros(()), {}
        if loss_function is not None:
            group = self.get_data_parallel_group()
            loss, metrics = loss_function(model_output=scores, data=micro_batch, dp_group=group)
        detached = {name: values.detach() for name, values in scores.items()}
        return loss, {"model_output": detached, "loss": loss.item(), "metrics": metrics}

    def optimizer_step(self) -> float:
        self._has_sampler_weights = False
        return super().optimizer_step()

    def get_per_tensor_param(self, **options: Any) -> tuple[Iterator[tuple[str, Tensor]], None]:
        """verl sends plain weights in float32. It would merge LoRA its own way, and round to bfloat16."""
        self._has_sampler_weights = True
        if not self._is_lora:
            return super().get_per_tensor_param(**options)
        with self.eval_mode():  # This fetches offloaded shards.
            return iter(self._policy.merged_weights().items()), None

    def _score(self, batch: TensorDict) -> dict[str, Tensor]:
        """Scores the sampled tokens, as one packed row. verl's entry t describes token t + 1."""
        ids, offsets = batch["input_ids"].values(), batch["input_ids"].offsets()
        lengths = offsets.diff()
        places = torch.arange(len(ids), device=ids.device)
        is_sampled = torch.zeros_like(ids, dtype=torch.bool)
        is_sampled[_sampled_entries(places, batch) + 1] = True
        temperature = batch["temperature"]
        if isinstance(temperature, Tensor):
            temperature = temperature.repeat_interleave(lengths)[None]
        scores = self._policy.score(
            ids[None],
            position_ids=(places - offsets[:-1].repeat_interleave(lengths))[None],
            loss_mask=is_sampled[None],
            temperature=temperature,
        )
        wanted = {"log_probs": scores.logprobs}
        if _option(batch, "calculate_entropy"):
            wanted["entropy"] = scores.entropy
        return {
            name: torch.nested.nested_tensor_from_jagged(values[0].roll(-1), offsets)
            for name, values in wanted.items()
        }

    def _split(self, data: TensorDict) -> list[list[int]]:
        if (size := _option(data, "force_group_size", 1)) != 1:
            raise refusal("force_group_size", size, "1, or use actor.strategy=fsdp2")
        sequences = [row.tolist() for row in data["input_ids"].unbind()]
        if not _option(data, "use_dynamic_bsz", True):
            return micro_batches.split_by_rows(sequences, data["micro_batch_size_per_gpu"])
        prompts = [row.tolist() for row in data["prompts"].unbind()]
        splits = micro_batches.split_by_tokens(sequences, prompts, data["max_token_len_per_gpu"])
        return micro_batches.split_further(splits, self._reduce(len(splits), dist.ReduceOp.MAX))

    def _exact_fraction(self, own_exact_count: int, token_count: int) -> float:
        exact_count = self._reduce(own_exact_count, dist.ReduceOp.SUM)
        if exact_count < token_count and self.rank == 0:
            logger.warning(
                f"{token_count - exact_count} of {token_count} logprobs differ from the rollout's. Older "
                "weights sampled them, or an agent loop changed the ids or the sampling parameters."
            )
        return exact_count / token_count

    def _reduce(self, count: int, operation: Any) -> int:
        reduced = torch.tensor(count, device=get_device_id())
        dist.all_reduce(reduced, operation, self.get_data_parallel_group())
        return int(reduced)


def _option(data: TensorDict, name: str, default: Any = False) -> Any:
    return tensordict_utils.get_non_tensor_data(data, name, default)


def _padded(responses: Tensor) -> Tensor:
    """verl's default trainer nests what it has for each response, and its older trainer pads it."""
    return responses.to_padded_tensor(0) if responses.is_nested else responses


def _sampled_entries(entries: Tensor, batch: TensorDict) -> Tensor:
    """Of an entry for each token of the batch, those that predict a sampled token."""
    return no_padding_2_padding(entries, batch)[_padded(batch["loss_mask"]).bool()]


def _count_exact(logprobs: Tensor, batch: TensorDict) -> int:
    from_rollout = _padded(batch["rollout_log_probs"])[_padded(batch["loss_mask"]).bool()]
    return int((_sampled_entries(logprobs, batch) == from_rollout).sum())
