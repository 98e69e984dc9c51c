"""The tokenizer of the model that a rollout file names."""

from pathlib import Path

from trueroll.chat.tokenizer import Tokenizer
from trueroll.core import ModelError
from trueroll.host.model_files import ADAPTER_CONFIG, ModelFiles


def local_tokenizer(model: str | None) -> Tokenizer | None:
    """None unless it is at hand: a file starts no download."""
    from huggingface_hub import try_to_load_from_cache

    try:
        folder = Path(model or "")
        if model and (folder / ADAPTER_CONFIG).is_file() and ModelFiles(folder).is_adapter:
            base = ModelFiles(folder).read_json(ADAPTER_CONFIG).get("base_model_name_or_path")
            if not isinstance(base, str) or Path(base, ADAPTER_CONFIG).is_file():
                return None
            if not (at_hand := local_tokenizer(base)) or not (folder / "tokenizer.json").is_file():
                return at_hand
        if model and not folder.is_dir():
            cached = try_to_load_from_cache(model, "tokenizer.json")
            return Tokenizer.load(Path(cached).parent) if isinstance(cached, str) else None
        return Tokenizer.load(folder) if model else None
    except (ModelError, OSError, ValueError):
        return None
