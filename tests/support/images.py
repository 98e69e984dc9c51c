"""Images made in code, and models' image settings that keep tests quick."""

import io
import json
from pathlib import Path

import numpy as np
import PIL.Image

from trueroll.core import Image
from trueroll.host.model_files import ModelFiles

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM_FILES = (
    *("config.json", "chat_template.json", "tokenizer.json", "tokenizer_config.json"),
    *("preprocessor_config.json", "processor_config.json"),
)
# Qwen3-VL's and Qwen3.5's settings, but for the least and the most pixels.
QWEN_SETTINGS = {
    "size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "image_processor_type": "Qwen2VLImageProcessorFast",
}


def picture(seed=0, width=48, height=32):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(drawn, file_format="PNG", **options):
    file = io.BytesIO()
    drawn.save(file, file_format, **options)
    return Image(file.getvalue())


def png(seed=0, width=48, height=32):
    return saved(picture(seed, width, height))


def smolvlm_folder(folder: Path, weights=False, **settings) -> Path:
    """SmolVLM's files with other image settings. With `do_image_splitting=False`, an image is 67 ids."""
    files = ModelFiles(SMOLVLM)
    folder.mkdir(parents=True, exist_ok=True)
    for name in (*SMOLVLM_FILES, *(["model.safetensors"] if weights else [])):
        if name == "preprocessor_config.json":
            (folder / name).write_text(json.dumps(files.read_json(name) | settings))
        else:
            (folder / name).symlink_to(files.require(name))
    return folder


def qwen_folder(folder: Path, image_id=7, **settings) -> Path:
    """All that a processor reads of a Qwen model. The id after `image_id` is the video's."""
    ids = {"image_token_id": image_id, "video_token_id": image_id + 1}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "vision_config": {}} | ids))
    (folder / "preprocessor_config.json").write_text(json.dumps(QWEN_SETTINGS | settings))
    return folder
