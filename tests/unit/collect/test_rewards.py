import asyncio
import sys

import pytest

from tests.support.collecting import speaking
from trueroll.collect import rewards
from trueroll.core import DataError


@pytest.mark.parametrize(
    ("rule", "reply", "answer", "right"),
    [
        ("exact", " Paris\n", "Paris", True),
        ("exact", "Paris.", "Paris", False),
        ("contains", "It is PARIS.", "Paris", True),
        ("exact", "Perú", "Peru\u0301", True),
        ("contains", "In Perú.", "Peru\u0301", True),
        ("contains", "a comparison", "Paris", False),
        ("contains", "New\nYork", "new york", True),
        ("contains", "Use C++!", "c++", True),
        ("contains", "首都是北京。", "北京", True),
        ("contains", "2.5 cm", "5 cm", False),
        ("last_number", "2 + 2 = 4.", "4", True),
        ("last_number", "4, or rather 5", "4", False),
        ("last_number", "It costs $1,250.50.", "1250.5", True),
        ("last_number", "1,2,3", "3", True),
        ("last_number", "x = -3", "3", False),
        ("last_number", "x = −3", "-3", True),
        ("last_number", "pages 3-4", "4", True),
        ("last_number", "1/2", "0.5", True),
        ("last_number", "1/2", "2", False),
        ("last_number", "about .5", "5e-1", True),
        ("last_number", "so 18", "9 * 2 = 18\n#### 18", True),
        ("last_number", "9007199254740993", "9007199254740992", False),
        ("last_number", "9" * 5000, "9", False),
        ("last_number", "none", "0", False),
        ("auto", "It is 12.", "１２", True),
        ("auto", "O'Brien", "O’Brien", True),
        ("auto", "7 is not it: 17", "7", False),
        ("auto", "Blue, I think. 3", "blue", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_in_rules(rule, reply, answer, right):
    task = {"responses_create_params": {"input": "?"}, "answer": answer}
    reward, _ = asyncio.run(rewards.Rule(rule).score(reply, task, timeout=60))
    assert reward == right


def test_math_verify_compares_meaning(collect):
    pytest.importorskip("math_verify")
    replies = [r"So $\boxed{0.5}$.", r"So $\boxed{\frac{1}{3}}$.", "No idea."]
    tasks = [{"prompt": "Half?", "answer": r"\frac{1}{2}"}]
    ran = collect(tasks, speaking(lambda _, index: replies[index]), "-n", 3, "--reward", "math-verify")
    assert [row["reward"] for row in ran.rows] == [1, 0, 0]


@pytest.mark.parametrize(
    "answer",
    ["1.000.250", "1 234,5", "1'000", "3,5", "(7)", "7-", "NaN", "#DIV/0!", "#N/A"],
)
def test_a_number_in_another_spelling_is_not_taken_for_text(answer):
    with pytest.raises(DataError, match=r"may stand for a number.*--reward contains"):
        rewards.Rule("auto").check({"answer": answer})
    rewards.Rule("contains").check({"answer": answer})


def test_text_with_digits_is_text_and_a_missing_answer_is_unscored(collect):
    answers = ["1,250", "1.234", "(3, 4)", "3-4", "1.2.3", "Nan", "2024-01-05", float("nan")]
    ran = collect([{"prompt": "a", "answer": answer} for answer in answers], speaking(lambda *_: "1250"))
    assert [row["reward"] for row in ran.rows] == [1, 0, 0, 0, 0, 0, 0, None]


def test_math_verify_is_given_the_gold_answer_of_a_cell(collect):
    pytest.importorskip("math_verify")
    replies = speaking(lambda _, index: [r"\boxed{45}", r"\boxed{5}"][index])
    answers = [r"\$45", "$45$", "9 * 5 = 45\n#### 45", r"So $9 \cdot 5 = \boxed{45}$."]
    tasks = [{"prompt": "Cost?", "answer": answer} for answer in answers]
    ran = collect(tasks, replies, "-n", 2, "--reward", "math-verify")
    assert [row["reward"] for row in ran.rows] == [1, 0] * 4


def test_a_reply_completes_the_mark_that_its_prefill_opens_and_is_not_paid_for_the_rest(collect):
    begun = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": r"Maybe 7. So \boxed{"}]
    replies = speaking(lambda _, index: ["7}. I checked 3 times.", "8}. Earlier I had 7.", ""][index])
    ran = collect([{"messages": begun, "answer": 7}], replies, "-n", 3)
    assert [row["reward"] for row in ran.rows] == [1, 0, 0]


def test_only_an_expression_needs_math_verify_and_is_refused_without_it(collect, monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    tasks = [{"prompt": "a", "answer": answer} for answer in (r"\frac{3}{4}", "B", r"2\sqrt{3}")]
    ran = collect(tasks, None)
    assert (ran.code, ran.path.exists()) == (2, False)
    assert "sqrt{3}' needs the 'math' extra" in ran.err
    ran = collect(tasks[:2], speaking(lambda *_: "3/4"))
    assert [row["reward"] for row in ran.rows] == [1, 0]
    assert "scored by    auto (final answer: letter, number)" in ran.out


def test_a_worked_solution_that_marks_no_answer_is_refused(collect):
    ran = collect([{"prompt": "a", "answer": "We add the two sides and find four. " * 6}], None)
    assert (ran.code, "a long text with no final answer" in ran.err) == (2, True)


@pytest.mark.parametrize("rule", ["auto", "exact", "contains", "last-number", "math-verify"])
def test_a_json_number_is_the_number_however_python_prints_it(collect, rule):
    pytest.importorskip("math_verify")
    cases = [
        (0.00002, "0.00002", "0.00003"),
        (1e21, "1" + "0" * 21, "1" + "0" * 20),
        (-1e-7, "-0.0000001", "-0.0000002"),
        (18.0, "18", "180"),
        (2e-05, "2e-05", "2"),
    ]
    frame = "@" if rule == "exact" else r"\boxed{@}"
    backend = speaking(lambda prompt, index: frame.replace("@", cases[prompt.count("#")][index + 1]))
    tasks = [{"prompt": "?" + "#" * place, "answer": case[0]} for place, case in enumerate(cases)]
    ran = collect(tasks, backend, "-n", 2, "--reward", rule)
    assert [row["reward"] for row in ran.rows] == [1, 0] * len(cases)


def test_the_summary_counts_unmarked_replies_and_those_from_before(collect):
    backend = speaking(lambda _, index: ["It is 4.", r"\boxed{4}", "Answer: 5", "No idea."][index])
    tasks = [{"prompt": "Half of 8?", "answer": 4}, {"prompt": "Hello."}]
    for _ in range(2):
        ran = collect(tasks, backend, "-n", 4, "--resume")
        assert "unmarked     2 of 4 replies" in ran.out
    assert [row["reward_extra_info"]["unmarked"] for row in ran.rows[:4]] == [True, False, False, True]
