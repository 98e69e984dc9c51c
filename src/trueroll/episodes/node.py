"""A turn of an open episode, as the planner sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trueroll.core.messages import Message, Tools
from trueroll.rollouts.packing import Ids


@dataclass(frozen=True)
class TemplateInputs:
    """What a template renders from besides the messages."""

    tools: Tools
    variables: Mapping[str, Any] | None
    digest: bytes


@dataclass(frozen=True, kw_only=True)
class Node:
    episode: str
    number: int  # Of the episode, in the store.
    id: int
    reply_index: int  # Among the messages.
    reply_key: bytes  # History's key of the messages up to the reply, and with it.
    ids_digest: bytes  # Of its prompt and output, to tell lookalikes apart.
    template_digest: bytes
    template_inputs_key: bytes  # Under which the store has the TemplateInputs.
    reply: Message
    stop: str | None  # The stop string that cut the reply.
    ended: bool  # The model ended the reply itself.


class Lineage(NamedTuple):
    """What a turn holds together with the earlier turns whose ids it extends."""

    ids: Ids  # Its prompt and output.
    reasoning: Mapping[int, str]  # A digest for each assistant message that had reasoning, by its index.
    last_reasoning: int | None  # The index of the latest reply whose sampled reasoning is in the ids.
