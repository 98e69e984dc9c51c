"""A batch reward that compares completions is refused, and one that judges each alone is not."""

import pytest

from tests.support.collecting import speaking

TASKS = [{"prompt": f"Count to {number}.", "answer": "1"} for number in range(3)]


def run(collect, tmp_path, code):
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(code)
    return collect(TASKS, speaking(lambda _, index: "1 " * (index + 1)), "-n", 3, "--reward", f"{path}:score")


@pytest.mark.parametrize(
    "code",
    [
        "def score(completions, **_): return [text == min(completions, key=len) for text in completions]",
        "async def score(completions, **_): return [sorted(completions).index(text) for text in completions]",
        "def score(solution_strs): return [len(text) / len(max(solution_strs)) for text in solution_strs]",
    ],
)
def test_a_reward_that_ranks_its_batch_stops_the_run(collect, tmp_path, code):
    ran = run(collect, tmp_path, code)
    assert ran.code == 2
    assert "compares completions" in ran.err


@pytest.mark.parametrize(
    "code",
    [
        "def score(completions, **_): return [len(text) for text in completions]",
        "def score(completions, **_): return [len(text) + len(completions) / 1000 for text in completions]",
        "def score(completions, **_):\n [text] = completions\n return [len(text)]",
        "from random import *\nseed(0)\ndef score(completions): return [random() for _ in completions]",
    ],
    ids=["alone", "rounding", "takes one", "noisy"],
)
def test_a_reward_that_judges_each_completion_goes_on(collect, tmp_path, code):
    ran = run(collect, tmp_path, code)
    assert (ran.code, len(ran.rows)) == (0, 9)
