"""Finds the token ids that a request's messages stand for, and builds the prompt that goes on from them.

A client sends its whole conversation again on every turn, as text. Say that it is on its third:

    0 user, 1 assistant, 2 user, 3 assistant, 4 user

The prefix is the ids up to the end of a reply. It is kept as it is, and only the messages after it are
rendered. The planner takes the first of these that holds:

    reply 3 is a turn that is remembered     the prefix is that turn's ids; message 4 is rendered
    the client sent ids for reply 3          the prefix is those ids, if they agree with messages 0 to 3
    the same two for reply 1                 messages 2 to 4 are rendered, so reply 3 is only context: a fork
    none                                     there is no prefix, and all is rendered: a fork

docs/reference/multi-turn.md lists the reasons for a fork.
"""

import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from trueroll.chat import ReasoningPolicy, Spliced, Tokenizer
from trueroll.chat.prefix_check import PrefixCheck
from trueroll.chat.seams import seams_of
from trueroll.chat.splice import afresh, last_reasoning, splice
from trueroll.core import RequestError
from trueroll.core.params import token_id_tuple
from trueroll.core.token_ids import PromptIds, TokenIds
from trueroll.episodes.history import History
from trueroll.episodes.index import Match, TurnIndex
from trueroll.episodes.node import Lineage, Node, TemplateInputs
from trueroll.episodes.prompt import PlannedPrompt
from trueroll.rollouts.store import NO_IDS

_REQUIRED = "required_prefix_token_ids"


class _Prefix(NamedTuple):
    token_ids: PromptIds = ()
    reply_index: int = -1  # Of the assistant message with which the ids end.
    parent: Node | None = None  # The turn that they are remembered from. Without one, they are the client's.
    fork: str | None = None  # Why the request does not simply go on from its last reply.
    warnings: tuple[str, ...] = ()  # These two are as in Match.
    addition: str = ""
    lineage: Lineage = Lineage(NO_IDS, {}, None)  # The parent's.
    other_inputs: TemplateInputs | None = None  # The parent's, if they are not the request's.


class Planner:
    def __init__(
        self,
        tokenizer: Tokenizer,
        index: TurnIndex,
        lock: AbstractContextManager[Any],
        reasoning: ReasoningPolicy,
        recognise: bool,
    ) -> None:
        self._tokenizer, self._index, self._lock = tokenizer, index, lock
        self._reasoning = reasoning
        self._recognise = recognise

    def plan(
        self, history: History, episode: str | None, required: Any, stop: Sequence[str], peek: bool
    ) -> PlannedPrompt:
        """`required` are ids that the prompt must begin with. Unless this is a peek, it claims its parent."""
        if required is not None and not isinstance(required, list | tuple):
            required = token_id_tuple(_REQUIRED, required)
        required = tuple(required or ())
        prompt_id = uuid.uuid4().hex

        def look_up(accept_client_ids: bool) -> _Prefix:
            # One hold for both, so that requests which arrive together take different twins.
            with self._lock:
                found = self._latest_prefix(history, episode, required, accept_client_ids)
                if found.parent is not None and not peek:
                    self._index.claims[prompt_id] = found.parent.number, found.parent.id
                return found

        prefix = look_up(accept_client_ids=True)
        if prefix.parent is None and prefix.token_ids:
            ids = token_id_tuple(_REQUIRED if required else "prompt_token_ids", prefix.token_ids)
            reply_index = PrefixCheck(self._tokenizer, history.conversation, ids, stop).last_reply()
            if reply_index is not None:
                fork = "evicted" if prefix.fork == "evicted" else "unknown_history"
                prefix = _Prefix(ids, reply_index, fork=fork)
            elif history.reply_indices:  # They were edited. A turn before the edit may still be remembered.
                prefix = look_up(accept_client_ids=False)._replace(fork="edited")
            else:
                prefix = _Prefix()

        try:
            spliced = self._splice(history, prefix, may_drop_reasoning=not required)
            if required and not spliced.prefix_length:
                _check_required(spliced, required)
                if prefix.parent is None:
                    spliced = spliced._replace(prefix_length=len(required))
        except BaseException:
            self._index.claims.pop(prompt_id, None)
            raise
        return PlannedPrompt(
            token_ids=spliced.token_ids,
            prefix_length=spliced.prefix_length,
            fork=spliced.fork or prefix.fork,
            warnings=spliced.warnings + prefix.warnings,
            images=spliced.images,
            _history=history,
            _scope=episode,
            _parent=prefix.parent,
            _parent_ids=prefix.lineage.ids,
            _id=prompt_id,
            _addition=prefix.addition,
        )

    def _latest_prefix(
        self, history: History, episode: str | None, required: tuple[Any, ...], accept_client_ids: bool
    ) -> _Prefix:
        """Goes back from the last reply to the first that has ids. The client's are not checked yet."""
        miss = None  # Why the latest reply that was passed over is not remembered, where that is known.
        fork = None
        for reply_index in reversed(history.reply_indices):
            client_ids = required or history.client_ids(reply_index)
            if client_ids or episode is not None or self._recognise:
                match = self._index.find(episode, history, reply_index, client_ids)
                if match.node is not None:
                    prefix = self._remembered(history, match.node, match, reply_index, fork)
                    if not client_ids or client_ids == prefix.token_ids:
                        return prefix
                miss = miss or match.miss
            fork = miss or "unknown_history"
            # Required ids may end at any reply, so they are taken only once every reply has been looked up.
            if accept_client_ids and client_ids and not required:
                return _Prefix(client_ids, reply_index, fork=fork)
        return _Prefix(required if accept_client_ids else (), fork=fork)

    def _remembered(
        self, history: History, parent: Node, match: Match, reply_index: int, fork: str | None
    ) -> _Prefix:
        lineage = self._index.lineage(parent)
        has_same_inputs = parent.template_digest == history.template_inputs.digest
        other_inputs = None if has_same_inputs else self._index.template_inputs(parent)
        ids = TokenIds(lineage.ids)
        return _Prefix(ids, reply_index, parent, fork, match.warnings, match.addition, lineage, other_inputs)

    def _splice(self, history: History, prefix: _Prefix, may_drop_reasoning: bool) -> Spliced:
        conversation, parent = history.conversation, prefix.parent
        if not prefix.token_ids:
            return afresh(self._tokenizer, conversation)
        if prefix.other_inputs and self._preamble_changed(history, prefix.other_inputs, prefix.reply_index):
            return afresh(self._tokenizer, conversation, "tools_changed")

        # Under "fork", the splice gives way if the template leaves out reasoning that the prefix holds.
        if self._reasoning == "keep" or not may_drop_reasoning:
            reasoning_index = None
        elif parent is None:
            reasoning_index = last_reasoning(conversation, prefix.reply_index)
        else:
            reasoning_index = prefix.lineage.last_reasoning
        return splice(
            self._tokenizer,
            conversation,
            prefix.reply_index,
            prefix.token_ids,
            reasoning_index,
            prefix.addition,
        )

    def _preamble_changed(self, history: History, old: TemplateInputs, reply_index: int) -> bool:
        """Other tools or template arguments matter only if they change how earlier turns are rendered."""
        now = history.conversation
        template = self._tokenizer.template(old.tools)
        before = replace(now, template=template, tools=old.tools, variables=old.variables)
        seams = [seams_of(each.template).find(each, reply_index) for each in (before, now)]
        head_before, head_now = (None if seam is None else seam.head for seam in seams)
        return head_before != head_now


def _check_required(rendered: Spliced, required: tuple[int, ...]) -> None:
    """A prompt that was rendered afresh may begin with the required ids all the same."""
    if rendered.token_ids[: len(required)] != required:
        raise RequestError(
            f"{_REQUIRED} cannot be honoured ({rendered.fork or 'edited'}): these messages and tools do "
            "not go on from those ids. Send the earlier turns as they were, or leave the field out.",
            _REQUIRED,
        )
