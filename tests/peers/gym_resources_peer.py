"""Runs the same tasks, on the same scripted model, through Gym's own agent and through collect.

test_gym_resources.py starts it in a network namespace: gym_resources_peer GYM_PYTHON FOLDER.
"""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2

from tests.support.collecting import call, read_jsonl, speaking, tokenizer, write_jsonl
from tests.support.served import serving
from trueroll.collect.collector import Collector
from trueroll.collect.options import RunOptions
from trueroll.collect.output import Output
from trueroll.collect.tasks import TaskFile
from trueroll.collect.world import World
from trueroll.episodes import Episodes

HOST = "127.0.0.1"
MAX_TURNS = 6
ENVIRONMENTS = {
    "counter": "example_session_state_mgmt",
    "workplace": "workplace_assistant",
    "steps": "example_multi_turn_gymnasium",
}
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "WANDB_MODE": "disabled", "DO_NOT_TRACK": "1"}
WITHOUT_RAY = """
import runpy, sys, nemo_gym.server_utils as servers
servers.SimpleServer.ray_enabled = False
runpy.run_path(sys.argv.pop(), run_name="__main__")
"""
HEAD = "import nemo_gym.server_utils as servers; servers.HeadServer.run_webserver()[1].join()"


def add(count):
    return call("increment_counter", f'{{"count": {count}}}')


READ = call("get_counter_value", "{}")
COUNTER_SCRIPTS = {
    "in turn": [add(1), add(2), READ, "It is done."],
    "at once": ["\n".join([add(1), add(2), READ]), "It is done."],
    "wrong sum": [add(5), READ, "It is done."],
    "bad calls": ["\n".join([add('"x"'), call("no_such_tool", "{}"), add(3)]), "It is done."],
    "endless": [add(1)] * MAX_TURNS,
    "no call": ["I would rather not."],
    "cut": [add(3), "word " * 200],
}


def tasks_and_scripts(site):
    """Each task's last message ends in a label, by which the model finds its replies."""
    tasks, scripts = {name: [] for name in ENVIRONMENTS}, {}

    def plan(name, row, replies):
        row = json.loads(json.dumps(row))
        row["responses_create_params"]["input"][-1]["content"] += (label := f" [{len(scripts)}#]")
        row["responses_create_params"]["max_output_tokens"] = 150
        tasks[name].append(row)
        scripts[label] = replies

    def examples(name):
        return read_jsonl(site / "resources_servers" / ENVIRONMENTS[name] / "data" / "example.jsonl")

    for replies in COUNTER_SCRIPTS.values():
        plan("counter", examples("counter")[0], replies)
    for row in examples("workplace"):
        plan("workplace", row, [*(call(**step) for step in row["ground_truth"]), "It is done."])
        plan("workplace", row, [call("email_search_emails", '{"query": "update"}'), "It is done."])
    for row in examples("steps")[:2]:
        plan("steps", row, [row["expected_answer"]] * MAX_TURNS)
        plan("steps", row, ["word " * 200, *["I cannot say."] * MAX_TURNS])
    return tasks, scripts


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


def start_gym(stack, python, site, folder, model_url, environments=ENVIRONMENTS):
    """Returns each server's URL."""
    model = {"base_url": f"{model_url}/v1", "api_key": "unused", "model": "scripted"}
    model |= {"return_token_id_information": True, "uses_reasoning_parser": False}
    servers = {"model": ("responses_api_models", "vllm_model", model)}
    for name, package in environments.items():
        agent = {
            "max_steps": MAX_TURNS,
            "resources_server": {"type": "resources_servers", "name": name},
            "model_server": {"type": "responses_api_models", "name": "model"},
        }
        servers[name] = ("resources_servers", package, {"domain": "agent"})
        kind = "gymnasium_agent" if package.endswith("gymnasium") else "simple_agent"
        servers[f"{name}_agent"] = ("responses_api_agents", kind, agent)
    ports = {name: free_port() for name in ("head", *servers)}
    config = {"dry_run": False, "head_server": {"host": HOST, "port": ports["head"]}}
    commands = {"head": [HEAD]}
    for name, (kind, package, settings) in servers.items():
        config[name] = {
            kind: {package: {"entrypoint": "app.py", "host": HOST, "port": ports[name]} | settings}
        }
        commands[name] = [WITHOUT_RAY, site / kind / package / "app.py"]
    processes = {}
    for name, command in commands.items():
        env = os.environ | QUIET | {"NEMO_GYM_CONFIG_DICT": json.dumps(config), "NEMO_GYM_CONFIG_PATH": name}
        with (folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen([python, "-c", *command], env=env, cwd=folder, stdout=log, stderr=log)
        processes[name] = stack.enter_context(process)
        stack.callback(process.kill)
    deadline = time.monotonic() + 600
    for name, port in ports.items():
        while True:
            with socket.socket() as probe:
                if probe.connect_ex((HOST, port)) == 0:
                    break
            assert processes[name].poll() is None, (folder / f"{name}.log").read_text()
            assert time.monotonic() < deadline, f"{name} did not start"
            time.sleep(0.5)
    return {name: f"http://{HOST}:{port}" for name, port in ports.items()}


def run_agent(url, task):
    reply = httpx2.post(f"{url}/run", json=task, timeout=300, trust_env=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


async def collect(url, tasks, out, backend):
    world = World(url)
    async with world.opened():
        task_file = TaskFile(tasks, check=world.check)
        with Output(out) as output:
            options = RunOptions(n=3, seed=0, max_turns=MAX_TURNS, sampling={"top_k": 5})
            await Collector(task_file, output, world, options).run(backend, tokenizer("qwen2_5"))


def main(python, folder):
    site = subprocess.check_output([python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"])
    site = Path(site.decode().strip())
    tasks, scripts = tasks_and_scripts(site)

    def say(prompt, _):
        [replies] = (replies for label, replies in scripts.items() if label in prompt)
        return replies[prompt.count("<|im_start|>assistant") - 1]

    backend, words = speaking(say, max_model_len=10**5), tokenizer("qwen2_5")
    with ExitStack() as stack:
        model = stack.enter_context(serving(backend, words, Episodes(words)))
        urls = start_gym(stack, python, site, folder, model.url)
        for name, rows in tasks.items():
            with ThreadPoolExecutor(4) as pool:
                theirs = pool.map(run_agent, [urls[f"{name}_agent"]] * len(rows), rows)
                write_jsonl(folder / f"{name}.gym.jsonl", theirs)
            path = write_jsonl(folder / f"{name}.tasks.jsonl", rows)
            asyncio.run(collect(urls[name], path, folder / f"{name}.ours.jsonl", backend))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
