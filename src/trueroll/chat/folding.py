"""System messages for a template that takes only one, at the start. Agents send them anywhere."""

from collections.abc import Sequence

from trueroll.core.messages import Message
from trueroll.core.parts import Part

SYSTEM_ROLES = ("system", "developer")


def fold_system(messages: Sequence[Message]) -> list[Message]:
    """Each joins the message before it, after an empty line. No text moves past a reply.

    Directly after a reply it opens the next user or tool message instead, or else is a user message.
    """
    folded: list[Message] = []
    waiting: list[Message] = []
    for message in messages:
        if message.role in SYSTEM_ROLES and folded:
            if folded[-1].role == "assistant":
                waiting.append(message)
            else:
                folded[-1] = _joined(folded[-1], folded[-1], message)
            continue
        if waiting and message.role == "assistant":
            folded.append(_joined(Message("user"), *waiting))
        elif waiting:
            message = _joined(message, *waiting, message)
        folded.append(message)
        waiting = []
    return [*folded, _joined(Message("user"), *waiting)] if waiting else folded


def _joined(holder: Message, *messages: Message) -> Message:
    """`holder` with the contents of these messages. Each image keeps its place among the texts."""
    parts: list[Part] = []
    for message in messages:
        first, *others = message.parts if message.images else (message.content,)
        if parts and isinstance(parts[-1], str) and isinstance(first, str):
            first = f"{parts.pop()}\n\n{first}"
        parts += (first, *others)
    return holder._replace(parts=tuple(parts))
