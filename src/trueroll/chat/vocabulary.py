"""Text to ids and back."""

import copy
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Self

from trueroll.chat.codec import ESCAPE, MARKER, PythonCodec, RustCodec
from trueroll.chat.loading import Loaded
from trueroll.core import ContextLengthError, RequestError
from trueroll.core.params import token_id_tuple

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN1 = {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `spellings` at the earliest place; nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


class Escaper:
    def __init__(self, spellings: Collection[str]) -> None:
        self._pattern = any_of(text for text in spellings if len(text) > 1)
        # Every text that could grow into a spelling.
        self._beginnings = frozenset(text[:length] for text in spellings for length in range(1, len(text)))
        self._longest = max(map(len, self._beginnings), default=0)

    def __call__(self, text: str) -> str:
        """`text` in a form that `encode` reads as ordinary characters, even trimmed and joined to more."""
        count = 1
        while count:  # Again, since spellings may overlap.
            text, count = self._pattern.subn(lambda found: found[0][0] + ESCAPE + found[0][1:], text)
        body = text.rstrip()
        if any(body[-length:] in self._beginnings for length in range(1, min(self._longest, len(body)) + 1)):
            return body + ESCAPE + text[len(body) :]
        return text


class Vocabulary:
    def __init__(self, loaded: Loaded) -> None:
        self.named_tokens = loaded.named_tokens
        named = set(self.named_tokens.values())
        self._codec = RustCodec(loaded.backend, named) if loaded.backend else PythonCodec(loaded.pretrained)
        added = self._codec.added
        self.added_tokens: dict[int, str] = {token_id: token.content for token_id, token in added.items()}
        self.special_ids = frozenset(
            token_id for token_id, token in added.items() if token.special or token.content in named
        )
        self.vocab_size: int = max(self._codec.size, max(added, default=0) + 1)
        self.eos_token_id = self.token_id(self.named_tokens.get("eos_token", ""))
        self.bos_token_id = self.token_id(self.named_tokens.get("bos_token", ""))
        self.context_length: int | None = None  # See `limited_to`.
        self._bytes = {token_id: text.encode() for token_id, text in self.added_tokens.items()}
        # Texts of ordinary tokens that are whole characters, as far as a TextStream has met them.
        self.plain_texts: dict[int, str] = {}

    def limited_to(self, context_length: int) -> Self:
        """A copy that refuses text which cannot fit, before it spends time on tokenising it."""
        limited = copy.copy(self)
        limited.context_length = context_length
        return limited

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Special tokens spelt in `text` become their ids. A text that starts with BOS gets no second one."""
        if not isinstance(text, str):
            raise RequestError(f"Cannot tokenize a {type(text).__name__}; give a string.", "prompt")
        self.check_length(len(text))
        try:
            ids = self._codec.encode(self._without_idle_escapes(text), add_special_tokens)
        except (TypeError, UnicodeError):
            raise RequestError("The text holds a lone surrogate; send valid Unicode.", "prompt") from None
        if add_special_tokens and ids[:2] == [self.bos_token_id] * 2 and self._adds_bos:
            return ids[1:]
        return ids

    def _without_idle_escapes(self, text: str) -> str:
        """Where no escape keeps a token from being matched, the text is tokenised as it was given."""
        if ESCAPE not in text:
            return text
        given = text.replace(ESCAPE, "")
        return given if self._escapable.findall(given) == self._escapable.findall(text) else text

    def check_length(self, characters: int) -> None:
        limit = self.context_length
        if limit is not None and characters > 16 * limit and characters > self._longest_token * limit:
            raise ContextLengthError(characters // self._longest_token, limit)  # It has at least as many.

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """An id that the tokenizer lacks (models pad their vocabulary) has no text."""
        known = [token for token in token_id_tuple("tokens", ids) if token < self.vocab_size]
        return self._codec.decode(known, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. It may be part of a character."""
        if (known := self._bytes.get(token_id)) is not None:
            return known
        if (piece := self.token_piece(token_id)) is None:
            return b""
        if self._codec.byte_level:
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
        return self._codec.id_to_token(token_id) if 0 <= token_id < self.vocab_size else None

    def token_id(self, piece: str) -> int | None:
        return self._codec.token_to_id(piece)

    def to_json(self) -> str:
        """As tokenizer.json, for libraries that build their own tables."""
        return self._codec.to_json()

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(text for token in self.special_ids if len(text := self.added_tokens[token]) > 1)

    @cached_property
    def markers(self) -> frozenset[str]:
        """Added tokens that are not special, but look as if they gave structure, as <tool_call> does."""
        plain = (text for token, text in self.added_tokens.items() if token not in self.special_ids)
        return frozenset(filter(MARKER.fullmatch, plain))

    @cached_property
    def _escapable(self) -> re.Pattern[str]:
        return re.compile(f"{self.special_pattern.pattern}|{any_of(self.markers).pattern}")

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._codec.get_vocab()))

    @cached_property
    def _adds_bos(self) -> bool:
        return self._codec.encode("", True)[:1] == [self.bos_token_id]
