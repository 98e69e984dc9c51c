"""`trueroll compare`."""

import base64
import json
import random
import re
import zlib

import pytest

from tests.support.rows import gym_row, run
from trueroll.core import SamplingParams
from trueroll.rollouts import Turn, episode_rows
from trueroll.rollouts.compare import estimate, student_975


def rows(task, repeat, reward, *outputs, question=None, tool_result=9):
    turns, prompt = [], [1]
    for place, output in enumerate(outputs or [[5, 6]]):
        turns.append(
            Turn(
                prompt_token_ids=prompt,
                token_ids=output,
                logprobs=[-token / 4 for token in output],
                params=SamplingParams(seed=task),
                sample_index=repeat,
                id=place,
                parent=place - 1 if place else None,
                context=[{"type": "message", "role": "user", "content": question or f"Task {task}?"}],
                items=[{"type": "message", "role": "assistant", "content": "Done."}],
            )
        )
        prompt = [*prompt, *output, tool_result]
    stamps = {"_ng_task_index": task, "_ng_rollout_index": repeat}
    return episode_rows(turns, episode=f"{task}-{repeat}", reward=reward, extra=stamps)


def scored(rewards):
    return [rows(task, repeat, one) for task, group in enumerate(rewards) for repeat, one in enumerate(group)]


@pytest.fixture
def compare(tmp_path, capsys):
    def command(a, b, *flags):
        for name, episodes in (("a", a), ("b", b)):
            (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for one in episodes for row in one))
        status, out = run(capsys, "compare", tmp_path / "a", tmp_path / "b", *flags)
        return json.loads(out) if "--json" in flags and not status else out

    return command


def test_students_percentile_is_that_of_the_tables():
    assert [student_975(n) for n in (5, 9, 30, 1000)] == pytest.approx([2.5706, 2.2622, 2.0423, 1.9623], 2e-3)


def test_the_interval_holds_the_truth_19_times_in_20():
    rng = random.Random(0)
    estimates = [estimate([rng.gauss(1, 2) for _ in range(6)]) for _ in range(2000)]
    assert 0.935 < sum(found["low"] < 1 < found["high"] for found in estimates) / 2000 < 0.965


def test_pairing_finds_a_small_gain_among_tasks_that_differ_much(compare):
    before = [[task, task] for task in range(8)]
    after = [[task + 0.25, task + 0.25 * (task % 2)] for task in range(8)]
    report = compare(scored(before), scored(after)[::-1], "--json")
    reward = report["metrics"]["reward"]
    assert (report["verdict"], reward["change"]["mean"]) == ("better", 0.1875)
    assert reward["b"]["low"] < reward["a"]["mean"]  # Unpaired, nothing would show.
    assert compare(scored(after), scored(before), "--json")["verdict"] == "worse"
    assert compare(scored(before), scored(before), "--json")["verdict"] == "unclear"
    assert compare(scored(before), scored(after[:5]), "--json")["verdict"] == "too_few_tasks"


@pytest.mark.parametrize(("risen", "verdict"), [(4, "unclear"), (6, "better")])
def test_a_few_tasks_that_changed_among_many_that_did_not_prove_nothing(compare, risen, verdict):
    """Four tasks all move one way by chance once in eight times."""
    report = compare(scored([[0]] * 20), scored([[1]] * risen + [[0]] * (20 - risen)), "--json")
    assert report["metrics"]["reward"]["change"]["low"] > 0
    assert report["verdict"] == verdict


def test_pass_at_k_the_tasks_that_changed_and_what_is_left_out(compare):
    failure = [{"_ng_failure_class": "timeout"}]
    a, b = scored([[0, 0], [1, 0], [None, None], [1, 1]]), scored([[1, 1], [0, 0], [1, 1]])
    report = compare(a, [*b, failure], "--json")
    assert [report["metrics"][f"pass@{k}"]["a"]["mean"] for k in (1, 2)] == [0.25, 0.5]
    assert [(task["task"], task["b"]) for task in report["changed_most"]] == [("0", 1), ("1", 0)]
    assert (report["tasks"], report["scored_tasks"], report["b"]["failed"]) == (3, 2, 1)
    assert (report["a"]["unscored"], report["a"]["unpaired_tasks"]) == (2, 1)
    assert "task 0: 0.000 -> 1.000  'Task 0?'" in compare(a, b)


def test_equal_seeds_show_where_they_part(compare):
    a = [rows(0, repeat, 1, [5, 6], [7, 8]) for repeat in range(5)]
    b = [
        rows(0, 0, 1, [5, 6], [7, 8]),
        rows(0, 1, 1, [5, 6], [7, 4]),
        rows(0, 2, 1, [5, 6], [7, 8], tool_result=3),
        rows(0, 3, 1, [5]),
        rows(0, 4, 1, [5, 6], [7, 8], [2]),
    ]
    seeds = compare(a, b, "--json")["equal_seeds"]
    assert (seeds["pairs"], seeds["identical"], seeds["median_shared"]) == (5, 1, 2)
    found = [(one["sample_index"], one["turn"], one["position"], one["cause"]) for one in seeds["earliest"]]
    assert found == [(3, 0, 1, "end"), (2, 1, 0, "prompt"), (1, 1, 1, "token"), (4, 2, 0, "end")]
    assert "turn 1, token 1: after [7], A has [8] (logprob -2.00) and B [4] (logprob -1.00)" in compare(a, b)


def test_tasks_that_only_share_a_number_are_not_paired(compare):
    a = [rows(0, 0, 1, question="One?"), rows(1, 0, 0, question="Two?")]
    b = [rows(0, 0, 0, question="Two?"), rows(1, 0, 1, question="One?")]
    assert "--by prompt" in compare(a, b)
    assert compare(a, b, "--json", "--by", "prompt")["changed_most"] == []
    assert len(compare(a, b, "--json", "--by", "group")["changed_most"]) == 2


def test_rows_without_groups_pair_by_prompt(compare):
    a, b = ([[gym_row(prompt=text, reward=reward)] for text in "xyx"] for reward in (0, 1))
    report = compare(a, b, "--json")
    assert (report["paired_by"], report["tasks"], report["a"]["episodes"]) == ("prompt", 2, 3)
    assert "no prompt in common" in compare(a, [[gym_row(prompt="z")]])
    assert "holds no rollouts" in compare(a, [])


def recorded(name, reward, *turns, group=None):
    """Each turn is its question and its parent."""
    made = [
        Turn(
            prompt_token_ids=[place] if parent is None else [parent, 2, 3],
            token_ids=[2],
            logprobs=[-1.0],
            id=place,
            parent=parent,
            context=[{"type": "message", "role": "user", "content": question}],
            items=[{"type": "message", "role": "assistant", "content": "Done."}],
        )
        for place, (question, parent) in enumerate(turns)
    ]
    return episode_rows(made, episode=name, reward=reward, group=group)


def test_an_episode_that_was_never_closed_does_not_undo_the_groups(compare):
    a, b = ([recorded(name, reward, ("Play.", None), group=name) for name in "xy"] for reward in (0, 1))
    report = compare(a, [*b, recorded("open", None, ("Play.", None))], "--json")
    assert (report["paired_by"], report["tasks"]) == ("group", 2)
    assert (report["b"]["unscored"], report["b"]["unpaired_tasks"]) == (1, 0)


def test_an_episodes_task_is_its_first_prompt_even_if_a_sub_agent_ends_first(compare, tmp_path, capsys):
    a, b = ([recorded("e", n, ("Fix it.", None), (f"Search {n}.", None), ("Found.", 0))] for n in (0, 1))
    assert [task["question"] for task in compare(a, b, "--json")["changed_most"]] == ["Fix it."]

    assert run(capsys, "view", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "page.html")[0] == 0
    packed = re.search(r'id="index">([^<]*)', (tmp_path / "page.html").read_text())[1]
    assert json.loads(zlib.decompress(base64.b64decode(packed)))["tasks"] == [["#0", "Fix it."]]
