"""verl's configs and sampling parameters, as ours. What bears on the output is honoured or refused."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from trueroll.core import RequestError, SamplingParams
from trueroll.core.params import refusal

_ONE_DEVICE = "1: an engine runs on one GPU, and verl then starts a replica on each"
# Each key's only value, and what to say of another.
_FIXED = {
    "tensor_model_parallel_size": (1, _ONE_DEVICE),
    "pipeline_model_parallel_size": (1, _ONE_DEVICE),
    "data_parallel_size": (1, _ONE_DEVICE),
    "expert_parallel_size": (1, _ONE_DEVICE),
    "quantization": (None, "null: the engine takes no quantised weights"),
    "quantization_config_file": (None, "null: the engine takes no quantised weights"),
    "over_sample_rate": (0, "0: the engine ends no rollout early"),
    "do_sample": (True, "true, with temperature=0 for greedy decoding"),
    "repetition_penalty": (1, "1, and pass it from an agent loop: verl's own loops always send 1"),
}
_OWN_KERNELS = "false: the exact actor runs the engine's kernels"
_NO_SEQUENCE_PARALLELISM = "1: the exact actor keeps each sequence on one GPU"
# The same for a worker whose strategy is `trueroll`. ROLE stands for `actor` or `ref`.
_FIXED_FOR_EXACT = {
    "rollout.name": ("trueroll", "trueroll: no other rollout gives the exact actor's logprobs"),
    "model.use_fused_kernels": (False, _OWN_KERNELS),
    "model.use_liger": (False, _OWN_KERNELS),
    "model.enable_activation_offload": (False, "false, and use model.enable_gradient_checkpointing"),
    "ROLE.ulysses_sequence_parallel_size": (1, _NO_SEQUENCE_PARALLELISM),
    "ROLE.fsdp_config.ulysses_sequence_parallel_size": (1, _NO_SEQUENCE_PARALLELISM),
    "ROLE.fsdp_config.offload_policy": (False, "false, and use param_offload and optimizer_offload"),
    "ROLE.fsdp_config.qat.enable": (False, "false: the engine takes no quantised weights"),
}
_TRAINER_OVERRIDES = {"attn_implementation", "_attn_implementation", "attention_dropout", "use_cache"}
_SAME_NAME = {
    *("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "logit_bias", "allowed_token_ids"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "extra_args"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
}


def check_configs(rollout: Any, model: Any) -> None:
    """They are verl's `RolloutConfig` and `HFModelConfig`."""
    for name, (only, wanted) in _FIXED.items():
        if (value := getattr(rollout, name)) != only:
            raise refusal(f"rollout.{name}", value, wanted)
    if rollout.mtp and rollout.mtp.enable and rollout.mtp.enable_rollout:
        raise refusal("model.mtp.enable_rollout", True, "false: the engine runs no prediction layers")
    if rollout.qat and rollout.qat.get("enable"):
        raise refusal("qat.enable", True, "false: the engine takes no quantised weights")
    if rollout.prometheus.enable:
        raise refusal("rollout.prometheus.enable", True, "false: these replicas serve no HTTP")
    has_lora = model.lora_rank or model.lora.get("rank") or model.lora_adapter_path
    if has_lora and not model.lora.get("merge"):
        raise refusal("model.lora.merge", False, "true, so that verl sends merged weights")
    for name in ("hf_config_path", "tokenizer_path"):
        if (path := getattr(model, name)) != model.path:
            raise refusal(f"model.{name}", path, "null, and put those files in model.path")
    overrides = model.override_config.get("model_config", model.override_config)
    if names := sorted(set(overrides) - _TRAINER_OVERRIDES):
        raise RequestError(
            f"The engine would not see model.override_config.{names[0]}. Put it in the model's config.json.",
            "model.override_config",
        )


def check_exact_actor(config: Any) -> None:
    """Refuses what would make an exact actor differ from its rollout. `config` is `actor_rollout_ref`."""
    for role in ("actor", "ref"):
        if role not in config or config[role].strategy != "trueroll":
            continue
        for pattern, (only, wanted) in _FIXED_FOR_EXACT.items():
            name = pattern.replace("ROLE", role)
            if (value := attrgetter(name)(config)) != only:
                raise refusal(name, value, f"{wanted}. Or use {role}.strategy=fsdp2, which is not exact")
    if config.actor.strategy == "trueroll":
        _check_replayable(config.rollout)
        check_loss_ignores_split(config.actor)


def check_loss_ignores_split(actor: Any) -> None:
    """Refuses the losses in which a row's weight depends on its micro-batch, since we sort the rows."""
    if actor.loss_agg_mode == "seq-mean-token-sum-norm" and actor.loss_scale_factor is None:
        raise refusal(
            "actor.loss_scale_factor",
            None,
            "a constant, such as data.max_response_length. Without it, seq-mean-token-sum-norm divides by "
            "the longest response of each micro-batch, which here holds the samples of few prompts",
        )
    if actor.policy_loss.loss_mode == "geo_mean" and actor.use_dynamic_bsz:
        raise refusal(
            "actor.use_dynamic_bsz",
            True,
            "false: geo_mean averages over each micro-batch's rows, so they need equally many",
        )


def _check_replayable(rollout: Any) -> None:
    """verl gives its actor the temperature, and no sampling masks."""
    options = engine_options(rollout, device="cuda")
    if (dtype := options["dtype"]) != "int16":
        raise refusal("The rollout's dtype", dtype, "int16, the default, in which the exact actor runs")
    if rollout.temperature == 0:
        raise refusal("rollout.temperature", 0, "a positive number: a greedy token's logprob has no gradient")
    mode = options["logprobs_mode"]
    if mode == "unfiltered_logprobs" or (mode == "raw_logprobs" and rollout.temperature == 1):
        return
    if mode != "processed_logprobs":
        raise refusal("rollout.logprobs_mode", mode, "processed_logprobs or unfiltered_logprobs")
    no_masks = "verl gives its actor no sampling masks. Or use rollout.logprobs_mode=unfiltered_logprobs"
    if rollout.top_k > 0:
        raise refusal("rollout.top_k", rollout.top_k, f"-1: {no_masks}")
    if rollout.top_p != 1:
        raise refusal("rollout.top_p", rollout.top_p, f"1: {no_masks}")


def engine_options(rollout: Any, device: str) -> dict[str, Any]:
    """`Engine`'s keywords. Those in `engine_kwargs.trueroll` win."""
    return {
        "device": device,
        # bfloat16 is verl's own default, and so no sign of a choice. It would round small steps away.
        "dtype": "int16" if rollout.dtype == "bfloat16" else rollout.dtype,
        "gpu_memory_utilization": rollout.gpu_memory_utilization,
        "max_model_len": rollout.max_model_len,
        "max_num_seqs": rollout.max_num_seqs,
        "max_num_batched_tokens": rollout.max_num_batched_tokens,
        "enable_prefix_caching": rollout.enable_prefix_caching,
        "logprobs_mode": rollout.logprobs_mode or "processed_logprobs",
        "enable_return_routed_experts": rollout.enable_rollout_routing_replay,
        **(rollout.engine_kwargs.get("trueroll") or {}),
    }


def sampling_params(
    given: Mapping[str, Any], rollout: Any, prompt_length: int, max_model_len: int
) -> SamplingParams:
    """The limit is verl's for vLLM: what is left of a padded row and of the context, and at least 1."""
    rest = {name: value for name, value in given.items() if value is not None}
    row_room = rollout.prompt_length + rollout.response_length - prompt_length
    limit = rest.pop("max_new_tokens", max(1, min(rollout.response_length, row_room)))
    limit = rest.pop("max_tokens", limit)
    if (logprobs := rest.pop("logprobs", False)) not in (False, True):
        raise refusal("logprobs", logprobs, "true or false: verl's output has no place for alternatives")
    if (n := rest.pop("n", 1)) != 1:
        raise refusal("n", n, "1, and use rollout.n")
    if unknown := sorted(rest.keys() - _SAME_NAME):
        raise RequestError(f"The sampling parameter {unknown[0]!r} is not supported. Remove it.", unknown[0])
    rest.setdefault("ignore_eos", rollout.ignore_eos)
    context_room = max(1, max_model_len - prompt_length)  # With none, the engine refuses the prompt.
    return SamplingParams(**rest, max_tokens=min(limit, context_room), return_sampling_mask=False)
