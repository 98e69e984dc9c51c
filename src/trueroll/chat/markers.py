"""Keeps a user's or a tool's text from spelling the tokens that give a prompt its structure.

Special tokens are always guarded. So are a template's markers, the added tokens that are not special, except
where users write them on purpose: in asking for reasoning, and in running tools without `tools`.
"""

import re
from functools import lru_cache

from trueroll.chat.vocabulary import Escaper, Vocabulary

THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))

_OF_REASONING = frozenset(mark for marks in THINKING for mark in marks)
_OF_CALLS = re.compile(r"tool|call|function|\barg|DSML", re.IGNORECASE)


@lru_cache(maxsize=32)
def escaper(vocabulary: Vocabulary, template_source: str, role: str, has_tools: bool) -> Escaper:
    """For the text of a "user" or a "tool"."""
    markers = {text for text in vocabulary.markers if text in template_source or text in _OF_REASONING}
    if role == "user":
        markers -= _OF_REASONING
        if not has_tools:
            markers = {text for text in markers if not _OF_CALLS.search(text)}
    return Escaper(markers | {vocabulary.added_tokens[token] for token in vocabulary.special_ids})
