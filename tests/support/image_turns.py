"""Recorded turns with images, and tiny models of transformers that read them."""

from dataclasses import replace

from tests.support.towers import PLACEHOLDER, tower_folder
from tests.support.turns import turn_after
from trueroll.core import ImageSpan
from trueroll.core.parts import data_url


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


def stock_model(family):
    """The tiny model of towers.py, as transformers loads it."""
    from transformers import AutoModelForImageTextToText

    return AutoModelForImageTextToText.from_pretrained(tower_folder(family), dtype="float32").eval()
