"""The examples of docs/guides/recipes.md learn on a tiny model. Each asserts its own exactness."""

import re
import runpy
from pathlib import Path

import pytest

from tests.support.tiny import write_tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tiny_chat_model, monkeypatch, capsys):
    def run(example, *flags):
        """Returns a function that gives a printed figure at each step."""
        monkeypatch.setattr("sys.argv", [example, "--model", tiny_chat_model, *map(str, flags)])
        runpy.run_path(str(EXAMPLES / example))
        printed = capsys.readouterr().out
        return lambda name: [float(figure) for figure in re.findall(rf"{name} (\S+)", printed)]

    return run


def test_ppo_fits_its_value_head(run):
    losses = run("ppo.py", "--steps", 6)("value loss")
    assert losses[-1] < 0.8 * losses[0]


def test_distillation_brings_the_student_closer_to_the_teacher(run, tmp_path):
    teacher = write_tiny_model(tmp_path, seed=1, tokenizer=True)
    kl = run("distill.py", "--teacher", teacher, "--steps", 4, "--lr", 0.01)("KL")
    assert 0 < kl[-1] < 0.8 * kl[0]


def test_in_async_rl_fresh_tokens_are_exact_and_stale_ones_are_not(run):
    figures = run("async_rl.py", "--steps", 3)
    assert len(figures("fresh")) == 3 and all(figures("fresh"))
    # A stale token may keep its bits, as one does that is alone in its mask.
    assert sum(figures("inexact")) > 0.9 * sum(figures("stale")) > 0
