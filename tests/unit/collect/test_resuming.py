"""Resuming a run that other rules, or other code, began."""

import pytest

from tests.support.collecting import speaking, write_jsonl
from trueroll.rollouts import read_rollouts

TASKS = [{"prompt": f"What is {number} + 0?", "answer": number} for number in range(5)]
CODE = """
from trueroll.collect import Environment

def score(reply, task):
    return 1

class Scoring(Environment):
    def reward(self, messages):
        return 1
"""


def says_index():
    return speaking(lambda prompt, index: f"It is {index}")


@pytest.fixture
def code(tmp_path):
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(CODE)
    return path


def begun_under(rules, collect, tasks, *flags, **options):
    """Three of five rows, with the header that those rules wrote."""
    ran = collect(tasks, says_index(), *flags, **options)
    rows = ran.rows[:3]
    for row in rows:
        assert row["trueroll"].pop("rules") == 3
        row["trueroll"]["run"].pop("code", None)
        row["trueroll"] |= {} if rules == 1 else {"rules": rules}
    write_jsonl(ran.path, rows)
    return rows


@pytest.mark.parametrize("flags", [[], ["--answer-column", "none"]])
@pytest.mark.parametrize("rules", [1, 2, 4])
def test_a_run_of_other_rules_is_refused_and_still_opens(collect, rules, flags):
    rows = begun_under(rules, collect, TASKS, *flags)
    ran = collect(TASKS, None, "--resume", *flags)
    assert (ran.code, ran.rows) == (2, rows)
    assert f"rows of rules {rules}, and this trueroll has rules 3" in ran.err
    assert "--seed 0 and another --out" in ran.err
    assert [rollout.reward for rollout in read_rollouts(ran.path)] == [row["reward"] for row in rows]


@pytest.mark.parametrize(("flag", "name"), [("--reward", "score"), ("--env", "Scoring")])
def test_an_edited_reward_or_environment_is_refused_unless_allowed(collect, code, flag, name):
    flags = [flag, f"{code}:{name}", "--resume"]
    ran = collect(TASKS, says_index(), *flags)
    rows = ran.rows
    write_jsonl(ran.path, rows[:3])
    assert collect(TASKS, says_index(), *flags).rows == rows
    write_jsonl(ran.path, rows[:3])
    code.write_text(CODE + "# An edit.\n")
    ran = collect(TASKS, says_index(), *flags)
    assert (ran.code, ran.rows) == (2, rows[:3])
    assert f"the file of {flag}, has changed" in ran.err
    assert collect(TASKS, says_index(), *flags, "--allow-code-change").rows == rows
