"""Calls of math-verify. It times itself out with signals, so they run in a reward process."""

import re
from decimal import Decimal

from math_verify import LatexExtractionConfig, parse, verify

from trueroll.collect.answers.expressions import as_latex, final_expression
from trueroll.core import DataError

_DECIMAL = re.compile(r"-?\d*\.?\d+(?:[eE][-+]?\d{1,3})?")
_EXPONENT = re.compile(r"(?<=\d)e(?=[-+]?\d)")
_ROUNDING = 6  # The decimal places that the library compares by default.


def same_expression(reply: str, golds: list[str]) -> bool:
    """The library only compares. Left to search a reply, it would settle for any part that parses."""
    given = _parse_latex(final_expression(reply))
    return any(verify(_parse_gold(gold), given) for gold in golds)


def verify_reply(reply: str, golds: list[str]) -> bool:
    """The library both finds the reply's answer and compares it."""
    return any(_verify_reply(reply, gold) for gold in golds)


def _verify_reply(reply: str, gold: str) -> bool:
    if not _DECIMAL.fullmatch(gold):
        return verify(_parse_gold(gold), parse(reply))
    number = Decimal(gold)
    # The library reads the e of 2e-5 as Euler's number, and would round 0.0000001 and 0.0000002 alike.
    given = parse(_EXPONENT.sub("E", reply))
    leading_zeros = max(-number.adjusted() - 1, 0)
    return verify(_parse_gold(f"{number:f}"), given, float_rounding=_ROUNDING + leading_zeros)


def _parse_latex(expression: str) -> list[object]:
    return parse(rf"\boxed{{{as_latex(expression)}}}", [LatexExtractionConfig(boxed_match_priority=0)])


def _parse_gold(gold: str) -> list[object]:
    if parsed := _parse_latex(gold):
        return parsed
    raise DataError(f"math-verify cannot parse the answer {gold!r:.60}")
