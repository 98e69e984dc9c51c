"""Finds the recorded turn that an assistant message stands for, in the store's table of open turns.

Memory holds only the ids of each episode's latest turn, which are read again from the store once dropped.
"""

import json
from collections import Counter, OrderedDict
from typing import Any, NamedTuple

import numpy as np

from trueroll.core import RequestError
from trueroll.core.messages import Message, read_message
from trueroll.core.params import token_id_tuple
from trueroll.episodes.history import History, reasoning_digest
from trueroll.episodes.node import Lineage, Node, TemplateInputs
from trueroll.rollouts import Turn
from trueroll.rollouts.jsonfile import dumps, loads
from trueroll.rollouts.packing import INT32, Ids
from trueroll.rollouts.store import Store, StoredEpisode, digest

_TOMBSTONE_BYTES = 400
_LINEAGE_BYTES = 600  # Beside its ids and its reasoning.
_REASONING_BYTES = 100

_NODES = """
SELECT name, number, id, reply_index, reply_key, ids_digest, template_digest, template_inputs, reply
FROM open_turns JOIN episodes ON episode = number WHERE {key} = ? AND {scope} ORDER BY open_turns.rowid
"""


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
    """Its caller holds the store's lock, except to drop a claim."""

    def __init__(self, store: Store, cache_bytes: int, tombstone_bytes: int) -> None:
        self._store = store
        # The turn that each prompt under way goes on from, as (episode number, turn id), by the prompt's id.
        self.claims: dict[str, tuple[int, int]] = {}
        # A turn's id and lineage, by episode number. The least recently used comes first.
        self._lineages: OrderedDict[int, tuple[int, Lineage]] = OrderedDict()
        self.cached_bytes, self._cache_limit = 0, cache_bytes
        # The ids behind the evicted replies of unnamed episodes, as a digest; None if they differed.
        self._evicted: OrderedDict[bytes, bytes | None] = OrderedDict()
        self._most_evicted = max(tombstone_bytes // _TOMBSTONE_BYTES, 1000)

    def add(
        self, number: int, turn: Turn, ids: Ids, history: History, reply: Message, base: Node | None
    ) -> Lineage:
        """`ids` are the turn's prompt and output, and `base` is the parent if the prompt was spliced onto it.

        Pass the result to `cache` once the transaction has committed.
        """
        index = len(history.messages)
        if history.conversation.continue_final and (begun := history.messages[-1]).role == "assistant":
            index -= 1  # The client will send the two halves back as one message.
            reply = begun.continued_by(reply)
        reply_key, own_reasoning = history.extend(history.keys[index], reply)

        base_index = -1 if base is None else base.reply_index
        texts = {place: text for place, text in history.reasoning.items() if place > base_index}
        added = {
            place: reasoning_digest(text) for place, text in (texts | {index: own_reasoning}).items() if text
        }
        inherited = Lineage(ids, {}, None) if base is None else self.lineage(base)
        last_reasoning = index if own_reasoning else inherited.last_reasoning

        stop = turn.stop_reason if isinstance(turn.stop_reason, str) else None
        stored_reply: dict[str, Any] = {
            "message": reply.to_json(),
            "stop": stop,
            "ended": turn.finish_reason == "stop" and not stop,
        }
        if history.image_names:
            earlier_replies = sum(place < index for place in history.reply_indices)
            stored_reply |= {"images": history.image_names, "earlier_replies": earlier_replies}
        inputs = history.template_inputs
        if base is not None and base.template_digest == inputs.digest:
            inputs_key = base.template_inputs_key
        else:
            inputs_key = self._store.add_text(number, dumps([inputs.tools, inputs.variables]))
        self._store.query(
            "INSERT INTO open_turns VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(number, turn.id, turn.parent),
            *(history.keys[-1], reply_key, history.preamble_key, index),
            digest(ids.data),
            inputs.digest,
            inputs_key,
            dumps({"inherits": base is not None, "added": list(added.items()), "last": last_reasoning}),
            dumps(stored_reply),
        )
        return Lineage(ids, {**inherited.reasoning, **added}, last_reasoning)

    def lineage(self, node: Node) -> Lineage:
        cached_id, lineage = self._lineages.get(node.number, (None, None))
        if lineage is None or cached_id != node.id:
            lineage = self._read_lineage(node)
            self.cache(node.number, node.id, lineage)
        return lineage

    def cache(self, number: int, turn_id: int, lineage: Lineage) -> None:
        self.uncache(number)
        self._lineages[number] = turn_id, lineage
        self.cached_bytes += _size(lineage)
        while self.cached_bytes > self._cache_limit:
            self.uncache(next(iter(self._lineages)))

    def uncache(self, number: int) -> None:
        if cached := self._lineages.pop(number, None):
            self.cached_bytes -= _size(cached[1])

    def template_inputs(self, node: Node) -> TemplateInputs:
        tools, variables = self._store.text(node.number, node.template_inputs_key)
        return TemplateInputs(tools, variables, node.template_digest)

    def bury(self, number: int) -> None:
        """An unnamed episode that is evicted leaves digests behind, so that no lookalike is taken for it."""
        statement = "SELECT reply_key, ids_digest FROM open_turns WHERE episode = ?"
        for key, ids_digest in self._store.query(statement, number):
            is_same = self._evicted.pop(key, ids_digest) == ids_digest
            self._evicted[key] = ids_digest if is_same else None
        while len(self._evicted) > self._most_evicted:
            self._evicted.popitem(last=False)

    def find(self, scope: str | None, history: History, index: int, ids: tuple[Any, ...]) -> Match:
        """The turn behind the message at `index`. If the client sent `ids`, it must be one with those.

        `scope` is the episode that the request names. With None, all unnamed episodes are searched.
        """
        key = history.keys[index + 1]
        is_evicted = scope is None and key in self._evicted
        nodes, addition, answers = self._nodes("reply_key", key, scope), "", None
        if not nodes and not is_evicted:
            answers = self._nodes("question_key", history.keys[index], scope)
            nodes, addition = self._echoed(answers, history, index)
        if ids and len(nodes) > 1:
            ids_digest = _digest_of(ids)
            nodes = [node for node in nodes if node.ids_digest == ids_digest]
        if any(history.reasoning.values()):
            nodes = [node for node in nodes if history.agrees_with(self.lineage(node), node.reply_index)]
        if not nodes:
            if is_evicted:
                return Match(miss="evicted")
            had_another_reply = answers is None or bool(answers)
            return Match(miss="edited" if had_another_reply else None)

        # Several samples may read alike. Call ids tell them apart, and so may the tools that were declared.
        call_ids = _call_ids(history.messages[index])
        same_calls = [node for node in nodes if call_ids and _call_ids(node.reply) == call_ids]
        nodes = same_calls or nodes
        same_tools = [node for node in nodes if node.template_digest == history.template_inputs.digest]
        nodes = same_tools or nodes
        digests: set[bytes | None] = {node.ids_digest for node in nodes}
        if is_evicted and not ids and not same_calls:  # The one that was meant may be gone.
            digests.add(self._evicted[key])
        if len(digests) > 1:
            return Match(miss="ambiguous")
        # Samples with the same ids give the same prompt. Each is continued once, so all stay rollouts.
        chosen = self._least_continued(nodes)
        is_tidied = bool(chosen.reply.tool_calls) and chosen.reply_key != key
        return Match(chosen, has_twin=len(nodes) > 1, addition=addition, is_tidied=is_tidied)

    def ending_with(self, history: History, names_tools: bool) -> Node | None:
        """The turn of an unnamed episode that gave the messages' last reply, and that nothing went on from.

        Among lookalikes it prefers one with the same call ids, then one that no request is going on from, and
        then the latest. Lookalikes that were given other tools are other tasks, so it does not guess.
        """
        index = history.reply_indices[-1]
        nodes = self._nodes("reply_key", history.keys[index + 1], None)
        if not nodes:
            nodes, _ = self._echoed(self._nodes("question_key", history.keys[index], None), history, index)
        call_ids, under_way = _call_ids(history.messages[index]), list(self.claims.values())
        nodes.sort(
            key=lambda node: (_call_ids(node.reply) == call_ids, (node.number, node.id) not in under_way)
        )
        by_inputs = {node.template_digest: node for node in nodes}
        tools = {key: _tools_key(self.template_inputs(node).tools) for key, node in by_inputs.items()}
        if names_tools:
            wanted = _tools_key(history.template_inputs.tools)
            nodes = [node for node in nodes if tools[node.template_digest] == wanted]
        ends = (
            node
            for node in reversed(nodes)
            if not self._child_count(node) and history.agrees_with(self.lineage(node), node.reply_index)
        )
        if (found := next(ends, None)) is None or len(set(tools.values())) == 1:
            return found
        for other in ends:
            is_told_apart = call_ids and _call_ids(other.reply) != _call_ids(found.reply) == call_ids
            if tools[other.template_digest] != tools[found.template_digest] and not is_told_apart:
                raise RequestError(
                    "Episodes that were given different tools end with these messages. Send the "
                    "conversation's `tools` too, or [] if it had none.",
                    "tools",
                )
        return found

    def openings(self, number: int, history: History) -> int:
        """How many different conversations an episode has begun under this history's preamble."""
        statement = (
            "SELECT count(DISTINCT question_key) FROM open_turns "
            "WHERE episode = ? AND parent IS NULL AND preamble_key = ?"
        )
        return int(self._store.value(statement, number, history.preamble_key))

    def branch_reason(self, episode: StoredEpisode, history: History, parent: Node | None) -> str | None:
        """Why a turn does not simply follow its parent, or open the episode."""
        value, number = self._store.value, episode.number
        if value("SELECT 1 FROM open_turns WHERE question_key = ? AND episode = ?", history.keys[-1], number):
            return "retry"
        if parent is not None:
            is_latest = parent.id == episode.turn_count - 1
            return "edited" if not is_latest and self._child_count(parent) else None
        if not value("SELECT 1 FROM open_turns WHERE episode = ? LIMIT 1", number):
            return "unknown_history"  # Its turns come from a journal of format 1, which has no keys.
        statement = (
            "SELECT reply_index FROM open_turns WHERE episode = ? AND preamble_key = ? ORDER BY id DESC"
        )
        last_reply_index = value(f"{statement} LIMIT 1", number, history.preamble_key)
        if last_reply_index is None:
            return "sub_agent"
        return "compaction" if len(history.messages) < last_reply_index else "edited"

    def drops_image(self, episode: StoredEpisode, history: History) -> bool:
        """Whether the messages go past the latest turn under their preamble, without an image that it saw."""
        statement = (
            "SELECT reply FROM open_turns WHERE episode = ? AND preamble_key = ? ORDER BY id DESC LIMIT 1"
        )
        latest = loads(self._store.value(statement, episode.number, history.preamble_key) or b"{}")
        seen = latest.get("images")
        if not seen or len(history.reply_indices) <= latest["earlier_replies"]:
            return False
        return bool(history.image_names[: len(seen)] != seen)

    def _nodes(self, column: str, key: bytes, scope: str | None) -> list[Node]:
        if scope is None:
            rows = self._store.query(_NODES.format(key=column, scope="NOT named"), key)
        else:
            rows = self._store.query(_NODES.format(key=column, scope="name = ?"), key, scope)
        return [_node(*row) for row in rows]

    def _echoed(self, answers: list[Node], history: History, index: int) -> tuple[list[Node], str]:
        """The turns of which the message is a tidied or extended form, and what it adds: the least of all."""
        additions = []
        for node in answers:
            is_same = node.template_digest == history.template_inputs.digest
            inputs = history.template_inputs if is_same else self.template_inputs(node)
            additions.append((node, history.addition_to(node, index, inputs.tools)))
        least = min((added for _, added in additions if added is not None), key=len, default="")
        return [node for node, added in additions if added == least], least

    def _least_continued(self, nodes: list[Node]) -> Node:
        if len(nodes) == 1:
            return nodes[0]
        under_way = Counter(list(self.claims.values()))
        return min(
            reversed(nodes), key=lambda node: under_way[node.number, node.id] + self._child_count(node)
        )

    def _child_count(self, node: Node) -> int:
        statement = "SELECT count(*) FROM open_turns WHERE episode = ? AND id > ? AND parent = ?"
        return int(self._store.value(statement, node.number, node.id, node.id))

    def _read_lineage(self, node: Node) -> Lineage:
        statement = "SELECT id, parent, reasoning FROM open_turns WHERE episode = ? AND id <= ?"
        rows = self._store.query(statement, node.number, node.id)
        turns = {turn_id: (parent, json.loads(reasoning)) for turn_id, parent, reasoning in rows}
        reasoning: dict[int, str] = {}
        turn_id: int | None = node.id
        while turn_id is not None:
            parent, own = turns[turn_id]
            for place, text_digest in own["added"]:
                reasoning.setdefault(place, text_digest)
            turn_id = parent if own["inherits"] else None
        return Lineage(self._store.ids(node.number, node.id), reasoning, turns[node.id][1]["last"])


def _node(
    episode: str,
    number: int,
    turn_id: int,
    reply_index: int,
    reply_key: bytes,
    ids_digest: bytes,
    template_digest: bytes,
    template_inputs_key: bytes,
    stored_reply: bytes,
) -> Node:
    reply = loads(stored_reply)
    return Node(
        episode=episode,
        number=number,
        id=turn_id,
        reply_index=reply_index,
        reply_key=reply_key,
        ids_digest=ids_digest,
        template_digest=template_digest,
        template_inputs_key=template_inputs_key,
        reply=read_message(reply["message"]),
        stop=reply["stop"],
        ended=reply["ended"],
    )


def _digest_of(client_ids: tuple[Any, ...]) -> bytes | None:
    """None for ids that no vocabulary has."""
    try:
        return digest(np.array(token_id_tuple("token ids", client_ids), INT32).data)
    except OverflowError:
        return None


def _tools_key(tools: Any) -> str:
    return json.dumps(tools or [], sort_keys=True)


def _size(lineage: Lineage) -> int:
    return _LINEAGE_BYTES + lineage.ids.nbytes + _REASONING_BYTES * len(lineage.reasoning)


def _call_ids(message: Message) -> list[str]:
    return [call.id for call in message.tool_calls]
