"""A tiny model of each family with a vision tower, and its image settings. Its weights' bits never change."""

import json
import tempfile
import zlib
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

from tests.support.families import family_config, random_tensors
from tests.support.images import QWEN_SETTINGS
from trueroll.host.model_files import ModelFiles
from trueroll.models import ModelConfig
from trueroll.models.tower_weights import stored_tower_shapes
from trueroll.vision import ImageProcessor

PLACEHOLDER, VIDEO = 200, 201
_SMOL = {
    "text_config": family_config("olmo2", model_type="llama"),
    "vision_config": {
        "hidden_size": 40,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 42,  # Two pixels more than its patches cover.
        "patch_size": 4,
    },
    "scale_factor": 2,
}
_QWEN_VISION = {
    "hidden_size": 48,
    "intermediate_size": 136,
    "depth": 3,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 72,
    "num_position_embeddings": 36,
}


def _qwen(family, sections, vision=(), **text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "mrope_interleaved": True}
    return {
        "text_config": family_config(family, rope_parameters=rope, rope_scaling=None, **text),
        "vision_config": _QWEN_VISION | dict(vision),
        "video_token_id": VIDEO,
    }


_DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
TOWERS = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL,
    "qwen3_vl": _qwen("yarn", [4, 2, 2], _DEEPSTACK, model_type="qwen3_vl_text", num_hidden_layers=3),
    "qwen3_vl_moe": _qwen("qwen3_moe", [2, 2, 2], _DEEPSTACK, model_type="qwen3_vl_moe_text"),
    "qwen3_5": _qwen("qwen3_5", [2, 1, 1], partial_rotary_factor=0.5),
    "qwen3_5_moe": _qwen("qwen3_5_moe", [2, 1, 1], partial_rotary_factor=0.5),
}
DISTINCT_TOWERS = ("idefics3", "qwen3_vl", "qwen3_5")  # The others differ from these only in name or MLP.
# A tile is 25 tokens, and an image has at most five. One of Qwen's tokens is 8 x 8 pixels.
_SMOL_SETTINGS = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 84},
    "max_image_size": {"longest_edge": 42},
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
_QWEN_SETTINGS = QWEN_SETTINGS | {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 128 * 128}}


def tower_config(name):
    """Its config.json."""
    tied = TOWERS[name]["text_config"]["tie_word_embeddings"]
    config = {"model_type": name, "image_token_id": PLACEHOLDER, "tie_word_embeddings": tied} | TOWERS[name]
    return json.loads(json.dumps(config))


def tower_tensors(name, seed=0):
    """The tower's alone, in bfloat16."""

    def tensor(name, shape):
        uniform = np.random.RandomState([seed, zlib.crc32(name.encode())]).random_sample(shape) - 0.5
        return uniform + 1 if len(shape) == 1 and name.endswith(".weight") else uniform * 0.6

    shapes = stored_tower_shapes(ModelConfig.from_dict(tower_config(name)).tower).items()
    return {name: tensor(name, shape).astype(np.float32).astype(ml_dtypes.bfloat16) for name, shape in shapes}


def decoder_tensors(name, seed=0):
    """By the names of `weight_shapes`."""
    return random_tensors(ModelConfig.from_dict(tower_config(name)), seed)


def write_tower(folder, name, *, seed=0, tower_seed=0):
    """Returns the folder's path. transformers loads it too. Run an engine on it with skip_tokenizer_init."""
    folder, is_qwen = Path(folder), name.startswith("qwen")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(tower_config(name)))
    (folder / "preprocessor_config.json").write_text(
        json.dumps(_QWEN_SETTINGS if is_qwen else _SMOL_SETTINGS)
    )
    prefix = "model.language_model." if is_qwen else "model.text_model."
    decoder = {key.replace("model.", prefix, 1): value for key, value in decoder_tensors(name, seed).items()}
    save_file(decoder | tower_tensors(name, tower_seed), folder / "model.safetensors", {"format": "pt"})
    if not is_qwen:
        _tile_markers().save(str(folder / "tokenizer.json"))
    return str(folder)


def write_text_model(folder, name):
    """The same decoder, as a text-only checkpoint."""
    (folder / "config.json").write_text(json.dumps(tower_config(name)["text_config"]))
    save_file(decoder_tensors(name), folder / "model.safetensors", {"format": "pt"})
    return str(folder)


@cache
def tower_folder(name, seed=0, tower_seed=0):
    """Written once for the process, so leave it as it is."""
    return write_tower(
        Path(_scratch().name) / f"{name}-{seed}-{tower_seed}", name, seed=seed, tower_seed=tower_seed
    )


@cache
def tower_processor(name):
    return ImageProcessor.load(ModelFiles(tower_folder(name)))


def image_prompt(name, *parts):
    """A `Prompt` from lists of ids and `Image`s, in order."""
    ids = [token for part in parts for token in (part if isinstance(part, list) else [PLACEHOLDER])]
    return tower_processor(name).expand(ids, [part for part in parts if not isinstance(part, list)])


def _tile_markers():
    """A tokenizer that knows only what stands between SmolVLM's tiles."""
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    markers = ["<fake_token_around_image>", "<global-img>", "\n", *tiles]
    vocabulary = {marker: 190 + number for number, marker in enumerate(markers)}
    words = {str(number): number for number in range(190)} | vocabulary
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.add_tokens(markers)
    return tokenizer


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="towers-")
