"""Where a reply, or a worked solution, states its final answer. The cue words are English."""

import re
from itertools import pairwise
from typing import NamedTuple

HEDGE = re.compile(r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively|(?:might|could|may) (?:also )?be)\b)")
_DENIAL = re.compile(
    r"(?i)n't|\b(?:not|cannot|never|neither|wrong|incorrect|doubt|rule out|instead of|except)\b|≠|\\neq|\?$"
)
_RETRACTION = re.compile(
    r"(?i)\b(?:wait|actually|correction|oops|scratch that|on second thought)[,.!:]|\bI meant?\b|"
    r"\bthat(?: is| was|'s) (?:wrong|incorrect|a mistake)|(?<=[.!?]\s)no[,:]"
)
_EXPLANATION = re.compile(rf"(?:,? because|,? since|, not)\b(?!.*{HEDGE.pattern}).*")
_ALTERNATIVE = re.compile(rf"(?i)^\W*{HEDGE.pattern}|\b(?:could|might|may|also) be\b")
_LIST_ENTRY = re.compile(r"[-*•] .{1,30}|\W*[A-J][.):] .*|\W*(?:[\w.,/]+|[A-Z]\w*(?: [A-Z]\w*)+)\W*")
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b(?:sq|[DM]r|[SM]t)\.)\s+|(?<=[。！？])|\n")
_MARK = re.compile(
    r"""(?<!\#)\#{4}[ ]*(?=[^\n]*\s*\Z|[-$\d.,/]+[ ]*\n)  # GSM8K's mark, but no Markdown heading.
    | <answer> | 答案[是为:：]+ | \b(?:final[ ]|(?<=[#][ ]))answer[*]{0,2}[ ]*\n
    | \b(?:answer|(?:correct|best|right)[ ](?:option|choice))[*"]{0,2}
      (?:[ ]?[:=] | [ ](?:is|would[ ]be)\b(?![ ](?:correct|consistent))[*]*:?)""",
    re.IGNORECASE | re.VERBOSE,
)
_BRACED = ""
for _ in range(12):  # Each round allows one more level of braces.
    _BRACED = rf"(?:\\.|[^{{}}\\]|\{{{_BRACED}\}})*+"
# A box that is never closed was cut short, and holds no answer.
_BOX = re.compile(rf"\\(?:boxed|fbox)\s*(?:\{{({_BRACED})\}}|\{{.*|([^\s$]*[^\s$.]))", re.DOTALL)
_BESIDE = re.compile(rf"(?:[\W\d]|and|q?quad|text|[a-z] ?=)*|(?s:.*){HEDGE.pattern}[^.\n]{{0,20}}")


class Statement(NamedTuple):
    sentences: list[str]
    marked: bool = False  # By a box, "####" or "answer". There is then one sentence.
    boxed: bool = False


def final_statement(reply: str) -> Statement:
    """What follows the last mark, or else the whole reply. What is taken back does not count."""
    reply = reply.rpartition("</think>")[2].partition("<think>")[0]  # Cut reasoning has no answer.
    reply = _RETRACTION.split(reply)[-1]
    boxes = list(_BOX.finditer(reply))
    if boxes and not re.search(r"(?:final|correct) answer(?: is|:)[ *$]*[-\dA-Z]", reply[boxes[-1].end() :]):
        return Statement([_last_boxes(reply, boxes)], marked=True, boxed=True)
    before, *marked = _MARK.split(reply.replace("</answer>", "\n"))
    if not marked:
        return Statement(_sentences(before))
    stated = _sentences(marked.pop())[0]
    while marked and len(marked[-1].split()) == 1:  # "Answer: 8", then "Answer: 9".
        stated = f"{marked.pop().strip().removesuffix('.')} or {stated}"
    return Statement([stated], marked=True)


def asserted(sentence: str) -> str:
    """The sentence without its explanation, or nothing if it denies or asks."""
    claim = _EXPLANATION.sub("", sentence)
    return "" if _DENIAL.search(claim) else claim


def gold_answer(cell: str) -> str:
    """The final answer of a worked solution, or the cell itself if it marks none."""
    if "####" in cell:
        return cell.rpartition("####")[2].strip() or cell
    statement = final_statement(cell)
    if not statement.marked:
        return cell.strip()
    stated = statement.sentences[0]
    return (stated if statement.boxed else stated.removesuffix(".")).strip() or cell


def open_mark(prefill: str) -> str:
    """The mark that a prefill ends in, such as "\\boxed{", for the reply to complete. Else nothing."""
    mark = re.search(r"(?:\\boxed\{|####|<answer>|\banswer(?: is:?|:))[\s$(]*\Z", prefill, re.IGNORECASE)
    return mark[0] if mark else ""


def _last_boxes(text: str, boxes: list[re.Match[str]]) -> str:
    """The last box, with those that are offered beside it and not as steps towards it."""
    offered = [boxes.pop()]
    while boxes and _BESIDE.fullmatch(text, boxes[-1].end(), offered[-1].start()):
        offered.append(boxes.pop())
    contents = [(box[1] or box[2] or "").strip() for box in reversed(offered)]
    return " or ".join(dict.fromkeys(contents))


def _sentences(text: str) -> list[str]:
    """Guesses that are spread over several sentences or lines become one sentence, joined by "or"."""
    text = re.sub(r"(?i)^\s*(?:sure|okay|of course|certainly|great question)[.!,]", "", text)
    parts = [part.strip() for part in _SENTENCE_END.split(text) if re.search(r"\w", part)]
    sentences = parts[:1] or [text.strip()]
    for previous, part in pairwise(parts):
        if previous.endswith(":"):
            sentences[-1] += f" {part}"
        elif _ALTERNATIVE.search(part) or all(map(_LIST_ENTRY.fullmatch, (previous, part))):
            sentences[-1] += f" or {part}"
        else:
            sentences.append(part)
    return sentences
