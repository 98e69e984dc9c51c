"""The examples, on the real model."""

from tests.collecting import EXAMPLES, trueroll  # noqa: F401
from tests.tiny import SMOL
from trueroll.rollouts import read_rollouts


def test_the_example_tasks_earn_mixed_rewards_and_verify(trueroll, tmp_path):  # noqa: F811
    out, sampling = tmp_path / "r.jsonl", ["--top-k", 50, "--top-p", 0.95, "--max-tokens", 64, "--seed", 0]
    flags = ["--model", SMOL, "-n", 8, *sampling, "--limit", 2, "--out", out]
    assert trueroll("collect", EXAMPLES / "tasks.jsonl", *flags)[0] == 0
    assert {(r.task_index, r.reward) for r in read_rollouts(out)} == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert trueroll("verify", out, "--model", SMOL)[0] == 0
