"""Tiny random vision models, as transformers saves them."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.images import smolvlm_folder


def save_random(folder, config):
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return str(folder)


def write_tiny_smolvlm(folder):
    """SmolVLM's own processor, with tiles of 4 ids, on a tiny random model."""
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}}
    folder = smolvlm_folder(folder, **sizes)
    config = AutoConfig.from_pretrained(folder)
    small = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.text_config.update(small | {"num_key_value_heads": 1, "head_dim": 8})
    config.vision_config.update(small | {"image_size": 128})
    for name in ("config.json", "processor_config.json"):  # They are links into the cache.
        (folder / name).unlink()
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    return save_random(folder, config)
