"""NeMo Gym 0.7's circle_click tasks on the engine, through Gym's own agent and through collect.

TRUEROLL_GYM_PYTHON names a Python that has Gym. A script drives a tiny random model with a vision tower.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.peers.gym_resources_peer import run_agent, start_gym
from tests.support.chat_models import write_seeing_model
from tests.support.collecting import call, read_jsonl, write_jsonl
from tests.support.isolated import loopback_only
from tests.support.served import serve_process
from trueroll.core.parts import embedded_image
from trueroll.rollouts import read_rollouts

GYM_PYTHON = os.environ.get("TRUEROLL_GYM_PYTHON")
pytestmark = [pytest.mark.skipif(not GYM_PYTHON, reason="set TRUEROLL_GYM_PYTHON"), pytest.mark.timeout(900)]
PROCESSOR = ("--logits-processors", "tests.peers.scripted_model:Script")


def hits(task, x, y):
    [circle] = (circle for circle in task["circles"] if circle["color"] == task["target_color"])
    return (x - circle["x"]) ** 2 + (y - circle["y"]) ** 2 <= circle["radius"] ** 2


def trueroll(*arguments):
    command = [sys.executable, "-m", "trueroll", *arguments, *PROCESSOR]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_circle_click_runs_through_gyms_agent_and_through_collect(tmp_path, monkeypatch):
    [site] = Path(GYM_PYTHON).parents[1].glob("lib/*/site-packages")
    examples = site / "resources_servers" / "circle_click" / "data" / "example.jsonl"
    tasks, model = read_jsonl(examples), tmp_path / "model"
    write_seeing_model(model, "qwen3_vl", "qwen3_vl", smol=True)
    [target] = (circle for circle in tasks[0]["circles"] if circle["color"] == tasks[0]["target_color"])
    click = {"x": target["x"], "y": target["y"]}
    replies = [f"Step number ¤¤¤.\n{text}<|im_end|>" for text in (call("click", json.dumps(click)), "Done.")]
    (script := tmp_path / "script.json").write_text(json.dumps({"model": str(model), "replies": replies}))
    monkeypatch.setenv("TRUEROLL_SCRIPT", str(script))
    gyms, served, collected = (tmp_path / f"{name}.jsonl" for name in ("gyms", "served", "collected"))

    with loopback_only(), ExitStack() as stack:
        flags = (*PROCESSOR, "--served-model-name", "scripted", "--record", served)
        server, http, _ = stack.enter_context(serve_process(model, *flags))
        urls = start_gym(stack, GYM_PYTHON, site, tmp_path, http.base_url, {"click": "circle_click"})
        write_jsonl(gyms, [run_agent(urls["click_agent"], task) for task in tasks])
        server.send_signal(signal.SIGTERM)
        server.wait()
        trueroll("collect", examples, "--model", model, "--env", urls["click"], "--out", collected)
        for path in (served, collected):
            assert json.loads(trueroll("verify", path, "--model", model, "--json"))["verdict"] == "exact"

    rewards = [float(hits(task, **click)) for task in tasks]
    assert set(rewards) == {0, 1}
    theirs, recorded, ours = (list(read_rollouts(path)) for path in (gyms, served, collected))
    for rollouts in (theirs, ours):
        assert [(len(one.turns), one.breaks, one.reward) for one in rollouts] == [
            (2, [], hit) for hit in rewards
        ]
    for task, gym_rollout, rollout in zip(tasks, theirs, ours, strict=True):
        image = embedded_image(task["responses_create_params"]["input"][1]["content"][0]["image_url"], "task")
        assert [[span.image for span in turn.images] for turn in rollout.turns] == [[image]] * 2
        assert rollout.turns[0].prompt_token_ids == gym_rollout.turns[0].prompt_token_ids
    last_prompts = (sorted(one.turns[-1].prompt_token_ids for one in run) for run in (theirs, recorded))
    assert next(last_prompts) == next(last_prompts)
