"""Writes a checkpoint of random weights in Qwen3-1.7B's shape, to time a GPU that has no network."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from trueroll.models import ModelConfig
from trueroll.models.weights import weight_shapes

QWEN3_1_7B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
SMALL = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}


def write_random_model(folder: Path, small: bool = False) -> None:
    """The weights are drawn as transformers draws a new model's."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(QWEN3_1_7B | SMALL if small else QWEN3_1_7B))
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() and not small else "cpu"
    tensors = {}
    for name, shape in weight_shapes(ModelConfig.load(folder)).items():
        values = torch.ones(shape) if "norm" in name else 0.02 * torch.randn(shape, device=device)
        tensors[name] = values.bfloat16().cpu()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="one narrow layer, for a simulated GPU")
    write_random_model(**vars(parser.parse_args()))
