"""A reply's final expression, cut out for math-verify to compare."""

import re

from trueroll.collect.answers.statements import HEDGE, asserted, final_statement

_FUNCTIONS = r"sqrt|pi|sin|cos|tan|log|ln|exp"
_FORMULA = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")


def is_expression(text: str) -> bool:
    if re.search(r"(?<![:\w])\\[a-z{]|\d\\[a-z]|[\w)}](?:\^|\*\*\w)|[√π∞]|^-?(?:inf|[Ii]nfinity)$", text):
        return True
    if re.search(r"[A-Za-z]{3}", re.sub(_FUNCTIONS, "", text)):
        return False
    is_list = re.fullmatch(r"[(\[{].*,.*[)\]}]|-?[\d./]+(?:(?:, | or )-?[\d./]+)+", text)
    is_algebra = re.search(r"[\w)] ?[+*=<>] ?[-\w(]|\b\d+[a-z]\b|\b[a-z] ?[-/] ?\d|sqrt\(|pi/", text)
    return bool(is_list or is_algebra)


def final_expression(reply: str) -> str:
    """As LaTeX. Several candidates become a list, which equals no single one of them."""
    statement = final_statement(reply)
    if statement.boxed:
        return statement.sentences[0]
    with_math = [sentence for sentence in statement.sentences if re.search(r"[\d$\\^=+/π]", sentence)]
    claim = asserted((with_math or statement.sentences)[-1])
    if not HEDGE.search(claim):
        claim = re.split(r"\b(?:is|are|gives|get) |: ", claim)[-1]
    return ", ".join(map("".join, _FORMULA.findall(claim))) or claim.strip(" .*")


def as_latex(expression: str) -> str:
    expression = expression.replace("**", "^").replace("Infinity", "inf")
    expression = re.sub(r"(?:(?<!\\)sqrt|√) ?(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}", expression)
    return re.sub(rf"(?<![\\A-Za-z])({_FUNCTIONS})\b", r"\\\1", expression)
