"""System messages for a template that takes only one, at the start. Agents send them anywhere."""

from collections.abc import Sequence

from trueroll.core.messages import Message

SYSTEM_ROLES = ("system", "developer")


def fold_system(messages: Sequence[Message]) -> list[Message]:
    """Each joins the message before it, after an empty line. No text moves past a reply.

    Directly after a reply it opens the next user or tool message instead, or else is a user message.
    """
    folded: list[Message] = []
    waiting: list[str] = []
    for message in messages:
        if message.role in SYSTEM_ROLES and folded:
            if folded[-1].role == "assistant":
                waiting.append(message.content)
            else:
                folded[-1] = _with_text(folded[-1], folded[-1].content, message.content)
            continue
        if waiting and message.role == "assistant":
            folded.append(_with_text(Message("user"), *waiting))
        elif waiting:
            message = _with_text(message, *waiting, message.content)
        folded.append(message)
        waiting = []
    return [*folded, _with_text(Message("user"), *waiting)] if waiting else folded


def _with_text(message: Message, *texts: str) -> Message:
    return message._replace(parts=("\n\n".join(texts),))
