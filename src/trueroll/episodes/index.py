"""Finds the recorded turn that an assistant message stands for."""

from collections import OrderedDict
from typing import Any, NamedTuple

from trueroll.core.messages import Message
from trueroll.core.params import token_id_tuple
from trueroll.episodes.history import History
from trueroll.episodes.tree import Node

_Key = tuple[str | None, int]
_TOMBSTONE_BYTES = 400


class Match(NamedTuple):
    node: Node | None = None
    miss: str | None = None  # Without a node: the reason for a fork, where one is known.
    has_twin: bool = False  # Another turn has the very same ids, and may have been the one meant.
    addition: str = ""  # What the client added to its reply.
    is_tidied: bool = False  # The client sent the reply's calls back in another form.

    @property
    def warnings(self) -> tuple[str, ...]:
        """For the turn that goes on from this one."""
        found = {"twin_parent": self.has_twin, "tidied_parent": self.is_tidied}
        return tuple(name for name, holds in found.items() if holds)


class TurnIndex:
    def __init__(self, tombstone_bytes: int) -> None:
        self._replies: dict[_Key, list[Node]] = {}
        self._questions: dict[_Key, list[Node]] = {}  # The turns that answer these messages.
        # The ids behind evicted replies, as a digest; None if they differed.
        self._evicted: OrderedDict[_Key, int | None] = OrderedDict()
        self._most_evicted = max(tombstone_bytes // _TOMBSTONE_BYTES, 1000)

    def add(self, node: Node) -> None:
        for scope in node.episode.scopes:
            self._replies.setdefault((scope, node.reply_key), []).append(node)
            self._questions.setdefault((scope, node.question_key), []).append(node)

    def remove(self, node: Node, evicted_digest: int | None) -> None:
        """An evicted turn leaves the digest of its ids behind; a closed one leaves nothing."""
        for scope in node.episode.scopes:
            key, asked = (scope, node.reply_key), (scope, node.question_key)
            self._replies[key].remove(node)
            if not self._replies[key]:
                del self._replies[key]
            self._questions[asked].remove(node)
            if not self._questions[asked]:
                del self._questions[asked]
            if evicted_digest is not None:
                same = self._evicted.pop(key, evicted_digest) == evicted_digest
                self._evicted[key] = evicted_digest if same else None
        while len(self._evicted) > self._most_evicted:
            self._evicted.popitem(last=False)

    def find(self, scope: str | None, history: History, index: int, ids: tuple[Any, ...]) -> Match:
        """The turn behind the message at `index`. If the client sent `ids`, it must be one with those."""
        key = (scope, history.keys[index + 1])
        nodes, addition = self._replies.get(key, []), ""
        if not nodes and key not in self._evicted:
            nodes, addition = self._echoed(scope, history, index)
        if ids and len(nodes) > 1:
            digest = hash(token_id_tuple("token ids", ids))
            nodes = [node for node in nodes if node.digest == digest]
        nodes = [node for node in nodes if history.agrees_with(node)]
        if not nodes:
            if key in self._evicted:
                return Match(miss="evicted")
            if (scope, history.keys[index]) in self._questions:  # These messages had another reply.
                return Match(miss="edited")
            return Match()

        # Several samples may read alike. Call ids tell them apart, and so may the tools that were declared.
        call_ids = _call_ids(history.messages[index])
        same_calls = [node for node in nodes if call_ids and _call_ids(node.reply) == call_ids]
        nodes = same_calls or nodes
        same_tools = [node for node in nodes if node.template_inputs.digest == history.template_inputs.digest]
        nodes = same_tools or nodes
        evicted = []
        if key in self._evicted and not ids and not same_calls:  # The one that was meant may be gone.
            evicted.append(self._evicted[key])
        if len(nodes) + len(evicted) > 1 and len({*evicted, *(node.digest for node in nodes)}) > 1:
            return Match(miss="ambiguous")
        # Samples with the same ids give the same prompt. Each is continued once, so all stay rollouts.
        least_claimed = min(reversed(nodes), key=lambda node: len(node.claims))
        is_tidied = (
            bool(least_claimed.reply.tool_calls) and least_claimed.reply_key != history.keys[index + 1]
        )
        return Match(least_claimed, has_twin=len(nodes) > 1, addition=addition, is_tidied=is_tidied)

    def _echoed(self, scope: str | None, history: History, index: int) -> tuple[list[Node], str]:
        """The turns of which the message is a tidied or extended form, and what it adds: the least of all."""
        answers = self._questions.get((scope, history.keys[index]), ())
        additions = [(node, history.addition_to(node, index)) for node in answers]
        least = min((added for _, added in additions if added is not None), key=len, default="")
        return [node for node, added in additions if added == least], least


def _call_ids(message: Message) -> list[str]:
    return [call.id for call in message.tool_calls]
