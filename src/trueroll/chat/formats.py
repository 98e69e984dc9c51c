"""How a model marks reasoning, read off its chat template and vocabulary."""

from collections.abc import Sequence

from trueroll.chat.harmony import speaks_harmony
from trueroll.chat.markers import THINKING
from trueroll.chat.template import ChatTemplate
from trueroll.chat.vocabulary import Vocabulary

_LOOK_BACK = 8192  # Tokens of a prompt that are searched for an open reasoning block.


def thinking_marks(template: ChatTemplate) -> tuple[str, str] | None:
    """None for a model that does not reason: to it, <think> is text like any other."""
    for opener, closer in THINKING:
        if opener in template.source or closer in template.source:
            return opener, closer
    return next((marks for marks in THINKING if template.vocabulary.token_id(marks[1]) is not None), None)


def merges_reasoning(template: ChatTemplate) -> bool:
    """Whether the model reasons between marks that no scanner here knows."""
    return template.shows_reasoning and not speaks_harmony(template) and thinking_marks(template) is None


def open_turn(tokenizer: Vocabulary, ids: Sequence[int], also_past: Sequence[str] = ()) -> str:
    """The text since the last added token, other than those spelt as in `also_past`."""
    start = len(ids)
    while start > max(len(ids) - _LOOK_BACK, 0):
        if (text := tokenizer.added_tokens.get(ids[start - 1], "").strip()) and text not in also_past:
            break
        start -= 1
    return b"".join(map(tokenizer.token_bytes, ids[start:])).decode(errors="replace")


def is_thinking(tokenizer: Vocabulary, marks: tuple[str, str] | None, ids: Sequence[int]) -> bool:
    """Whether `ids` end inside a reasoning block."""
    text = "" if marks is None else open_turn(tokenizer, ids, marks)
    return marks is not None and text.rfind(marks[0]) > text.rfind(marks[1])
