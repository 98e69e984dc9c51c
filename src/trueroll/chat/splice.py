"""The next prompt of a conversation: the ids so far, untouched, and a render of only what is new.

The conversation is rendered with a mark in place of the sampled turn, and the text after the mark is
appended. Of a long history only an excerpt is rendered, unless a trial shows that the template numbers its
turns.

A turn that ended on another end token (gpt-oss samples <|return|> and renders <|end|>) gets no second one.
After the wrong speaker's marker (GLM samples <|observation|>, and a user speaks) the right one is added.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from trueroll.chat.formats import is_thinking, open_turn, thinking_marks
from trueroll.chat.seams import Seam, seams_of
from trueroll.chat.template import ChatTemplate, Conversation
from trueroll.chat.tokenizer import Tokenizer
from trueroll.chat.vocabulary import any_of
from trueroll.core import ImageSpan, RequestError
from trueroll.core.messages import Message, Tools, images_of
from trueroll.core.params import check_choice
from trueroll.core.token_ids import PromptIds

# Where the template drops earlier reasoning: leave it in the context, or follow the template and fork.
ReasoningPolicy = Literal["keep", "fork"]


class Spliced(NamedTuple):
    token_ids: PromptIds
    prefix_length: int = 0  # How many leading ids were kept from earlier turns.
    fork: str | None = None  # Why the earlier ids could not be kept.
    warnings: tuple[str, ...] = ()
    images: tuple[ImageSpan, ...] = ()  # Those of all the turns.


def check_policy(reasoning: str) -> None:
    check_choice("reasoning history", reasoning, ReasoningPolicy)


def next_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Any],
    tools: Tools = None,
    previous: Sequence[int] | None = None,
    *,
    reasoning: ReasoningPolicy = "keep",
    **options: Any,
) -> Spliced:
    """For a caller that keeps its own history. `previous` is trusted to be the prompt and the sampled ids
    of the last assistant message. `options` are Tokenizer.conversation's."""
    check_policy(reasoning)
    conversation = tokenizer.conversation(messages, tools, **options)
    replies = [index for index, message in enumerate(conversation.messages) if message.role == "assistant"]
    if not previous or not replies:
        return afresh(tokenizer, conversation)
    reasoning_index = last_reasoning(conversation, replies[-1]) if reasoning == "fork" else None
    return splice(tokenizer, conversation, replies[-1], tuple(previous), reasoning_index)


def afresh(tokenizer: Tokenizer, conversation: Conversation, fork: str | None = None) -> Spliced:
    ids, images = tokenizer.encode_conversation(conversation)
    return Spliced(tuple(ids), 0, fork, conversation.warnings, images)


def last_reasoning(conversation: Conversation, index: int) -> int | None:
    """The latest reply with reasoning, from `index` back to the user's message before it."""
    marks = thinking_marks(conversation.template)
    for place in range(index, -1, -1):
        message = conversation.messages[place]
        if message.role == "user":
            break
        if message.role == "assistant" and (message.reasoning or (marks and marks[1] in message.content)):
            return place
    return None


def splice(
    tokenizer: Tokenizer,
    conversation: Conversation,
    index: int,
    previous: PromptIds,
    reasoning_index: int | None = None,
    addition: str = "",
) -> Spliced:
    """Go on from `previous`, the ids up to the end of the assistant message at `index`.

    With `reasoning_index`, fork if the template now leaves out the reasoning of the message at that place.
    `addition` is text that the client put after the reply. It goes on from a reply that was cut, and after
    one that has ended it is a message of its own.
    """
    template, seams = conversation.template, seams_of(conversation.template)
    if (kept_images := _kept_images(tokenizer, conversation, index, previous)) is None:
        return afresh(tokenizer, conversation, "placeholder_mismatch")
    if conversation.continue_final and index == len(conversation.messages) - 1:
        if previous[-1] in terminators(tokenizer, template):
            return afresh(tokenizer, conversation, "reopened")
        return Spliced(previous, len(previous), None, conversation.warnings, kept_images)
    if reasoning_index is not None and seams.drops_reasoning(conversation, reasoning_index):
        return afresh(tokenizer, conversation, "reasoning_dropped")
    if seams.moves_preamble(conversation, index):
        return afresh(tokenizer, conversation, "template_rewrites_history")
    ending = terminators(tokenizer, template).get(previous[-1], "")
    shown = conversation
    if conversation.has_images:
        addition = template.escape_placeholders(addition)
    if addition and ending:
        before, after = conversation.messages[: index + 1], conversation.messages[index + 1 :]
        shown = replace(conversation, messages=[*before, Message("assistant", (addition.strip(),)), *after])
    seam = seams.find(shown, index, ending=ending)
    if seam is None or (joint := _join(tokenizer, template, seam, previous, addition)) is None:
        return afresh(tokenizer, conversation, "no_splice_point")
    text, warnings = joint
    rendered = encode_after(tokenizer, previous[-1], text)
    added = tokenizer.expand(rendered, images_of(conversation.messages[index + 1 :]), len(previous))
    return Spliced(
        previous + tuple(added.token_ids),
        len(previous),
        None,
        conversation.warnings + warnings,
        kept_images + added.images,
    )


def _kept_images(
    tokenizer: Tokenizer, conversation: Conversation, index: int, previous: PromptIds
) -> tuple[ImageSpan, ...] | None:
    """Where the images up to the reply at `index` lie in `previous`. None if the placeholders differ.

    Every request brings all its images, so their places need not be remembered. A placeholder that stands for
    no image is one that the model sampled before the conversation had any.
    """
    if not conversation.has_images:
        return ()
    try:
        return (
            tokenizer.require_image_processor()
            .locate(previous, images_of(conversation.messages[:index]))
            .images
        )
    except RequestError:
        return None


def terminators(tokenizer: Tokenizer, template: ChatTemplate) -> dict[int, str]:
    """The tokens with which the model or the template ends an assistant's turn."""
    closers = map(tokenizer.token_id, seams_of(template).closers)
    return {
        token: text
        for token in (*tokenizer.stop_ids, *closers)
        if token is not None and (text := tokenizer.added_tokens.get(token))
    }


def encode_after(tokenizer: Tokenizer, last: int | None, text: str) -> list[int]:
    """`text` as it is tokenised mid-prompt: with no BOS, and no space that only a text's start would get."""
    for anchor in (last, tokenizer.eos_token_id):
        if anchor is not None and anchor in tokenizer.added_tokens:
            ids = tokenizer.encode(tokenizer.added_tokens[anchor] + text, add_special_tokens=False)
            if ids[:1] == [anchor]:
                return ids[1:]
    return tokenizer.encode(text, add_special_tokens=False)


def _join(
    tokenizer: Tokenizer, template: ChatTemplate, seam: Seam, previous: PromptIds, addition: str
) -> tuple[str, tuple[str, ...]] | None:
    """The part of the tail that the sampled ids do not already stand for, and warnings.

    With ChatML the tail is "<|im_end|>\\n<|im_start|>user...". A reply that ended on <|im_end|> gets what
    follows that token, and one that was cut gets all of it.
    """
    ends = terminators(tokenizer, template)
    closer = any_of(ends.values()).search(seam.gap)
    last = tokenizer.added_tokens.get(previous[-1], "")
    if previous[-1] in ends:
        if last in seam.gap:  # The turn ended as the template ends it.
            return seam.tail.partition(last)[2], ()
        # It ended on another token, which stands in for the template's. If the template's is the next
        # speaker's marker, that is needed all the same.
        if closer and seams_of(template).closes_turns:
            return seam.tail[closer.end() :], ("other_terminator",)
        if not seam.in_call:
            return seam.tail, ("other_terminator",)
        if closer:
            return seam.tail[closer.start() :], ("other_terminator",)
        return None

    # The turn was cut, or ended on a stop string: the template's closing is added as context.
    if seam.in_call:
        if last.strip() and last in seam.gap[: closer.start() if closer else None]:
            return seam.tail.partition(last)[2], ()
        return (seam.tail[closer.start() :], ()) if closer else None
    marks = thinking_marks(template)
    unclosed = marks[1] if marks and is_thinking(tokenizer, marks, previous) else ""
    written = open_turn(tokenizer, previous[-32:])
    if addition:
        return unclosed + addition.removeprefix(written[len(written.rstrip()) :]) + seam.tail, ()
    plain = seams_of(template).before_added_token(seam.gap)  # Its spelling cannot stand in for a token.
    overlap = max(n for n in range(len(plain) + 1) if written.endswith(plain[:n]))
    if len(seam.gap[:overlap].strip()) <= 2:  # So short a match with the closing may be chance.
        overlap = 0
    return unclosed + seam.tail[overlap:], ()
