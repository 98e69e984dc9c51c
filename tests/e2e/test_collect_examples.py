"""The command on real engines: the examples, a forced tool call, an upstream, and missing extras."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.collecting import EXAMPLES, trueroll, write_jsonl  # noqa: F401
from tests.support.rows import gym_row
from tests.support.served import serving
from tests.support.tiny import SMOL
from trueroll import Engine
from trueroll.rollouts import read_rollouts

# ruff: noqa: F811 (the fixture is imported)


def test_the_example_tasks_earn_mixed_rewards_and_verify(trueroll, tmp_path):
    out, sampling = tmp_path / "r.jsonl", ["--top-k", 50, "--top-p", 0.95, "--max-tokens", 64, "--seed", 0]
    flags = ["--model", SMOL, "-n", 8, *sampling, "--limit", 1, "--out", out]
    assert trueroll("collect", EXAMPLES / "tasks.jsonl", *flags)[0] == 0
    assert {rollout.reward for rollout in read_rollouts(out)} == {0, 1}
    assert trueroll("verify", out, "--model", SMOL)[0] == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_run_resumes_in_its_own_dtype(trueroll, tmp_path, tiny_chat_model, dtype):
    out = tmp_path / "r.jsonl"
    command = ["collect", EXAMPLES / "tasks.jsonl", "--model", tiny_chat_model, "--out", out, "--resume"]
    command += ["--limit", 3, "--top-k", 5, "--max-tokens", 4]
    assert trueroll(*command, "--dtype", dtype)[0] == 0
    whole = out.read_bytes()
    out.write_bytes(whole[:-50])
    code, _, errors = trueroll(*command, "--dtype", "int16")
    assert (code, f"dtype was {dtype} and is now int16" in errors) == (2, True)
    code, _, errors = trueroll(*command, "--device", "cuda")
    assert (code, f"sampled in {dtype}, and a GPU runs only int16" in errors) == (2, True)
    assert trueroll(*command)[0] == 0
    assert out.read_bytes() == whole


def test_a_forced_tool_call_is_run_and_verifies(trueroll, tmp_path, tiny_chat_model):
    parameters = {"type": "object", "properties": {"number": {"enum": [3]}}, "required": ["number"]}
    tool = {"name": "guess", "parameters": parameters | {"additionalProperties": False}}
    request = {"input": "Guess.", "tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
    tasks = write_jsonl(tmp_path / "t.jsonl", [{"responses_create_params": request, "secret": 3}])
    template = Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja"
    flags = ["--model", tiny_chat_model, "--chat-template", template, "--max-turns", 2, "--seed", 0]
    flags += ["--env", f"{EXAMPLES / 'guessing.py'}:Guessing", "--out", out := tmp_path / "r.jsonl"]
    assert trueroll("collect", tasks, *flags)[0] == 0
    [rollout] = read_rollouts(out)
    assert (rollout.reward, rollout.row["guesses"], len(rollout.turns)) == (1, 2, 2)
    assert trueroll("verify", out, "--model", tiny_chat_model)[0] == 0


def test_rows_from_an_upstream_have_masks_and_say_that_they_are_not_bit_exact(
    trueroll, tmp_path, tiny_chat_model, caplog
):
    flags = ["--model", tiny_chat_model, "-n", 2, "--top-k", 4, "--max-tokens", 3, "--limit", 2]
    with (
        Engine(tiny_chat_model, threads=1) as engine,
        serving(engine, engine.tokenizer, return_sampling_mask=True, api_key="hunter2") as server,
    ):
        flags += [
            "--upstream",
            server.url,
            "--upstream-api-key",
            "hunter2",
            "--out",
            out := tmp_path / "r.jsonl",
        ]
        code, _, errors = trueroll("collect", EXAMPLES / "tasks.jsonl", *flags)
    assert code == 0, errors
    turns = [turn for rollout in read_rollouts(out) for turn in rollout.turns]
    assert [(len(turn.mask.ids), turn.bit_exact) for turn in turns] == [(12, False)] * 4
    assert len({tuple(turn.token_ids) for turn in turns}) == 4
    assert "hunter2" not in out.read_text() + errors + caplog.text


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [
        ("pyarrow", "parquet", ["collect", "t.parquet", "--model", "m", "--out", "r.jsonl"]),
        ("pyarrow", "parquet", ["export", "t.jsonl", "--out", "r.parquet"]),
        (
            "math_verify",
            "math",
            ["collect", "t.jsonl", "--model", "m", "--out", "r", "--reward", "math-verify"],
        ),
        ("torch", "train", ["verify", "t.jsonl", "--model", ".", "--scorer", "transformers"]),
    ],
)
def test_a_missing_extra_is_named(trueroll, tmp_path, monkeypatch, module, extra, command):
    monkeypatch.chdir(tmp_path)
    Path("t.parquet").write_bytes(b"PAR1")
    Path("config.json").write_text("{}")
    write_jsonl(Path("t.jsonl"), [gym_row(([1], [2], [-1.0]))])
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "trueroll.rollouts.parquet", raising=False)
    code, _, errors = trueroll(*command)
    assert (code, f"pip install 'trueroll[{extra}]'" in errors) == (2, True)
