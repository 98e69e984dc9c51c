"""Coding agents, unmodified, each on a scripted task of six turns with edits and parallel calls.

TRUEROLL_CODING_AGENTS names a folder with `node_modules/.bin/{claude,codex}` and, in `py/`, a virtual
environment with mini-swe-agent and smolagents. The commands that they run are the script's own, in a scratch
folder.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.chat_models import write_seeing_model, write_tokenizer
from tests.support.images import png
from tests.support.isolated import QUIET, loopback_only
from tests.support.served import serve_process
from tests.support.tiny import write_tiny_model
from trueroll.chat import Tokenizer
from trueroll.rollouts import read_rollouts

AGENTS = Path(os.environ.get("TRUEROLL_CODING_AGENTS", ""))
pytestmark = [
    pytest.mark.skipif(not AGENTS.name, reason="set TRUEROLL_CODING_AGENTS"),
    pytest.mark.timeout(900),
]

TASK = "Make greet.txt say goodbye, and write notes.txt."
PROCESSOR = ("--logits-processors", "tests.peers.scripted_model:Script")
SCREEN = png(0, 160, 120)
EDIT, WRITE = "sed -i s/hello/goodbye/ greet.txt", "echo done > notes.txt"


def claude_code(url, work):
    greeting, notes = str(work / "greet.txt"), "notes.txt"
    steps = [
        [("Read", {"file_path": greeting}), ("Bash", {"command": f"cd {work} && ls", "timeout": 60000})],
        [("Edit", {"file_path": greeting, "old_string": "hello", "new_string": "goodbye  "})],
        [("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1})],
        [
            ("Write", {"file_path": notes, "content": "done  \n"}),
            ("Bash", {"command": "sleep 1; cat greet.txt"}),
        ],
        [("Bash", {"command": "cat notes.txt"})],
        "Both files are ready.",
    ]
    command = [AGENTS / "node_modules/.bin/claude", "-p", TASK, "--allowedTools", "Bash,Read,Edit,Write"]
    quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_TELEMETRY": "1"}
    return steps, command, {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "unused"} | quiet


def claude_code_looking(url, work):
    steps, command, settings = claude_code(url, work)
    steps[2] = [("Read", {"file_path": str(work / "screen.png")}), ("Bash", {"command": "ls"})]
    return steps, command, settings


def codex_command(url, *flags):
    settings = (
        "analytics.enabled=false",
        'model_provider="trueroll"',
        f'model_providers.trueroll={{name="trueroll",base_url="{url}/v1",wire_api="responses"}}',
    )
    flags += tuple(word for setting in settings for word in ("-c", setting))
    return [
        AGENTS / "node_modules/.bin/codex",
        "exec",
        "--skip-git-repo-check",
        "-s",
        "workspace-write",
        *flags,
        TASK,
    ]


def codex(url, work):
    """Under a model name that it does not know, it offers plain functions, namespaces and web search."""
    run = [("exec_command", {"cmd": one}) for one in ("sleep 1; ls", "cat greet.txt", EDIT, WRITE)]
    steps = [
        run[:2],
        [run[2]],
        [("goals__get_goal", {})],
        [run[3], run[1]],
        [run[0]],
        "Both files are ready.",
    ]
    return steps, codex_command(url, "-m", "policy"), {}


def codex_as_gpt(url, work):
    """Under its own default name, all goes through one custom tool that runs JavaScript."""

    def run(*commands):
        calls = ", ".join(f"tools.exec_command({json.dumps({'cmd': command})})" for command in commands)
        return [("exec", {"input": f"text(await Promise.all([{calls}]));"})]

    nap = [("clock__sleep", {"duration_ms": 1})]
    steps = [
        run("ls", "cat greet.txt"),
        run(EDIT),
        nap,
        run(WRITE),
        run("cat notes.txt"),
        "Both files are ready.",
    ]
    return steps, codex_command(url), {}


def shell_steps(last):
    steps = [["sleep 1; ls", "cat greet.txt"], [EDIT], [WRITE, "cat greet.txt"], ["cat notes.txt"], ["ls"]]
    return [[("bash", {"command": command}) for command in step] for step in steps] + [[last]]


def mini_swe_agent(url, work):
    steps = shell_steps(("bash", {"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"}))
    command = [AGENTS / "py/bin/mini", "-m", "openai/gpt-4o", "-t", TASK, "-y", "--exit-immediately"]
    settings = {
        "MSWEA_CONFIGURED": "1",
        "MSWEA_COST_TRACKING": "ignore_errors",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    return steps, command, {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "unused"} | settings


def smolagents_command(kind, url):
    return [AGENTS / "py/bin/python", Path(__file__).with_name("smolagents_peer.py"), kind, f"{url}/v1", TASK]


def smolagents_code(url, work):
    """Its stop string cuts each reply but the third, which ends by itself without the closing tag."""
    steps = []
    for place, calls in enumerate(shell_steps(("final_answer", {"answer": "ready"}))):
        code = "\n".join(f"print({name}({next(iter(arguments.values()))!r}))" for name, arguments in calls)
        steps.append(f"Thought: on we go.\n<code>\n{code}\n" + ("" if place == 2 else "</code>\nMore."))
    return steps, smolagents_command("code", url), {}


def smolagents_tools(url, work):
    return shell_steps(("final_answer", {"answer": "ready"})), smolagents_command("tools", url), {}


def hermes(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def qwen3_coder(name, arguments):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def replies(agent, work, template):
    steps = agent("", work)[0]
    if agent is smolagents_tools and template == "qwen3":  # It forces calls, which there begin at once.
        for (_, arguments), *_ in steps:
            arguments[next(iter(arguments))] += " # Step number ¤¤¤"
        return ["\n".join(hermes(*call) for call in step) + "<|im_end|>" for step in steps]
    notation, opening = (hermes, "<think>\n") if template == "qwen3" else (qwen3_coder, "")
    said = (step if isinstance(step, str) else "\n".join(notation(*call) for call in step) for step in steps)
    return [f"{opening}Step number ¤¤¤.\n</think>\n\n{text}<|im_end|>" for text in said]


@pytest.mark.parametrize(
    ("template", "through_gateway"), [("qwen3", False), ("qwen3_5_think", False), ("qwen3_5_think", True)]
)
@pytest.mark.parametrize(
    "agent", [claude_code, codex, codex_as_gpt, mini_swe_agent, smolagents_code, smolagents_tools]
)
def test_six_turns_are_one_exact_row(agent, template, through_gateway, tmp_path):
    model = tmp_path / "model"
    tokenizer = Tokenizer.load(write_tokenizer(model, template, smol=True))
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    ends = {"vocab_size": 49200, "eos_token_id": tokenizer.token_id("<|im_end|>")}
    write_tiny_model(model, max_position_embeddings=2**16, **shape, **ends)
    run_six_turns(agent, model, template, through_gateway, tmp_path)


@pytest.mark.parametrize("through_gateway", [False, True])
def test_claude_code_reads_a_png_in_the_middle_of_one_exact_row(through_gateway, tmp_path):
    write_seeing_model(tmp_path / "model", "qwen3_5_think", smol=True)
    rollout = run_six_turns(
        claude_code_looking, tmp_path / "model", "qwen3_5_think", through_gateway, tmp_path
    )
    assert [[span.image for span in turn.images] for turn in rollout.turns] == [[]] * 3 + [[SCREEN]] * 3


def run_six_turns(agent, model, template, through_gateway, tmp_path):
    work, home = tmp_path / "work", tmp_path / "home"
    work.mkdir(), home.mkdir()
    (work / "greet.txt").write_text("hello\n")
    (work / "screen.png").write_bytes(SCREEN.data)
    script, path = tmp_path / "script.json", tmp_path / "rollouts.jsonl"
    script.write_text(json.dumps({"model": str(model), "replies": replies(agent, work, template)}))
    scripted = {"TRUEROLL_SCRIPT": str(script)}

    with loopback_only(), ExitStack() as stack:
        flags = (
            *PROCESSOR,
            "--dtype",
            "int16",
            "--logprobs-mode",
            "processed_logprobs",
            "--return-sampling-mask",
        )
        if through_gateway:
            _, upstream, _ = stack.enter_context(serve_process(model, *flags, **scripted))
            flags = ("--upstream", str(upstream.base_url))
        server, http, _ = stack.enter_context(serve_process(model, *flags, "--record", path, **scripted))
        _, command, settings = agent(f"{http.base_url}/episodes/task", work)
        env = {"PATH": os.environ["PATH"], "HOME": str(home)} | QUIET | settings
        done = subprocess.run(
            command, cwd=work, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        closed = http.post("/episodes/task/close", json={"reward": 1}).json()
        server.send_signal(signal.SIGTERM)
        server.wait()

    assert [turn["fork"] for turn in closed["turns"]] == [None] * 6
    [rollout] = read_rollouts(path)
    assert (len(rollout.turns), rollout.breaks, rollout.unused) == (6, [], False)
    assert [(work / name).read_text().strip() for name in ("greet.txt", "notes.txt")] == ["goodbye", "done"]
    assert all(sum(logprob < 0 for logprob in turn.logprobs) == 3 for turn in rollout.turns)
    if not through_gateway:
        verify = [sys.executable, "-m", "trueroll", "verify", path, "--model", model, "--json", *PROCESSOR]
        report = subprocess.run(verify, env=os.environ | scripted, capture_output=True, text=True)
        assert json.loads(report.stdout)["verdict"] == "exact", report.stdout
    return rollout
