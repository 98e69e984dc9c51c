"""Makes a trainer's engine, policies and SamplingParams from TRL's settings, or refuses the settings."""

import copy
from importlib.metadata import version
from typing import Any

from torch.distributed.fsdp import CPUOffloadPolicy

from trueroll.core import Grammar, MissingExtraError, ModelError, RequestError, SamplingParams
from trueroll.core.params import refusal
from trueroll.engine import Engine
from trueroll.train.policy import ExactPolicy
from trueroll.train.remote import RemoteEngine
from trueroll.train.trl.generation_kwargs import sampling_settings

_TRL_RELEASE = "1.21"  # The methods that the trainers override are private to TRL.
# Settings that would have no effect here, and what to set them to.
_REFUSED = {
    "deepspeed": "None, and use DDP or FSDP2",
    "use_transformers_continuous_batching": "False: trueroll's engine does the sampling",
    "neftune_noise_alpha": "None: with noise, the trainer's logprobs cannot equal the sampler's",
    "cast_lm_head_to_fp32": "False: logits are float32 sums already, and a float32 Engine rounds nothing",
}


def check_release(trainer_name: str) -> None:
    if not version("trl").startswith(f"{_TRL_RELEASE}."):
        raise MissingExtraError(
            f"{trainer_name} runs on TRL {_TRL_RELEASE}, not {version('trl')}, so it", "trl"
        )


def config_for_trl(config: Any, engine: Engine | None) -> Any:
    """The user's config, checked, and without `use_vllm`: TRL must neither start vLLM nor correct for it."""
    for name, wanted in _REFUSED.items():
        if value := getattr(config, name, None):
            raise refusal(name, value, wanted)
    if not getattr(config, "use_vllm", False):
        return config
    if config.vllm_mode == "server" and engine:
        raise refusal("vllm_mode", "server", "colocate, or leave engine out")
    config = copy.copy(config)
    config.use_vllm = False
    return config


def check_data_parallel(trainer: Any) -> None:
    accelerator = trainer.accelerator
    layout = accelerator.parallelism_config
    if trainer.is_deepspeed_enabled or (layout and layout.non_data_parallel_size > 1):
        raise RequestError(f"{type(trainer).__name__} splits only the data over ranks. Use DDP or FSDP2.")
    if trainer.is_fsdp_enabled and not accelerator.is_fsdp2:
        raise refusal("fsdp_version", 1, "2")
    if trainer.is_fsdp_enabled and isinstance(accelerator.state.fsdp_plugin.cpu_offload, CPUOffloadPolicy):
        raise refusal("fsdp_offload_params", True, "false: the policy runs where its weights are")


def sampling_params(trainer: Any, use_vllm: bool) -> SamplingParams:
    settings = {
        "max_tokens": trainer.max_completion_length,
        "temperature": trainer.temperature,
        "top_k": trainer.top_k,
        "top_p": trainer.top_p,
        "min_p": trainer.min_p,
        "repetition_penalty": trainer.repetition_penalty,
    }
    eos_token_ids = [token for token in trainer.eos_token_ids if token is not None]
    given = sampling_settings(trainer.args.generation_kwargs or {}, eos_token_ids)
    if use_vllm and (regex := trainer.args.vllm_structured_outputs_regex):
        given["grammar"] = Grammar("regex", regex)
    return SamplingParams.from_json(settings | given | {"logprobs_mode": "processed_logprobs"})


def server_url(args: Any) -> str:
    return args.vllm_server_base_url or f"http://{args.vllm_server_host}:{args.vllm_server_port}"


def connect(trainer: Any, dtype: str | None, needs_text: bool) -> RemoteEngine:
    url, timeout = server_url(trainer.args), trainer.args.vllm_server_timeout
    server = RemoteEngine(url, _name_of(trainer), needs_text=needs_text, timeout=timeout)
    if dtype not in (None, server.dtype):
        raise refusal("dtype", dtype, f"the server's {server.dtype}")
    return server


def policies(
    trainer: Any, engine: Engine | RemoteEngine | None, dtype: str | None
) -> tuple[ExactPolicy, ExactPolicy | None]:
    """Those of the model and of the reference model, if there is one."""
    threads = engine.kernels.threads if isinstance(engine, Engine) else None
    if dtype is None and engine:
        dtype = engine.model.dtype if isinstance(engine, Engine) else engine.dtype
    policy = ExactPolicy(trainer.model, dtype, threads=threads)
    if trainer.aux_loss_enabled and all(router.sigmoid for router in policy.config.expert_layers.values()):
        raise refusal("router_aux_loss_coef", trainer.router_aux_loss_coef, "0: the model has no such loss")
    if trainer.ref_model is None:
        return policy, None
    trainer.ref_model.requires_grad_(False)  # The policy then leaves its weights as narrow as they are.
    return policy, ExactPolicy(trainer.ref_model, policy.dtype, threads=threads)


def check_engine(engine: Engine | None) -> None:
    if engine and engine.info.logits_processors:
        raise RequestError("The engine has logits processors, which cannot be replayed. Load it without.")


def load_engine(trainer: Any, dtype: str, needs_text: bool) -> Engine:
    # FSDP moves the model only when training starts.
    device = trainer.accelerator.device if trainer.is_fsdp_enabled else trainer.model.device
    return Engine(
        _name_of(trainer),
        device=str(device) if device.type == "cuda" else "cpu",
        dtype=dtype,
        gpu_memory_utilization=trainer.args.vllm_gpu_memory_utilization,
        skip_tokenizer_init=not needs_text,
    )


def _name_of(trainer: Any) -> str:
    if not (name := trainer.model.config.name_or_path):
        raise ModelError("The model was not loaded from a name or a folder. Save it, and load it from there.")
    return name
