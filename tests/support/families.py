"""A tiny model of each family but the four of tiny.py, with weights from a generator whose bits never change.

`family_folder` needs NumPy alone. `save_with_transformers` stores the same weights in their way.
"""

import json
import shutil
import tempfile
import zlib
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import SMOL
from trueroll.host.model_files import ModelFiles
from trueroll.models import ModelConfig
from trueroll.models.weights import weight_shapes

_SIZES = {
    "vocab_size": 203,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [1.0, 4.0, 9.0]}
_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
    "tie_word_embeddings": True,
}
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 40}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "linear_conv_kernel_dim": 4,
}
_SHARED = _EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 36}

FAMILIES = {
    "gemma3": _WINDOWS
    | {
        "model_type": "gemma3_text",
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 500.0,
        "tie_word_embeddings": True,
    },
    "olmo2": {"rope_theta": 500000},
    "olmo3": _WINDOWS | {"rope_scaling": YARN | {"attention_factor": 1.2}, "attention_bias": True},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "smollm3": {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 40},
    "phi3": {
        "partial_rotary_factor": 0.5,
        "rope_scaling": _LONGROPE,
        "original_max_position_embeddings": 2048,
        "max_position_embeddings": 8192,
        "sliding_window": 70,
    },
    "yarn": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": YARN},
    "mixtral": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 104,
        "sliding_window": 70,
    },
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 40},
    "granitemoe": _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 40},
    "glm4_moe": _EXPERTS
    | {
        "num_hidden_layers": 3,
        "head_dim": 16,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "qwen3_moe": _EXPERTS
    | {"num_hidden_layers": 3, "num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "qwen3_next": _HYBRID | _SHARED | {"layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "qwen3_5": _HYBRID | {"model_type": "qwen3_5_text", "tie_word_embeddings": True},
    "qwen3_5_moe": _HYBRID | _SHARED | {"model_type": "qwen3_5_moe_text", "linear_key_head_dim": 32},
}


def family_config(name, **overrides):
    """Its config.json."""
    return _SIZES | {"model_type": name} | FAMILIES[name] | overrides


def family_tensors(name, seed=0, **overrides):
    return random_tensors(ModelConfig.from_dict(family_config(name, **overrides)), seed)


def random_tensors(config, seed):
    """By the names of `weight_shapes`, in bfloat16. No norm, bias or gate is so plain as to hide a fault."""

    def tensor(name, shape):
        uniform = np.random.RandomState([seed, zlib.crc32(name.encode())]).random_sample(shape) - 0.5
        if name.endswith("norm.weight"):
            return uniform + (not config.centered_norms or name.endswith("linear_attn.norm.weight"))
        if name.endswith("A_log"):  # Heads that forget at once, and heads that remember for pages.
            return np.linspace(-5, 1, len(uniform)) + uniform
        return uniform * (2 if name.endswith("conv1d.weight") else 0.6)

    shapes = weight_shapes(config).items()
    return {name: tensor(name, shape).astype(np.float32).astype(ml_dtypes.bfloat16) for name, shape in shapes}


def write_family(folder, name, *, seed=0, tokenizer=False, **overrides):
    """Returns the folder's path. With `tokenizer`, the model has SmolLM2's vocabulary and template."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer:
        overrides.setdefault("vocab_size", 49152)
        for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(ModelFiles(SMOL).require(file), folder / file)
    (folder / "config.json").write_text(json.dumps(family_config(name, **overrides)))
    save_file(family_tensors(name, seed, **overrides), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="families-")


@cache
def family_folder(name, seed=0):
    """Written once for the process, so leave it as it is. transformers loads it too."""
    return write_family(Path(_scratch().name) / f"{name}-{seed}", name, seed=seed)


def save_with_transformers(folder, name, **overrides):
    """Returns their float32 model, having saved it in `folder`. Our tensors must be exactly its own."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.versions import skip_if_redefined

    skip_if_redefined(name)
    settings = json.loads(json.dumps(family_config(name, **overrides)))  # It changes what it is given.
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32)
    tensors = {
        key: torch.tensor(np.float32(value)) for key, value in family_tensors(name, **overrides).items()
    }
    model.load_state_dict({"lm_head.weight": tensors["model.embed_tokens.weight"]} | tensors)
    model.save_pretrained(folder)
    return model.eval()
