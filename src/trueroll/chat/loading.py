"""A model's tokenizer, as transformers' AutoTokenizer builds it.

Importing AutoTokenizer takes seconds and brings in torch. So a few plain layouts are read with the
`tokenizers` library alone: those for which the tests show that both ways build the same tokenizer.

These are Llama 3's layout and SmolLM2's. The published tokenizers of SmolLM2, OLMo 2, Granite 3.1 and GPT-2
are compared with AutoTokenizer.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from trueroll.core import ModelError
from trueroll.core.versions import require_transformers, transformers_is_older
from trueroll.host.model_files import ModelFiles, read_text

# Pairs of tokenizer_class and model_type: transformers picks its rules by both.
PLAIN_LAYOUTS = frozenset(
    {
        ("GPT2Tokenizer", "llama"),
        ("GPT2Tokenizer", "qwen3"),
        *(
            (name, model_type)
            for name in ("PreTrainedTokenizerFast", "TokenizersBackend")
            for model_type in (None, "llama")
        ),
    }
)
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")
_PLAIN_SETTINGS = {
    *_NAMED_TOKENS,
    *("tokenizer_class", "added_tokens_decoder", "additional_special_tokens", "add_prefix_space"),
    # These have no say in a text's ids.
    *("chat_template", "response_template", "clean_up_tokenization_spaces", "model_input_names"),
    *("model_max_length", "padding_side", "vocab_size"),
}
_OLDER_FILES = ("special_tokens_map.json", "added_tokens.json")
_OTHER_VOCABULARY_FILES = ("tokenizer.model", "tiktoken.model", "tekken.json", "vocab.json", "vocab.txt")
# Older releases of transformers put a class's stock rules in place of the rules in tokenizer.json. They split
# OLMo 2's numbers and Qwen3.5's accents wrongly, and drop the spaces of a byte-level LlamaTokenizer.
_RULES_KEPT_SINCE = "5.23"
_OWN_CODE_KEPT_SINCE = "5.13"  # Older releases pass over the code of some models, even if it is trusted.
# The probe has no leading space and no special token, since every release has its own rules for those.
_PROBE = "It's 2023, and I'LL pay 12345.\n\ndef f(x):\n    return x.y  # caf\u00e9, नमस्ते, 日本語\n"


class Loaded(NamedTuple):
    backend: tokenizers.Tokenizer | None  # None for a tokenizer that is written in Python.
    named_tokens: dict[str, str]  # bos_token and its like, as templates see them.
    pretrained: Any = None  # transformers' tokenizer, unless the layout is plain.


def load(files: ModelFiles, config: Mapping[str, Any], trust_remote_code: bool = False) -> Loaded:
    """`config` is the model's tokenizer_config.json."""
    if not config and not any(map(files.find, ("tokenizer.json", *_OTHER_VOCABULARY_FILES))):
        files.require("tokenizer.json")
    try:
        return read_plain(files, config) or _from_transformers(files, config, trust_remote_code)
    except ModelError:
        raise
    except Exception as error:  # Both libraries raise plain Exception, among much else.
        if "trust_remote_code" in str(error):
            raise _needs_trust(files) from None
        raise ModelError(
            f"Cannot read the tokenizer of {files.name!r}: {' '.join(str(error).split()).rstrip('.')}. "
            "Install any package that this names; else repair the tokenizer's files (tokenizer.json, "
            "tokenizer_config.json), or download them again."
        ) from None


def _needs_trust(files: ModelFiles) -> ModelError:
    return ModelError(
        f"The tokenizer of {files.name!r} is Python code that comes with the model. Read that code, and give "
        "--trust-remote-code to run it."
    )


def read_plain(files: ModelFiles, config: Mapping[str, Any]) -> Loaded | None:
    """None unless the layout is plain, and the other files only repeat what tokenizer.json says."""
    layout = (config.get("tokenizer_class"), files.of_base().read_json("config.json").get("model_type"))
    if layout not in PLAIN_LAYOUTS or not config.keys() <= _PLAIN_SETTINGS or config.get("add_prefix_space"):
        return None
    if "added_tokens_decoder" not in config and any(map(files.find, _OLDER_FILES)):
        return None
    if (path := files.find("tokenizer.json")) is None:
        return None
    backend = tokenizers.Tokenizer.from_str(read_text(path))
    named = {name: config[name] for name in _NAMED_TOKENS if name in config}
    added = {str(place): token.__getstate__() for place, token in backend.get_added_tokens_decoder().items()}
    if config.get("added_tokens_decoder", added) != added or backend.padding is not None:
        return None
    special = [token["content"] for token in added.values() if token["special"]]
    if any(text not in special for text in (*named.values(), *config.get("additional_special_tokens", ()))):
        return None
    if layout[0] == "GPT2Tokenizer":
        if not (_is_like_gpt2(backend) and named.keys() >= {"bos_token", "eos_token", "unk_token"}):
            return None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # Not the file's own.
    return Loaded(backend, named)


def _is_like_gpt2(backend: tokenizers.Tokenizer) -> bool:
    model = backend.model
    if not isinstance(model, models.BPE) or not isinstance(backend.decoder, decoders.ByteLevel):
        return False
    options = (model.dropout, model.unk_token, model.byte_fallback, model.ignore_merges)
    affixes = (model.continuing_subword_prefix, model.end_of_word_suffix)
    return backend.normalizer is None and not any((*options, *affixes))


def _from_transformers(files: ModelFiles, config: Mapping[str, Any], trust_remote_code: bool) -> Loaded:
    from transformers import AutoTokenizer, TokenizersBackend

    with files.in_utf8() as source:
        pretrained = AutoTokenizer.from_pretrained(
            source,
            revision=files.revision,
            trust_remote_code=trust_remote_code,
            mistral_format=False,  # mistral-common, if it is installed, would render without a template.
        )
    # In place of the model's own code, transformers may convert its vocabulary under default splitting rules.
    is_generic = type(pretrained) is TokenizersBackend
    if "AutoTokenizer" in config.get("auto_map", ()) and is_generic and not files.find("tokenizer.json"):
        if not trust_remote_code:
            raise _needs_trust(files)
        require_transformers(
            _OWN_CODE_KEPT_SINCE, f"The tokenizer code of {files.name!r}", "add the model's tokenizer.json"
        )
    has_stock_rules = not is_generic and type(pretrained).__module__.startswith("transformers.")
    if has_stock_rules and transformers_is_older(_RULES_KEPT_SINCE) and _departs_from_file(pretrained, files):
        require_transformers(
            _RULES_KEPT_SINCE,
            f"Splitting text as the tokenizer.json of {files.name!r} says",
            'set "tokenizer_class" to "TokenizersBackend" in a copy of its tokenizer_config.json',
        )
    # With no vocabulary file, transformers builds a tokenizer of a few special tokens, and does not say so.
    if not pretrained.decode(pretrained.encode("a"), skip_special_tokens=True).strip():
        files.require("tokenizer.json")
    named = {name: str(token) for name, token in pretrained.special_tokens_map.items()}
    return Loaded(getattr(pretrained, "backend_tokenizer", None), named, pretrained)


def _departs_from_file(pretrained: Any, files: ModelFiles) -> bool:
    if (path := files.find("tokenizer.json")) is None:
        return False
    stated = tokenizers.Tokenizer.from_str(read_text(path))
    stated.no_padding()
    stated.no_truncation()
    stated_ids = stated.encode(_PROBE, add_special_tokens=False).ids
    return pretrained.encode(_PROBE, add_special_tokens=False) != stated_ids
