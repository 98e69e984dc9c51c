"""trueroll as the policy of NeMo Gym 0.7. TRUEROLL_GYM_PYTHON names a Python that has it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.peers.gym_resources_peer import ENVIRONMENTS, MAX_TURNS, run_agent, start_gym
from tests.support.chat_clients import scripted_server
from tests.support.chat_models import TEMPLATES, tokenizer_for
from tests.support.collecting import call, read_jsonl, write_jsonl
from tests.support.isolated import offline
from tests.support.served import serve_process
from tests.support.tiny import SMOL
from trueroll.rollouts import read_rollouts

GYM_PYTHON = os.environ.get("TRUEROLL_GYM_PYTHON")
pytestmark = [pytest.mark.skipif(not GYM_PYTHON, reason="set TRUEROLL_GYM_PYTHON"), pytest.mark.timeout(1200)]

ADDITIONS = "\n".join(call("increment_counter", f'{{"count":{count}}}') for count in (1, 2))
SCRIPT = [
    f"<think>\nTwo additions.\n</think>\n\nAdding.\n{ADDITIONS}",
    "<think>\nRead.\n</think>\n\nIt is 6.",
]


def gym_collects(launcher, folder, url, model, *flags):
    """Gym's own collector, agent, model server and environment."""
    command = [GYM_PYTHON, launcher, folder, "--base-url", f"{url}/v1", "--model", model, *flags]
    subprocess.run(command, check=True)


def real_model(folder, launcher):
    with serve_process(SMOL, "--max-model-len", "160") as (_, http, _):
        gym_collects(launcher, folder, http.base_url, SMOL)


def scripted_reasoning(folder, launcher):
    tokenizer = tokenizer_for(folder, "qwen3", smol=True)
    with scripted_server(tokenizer) as server:
        # A character a token, which no tokenizer would give back.
        spelt = [[token for char in text for token in tokenizer.encode(char)] + [2] for text in SCRIPT]
        write_jsonl(Path(folder) / "script.jsonl", server.backend.play(*spelt))
        gym_collects(launcher, folder, server.url, "scripted", "--inline-ids")


def forced_calls(folder):
    folder = Path(folder)
    [site] = Path(GYM_PYTHON).parents[1].glob("lib/*/site-packages")
    flags = ("--served-model-name", "scripted", "--chat-template", str(TEMPLATES / "qwen2_5.jinja"))
    with (
        serve_process(SMOL, "--record", str(folder / "ours.jsonl"), *flags) as (server, http, _),
        ExitStack() as stack,
    ):
        urls = start_gym(stack, GYM_PYTHON, site, folder, http.base_url, {"counter": ENVIRONMENTS["counter"]})
        tasks = read_jsonl(site / "resources_servers" / ENVIRONMENTS["counter"] / "data" / "example.jsonl")
        for seed, task in enumerate(tasks):
            forced = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 80}
            task["responses_create_params"] |= forced | {
                "metadata": {"extra_body": json.dumps({"seed": seed})}
            }
        write_jsonl(folder / "gym.jsonl", [run_agent(urls["counter_agent"], task) for task in tasks])
        server.send_signal(signal.SIGTERM)
        server.wait()


def run(scene, *arguments):
    offline(sys.executable, "-m", "tests.peers.test_gym_model", scene.__name__, *arguments)


def verify(path, *flags):
    return json.loads(
        offline(sys.executable, "-m", "trueroll", "verify", path, "--model", SMOL, "--json", *flags)
    )


def test_gyms_own_rollout_of_the_real_model_verifies_bit_for_bit(tmp_path, shared_data):
    run(real_model, tmp_path, shared_data / "nemo-gym" / "gym_loopback.py")
    report = verify(tmp_path / "rollouts.jsonl")
    assert (report["verdict"], report["rows"]) == ("exact", 1)


def test_gym_keeps_ids_through_reasoning_and_parallel_calls(tmp_path, shared_data):
    run(scripted_reasoning, tmp_path, shared_data / "nemo-gym" / "gym_loopback.py")
    [rollout] = read_rollouts(tmp_path / "rollouts.jsonl")
    assert [turn.token_ids for turn in rollout.turns] == read_jsonl(tmp_path / "script.jsonl")
    assert (rollout.breaks, rollout.reward, rollout.text) == ([], 1, "It is 6.")
    kinds = [
        "reasoning",
        "message",
        *["function_call"] * 2,
        *["function_call_output"] * 2,
        "reasoning",
        "message",
    ]
    assert [item["type"] for item in rollout.output] == kinds


def test_the_real_model_calls_gyms_tools_and_both_records_agree(tmp_path):
    run(forced_calls, tmp_path)
    theirs, ours = (list(read_rollouts(tmp_path / name)) for name in ("gym.jsonl", "ours.jsonl"))
    assert [rollout.breaks for rollout in theirs] == [[]] * 5
    assert max(len(rollout.turns) for rollout in theirs) == MAX_TURNS
    tokens = [
        sorted([(list(turn.prompt_token_ids), turn.token_ids) for turn in one.turns] for one in rollouts)
        for rollouts in (theirs, ours)
    ]
    assert tokens[0] == tokens[1]
    assert verify(tmp_path / "ours.jsonl")["verdict"] == "exact"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
