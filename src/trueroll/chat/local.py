"""The tokenizer of the model that a rollout file names."""

from pathlib import Path

from trueroll.chat.tokenizer import Tokenizer
from trueroll.core import ModelError


def local_tokenizer(model: str | None) -> Tokenizer | None:
    """None unless it is at hand: a file starts no download."""
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = Path(model or "")
        if model and not folder.is_dir():
            cached = try_to_load_from_cache(model, "tokenizer.json")
            return Tokenizer.load(Path(cached).parent) if isinstance(cached, str) else None
        return Tokenizer.load(folder) if model else None
    except (ModelError, OSError, ValueError):
        return None
