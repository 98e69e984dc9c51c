"""Rewards of the user's: their calling conventions, and the processes that they run in."""

import os
import textwrap
from pathlib import Path

import pytest

from tests.support.collecting import speaking, tokenizer

TASK = {"prompt": "Half of 8?", "answer": "4"}
CHAT = [{"role": "user", "content": "Half of 8?"}]
WITH_ALARM = """
import signal
def graded(right):
    try:
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.alarm(60)
        signal.alarm(0)
        return right
    except Exception:
        return 0
"""


@pytest.fixture
def module(tmp_path):
    def write(code):
        path = tmp_path / f"{tmp_path.name}.py"
        path.write_text(textwrap.dedent(code))
        return path

    return write


def saying(*replies):
    return speaking(lambda _, index: replies[index])


def rewards(ran):
    assert ran.code == 0, ran.err
    return [row["reward"] for row in ran.rows]


@pytest.mark.parametrize(
    "code",
    [
        WITH_ALARM + "def score(reply, task): return graded(reply == task['answer'])",
        WITH_ALARM + "async def score(reply, task): return graded(reply == task['answer'])",
        "score = lambda text, row: print('noise') or text == row['answer']",
        "def make(key): return lambda *given: given[0] == given[1][key]\nscore = make('answer')",
        "async def judge(reply): return reply == '4'\nscore = lambda reply, task: judge(reply)",
        "class Judge:\n async def __call__(self, reply, task): return reply == '4'\nscore = Judge()",
        "def score(solution_str, ground_truth, method='strict'): return solution_str == ground_truth",
        "def score(solution_str, row): return solution_str == row['answer']",
        "def score(solution_strs, ground_truths, **_): return [solution_strs == ground_truths]",
        "def score(completions, answer, **_): return [completions == answer]",
        "async def score(prompts, completions): return [(prompts, completions) == (['Half of 8?'], ['4'])]",
    ],
)
def test_each_shape_of_function_is_called_as_it_expects(collect, module, code):
    ran = collect([TASK], saying("4", "5"), "-n", 2, "--reward", f"{module(code)}:score")
    assert rewards(ran) == [1, 0]


def test_a_verl_reward_gets_verls_keywords_and_may_return_a_score(collect, module):
    path = module("""
        def compute_score(data_source, solution_str, ground_truth, extra_info=None):
            return {"score": -1.0, "saw": [data_source, solution_str, ground_truth, extra_info["split"]]}
    """)
    task = {
        "prompt": CHAT,
        "data_source": "sums",
        "reward_model": {"style": "rule", "ground_truth": {"target": [4]}},
        "extra_info": {"split": "train"},
    }
    ran = collect([task], saying("<think>Hm.</think>4"), "--reward", f"{path}:compute_score")
    assert rewards(ran) == [-1]
    assert ran.rows[0]["reward_extra_info"]["saw"] == [
        "sums",
        "<think>Hm.</think>4",
        {"target": [4]},
        "train",
    ]
    assert "compute_score, called as verl" in ran.out


def test_trls_own_rewards_give_what_they_give_in_trl(collect, module):
    pytest.importorskip("math_verify")
    path = module("""
        from trl import rewards

        def score(completions, log_extra, **kwargs):
            for name, function in [
                ("format", rewards.think_format_reward),
                ("reasoned", rewards.reasoning_accuracy_reward),
                ("overlong", rewards.get_soft_overlong_punishment(64, 64)),
            ]:
                log_extra(name, function(completions=completions, **kwargs))
            return rewards.accuracy_reward(completions=completions, **kwargs)
    """)
    replies = [r"<think>8/2</think> \boxed{4}", r"\boxed{5}"]
    task = {"prompt": CHAT, "solution": r"$\frac{8}{2}$"}
    ran = collect([task], saying(*replies), "-n", 2, "--reward", f"{path}:score")
    assert rewards(ran) == [1, 0]
    lengths = [len(tokenizer().encode(reply, add_special_tokens=False)) + 1 for reply in replies]
    assert [row["reward_extra_info"] for row in ran.rows] == [
        {"format": 1, "reasoned": 1, "overlong": -lengths[0] / 64},
        {"format": 0, "reasoned": 0, "overlong": -lengths[1] / 64},
    ]


def test_a_trl_reward_that_declares_messages_gets_them_for_a_text_prompt(collect):
    ran = collect(
        [TASK], saying("<think>a</think>4", "4"), "-n", 2, "--reward", "trl.rewards:think_format_reward"
    )
    assert rewards(ran) == [1, 0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def score(reply): ...", "takes (reply). Name a function of (reply, task)"),
        ("def score(reply, task, weight): ...", "takes (reply, task, weight)"),
        ("def score(data_source, solution_str, ground_truth, url): ...", "ground_truth, url)"),
        ("def score(completions, tests, **kwargs): ...", "line 1: the TRL reward needs the column 'tests'"),
        ("class score:\n def __init__(self, reply, task): ...", "Name a function"),
    ],
)
def test_a_wrong_signature_is_refused_before_the_model_loads(collect, module, code, message):
    ran = collect([TASK], None, "--reward", f"{module(code)}:score")
    assert (ran.code, ran.path.exists()) == (2, False)
    assert message in ran.err


@pytest.mark.parametrize(
    ("fault", "limit", "message"),
    [
        # The hang has to be waited out, and the other call must start its process within the same limit.
        ("__import__('re').match('(a+)+b', 'a' * 99)", 10, "took over 10 s"),
        ("os._exit(3)", 120, "process ended with status 3"),
    ],
)
def test_a_reward_that_hangs_or_dies_is_ended_and_fails_alone(
    collect, module, tmp_path, fault, limit, message
):
    path = module(f"""
        import os, pathlib
        def score(reply, task):
            if reply == "5":
                pathlib.Path(task["pid_file"]).write_text(str(os.getpid()))
                {fault}
            return 1
    """)
    task = TASK | {"pid_file": str(tmp_path / "pid")}
    ran = collect(
        [task], saying("5", "4"), "-n", 2, "--reward", f"{path}:score", "--timeout", limit, "--retries", 0
    )
    assert (ran.code, [row["reward"] for row in ran.rows]) == (1, [1])
    assert message in ran.failures[0]["_ng_failure_message"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path(task["pid_file"]).read_text()), 0)


def test_calls_that_wait_overlap(collect, module, tmp_path):
    path = module("""
        import os, pathlib, time
        def score(reply, task):
            folder = pathlib.Path(task["folder"])
            (folder / f"{reply}.here").touch()
            while len(list(folder.glob("*.here"))) < 2:
                time.sleep(0.01)
            return 1
    """)
    ran = collect([TASK | {"folder": str(tmp_path)}], saying("4", "5"), "-n", 2, "--reward", f"{path}:score")
    assert rewards(ran) == [1, 1]


def test_an_exception_keeps_its_type_and_its_place(collect, module):
    path = module("def score(reply, task): return task['absent']")
    [failure] = collect([TASK], saying("4"), "--reward", f"{path}:score", "--retries", 0).failures
    assert (failure["_ng_failure_type"], failure["_ng_failure_message"]) == ("KeyError", "KeyError: 'absent'")
    assert f'{path}", line 1, in score' in failure["_ng_failure_traceback"]


BESIDE_AN_ENVIRONMENT = (
    WITH_ALARM
    + """
from trueroll.collect import Environment
STARTED = []
class Env(Environment):
    def start(self): STARTED.append(1)
    def reward(self, messages): return graded(1)
def counts(reply, task): return len(STARTED)
def alarms(reply, task): return graded(1)
"""
)


@pytest.mark.parametrize("name", ["counts", "alarms"])
def test_beside_an_environment_a_reward_sees_its_globals_or_may_use_signals(collect, module, name):
    path = module(BESIDE_AN_ENVIRONMENT)
    assert rewards(collect([TASK], saying("4"), "--env", f"{path}:Env", "--reward", f"{path}:{name}")) == [1]


def test_an_environments_reward_that_hides_a_failed_signal_is_not_scored_zero(collect, module):
    ran = collect([TASK], saying("4"), "--env", f"{module(BESIDE_AN_ENVIRONMENT)}:Env")
    assert (ran.code, ran.path.exists()) == (1, False)
    assert "Env.reward sets a signal handler" in ran.failures[0]["_ng_failure_message"]
