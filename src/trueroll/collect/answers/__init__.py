"""The rule `auto`: the one answer that a reply commits to, read as the gold answer's kind asks.

Paying a wrong reply teaches a model to hedge, while missing a right one only loses a sample. So where a
reply can be read in two ways, it has no answer.
"""

import re

from trueroll.collect.answers.expressions import is_expression
from trueroll.collect.answers.numbers import final_quantity
from trueroll.collect.answers.quantities import as_quantity, plain_text
from trueroll.collect.answers.statements import final_statement
from trueroll.collect.answers.text import TRUTH, chosen_letter, states_symbols, states_text, truth


def kind_of(gold: str) -> str:
    text = plain_text(gold)
    if as_quantity(gold) is not None:
        return "number"
    if re.fullmatch(r"\(?[A-J][).]?", text):
        return "letter"
    if text.lower().removesuffix(".") in TRUTH:
        return "yes/no"
    return "expression" if is_expression(text) else "text"


def matches(reply: str, gold: str, prompt: str) -> bool:
    """For every kind but expressions, whose equality is math-verify's to decide."""
    statement, kind = final_statement(reply), kind_of(gold)
    if kind == "text" and not re.search(r"\w", plain_text(gold)):
        return states_symbols(statement.sentences[-1], gold)
    statement = statement._replace(sentences=[plain_text(sentence) for sentence in statement.sentences])
    if kind == "number":
        wanted, given = as_quantity(gold), final_quantity(statement, prompt)
        return wanted is not None and given is not None and wanted.equals(given)
    gold = plain_text(gold).removesuffix(".") or gold
    if kind == "letter":
        return chosen_letter(statement) == gold.strip("()")
    if kind == "yes/no":
        return truth(statement) == TRUTH[gold.lower()]
    return states_text(statement, gold, prompt)
