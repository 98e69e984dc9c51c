"""The guide's environments, on the real reasoning-gym, TextArena and OpenEnv.

TRUEROLL_ENVS_PYTHON names a Python that has those three and trueroll[trl].
"""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.collecting import EXAMPLES, call, speaking, write_jsonl
from tests.support.isolated import loopback_only, running
from tests.support.served import wait_until
from tests.support.tiny import SMOL
from trueroll.rollouts import read_rollouts

PYTHON = os.environ.get("TRUEROLL_ENVS_PYTHON")
pytestmark = [pytest.mark.skipif(not PYTHON, reason="set TRUEROLL_ENVS_PYTHON"), pytest.mark.timeout(900)]
QUIET = {"CI": "1", "GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}

TOOL_SERVER = """
from fastmcp import FastMCP
from openenv.core.env_server import MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

class Doubler(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("doubler")

        @tools.tool
        def double(number: int) -> int:
            return 2 * number

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        raise AssertionError

app = create_app(Doubler, CallToolAction, CallToolObservation)
"""


@pytest.fixture(autouse=True)
def isolated():
    with loopback_only():
        yield


def run(*arguments, cwd=EXAMPLES.parent):
    command = [PYTHON, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | QUIET, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def collected(tasks, env, out, *flags):
    flags = ("-n", 4, "--seed", 0, "--max-tokens", 24, "--retries", 0, *flags)
    run("-m", "trueroll", "collect", tasks, "--env", env, "--model", SMOL, "--out", out, *flags)
    assert "every bit agrees" in run("-m", "trueroll", "verify", out, "--model", SMOL)
    return list(read_rollouts(out))


@contextmanager
def openenv_server(app, folder):
    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 8001)) == 0

    command = [PYTHON, "-m", "uvicorn", app, "--app-dir", folder, "--port", 8001]
    with running(command, folder / "log", **QUIET) as process:
        wait_until(is_up)
        yield "http://127.0.0.1:8001"


def test_reasoning_gym_asks_its_questions_and_scores_a_right_answer(tmp_path):
    rollouts = collected("examples/puzzles.jsonl", "examples/puzzles.py:Puzzle", tmp_path / "out.jsonl")
    assert (len(rollouts), len({rollout.question for rollout in rollouts})) == (16, 4)
    total = sum(map(int, re.findall(r"[-+]?\d+", rollouts[0].question.replace(" ", ""))))
    score = (
        "from puzzles import Puzzle; env = Puzzle({'dataset': 'chain_sum', 'seed': 0}); env.reset();"
        f"print(*(env.reward([{{'content': f'So. Answer: {{n}}'}}]) for n in ({total}, 'none')))"
    )
    assert run("-B", "-c", score, cwd=EXAMPLES).split() == ["1.0", "0.0"]


def test_textarena_sees_every_move_and_its_games_are_then_trained_on(tmp_path):
    game = "examples/games.jsonl", "trueroll.collect.text_arena:Game"
    rollouts = collected(*game, tmp_path / "out.jsonl")
    assert all(rollout.row["outcome"] and not rollout.breaks for rollout in rollouts)  # Each game has ended.
    assert any(turn.finish_reason == "length" for rollout in rollouts for turn in rollout.turns[:-1])
    alone = collected(*game, tmp_path / "alone.jsonl", "--concurrency", 1, "--limit", 1)
    assert [rollout.output for rollout in alone] == [rollout.output for rollout in rollouts[:4]]

    guide = (EXAMPLES.parent / "docs/guides/environments.md").read_text(encoding="utf-8")
    puzzle, collecting, training = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert puzzle == (EXAMPLES / "puzzles.py").read_text()
    assert (EXAMPLES / "train_on_games.py").read_text().endswith(training)
    assert len(json.loads(run("-c", collecting))) == 16
    (tmp_path / "examples").symlink_to(EXAMPLES)
    log = run(EXAMPLES / "train_on_games.py", cwd=tmp_path)
    assert [float(value) for value in re.findall(r"exact_fraction': '?([\d.]+)", log)] == [1, 1]
    assert any(float(value) > 0 for value in re.findall(r"grad_norm': '?([\d.]+)", log))


def test_openenvs_own_template_takes_the_replies_as_its_actions(tmp_path):
    run("-m", "openenv.cli", "init", "echo", cwd=tmp_path)
    tasks = write_jsonl(tmp_path / "tasks.jsonl", [{"seed": 0}])
    with openenv_server("echo.server.app:app", tmp_path) as url:
        rollouts = collected(tasks, url, tmp_path / "out.jsonl", "--max-turns", 2)
    assert len(rollouts) == 4
    for rollout in rollouts:
        replies = [item["content"][0]["text"] for item in rollout.output if item["role"] == "assistant"]
        assert (len(replies), rollout.breaks) == (2, [])
        assert rollout.reward == pytest.approx(sum(min(len(text) / 10, 1) for text in replies))  # Its rule.


def test_openenvs_mcp_tools_are_the_models(tmp_path, collect):
    def say(prompt, _):
        assert '"name": "double"' in prompt
        calls = call("double", '{"number": 21}') + "\n" + call("double", "{}")
        return "Done." if "<tool_response>" in prompt else calls

    (tmp_path / "doubler.py").write_text(TOOL_SERVER)
    with openenv_server("doubler:app", tmp_path) as url:
        ran = collect([{"prompt": "Double 21."}], speaking(say), "--env", url, "-n", 3, template="qwen2_5")
    assert (ran.code, len(ran.rows)) == (0, 3), ran.err
    right, wrong = (item["output"] for item in ran.rows[0]["response"]["output"] if "output" in item)
    assert (right, "number" in wrong) == ("42", True)
