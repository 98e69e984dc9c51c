"""Text to ids and back, from a model's tokenizer.json.

Importing transformers' tokenizer classes takes seconds and brings in torch, so this reads the same files
with the `tokenizers` library alone. The tests hold the two to the same ids.
"""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from trueroll.core import ContextLengthError, ModelError, RequestError
from trueroll.core.files import ModelFiles
from trueroll.core.params import token_id_tuple

# Put inside a special token's spelling, this keeps it from being matched. The normaliser, which runs after
# that matching, takes it out again. Digits survive every filter that a template may apply to the text.
ESCAPE = f"{secrets.randbits(96):029d}"

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `spellings` at the earliest place; nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


class Vocabulary:
    def __init__(self, files: ModelFiles, config: Mapping[str, Any]) -> None:
        path = files.require("tokenizer.json")
        try:
            data = path.read_bytes()
            self._backend = tokenizers.Tokenizer.from_str(data.decode(json.detect_encoding(data)))
            self.named_tokens = _named_tokens(config)  # bos_token and its like, as templates see them.
            _configure(self._backend, config, self.named_tokens)
        except Exception as error:  # The library raises plain Exception.
            raise ModelError(
                f"Cannot read the tokenizer of {files.name!r}: {error}. Repair its tokenizer.json and "
                "tokenizer_config.json, or download them again."
            ) from None
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.vocab_size: int = max(self._backend.get_vocab_size(False), max(added, default=0) + 1)
        self.eos_token_id = self.token_id(self.named_tokens.get("eos_token", ""))
        self.bos_token_id = self.token_id(self.named_tokens.get("bos_token", ""))
        self.context_length: int | None = None  # If set, text that cannot fit is refused before tokenising.
        self._byte_level = "ByteLevel" in repr(self._backend.decoder)
        self._bytes = {token_id: text.encode() for token_id, text in self.added_tokens.items()}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special tokens spelt in `text` become their ids. A text that starts with BOS gets no second one."""
        if not isinstance(text, str):
            raise RequestError(f"Cannot tokenize a {type(text).__name__}; give a string.", "prompt")
        self.check_length(len(text))
        try:  # The batch call releases the GIL and computes no offsets.
            ids = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except (TypeError, UnicodeError):
            raise RequestError("The text holds a lone surrogate; send valid Unicode.", "prompt") from None
        if add_special_tokens and ids[:2] == [self.bos_token_id] * 2 and self._adds_bos:
            return ids[1:]
        return ids

    def check_length(self, characters: int) -> None:
        limit = self.context_length
        if limit is not None and characters > 16 * limit and characters > self._longest_token * limit:
            raise ContextLengthError(characters // self._longest_token, limit)  # It has at least as many.

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """An id that the tokenizer lacks (models pad their vocabulary) has no text."""
        known = [token for token in token_id_tuple("tokens", ids) if token < self.vocab_size]
        return self._backend.decode(known, skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        if (known := self._bytes.get(token_id)) is not None:
            return known
        if (piece := self.token_piece(token_id)) is None:
            return b""
        if self._byte_level:
            latin1 = piece.translate(_TO_LATIN1)
            data = latin1.encode("latin-1" if max(latin1, default="") <= "\xff" else "utf-8")
        elif fallback := _BYTE_FALLBACK.fullmatch(piece):
            data = bytes.fromhex(fallback[1])
        else:  # What a second copy adds: at the start of a text, decoders drop a token's leading space.
            data = self.decode([token_id] * 2)[len(self.decode([token_id])) :].encode()
        self._bytes[token_id] = data
        return data

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def token_piece(self, token_id: int) -> str | None:
        """The vocabulary's own spelling, such as 'Ġthe'."""
        return self._backend.id_to_token(token_id) if 0 <= token_id < self.vocab_size else None

    def token_id(self, piece: str) -> int | None:
        return self._backend.token_to_id(piece)

    def to_json(self) -> str:
        """As tokenizer.json, for libraries that build their own tables."""
        return self._backend.to_str()

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(text for token in self.special_ids if len(text := self.added_tokens[token]) > 1)

    def escape(self, text: str) -> str:
        """`text` in a form that `encode` reads as ordinary characters, even trimmed and joined to more."""
        count = 1
        while count:  # Again, since spellings may overlap.
            text, count = self.special_pattern.subn(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
        body, (beginnings, longest) = text.rstrip(), self._beginnings
        if any(body[-length:] in beginnings for length in range(1, min(longest, len(body)) + 1)):
            return body + ESCAPE + text[len(body) :]
        return text

    @cached_property
    def _beginnings(self) -> tuple[frozenset[str], int]:
        """Every text that could grow into a special token's spelling, and the length of the longest."""
        spellings = [self.added_tokens[token] for token in self.special_ids]
        found = frozenset(text[:length] for text in spellings for length in range(1, len(text)))
        return found, max(map(len, found), default=0)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()))

    @cached_property
    def _adds_bos(self) -> bool:
        return self._backend.encode("").ids[:1] == [self.bos_token_id]


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    extra = config.get("extra_special_tokens")
    entries = {**config, **(extra if isinstance(extra, dict) else {})}
    spellings = {name: _spelling(value) for name, value in entries.items() if name.endswith("_token")}
    return {name: text for name, text in spellings.items() if isinstance(text, str) and text}


def _spelling(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _configure(backend: tokenizers.Tokenizer, config: Mapping[str, Any], named: Mapping[str, str]) -> None:
    """Apply what transformers applies on top of tokenizer.json, and install the escape."""
    backend.no_truncation()
    backend.no_padding()
    # These two classes of transformers replace the file's rules for splitting text with their own.
    kind, prefix_space = (
        str(config.get("tokenizer_class")).removesuffix("Fast"),
        config.get("add_prefix_space"),
    )
    if kind == "GPT2Tokenizer":
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif kind == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)

    added = {token.content: token for _, token in sorted(backend.get_added_tokens_decoder().items())}
    for _, entry in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda pair: int(pair[0])):
        flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
        added[entry["content"]] = AddedToken(entry["content"], **flags)
    listed = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    for text in (*named.values(), *(map(_spelling, listed) if isinstance(listed, list) else ())):
        added.setdefault(text, AddedToken(text, special=True))
    for text, token in added.items():
        if token.special or text in named.values():  # Matched before the normaliser removes the escape.
            flags = {flag: getattr(token, flag) for flag in _ADDED_TOKEN_FLAGS}
            added[text] = AddedToken(text, **flags | {"special": True, "normalized": False})
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *own])
    backend.add_tokens(list(added.values()))
