"""Sampled ids as an assistant message, whole or streamed. Parsing never fails and never changes an id.

The scanners are fed one token's text at a time, however the ids arrive, so every chunking parses alike.
Only tokens that cannot end a marker are fed together.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, repeat
from typing import Any, Literal

from trueroll.chat.builder import MessageBuilder
from trueroll.chat.forcing import allows_reasoning
from trueroll.chat.formats import is_thinking, merges_reasoning, thinking_marks
from trueroll.chat.harmony import MARKERS, HarmonyScanner, speaks_harmony
from trueroll.chat.notations import Notation, notation_of
from trueroll.chat.response_template import TemplateScanner
from trueroll.chat.text import TextStream, partial_suffix
from trueroll.chat.tokenizer import Tokenizer
from trueroll.core import Request, Sample
from trueroll.core.messages import Delta, Tools

_State = Literal["content", "reasoning", "call"]


class ReplyParser:
    """For one sample of `request`. Without `tools`, calls stay text. So does a malformed call."""

    def __init__(
        self, tokenizer: Tokenizer, request: Request, tools: Tools = None, parallel_calls: bool = True
    ) -> None:
        template = tokenizer.template(tools)
        notation = notation_of(template) if tools else None
        grammar = request.params.grammar
        # Under a bare grammar, no reasoning and no channel comes first.
        bare = grammar is not None and not allows_reasoning(grammar)
        short_ids = notation is not None and notation.short_ids
        self._builder = MessageBuilder(request.request_id, short_ids, parallel_calls)
        self.reasoning_tokens = 0  # With the tokens that open and close the reasoning.
        self._scanner: _MarkerScanner | TemplateScanner | HarmonyScanner
        # Values without quotes need `tags.py`, also where a response template describes the same notation.
        tagged = notation and notation.tags and notation.opener in str(tokenizer.response_template)
        if tokenizer.response_template and not grammar and (not tagged or merges_reasoning(template)):
            self._scanner = TemplateScanner(self._builder, tokenizer, request, tools)
            self._text = TextStream(tokenizer, request, keep=tokenizer.added_tokens)
            return
        if speaks_harmony(template) and not bare:
            self._scanner = HarmonyScanner(self._builder, tokenizer, request.prompt_ids, bool(tools))
            self._text = TextStream(tokenizer, request, _ids_of(tokenizer, MARKERS))
            return
        marks = thinking_marks(template)
        thinking = not bare and is_thinking(tokenizer, marks, request.prompt_ids)
        self._scanner = _MarkerScanner(self._builder, marks or (), thinking, notation, tools)
        spellings = [*(marks or ()), *(notation.markers if notation else ())]
        self._text = TextStream(tokenizer, request, _ids_of(tokenizer, spellings))

    def feed(self, piece: Sample) -> list[Delta]:
        """What the sample's next piece adds. The piece with a finish_reason releases all that was held."""
        self._builder.sample_index = piece.index
        for text, num_tokens in self._runs(self._text.read(piece)):
            was_thinking = self._scanner.thinking
            self._scanner.feed(text)
            if was_thinking or self._scanner.thinking:
                self.reasoning_tokens += num_tokens
        if piece.finish_reason:
            self._scanner.feed(self._text.finish(piece.finish_reason == "abort"))
            if isinstance(self._scanner, _MarkerScanner):
                self._scanner.was_cut = piece.finish_reason != "stop"
            self._scanner.finish()
            self._builder.finish()
        return self._builder.take()

    def _runs(self, texts: list[str]) -> Iterator[tuple[str, int]]:
        """Each text to feed, and the number of tokens that it stands for."""
        if not isinstance(self._scanner, _MarkerScanner):
            yield from zip(texts, repeat(1))
            return
        for is_plain, group in groupby(texts, self._scanner.triggers.isdisjoint):
            run = list(group)
            yield from [("".join(run), len(run))] if is_plain else zip(run, repeat(1))

    @property
    def warnings(self) -> tuple[str, ...]:
        """Names for what the model wrote and the message lacks."""
        return ("extra_calls_left_out",) if self._builder.left_out_calls else ()

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's chat form, with `reasoning_content` and `tool_calls` where there are any."""
        return self._builder.message.to_json()


def _ids_of(tokenizer: Tokenizer, spellings: Sequence[str]) -> set[int]:
    return {token for text in spellings if (token := tokenizer.token_id(text)) is not None}


def parse_reply(
    tokenizer: Tokenizer, request: Request, sample: Sample, tools: Tools = None
) -> dict[str, Any]:
    parser = ReplyParser(tokenizer, request, tools)
    parser.feed(sample)
    return parser.message


class _MarkerScanner:
    """Splits text at the markers of reasoning and calls."""

    def __init__(
        self,
        builder: MessageBuilder,
        marks: Sequence[str],
        thinking: bool,
        notation: Notation | None,
        tools: Tools,
    ) -> None:
        self._builder, self._marks, self._notation, self._tools = builder, marks, notation, tools
        self._openers = [*marks[:1], *([notation.opener] if notation else [])]
        markers = [*marks, *([notation.opener, notation.closer] if notation else [])]
        # The state changes only at one of these characters: a marker's last, or a bare call's first.
        self.triggers = frozenset(marker[-1] for marker in markers if marker)
        if notation and notation.bare:
            self.triggers |= {"{"}
        self._state: _State = "reasoning" if thinking else "content"
        self._buffer = ""
        self._opener = ""  # That of the call in the buffer.
        self._searched = 0  # No closer of that call begins before this place.
        self._counted = 0  # Up to here, that call has left `_open_values` strings or tags open.
        self._open_values = 0
        self.was_cut = False  # The model did not end the reply itself.
        self._guessing = False  # A value was left open, so counting no longer finds a call's end.

    @property
    def thinking(self) -> bool:
        return self._state == "reasoning"

    def feed(self, text: str) -> None:
        self._buffer += text
        while self._buffer and self._step():
            pass

    def finish(self) -> None:
        while self._state == "call":
            self._end_last_call()
            self.feed("")
        self._builder.add("reasoning" if self.thinking else "content", self._buffer)
        self._buffer = ""

    # Each step takes what it can from the buffer, and tells whether the state has changed.

    def _step(self) -> bool:
        if self._state == "call":
            return self._in_call()
        return self._in_reasoning() if self.thinking else self._in_content()

    def _in_content(self) -> bool:
        if (
            self._notation
            and self._notation.bare
            and self._builder.is_blank
            and self._buffer.lstrip()[:1] == "{"
        ):
            self._begin_call("")
            return True
        text, opener = self._take_until(self._openers)
        self._builder.add("content", text)
        if opener and opener in self._marks:
            self._state = "reasoning"
        elif opener:
            self._begin_call(opener)
        return bool(opener)

    def _in_reasoning(self) -> bool:
        text, closer = self._take_until(self._marks[1:])
        self._builder.add("reasoning", text)
        if closer:
            self._builder.end_block()
            self._state = "content"
        return bool(closer)

    def _in_call(self) -> bool:
        if self._guessing or not (closer := self._notation and self._notation.closer):
            return False
        while (end := self._buffer.find(closer, self._searched)) >= 0:
            if not self._is_in_value(end):
                self._end_call(end, closer)
                return True
            self._searched = end + 1
        self._searched = max(self._searched, len(self._buffer) - len(closer))
        return False

    def _begin_call(self, opener: str) -> None:
        self._opener, self._state = opener, "call"
        self._searched = self._counted = self._open_values = 0

    def _is_in_value(self, end: int) -> bool:
        assert self._notation is not None
        self._open_values = self._notation.open_values(self._buffer, self._counted, end, self._open_values)
        self._counted = end
        return self._open_values > 0

    def _end_last_call(self) -> None:
        """The reply has ended in a call. Its closer was a stop string or left out, or else a value's was."""
        assert self._notation is not None
        closer = self._notation.closer
        in_value = self._is_in_value(len(self._buffer))
        self._guessing = self._guessing or in_value
        following = self._buffer.find(self._notation.opener)
        if self.was_cut and in_value and closer and following < 0:  # The value may quote the call's end.
            self._give_up_call()
            return
        if not self._guessing or not closer or closer not in self._buffer:
            if self.was_cut and self._notation.needs_closer:
                self._give_up_call()
            else:
                self._end_call(len(self._buffer), "")
            return
        end = self._buffer.rfind(closer, 0, None if following < 0 else following)
        if end >= 0:  # The last closer before the next call.
            self._end_call(end, closer)
        else:  # Cut off in a value that quotes a call.
            self._give_up_call()

    def _give_up_call(self) -> None:
        self._builder.add("content", self._opener + self._buffer)
        self._buffer, self._state = "", "content"

    def _end_call(self, end: int, closer: str) -> None:
        assert self._notation is not None
        body, self._buffer = self._buffer[:end], self._buffer[end + len(closer) :]
        self._state = "content"
        try:
            self._builder.add_calls(self._notation.parse(body, self._tools))
        except ValueError:
            self._builder.add("content", self._opener + body + closer)

    def _take_until(self, markers: Sequence[str]) -> tuple[str, str]:
        """The text before the first marker, and that marker; without one, the text that can begin none."""
        found = [(place, marker) for marker in markers if (place := self._buffer.find(marker)) >= 0]
        end, marker = min(found) if found else (len(self._buffer) - partial_suffix(self._buffer, markers), "")
        text, self._buffer = self._buffer[:end], self._buffer[end + len(marker) :]
        return text, marker
