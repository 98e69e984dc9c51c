"""Recorded turns with images, and tiny models of transformers that read them."""

import json
from dataclasses import replace

import tokenizers

from tests.support.families import family_config
from tests.support.images import QWEN_SETTINGS
from tests.support.turns import turn_after
from trueroll.core import ImageSpan
from trueroll.core.parts import data_url

PLACEHOLDER, VIDEO = 200, 201
STOCK_FAMILIES = ("idefics3", "qwen3_vl", "qwen3_5")
_TILE_SETTINGS = {
    "size": {"longest_edge": 64},
    "max_image_size": {"longest_edge": 32},
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "image_processor_type": "Idefics3ImageProcessor",
}


def showing(*images):
    parts = [{"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in images]
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Look."}, *parts]}


def turn_seeing(parent, number, *images, processor=None):
    """As `turn_after`, with these images in its new message. Without a processor, each is three ids."""
    turn = turn_after(parent, number)
    ids, spans = list(turn.prompt_token_ids), list(parent.images if parent else ())
    for image in images:
        expansion = processor.expansion(image) if processor else [PLACEHOLDER] * 3
        digest = processor.pixels(image).digest if processor else f"pixels of {image.digest[:8]}"
        spans.append(ImageSpan(image, len(ids), len(ids) + len(expansion), digest))
        ids += [*expansion, 7]
    return replace(turn, prompt_token_ids=tuple(ids), images=tuple(spans), context=[showing(*images)])


def stock_model(family, folder):
    """Saves a model with random weights, and loads it as a user would."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    tower = {"hidden_size": 16, "intermediate_size": 24}
    if family == "idefics3":
        text = family_config("olmo2", model_type="llama")
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
        own, settings = {"scale_factor": 2, "pad_token_id": 0}, _TILE_SETTINGS
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
        rope |= {"mrope_section": [4, 2, 2], "mrope_interleaved": True}
        text = family_config("qwen3_5" if family == "qwen3_5" else "olmo2", head_dim=16, rope_parameters=rope)
        text = {key: value for key, value in text.items() if key not in ("model_type", "rope_theta")}
        tower |= {"depth": 2, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 16}
        tower |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
        own, settings = {"video_token_id": VIDEO}, QWEN_SETTINGS
    text, tower = (part | {"initializer_range": 0.15} for part in (text, tower))
    config = AutoConfig.for_model(
        family, text_config=text, vision_config=tower, image_token_id=PLACEHOLDER, **own
    )
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    if family == "idefics3":
        _write_tile_tokenizer(folder)
    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def _write_tile_tokenizer(folder):
    markers = ["<fake_token_around_image>", "<global-img>", "\n"]
    markers += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    words = [*(f"w{number}" for number in range(10)), *markers]
    words += [f"w{number}" for number in range(len(words), 203)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: n for n, word in enumerate(words)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
