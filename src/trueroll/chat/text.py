"""Text for sampled ids as they arrive, and stop strings."""

import codecs
from collections.abc import Collection, Iterable
from typing import Any

from trueroll.chat.vocabulary import Vocabulary
from trueroll.core import Request, Sample
from trueroll.core.frozen import replace

_Decoder = codecs.getincrementaldecoder("utf-8")


def partial_suffix(text: str, spellings: Iterable[str]) -> int:
    """The length of the longest end of `text` that could still grow into one of `spellings`."""
    longest = 0
    for spelling in spellings:
        start = text.find(spelling[0], max(len(text) - len(spelling) + 1, 0))
        while start >= 0 and not spelling.startswith(text[start:]):
            start = text.find(spelling[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class TextStream:
    """One sample's text. `push` each id; once `stop_reason` is set, that id was the sample's last.

    Part of a character, and text that may become a stop string, are held back until later ids decide.
    For a resumed request, the output so far counts towards characters and stop strings, and its text is
    not given again. `keep` lists special ids that are shown even under skip_special_tokens.
    """

    def __init__(self, tokenizer: Vocabulary, request: Request, keep: Collection[int] = ()) -> None:
        params = request.params
        self.stop_reason: str | None = None
        self._token_bytes, self._plain_texts = tokenizer.token_bytes, tokenizer.plain_texts
        self._special_ids = tokenizer.special_ids
        self._hidden = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._keep = keep
        self._stops = params.stop
        self._stop_ids = {tokenizer.eos_token_id, *params.stop_token_ids}
        self._include_stop = params.include_stop_str_in_output
        self._decoder = _Decoder("replace")
        self._is_in_character = False  # Whether the decoder holds the first bytes of one.
        self._recent = ""  # The end of the text, as far back as a stop string may have begun.
        self._given = 0  # How much of it has been returned.
        earlier = () if request.output_start is None else request.prompt_ids[request.output_start :]
        self._until_stoppable = params.min_tokens - len(earlier)
        if earlier:
            text = "".join(map(self._decode, earlier))
            self._given = partial_suffix(text, self._stops)
            self._recent = text[len(text) - self._given :]

    def push(self, token_id: int) -> str:
        """The text that this id releases."""
        new = self._decode(token_id)
        if not self._stops:
            return new
        text, given = self._recent + new, self._given
        self._until_stoppable -= 1
        if self._until_stoppable < 0:
            old = len(self._recent)
            found = [
                (start + len(stop), start, stop)
                for stop in self._stops
                if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
            ]
            if found:
                end, start, self.stop_reason = min(found)
                self._recent, self._given = "", 0
                return text[given : end if self._include_stop else start]
        held = len(text) - partial_suffix(text, self._stops)
        self._recent, self._given = text[held:], max(given - held, 0)
        return text[given:held]

    def finish(self, aborted: bool = False) -> str:
        """What was held back. An aborted sample keeps its split character for the request that resumes it."""
        if self.stop_reason is not None:
            return ""
        rest, self._recent = self._recent[self._given :], ""
        return rest if aborted else rest + self._decoder.decode(b"", final=True)

    def read(self, piece: Sample) -> list[str]:
        """The text that each of the piece's ids releases, up to a stop string."""
        ids = piece.token_ids
        # As in vLLM, a stop id's text is left out unless a stop string would be included.
        last = ids[-1] if ids and piece.finish_reason == "stop" else -1
        on_stop_id = last == piece.stop_reason or last in self._stop_ids
        silent = on_stop_id and not self._include_stop and last not in self._keep
        shown = ids[:-1] if silent else ids
        if self._stops:
            texts = []
            for token in shown:
                texts.append(self.push(token))
                if self.stop_reason is not None:
                    return texts
        else:
            known: list[Any] = list(map(self._plain_texts.get, shown))
            texts = known if all(known) and not self._is_in_character else list(map(self._decode, shown))
        return [*texts, ""] if silent else texts

    def apply(self, piece: Sample) -> Sample:
        """The piece with its text. At a stop string it ends with the token that completed the string."""
        texts = self.read(piece)
        if self.stop_reason is not None:
            kept = piece.head(len(texts))
            return replace(kept, text="".join(texts), finish_reason="stop", stop_reason=self.stop_reason)
        rest = self.finish(piece.finish_reason == "abort") if piece.finish_reason else ""
        return replace(piece, text="".join(texts) + rest)

    def _decode(self, token_id: int) -> str:
        if not self._is_in_character and (text := self._plain_texts.get(token_id)):
            return text
        if token_id in self._hidden and token_id not in self._keep:
            return ""
        was_in_character = self._is_in_character
        text = self._decoder.decode(self._token_bytes(token_id))
        self._is_in_character = bool(self._decoder.getstate()[0])
        if text and not (was_in_character or self._is_in_character or token_id in self._special_ids):
            self._plain_texts[token_id] = text
        return text


def add_text(sample: Sample, tokenizer: Vocabulary | None, request: Request) -> Sample:
    """A whole sample with its text, cut at a stop string. Without a tokenizer, the sample as it is."""
    return sample if tokenizer is None else TextStream(tokenizer, request).apply(sample)
