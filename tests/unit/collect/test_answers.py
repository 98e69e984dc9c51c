"""The rule `auto`, on labelled replies and on numbers in every usual form."""

import random
import re
from fractions import Fraction
from pathlib import Path

import pytest

from tests.support.collecting import speaking
from trueroll.collect.answers import matches
from trueroll.collect.answers.statements import gold_answer
from trueroll.collect.rewards import last_number

PAID = {"right": 1, "wrong": 0, "right, but missed": 0, "wrong, but paid": 1}


def auto(reply, answer):
    return matches(reply, gold_answer(answer), "")


@pytest.mark.parametrize("name", ["answer_pairs.txt", "answer_pairs_held_out.txt"])
def test_the_rule_errs_on_exactly_the_pairs_that_say_so(collect, name):
    pytest.importorskip("math_verify")
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    pairs = [line.replace("⏎", "\n").split(" | ") for line in lines if not line.startswith("#")]
    # The system message tells the model which reply to give, and adds no number to the prompt.
    tasks = [
        {
            "messages": [
                {"role": "system", "content": f"Pair {place}."},
                {"role": "user", "content": prompt[0] if prompt else "Well?"},
            ],
            "answer": answer,
        }
        for place, (_, answer, _, *prompt) in enumerate(pairs)
    ]
    ran = collect(tasks, speaking(lambda prompt, _: pairs[int(re.search(r"Pair (\d+)", prompt)[1])][2]))
    assert [pair for pair, row in zip(pairs, ran.rows, strict=True) if row["reward"] != PAID[pair[0]]] == []


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        (r"\boxed{12{,}400}", "12400", True),
        (r"\boxed{12{,}400}", "400", False),
        (r"\frac{1}{3}", "3", False),
        ("B. It is a dog", "A", False),
        ("2.5 cm", "5 cm", False),
        ("1e-7", "1e-7", True),
        ("3/4", r"\frac{3}{4}", True),
        ("Paris, London, Rome, Berlin, and Madrid.", "Paris", False),
        ("London; Paris; New York", "Paris", False),
        ("- Paris\n- London", "Paris", False),
        (r"\boxed{Paris, London}", "Paris", False),
        ("Paris, France", "Paris", True),
        ("Sure! Paris.", "Paris", True),
        ("Answer: red, green and blue", "red, green and blue", True),
        ("+", "+", True),
        ("The answer is **<**.", "<", True),
        (r"So \boxed{<} it is.", "<", True),
        ("Answer: ] }", "] }", True),
        ("Answer: ) ] }", "] }", False),
        ("The answer is <=", "<", False),
        ("It is > or <", "<", False),
        ("It is not <", "<", False),
        ("The metal whose symbol is Fe, or iron, is iron.", "iron", True),
        ("Kenya is a nation located in East Africa.", "Africa", True),
        ("It is gold, or iron, or lead.", "iron", False),
        ("Paris. That is wrong.", "Paris", False),
        (r"\boxed{5, \sqrt{2}}", "5", False),
        (r"\boxed{9} The correct answer is 10.", "9", False),
        ("N/A", "n/a", True),
        ("<think>So far I get 18", "18", False),
    ],
)
def test_whole_values_are_compared(reply, answer, right):
    assert auto(reply, answer) is right


def spellings(draw):
    """For each of a few values: the value, and ways to write it."""
    whole = draw.randrange(1001, 10**9)
    commas = f"{whole:,}"
    separated = [commas.replace(",", mark) for mark in ("{,}", r",\!", r"\,", "\u202f")]
    yield whole, [str(whole), commas, f"{commas}.00", f"${commas}", rf"\${commas}", *separated]
    yield -whole, [f"-{whole}", f"−{commas}", f"-${commas}"]
    cents = draw.randrange(1, 100)
    yield whole + Fraction(cents, 100), [f"{whole}.{cents:02}", f"{commas}.{cents:02}0"]
    top = draw.randrange(1, 40)
    bottom = draw.randrange(top + 1, 90)
    fractions = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{top}}}{{{bottom}}}"]
    yield Fraction(top, bottom), fractions
    yield -Fraction(top, bottom), [*(f"-{one}" for one in fractions), rf"\frac{{-{top}}}{{{bottom}}}"]
    yield cents + Fraction(top, bottom), [f"{cents} {fractions[0]}", f"{cents}{fractions[1]}"]
    digit, power = draw.randrange(2, 10), draw.choice([-12, -7, -3, 4, 9, 23])
    scientific = [f"{digit}.5e{power}", f"{digit}.5E{power:+03}", f"{digit}.5 x 10^{power}"]
    yield (digit + Fraction(1, 2)) * Fraction(10) ** power, [*scientific, rf"{digit}.5 \times 10^{{{power}}}"]
    yield digit * 10**6 + 500_000, [f"{digit}.5 million", f"{digit},500,000"]


@pytest.mark.parametrize("seed", range(10))
def test_a_number_in_any_form_equals_itself_and_none_of_its_parts(seed):
    draw = random.Random(seed)
    frames = ["@", "So it is @.", r"\boxed{@}", "#### @", "The answer is **@**.", r"We get \(@\)."]
    for value, forms in spellings(draw):
        for form in forms:
            reply = draw.choice(frames).replace("@", form)
            parts = {*re.findall(r"\d+", form), *re.findall(r"\d+\.\d+", form), str(-value)}
            for rule in (auto, last_number):
                assert [gold for gold in (str(value), *forms) if not rule(reply, gold)] == [], reply
                assert [part for part in parts if Fraction(part) != value and rule(reply, part)] == [], reply


@pytest.mark.parametrize(
    "piece", ["1 ", "1, ", "9", "\\boxed{", "\\boxed{1}", "answer is ", "A ", "(", "\n", "$"]
)
def test_a_reply_that_repeats_itself_is_scored(piece):
    assert not any(auto(piece * 5000, gold) for gold in ("7", "B", "Paris", "yes"))
