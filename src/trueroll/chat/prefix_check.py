"""Whether messages that a client sends back are the ones behind some ids."""

import json
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, zip_longest
from typing import Any

from trueroll.chat.codec import ESCAPE
from trueroll.chat.formats import thinking_marks
from trueroll.chat.parser import parse_reply
from trueroll.chat.seams import seams_of
from trueroll.chat.splice import encode_after, terminators
from trueroll.chat.template import Conversation
from trueroll.chat.tokenizer import Tokenizer
from trueroll.chat.vocabulary import any_of
from trueroll.core import Request, RequestError, Sample, SamplingParams
from trueroll.core.messages import Message, images_of, read_message

_CACHED_ARGUMENTS = 2048  # Characters.


def gist(message: Message, marks: tuple[str, str] | None) -> tuple[tuple[Any, ...], str]:
    """What identifies a message, and apart from that its reasoning, which clients often leave out.

    For an assistant's, whatever an honest client may change on the way is ignored: the spacing and key
    order of arguments, call ids, outer whitespace, and whether the reasoning is a field or inline.
    """
    if message.role != "assistant":
        # An image's digest stands in a list, so that no text can be taken for it.
        parts = [part if isinstance(part, str) else [part.digest] for part in message.parts]
        return (message.role, message.name, message.tool_call_id, *parts), ""
    content, reasoning = "".join(message.texts).strip(), message.reasoning
    if marks and not reasoning and (marks[1] in content or content.startswith(marks[0])):
        thought, _, content = content.partition(marks[1])
        reasoning = thought.removeprefix(marks[0])
    calls = [text for call in message.tool_calls for text in (call.name, _arguments(call.arguments))]
    return (message.role, content.strip(), *calls), reasoning.strip()


def _canonical(arguments: str) -> str:
    def number(text: str) -> float | int:
        value = float(text)
        return int(value) if value.is_integer() else value  # JavaScript prints 1.0 as 1.

    try:
        return json.dumps(json.loads(arguments.strip() or "{}", parse_float=number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


_cached = lru_cache(maxsize=4096)(_canonical)


def _arguments(text: str) -> str:
    return _cached(text) if len(text) <= _CACHED_ARGUMENTS else _canonical(text)


def _outline(text: str) -> str:
    """Without what a tokenizer may change."""
    return "".join(unicodedata.normalize("NFKD", text.replace("▁", " ")).split())


class PrefixCheck:
    """Holds messages against ids that this process has no memory of. It tokenises the history once."""

    def __init__(
        self, tokenizer: Tokenizer, conversation: Conversation, prefix: tuple[int, ...], stop: Sequence[str]
    ) -> None:
        self._tokenizer, self._prefix, self._stop = tokenizer, prefix, stop
        self._conversation = replace(conversation, generate=True, continue_final=False)
        self._terminators = terminators(tokenizer, conversation.template)
        pieces = list(map(tokenizer.token_bytes, prefix))
        self._bytes = b"".join(pieces)
        self._offsets = [0, *accumulate(map(len, pieces))]

    def last_reply(self) -> int | None:
        """The place of the assistant message with which the prefix ends, if all before it agrees too."""
        messages = self._conversation.messages
        replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
        failed_at, outline = -1, _outline(self._bytes.decode(errors="replace"))
        for first, index in enumerate(replies):  # The history may have been rendered whole up to any reply.
            if index <= failed_at:
                continue
            try:
                text = self._conversation.text(messages[:index])
            except RequestError:
                continue
            images = images_of(messages[:index])
            plain = text.partition(self._placeholder())[0] if images else text
            if not outline.startswith(_outline(plain.replace(ESCAPE, ""))):  # Far cheaper than tokenising.
                continue
            rendered = self._tokenizer.encode(text, add_special_tokens=False)
            opening = self._as_bytes(self._tokenizer.expand(rendered, images).token_ids)
            if self._bytes.startswith(opening):
                found, failed_at = self._walk(len(opening), replies[first:])
                if found:
                    return failed_at
        return None

    def _walk(self, start: int, replies: list[int]) -> tuple[bool, int]:
        """Whether replies and what follows each fill the prefix from `start`, and the last reply reached."""
        for index, following in zip_longest(replies, replies[1:]):
            between = b"" if following is None else self._between(index, following)
            end = self._bytes.find(between, start) if between else -1
            if end < 0:
                break
            if not self._is_reply(index, start, end):
                return False, index
            start = end + len(between)
        return self._is_reply(index, start, len(self._bytes)), index

    def _between(self, index: int, following: int) -> bytes:
        """What the splice puts between two replies, after the first one's terminator."""
        conversation = replace(self._conversation, messages=self._conversation.messages[:following])
        if (seam := seams_of(conversation.template).find(conversation, index)) is None:
            return b""
        closer = any_of(self._terminators.values()).search(seam.gap)
        anchor = self._tokenizer.token_id(closer[0]) if closer else None
        text = seam.tail[closer.end() :] if closer else seam.tail
        rendered, images = (
            encode_after(self._tokenizer, anchor, text),
            images_of(conversation.messages[index:]),
        )
        return self._as_bytes(self._tokenizer.expand(rendered, images).token_ids)

    def _placeholder(self) -> str:
        return self._tokenizer.token_text(self._tokenizer.require_image_processor().placeholder_id)

    def _is_reply(self, index: int, start: int, end: int) -> bool:
        first, last = bisect_left(self._offsets, start), bisect_left(self._offsets, end)
        while (
            last - 1 > first and {self._prefix[last - 1], self._prefix[last - 2]} <= self._terminators.keys()
        ):
            last -= 1
        ids = list(self._prefix[first:last])
        closed = bool(ids) and ids[-1] in self._terminators
        sample = Sample(
            prompt_token_ids=(),
            token_ids=ids,
            logprobs=[0.0] * len(ids),  # For the parser's eyes only, which reads none.
            logprobs_mode="raw_logprobs",
            finish_reason="stop" if closed else "length",
        )
        marks, tools = thinking_marks(self._conversation.template), self._conversation.tools
        claimed, claimed_reasoning = gist(self._conversation.messages[index], marks)
        for stop, skip in dict.fromkeys([(tuple(self._stop), True), ((), True), ((), False)]):
            request = Request(
                self._prefix[max(first - 64, 0) : first] or (0,),
                SamplingParams(stop=stop, skip_special_tokens=skip),
            )
            for declared in (tools, None) if tools else (None,):
                said, reasoning = gist(
                    read_message(parse_reply(self._tokenizer, request, sample, declared)), marks
                )
                if said == claimed and claimed_reasoning in ("", reasoning):
                    return True
        return False

    def _as_bytes(self, ids: Sequence[int]) -> bytes:
        return b"".join(map(self._tokenizer.token_bytes, ids))
