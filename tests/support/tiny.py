"""Tiny random checkpoints, written with NumPy alone from a generator whose bits never change."""

import json
import shutil
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from trueroll.host.model_files import ModelFiles

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For int16: matmuls of several blocks, heads of more than a panel, and a window in the second layer only.
LONG = {
    "model_type": "qwen2",
    "hidden_size": 136,
    "intermediate_size": 260,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 40,
    "use_sliding_window": True,
    "sliding_window": 70,
    "max_window_layers": 1,
}


def tiny_config(model_type="llama", **overrides):
    return {
        "architectures": [f"{model_type.capitalize()}ForCausalLM"],
        "model_type": model_type,
        "vocab_size": 203,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    } | overrides


def tiny_tensors(config, seed=0, dtype=ml_dtypes.bfloat16):
    hidden, inner, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    linears = {
        "self_attn.q_proj": (q, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, q),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    layer = {f"{name}.weight": shape for name, shape in linears.items()}
    for name, (rows, _) in linears.items():
        qwen2_bias = config["model_type"] == "qwen2" and name[-6:] in ("q_proj", "k_proj", "v_proj")
        if qwen2_bias or config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
            layer[f"{name}.bias"] = (rows,)
    layer |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm.weight": (dim,), "self_attn.k_norm.weight": (dim,)}
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}

    def tensor(name, shape):
        uniform = np.random.RandomState([seed, zlib.crc32(name.encode())]).random_sample(shape) - 0.5
        values = 1 + uniform if name.endswith("norm.weight") else uniform * 0.6
        return values.astype(np.float32).astype(dtype)

    return {name: tensor(name, shape) for name, shape in shapes.items()}


def write_tiny_model(
    folder, model_type="llama", *, seed=0, dtype=ml_dtypes.bfloat16, tokenizer=False, **config
):
    """Returns the folder's path. With `tokenizer`, the model has SmolLM2's vocabulary and template."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if tokenizer:
        config.setdefault("vocab_size", 49152)
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            shutil.copyfile(ModelFiles(SMOL).require(name), folder / name)
    config = tiny_config(model_type, **config)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny_tensors(config, seed, dtype), folder / "model.safetensors", {"format": "pt"})
    return str(folder)
