"""An assistant message as it is put together, and the deltas that tell a client of it."""

import hashlib
from collections.abc import Iterable
from typing import Literal

from trueroll.chat.calls import Call, labelled_id
from trueroll.core.messages import Delta, Message, ToolCall


class MessageBuilder:
    """Drops the whitespace that only sets off reasoning and calls. A plain reply keeps all of its own."""

    def __init__(self, request_id: str, short_ids: bool, parallel_calls: bool) -> None:
        self.sample_index = 0
        self.left_out_calls = False
        self._request_id = request_id  # Call ids derive from it and from the sample index.
        self._short_ids = short_ids  # Mistral's templates insist on nine letters and digits.
        self._parallel_calls = parallel_calls
        self._deltas: list[Delta] = []
        self._taken = 0
        self._spaces = {"content": "", "reasoning": ""}  # Held until more text follows.
        self._started: set[str] = set()
        self._after_block = False
        self._calls = 0

    @property
    def is_blank(self) -> bool:
        return "content" not in self._started and not self._calls

    def add(self, kind: Literal["content", "reasoning"], text: str) -> None:
        body = text.rstrip()
        if not body:
            self._spaces[kind] += text
            return
        shown, self._spaces[kind] = self._spaces[kind] + body, text[len(body) :]
        if kind not in self._started and (self._after_block or kind == "reasoning"):
            shown = shown.lstrip()
        self._started.add(kind)
        self._after_block = kind == "reasoning"
        self._deltas.append(Delta(kind, shown))

    def end_block(self) -> None:
        self._after_block = True

    def add_calls(self, calls: Iterable[Call]) -> None:
        for name, arguments, label in calls:
            if self._calls and not self._parallel_calls:  # vLLM, too, keeps only the first.
                self.left_out_calls = True
                break
            place = f"{self._request_id}/{self.sample_index}/{self._calls}"
            digest = hashlib.sha256(place.encode(errors="replace")).hexdigest()
            call_id = digest[:9] if self._short_ids else f"call_{digest[:24]}"
            if label:
                call_id = labelled_id(label, call_id)
            self._deltas.append(Delta("tool_call", call=ToolCall(call_id, name, arguments)))
            self._calls += 1
        self._spaces["content"] = ""
        self.end_block()

    def finish(self) -> None:
        if self._spaces["content"] and not self._after_block:
            self._deltas.append(Delta("content", self._spaces["content"]))
        self._spaces["content"] = ""

    def take(self) -> list[Delta]:
        """The deltas since the last call, with neighbours of one kind joined."""
        joined: list[Delta] = []
        for delta in self._deltas[self._taken :]:
            if joined and joined[-1].kind == delta.kind != "tool_call":
                delta = Delta(delta.kind, joined.pop().text + delta.text)
            joined.append(delta)
        self._taken = len(self._deltas)
        return joined

    @property
    def message(self) -> Message:
        content, reasoning = (
            "".join(delta.text for delta in self._deltas if delta.kind == kind)
            for kind in ("content", "reasoning")
        )
        return Message("assistant", (content,), reasoning, tuple(d.call for d in self._deltas if d.call))
