"""Whether a reply gives a letter, a yes or no, or a phrase as its answer."""

import re

from trueroll.collect.answers.statements import HEDGE, Statement, asserted

TRUTH = {"yes": True, "true": True, "no": False, "false": False}
# Before a noun, as in "no divisors", these words answer nothing. Nor do the words "A" and "I".
_TRUTH_WORD = re.compile(r"\b(?:yes|no|true|false)\b(?! (?!(?:or|and|because|it|that)\b)\w)")
_A_OR_I = re.compile(r"(?:^A|\bI) (?!(?:is|and|or|because|since)\b)(?=[a-z])")
_LETTER = re.compile(r"(?<![\w'°-])[A-J](?![\w'+#-])|(?<=\()[a-j](?=\))|^[a-j](?=[).]|$)")
_OPTION = re.compile(r"\W*([A-J])[.):] (?!.*(?:\b[A-J][.):] |(?:\bor|\band|,) \(?[A-J]\b))")
_CONCLUSION = re.compile(r"\W*(?:so|therefore|thus|hence)\b", re.IGNORECASE)
_LONG_WORD = re.compile(r"\w{4,}")
_NAME = r"(?:[A-Z]\w*(?: [A-Z]\w*){0,4}|\w+(?=[,;/]| and |\W*$))"
_LIST = re.compile(rf"\b{_NAME}(?:(?:,? and |[,;] |/)(?:the )?{_NAME})+")


def whole_words(words: str) -> re.Pattern[str]:
    """As whole words, in any letter case: "Paris" is not in "comparison", nor "5 cm" in "2.5 cm"."""
    parts = words.split()
    # Scripts from Thai on are mostly written without spaces, so their words have no edges.
    start = r"(?<!\w)(?<!\d[.,:/](?=\d))" if parts[0][0].isalnum() and parts[0][0] < "\u0e00" else ""
    end = r"(?!\w)(?!(?<=\d)[.,:/]\d)" if parts[-1][-1].isalnum() and parts[-1][-1] < "\u0e00" else ""
    return re.compile(start + r"\s+".join(map(re.escape, parts)) + end, re.IGNORECASE)


def chosen_letter(statement: Statement) -> str | None:
    claims = [asserted(sentence) for sentence in _answering_sentences(statement)]
    if option := _OPTION.match(claims[0]):  # Its text may hold a letter, as "A) Vitamin D" does.
        return option[1]
    letters = {letter for claim in claims for letter in _LETTER.findall(_A_OR_I.sub("", claim))}
    return letters.pop().upper() if len(letters) == 1 and all(claims) else None


def truth(statement: Statement) -> bool | None:
    text = "\n".join(_answering_sentences(statement)).lower()
    said = {TRUTH[word[0]] if asserted(text[: word.end()]) else None for word in _TRUTH_WORD.finditer(text)}
    return said.pop() if len(said) == 1 else None


def _answering_sentences(statement: Statement) -> list[str]:
    """A closing conclusion, or else every sentence that is not a question."""
    sentences = [sentence for sentence in statement.sentences if not sentence.endswith("?")] or [""]
    return sentences[-1:] if _CONCLUSION.match(sentences[-1]) else sentences


def states_symbols(sentence: str, gold: str) -> bool:
    """For an answer with no letter or digit, such as "<" or "] }"."""
    symbols = " *".join(map(re.escape, gold.split()))
    return re.fullmatch(rf"(?:.*\bis)?[ \"'`*$]*{symbols}[\"'`*$.]*", sentence) is not None


def _answering_sentence(statement: Statement, prompt: str) -> str:
    """A bare opening, or else the sentence that most repeats the question. The gold answer has no say."""
    sentences = _answering_sentences(statement)
    if len(sentences[0].split()) <= 3:
        return sentences[0]
    asked = set(_LONG_WORD.findall(prompt.lower()))
    return max(sentences, key=lambda sentence: len(asked.intersection(_LONG_WORD.findall(sentence.lower()))))


def states_text(statement: Statement, gold: str, prompt: str) -> bool:
    """Nothing tells a name from the words around it, so only the sentence that answers is searched."""
    if " ".join(statement.sentences).removesuffix(".") == gold:
        return True
    # The answer may hold a comma, an "or" or a "not" of its own, so one name stands in for it.
    sentence = whole_words(gold).sub("GOLD_", _answering_sentence(statement, prompt))
    sentence = re.sub(r"\"|\B'|'\B", "", sentence)
    sentence = sentence.replace(", or GOLD_,", "")  # "Fe, or iron, is iron" makes one guess.
    claim = asserted(sentence).rpartition(" but ")[2].partition(", which ")[0]
    if "GOLD_" not in claim or HEDGE.search(sentence) or re.search(r"\bthan (?:the )?GOLD_", claim):
        return False
    return not _is_listed(claim, statement.boxed)


def _is_listed(claim: str, boxed: bool) -> bool:
    words = claim.removeprefix("The ").split()
    if len(words) > 2 and all(word[0].isupper() for word in words):  # A list with no commas.
        return True
    claim = re.sub(r"^[^,]*, (?=(?:the )?GOLD_ [a-z])", "", claim)  # "In Peru, Lima is..."
    lists = [names[0] for names in _LIST.finditer(claim) if "GOLD_" in names[0]]
    # Outside a box, a name may be followed by its place, as in "Paris, France".
    return any(boxed or not re.fullmatch(rf"[\w ]*GOLD_, {_NAME}", names) for names in lists)
