"""The two kinds of tokenizer that transformers builds, behind the few calls that `Vocabulary` needs."""

import json
import re
import secrets
import threading
from collections.abc import Collection
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from trueroll.core import RequestError

# Put inside a special token's spelling, this keeps it from being matched; it is in no id's text. Digits
# survive every filter that a template may apply to the text.
ESCAPE = f"{secrets.randbits(96):029d}"
# The shape of an added token that may give a prompt its structure. Others are words, or runs of spaces.
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|｜\w+｜")


def _matching_early(backend: tokenizers.Tokenizer, spellings: Collection[str]) -> tokenizers.Tokenizer:
    """A copy that matches these added tokens before it normalises the text.

    The copy is edited as JSON, because tokenizers 0.22 keeps the old rule of a token that is added again.
    """
    described = json.loads(backend.to_str())
    for token in described["added_tokens"]:
        if token["content"] in spellings:
            token["normalized"] = False
    return tokenizers.Tokenizer.from_str(json.dumps(described))


class RustCodec:
    """A tokenizer of the `tokenizers` library."""

    def __init__(self, backend: tokenizers.Tokenizer, named: Collection[str]) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self.added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self.size: int = backend.get_vocab_size(False)
        self.byte_level = "ByteLevel" in repr(backend.decoder)
        self.id_to_token, self.token_to_id = backend.id_to_token, backend.token_to_id
        self.get_vocab, self.to_json = backend.get_vocab, backend.to_str

        # The normaliser takes the escape out, so what it guards must be matched before it runs. To change
        # that for a token may change the ids around it, so only a copy for escaped text is changed.
        matched_late = {
            token.content
            for token in self.added.values()
            if token.normalized
            and (token.special or token.content in named or MARKER.fullmatch(token.content))
        }
        self._escaping = _matching_early(backend, matched_late) if matched_late else backend
        own = [] if backend.normalizer is None else [backend.normalizer]
        self._escaping.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *own])

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        backend = self._escaping if ESCAPE in text else self._backend
        # The batch call releases the GIL and computes no offsets.
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)


class PythonCodec:
    """A tokenizer that is written in Python, as those that come with a model's own code are."""

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._lock = threading.Lock()  # Nothing says that such code is thread-safe.
        self._ids: dict[str, int] = pretrained.get_vocab() | pretrained.get_added_vocab()
        pieces = {token: piece for piece, token in self._ids.items()}
        self.added: dict[int, AddedToken] = pretrained.added_tokens_decoder
        self.size = max(pieces) + 1
        self.byte_level = "Ġ" in self._ids and self.decode([self._ids["Ġ"]], False) == " "
        self.id_to_token, self.token_to_id = pieces.get, self._ids.get

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Text is cut at each escape, so that no piece spells the special token."""
        text.encode()  # Raises on a lone surrogate, which some tokenizers would replace.
        first, *others = text.split(ESCAPE)
        with self._lock:
            ids = self._pretrained.encode(first, add_special_tokens=add_special_tokens)
            for piece in others:
                ids += self._pretrained.encode(piece, add_special_tokens=False)
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        with self._lock:
            return self._pretrained.decode(
                ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
            )

    def get_vocab(self) -> dict[str, int]:
        return self._ids

    def to_json(self) -> str:
        raise RequestError("This needs a tokenizer.json, and the model's tokenizer is written in Python.")
