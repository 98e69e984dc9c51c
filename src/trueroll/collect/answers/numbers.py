"""The number that a reply gives as its answer, among those of its working."""

import re
from itertools import pairwise

from trueroll.collect.answers.quantities import Quantity, plain_text, quantities, with_digits
from trueroll.collect.answers.statements import HEDGE, Statement, asserted

_ASIDE = re.compile(r"^.*(?:, so| but) (?=.*\d)|(?<=[A-Za-z]) \([^()]*\)")
_LIST_OR_RANGE = re.compile(r"\s*(?:[,;&]|,? ?and|to|through)?\s*(?:[a-z] ?= ?)?")
_BINDS_BEFORE = re.compile(
    r"""(?: [A-Za-z_^{] | \d[.,:]  # Glued on, as in CO2, 3,5 or 3:45.
      | (?: [\w)}][ ]?(?:[+×÷/^]|\*\*) | (?:[\d)}]|\b[a-z])[ ]?[-*–x] | (?:^|=[ ]|\bis[ ])- | [±√] | \\[a-z]+
          | \b(?:sqrt|sin|cos|tan|log|ln)\(? | \b(?:root|plus|Step)(?:[ ]of)?
          | \b(?:than|least|most|is[ ](?:over|under|above|below)) | [<>≤≥]=? )[ ]? )$""",
    re.VERBOSE,
)
_BINDS_AFTER = re.compile(
    r"""(?!(?:st|nd|rd|th)\b)[A-Za-z^(_] | [.,](?:\d|\\[a-z]) | !\S | :\d
    | [ ]?(?: [+×÷^π√] | \*\* | [-*/–x][ ]?(?:[\d(\\]|[a-z]\b) | \\[a-z] | (?:pi|plus|minus)\b )
    | [- ](?:half|halves|thirds?|quarters?|fourths?|fifths?|tenths?|squared|cubed|and[ ]a[ ]half)\b""",
    re.VERBOSE,
)


def final_quantity(statement: Statement, prompt: str) -> Quantity | None:
    """The only new result in the last sentence with a number: 36 in "$36 in 2 days", if the prompt has 2."""
    sentences = statement.sentences
    if not any(re.search(r"\d", sentence) for sentence in sentences):
        sentences = [with_digits(sentence) for sentence in sentences]
    claim = asserted(next(filter(quantities, reversed(sentences)), ""))
    leads = statement.marked and re.fullmatch(r"(?:\S+ )?-?\d[^=]*", claim)  # The rest is then commentary.
    main = claim if leads else _ASIDE.sub("", claim)
    results = [number for number in quantities(main) if _stands_alone(main, number)]
    if not results or (statement.boxed and claim.endswith("!")):
        return None
    given = {number.value for number in quantities(with_digits(plain_text(prompt)))}
    new = [number for number in results if number.value not in given]
    first, *others = results[:1] if leads else new or results
    return first if all(map(first.equals, others)) and not _has_rival(claim, first, statement.boxed) else None


def _stands_alone(sentence: str, number: Quantity) -> bool:
    """The number is neither a bound nor a part of an expression."""
    before = sentence[max(number.start - 30, 0) : number.start]
    return not (_BINDS_BEFORE.search(before) or _BINDS_AFTER.match(sentence, number.end))


def _has_rival(claim: str, answer: Quantity, boxed: bool) -> bool:
    """Another number is offered beside the answer, even one that the prompt gave."""
    for left, right in pairwise(quantities(claim)):
        gap = claim[left.end : right.start]
        is_offered = _LIST_OR_RANGE.fullmatch(gap) or HEDGE.search(claim) or (boxed and "=" not in gap)
        if gap and is_offered and answer.equals(left) != answer.equals(right):
            return True
    return False
