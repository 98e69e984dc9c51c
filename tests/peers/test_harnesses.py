"""The guide's recipes, on the real lm-eval, inspect-ai and verifiers.

TRUEROLL_HARNESS_PYTHON names a Python that has inspect-ai, openai and lm-eval[api], and
TRUEROLL_VERIFIERS_PYTHON one that has verifiers.
"""

import json
import os
import subprocess
from collections import Counter

import pytest

from tests.support.collecting import EXAMPLES, read_jsonl, write_jsonl
from tests.support.isolated import loopback_only
from tests.support.served import serve_process
from tests.support.tiny import SMOL
from trueroll import Engine
from trueroll.rollouts import read_rollouts

HARNESS, VERIFIERS = map(os.environ.get, ("TRUEROLL_HARNESS_PYTHON", "TRUEROLL_VERIFIERS_PYTHON"))
needs_harness = pytest.mark.skipif(not HARNESS, reason="set TRUEROLL_HARNESS_PYTHON")
pytestmark = pytest.mark.timeout(900)
CAPITALS = {"The capital of France is": "Paris", "The capital of Japan is": "Lima"}  # One cannot be right.

INSPECT_TASK = f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, user_message

@task
def capitals():
    samples = [Sample(input=question, target=answer) for question, answer in {CAPITALS}.items()]
    return Task(samples, solver=[generate(), user_message("Name it again."), generate()], scorer=includes())
"""
# Its harness is in the process, since those that verifiers ships install their programs from the network.
VERIFIERS_TASKS = f"""
import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

__all__ = ["Capitals", "OneCall"]

class Data(vf.TaskData):
    answer: str

class Capital(vf.Task[Data]):
    @vf.reward(weight=2.0)
    async def named(self, trace: vf.Trace) -> float:
        return float(self.data.answer.lower() in trace.last_reply.lower())

class Capitals(vf.Taskset[Capital, vf.TasksetConfig]):
    def load(self):
        return [Capital(Data(prompt=q, answer=a), self.config.task) for q, a in {CAPITALS}.items()]

class OneCall(Harness[HarnessConfig]):
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            messages = [dict(role="user", content=data.prompt)]
            await client.chat.completions.create(model=ctx.model, messages=messages)
        return ProgramResult(exit_code=0, stdout="", stderr="")
"""


@pytest.fixture
def url(tmp_path):
    with loopback_only(), serve_process(SMOL, "--record", tmp_path / "run.db") as (_, http, _log):
        yield str(http.base_url).rstrip("/")


def run(python, folder, *arguments, **env):
    command, env = [python, *map(str, arguments)], os.environ | env
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def check_episodes(path, turns, full_reward):
    rollouts = list(read_rollouts(path))
    assert sorted(Counter(rollout.group for rollout in rollouts).values()) == [3, 3]
    assert len({rollout.episode for rollout in rollouts}) == 6
    for rollout in rollouts:
        is_right = CAPITALS[rollout.question].lower() in rollout.text.lower()
        assert (rollout.reward, len(rollout.turns), rollout.breaks) == (full_reward * is_right, turns, [])
    assert {rollout.reward for rollout in rollouts} == {0, full_reward}


@needs_harness
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_each_of_inspects_samples_is_an_episode_with_its_score(url, tmp_path, temperature):
    (tmp_path / "capitals.py").write_text(INSPECT_TASK)
    flags = ("--model", f"openai-api/trueroll/{SMOL}", "--epochs", 3, "--max-tokens", 16)
    env = {"TRUEROLL_BASE_URL": f"{url}/v1", "TRUEROLL_API_KEY": "unused"}
    run(
        HARNESS,
        tmp_path,
        "-m",
        "inspect_ai",
        "eval",
        "capitals.py",
        *flags,
        "--temperature",
        temperature,
        **env,
    )
    run(HARNESS, tmp_path, EXAMPLES / "reward_inspect.py", *tmp_path.glob("logs/*.eval"), url)
    check_episodes(tmp_path / "run.db", turns=2, full_reward=1)


@pytest.mark.skipif(not VERIFIERS, reason="set TRUEROLL_VERIFIERS_PYTHON")
def test_each_of_verifiers_rollouts_is_an_episode_with_its_reward(url, tmp_path):
    (tmp_path / "capitals.py").write_text(VERIFIERS_TASKS)
    main = "from verifiers.v1.cli.eval.main import main; main()"
    client = ("-m", SMOL, "--client.base-url", f"{url}/v1", "--client.api-key-var", "TRUEROLL_API_KEY")
    flags = ("--env.agent.runtime.type", "subprocess", "--sampling.max-tokens", 16, "--no-push", "--no-rich")
    run(VERIFIERS, tmp_path, "-c", main, "capitals", "-r", 3, *client, *flags, "--sampling.temperature", 0.3)
    run(VERIFIERS, tmp_path, EXAMPLES / "reward_verifiers.py", *tmp_path.glob("outputs/*/traces.jsonl"), url)
    check_episodes(tmp_path / "run.db", turns=1, full_reward=2)


@needs_harness
def test_lm_eval_gets_the_engines_own_logprobs_and_its_generations(url, tmp_path):
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"text": text, "city": city} for text, city in CAPITALS.items()]
    )
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(rows)}}}
    common |= {"test_split": "test", "doc_to_text": "text", "doc_to_target": "city"}
    kinds = {
        "scored": {"output_type": "loglikelihood", "doc_to_target": " {{city}}"},
        "written": {
            "output_type": "generate_until",
            "generation_kwargs": {"max_gen_toks": 8, "until": ["."]},
        },
    }
    for name, settings in kinds.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | settings | {"task": name}))
    model = f"model={SMOL},base_url={url}/v1/completions,tokenizer_backend=remote,num_concurrent=16"
    flags = ("--tasks", "scored,written", "--include_path", ".", "--log_samples", "--output_path", "results")
    run(HARNESS, tmp_path, "-m", "lm_eval", "--model", "local-completions", "--model_args", model, *flags)
    scored, written = (read_jsonl(*tmp_path.glob(f"results/*/samples_{name}_*.jsonl")) for name in kinds)
    assert "Paris" in written[0]["filtered_resps"][0]
    with Engine(SMOL, threads=1) as engine:
        for row, (text, city) in zip(scored, CAPITALS.items(), strict=True):
            expected = engine.score(engine.tokenizer.encode(text), engine.tokenizer.encode(f" {city}"))
            assert float(row["filtered_resps"][0][0]) == sum(expected.logprobs)
