"""Where a chat template ends an assistant's turn, and what it writes after that.

The conversation is rendered with a mark in place of the sampled turn; the text after the mark is what the
next prompt adds. Nothing here knows a model family: each trait is found by trying the template.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import NamedTuple

from trueroll.chat.renderer import TemplateLimitError
from trueroll.chat.template import (
    MARK,
    OTHER_MARK,
    ChatTemplate,
    Conversation,
    probe_tools,
    tool_exchange,
    user,
)
from trueroll.chat.vocabulary import any_of
from trueroll.core import RequestError
from trueroll.core.messages import Message, images_of

_MARKED = Message("assistant", (MARK,))
_SHORT = 12  # Conversations of up to this many messages are rendered whole.


class Seam(NamedTuple):
    head: str  # The text before the mark. For a long conversation, of an excerpt.
    tail: str  # The text after it.
    gap: str  # The start of the tail, up to the text of the next message.
    in_call: bool  # The mark stood in the last call's arguments, so the gap begins with the call's rest.


class Seams:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._added = any_of(text for text in template.vocabulary.added_tokens.values() if text.strip())
        self._closings: dict[str, str] = {}  # By `ending`, the latest gap up to and with it.

    def find(
        self, conversation: Conversation, index: int, whole: bool = False, ending: str = ""
    ) -> Seam | None:
        """The seam after the assistant message at `index`; None if the template leaves it out.

        If the tail begins with `ending`, or reaches it as an earlier gap did, the gap stops there. That saves
        a render.
        """
        messages = conversation.messages
        new = messages[index + 1 :]
        may_number_images = conversation.has_images and bool(images_of(new))  # As Qwen's "Picture 2: ".
        before = self._before(messages, index, whole or may_number_images)
        masked = [message._replace(parts=(OTHER_MARK,)) for message in new]
        for stand_in in _stand_ins(messages[index]):
            try:
                head, *tails = conversation.text([*before, stand_in, *new]).split(MARK)
                if len(tails) != 1:
                    continue
                before_ending, found, _ = tails[0].partition(ending) if ending else ("", "", "")
                closing = before_ending + found
                if found and closing in (ending, self._closings.get(ending)):
                    return Seam(head, tails[0], closing, bool(stand_in.tool_calls))
                outline = conversation.text([*before, stand_in, *masked]).partition(MARK)[2]
                gap = commonprefix([outline.partition(OTHER_MARK)[0], tails[0]])  # noqa: RUF071 (text)
                if found and gap.startswith(closing):
                    self._closings[ending] = closing
                return Seam(head, tails[0], gap, bool(stand_in.tool_calls))
            except TemplateLimitError:
                raise
            except RequestError:
                continue
        return None

    def drops_reasoning(self, conversation: Conversation, index: int) -> bool:
        messages = list(conversation.messages)
        messages[index] = messages[index]._replace(reasoning=MARK)
        return MARK not in conversation.text([*self._before(messages, index), *_filled(messages[index:])])

    def _before(self, messages: Sequence[Message], index: int, whole: bool = False) -> list[Message]:
        short = whole or index <= _SHORT or not self._forgets
        return _filled(messages[:index] if short else excerpt(messages[:index]))

    def moves_preamble(self, conversation: Conversation, index: int) -> bool:
        """Whether the system prompt or the tools, which the kept ids hold, would be written again."""
        messages = conversation.messages
        system, tools = self._moved
        moved = (tools and conversation.tools) or (system and messages[0].role in ("system", "developer"))
        if not moved:
            return False
        new = messages[index + 1 :]
        return any(message.role == "user" for message in new) or self._template.moves_images(new)

    def before_added_token(self, text: str) -> str:
        return self._added.split(text, maxsplit=1)[0]

    @cached_property
    def closers(self) -> frozenset[str]:
        """The tokens that directly follow an assistant's text."""
        closers = {self._after([user()]), self._after([], generate=False)}
        if not self.closes_turns:
            closers.add(self._after([tool_exchange()[1]]))
        return frozenset(closers) - {""}

    @cached_property
    def closes_turns(self) -> bool:
        """False if what follows an assistant's text is the next speaker's marker, as in GLM."""
        closer = self._after([user()])
        return bool(closer) and self._after([]) in (closer, "", self._after([], generate=False))

    def _after(self, following: list[Message], generate: bool = True) -> str:
        """The added token, if any, that follows a reply when these messages come after it."""
        text = self._template.try_render([user(), _MARKED, *following], generate=generate)
        found = self._added.match(text.partition(MARK)[2].lstrip())
        return found[0] if found else ""

    @cached_property
    def _moved(self) -> tuple[bool, bool]:
        turns = [user(), _MARKED, user()]
        renders = (
            self._template.try_render([Message("system", (OTHER_MARK,)), *turns]),
            self._template.try_render(turns, probe_tools(OTHER_MARK)),
        )
        system, tools = (OTHER_MARK in text.partition(MARK)[2] for text in renders)
        return system, tools

    @cached_property
    def _forgets(self) -> bool:
        """Whether an excerpt gives the same tail as the whole history. Not if turns are numbered."""
        chat = [Message("assistant", ("a",)), user()]
        talk = [user(), *chat * 9]
        mixed = [user(), *chat * 2]
        for number in range(5):
            mixed += [*tool_exchange(2 * number), *tool_exchange(2 * number + 1), *chat]
        for history, new, tools in (
            (talk, chat, None),
            (mixed, chat, probe_tools()),
            (mixed, tool_exchange(99), probe_tools()),
            (mixed[:-2], tool_exchange(99), probe_tools()),
        ):
            whole = Conversation(self._template, [*history, *new], tools)
            part = replace(whole, messages=[*excerpt(history), *new])
            seams = [self.find(each, len(each.messages) - 2, whole=True) for each in (whole, part)]
            if len({seam and seam.tail for seam in seams}) > 1:
                return False
        return True


@lru_cache(maxsize=8)
def seams_of(template: ChatTemplate) -> Seams:
    return Seams(template)


def excerpt(messages: Sequence[Message]) -> list[Message]:
    """The opening, and of the exchanges (a reply and what followed it) the first and last with each role."""
    roles = [message.role for message in messages]
    starts = [index for index, role in enumerate(roles) if role == "assistant"]
    edges = [0, *starts, len(messages)]
    places = {
        place
        for role in set(roles)
        for place in (roles.index(role), len(roles) - 1 - roles[::-1].index(role))
    }
    exchanges = sorted({bisect_right(starts, place) for place in places})
    return [message for number in exchanges for message in messages[edges[number] : edges[number + 1]]]


def _filled(messages: Sequence[Message]) -> list[Message]:
    """For a trial render. A model can sample an empty reply, which Mistral's templates refuse to show."""
    return [
        one._replace(parts=("a",))
        if one.role == "assistant" and not (any(one.parts) or one.tool_calls)
        else one
        for one in messages
    ]


def _stand_ins(reply: Message) -> list[Message]:
    """The calls stay where the template takes them, since it may name them again with their results."""
    if not reply.tool_calls:
        return [_MARKED]
    *earlier, last = (call._replace(arguments="{}") for call in reply.tool_calls)
    last = last._replace(arguments=f'{{"x": "{MARK}"}}')
    calls = [(*earlier, last), (last,)] if earlier else [(last,)]
    return [*(Message("assistant", tool_calls=some) for some in calls), _MARKED]
