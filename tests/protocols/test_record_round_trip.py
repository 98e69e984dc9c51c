"""Whatever the server or `collect` accepts goes through verify, view, export and RolloutBatch."""

import math
import random

import pyarrow.parquet as pq
import pytest

from tests.support.collecting import write_jsonl
from tests.support.rows import run
from tests.support.served import serving
from trueroll import Engine
from trueroll.episodes import Episodes
from trueroll.rollouts import Recorder, read_rollouts
from trueroll.train import RolloutBatch

# Every key that some reader gives a meaning.
KEYS = [
    *("_ng_task_index", "_ng_rollout_index", "_ng_failure_class", "_ng_failure_message", "mask_sample"),
    *("reward", "response", "responses_create_params", "trueroll", "agent_ref", "span", "turn", "note", ""),
]
TEXTS = ["task-7", "", "é\u2028\U0001f600", "\0\x1a\ufeff\r\n", "</script>", "<|im_end|>"]
VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    2**31,
    2**63,
    -(2**70),
    1e300,
    *TEXTS,
    [],
    {},
    [[{"a": None}]],
    {"name": 3},
]
REWARDS = [0, 1, -2.5, 1e-320, 1e39, -1e300, 2**64, True]
SETTINGS = {
    "n": [2],
    "seed": [0, -1, 2**63 - 1, 2**64 - 1],
    "temperature": [0, 1e-9, 0.7, 2, 1e9],
    "top_k": [-1, 1, 5, 2**40],
    "top_p": [1e-9, 0.001],
    "min_p": [0.9, 1],
    "min_tokens": [2],
    "max_tokens": [0, 1],
    "repetition_penalty": [0.01, 1.3],
    "frequency_penalty": [-2, 0.5],
    "logit_bias": [{"2": 100}, {"7": -100}],
    "allowed_token_ids": [[2], [9, 9, 4]],
    "stop": ["e", ["é", " "]],
    "stop_token_ids": [[9]],
    "ignore_eos": [True],
    "structured_outputs": [{"choice": ["a", "é"]}],
    "logprobs_mode": ["raw_logits", "raw_logprobs"],
    "vllm_xargs": [{}],
    "stream": [True],
}


def some(rng, options, most):
    return {key: rng.choice(options[key]) for key in rng.sample(sorted(options), rng.randint(0, most))}


def extra(rng):
    return some(rng, dict.fromkeys(KEYS, VALUES), 4)


def chat_call(rng, messages):
    text = f"{rng.choice(TEXTS)} Call f."  # The template ignores tools, so the prompt must name them.
    tool = {"name": "f", "description": rng.choice(TEXTS)}
    schema = {"type": "object", "default": rng.choice(VALUES)}
    match rng.randrange(4):
        case 0:
            tools = [{"type": "function", **tool, "parameters": schema}]
            return "responses", {
                "input": messages,
                "instructions": text,
                "max_output_tokens": 3,
                "tools": tools,
            }
        case 1:
            tools = [tool | {"input_schema": schema}]
            return "messages", {
                "model": "m",
                "messages": messages,
                "system": text,
                "max_tokens": 3,
                "tools": tools,
            }
    return "chat/completions", {"messages": messages, "max_tokens": 3} | some(rng, SETTINGS, 4)


def play(rng, http, episode):
    """Returns how many calls were accepted."""
    messages, accepted = [], 0
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": rng.choice(TEXTS)})
        route, body = chat_call(rng, messages)
        response = http.post(f"/episodes/{episode}/v1/{route}", json=body)
        assert response.status_code in (200, 400), (body, response.text)
        accepted += response.status_code == 200
        said = rng.choice(TEXTS)
        if response.status_code == 200 and route == "chat/completions" and not body.get("stream"):
            said = response.json()["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": said})
    for route in rng.sample(["reward", "close"], rng.randint(0, 2)):
        body = {"reward": rng.choice(REWARDS), "extra": extra(rng)}
        assert http.post(f"/episodes/{episode}/{route}", json=body).status_code < 500, body
    return accepted


def check_every_reader(path, model, capsys):
    rollouts = list(read_rollouts(path))
    status, printed = run(capsys, "verify", path, "--model", model, "--threads", 1)
    assert status == 0, printed
    status, printed = run(capsys, "view", path, "--no-open")
    assert (status, f"Wrote {len({one.episode for one in rollouts})} rollouts" in printed) == (0, True), (
        printed
    )
    status, printed = run(capsys, "export", path, "--out", out := path.with_suffix(".parquet"))
    assert status == 0, printed

    records, batch = pq.read_table(out).to_pylist(), RolloutBatch.from_rollouts(rollouts, eos_token_ids=[2])
    sampled = [token for rollout in rollouts for turn in rollout.turns for token in turn.token_ids]
    assert batch.input_ids[batch.loss_mask].tolist() == sampled
    assert [
        t for r in records for t, loss in zip(r["input_ids"], r["loss_mask"], strict=True) if loss
    ] == sampled
    rewards = [rollout.reward for rollout in rollouts]
    assert [record["reward"] for record in records] == rewards
    assert batch.rewards.isfinite().tolist() == [reward is not None for reward in rewards]
    return rollouts


@pytest.mark.parametrize("seed", range(2))
def test_what_the_server_accepts_every_reader_reads(seed, tiny_chat_model, tmp_path, capsys):
    rng, path = random.Random(seed), tmp_path / "r.jsonl"
    with Engine(tiny_chat_model, threads=1) as engine, Recorder(path) as recorder:
        episodes = Episodes(engine.tokenizer, recorder)
        with serving(engine, engine.tokenizer, episodes, recording=True, served_model_names=("m",)) as server:
            accepted = sum(play(rng, server.http, f"e{number}") for number in range(40))
        # Episodes that were not closed are read from their journals.
        rollouts = check_every_reader(path, tiny_chat_model, capsys)
    assert sum(len(rollout.turns) for rollout in rollouts) >= accepted > 50


def test_what_collect_accepts_every_reader_reads(tiny_chat_model, tmp_path, capsys):
    rng = random.Random(0)
    values = [*VALUES, math.nan]
    checked = ("responses_create_params", "trueroll", "_ng_task_index")  # A task file must get these right.
    columns = dict.fromkeys([key for key in KEYS if key not in checked], values)
    tasks = [
        {"prompt": f"Say {rng.choice(TEXTS)}", "score": rng.choice(REWARDS), "more": extra(rng)}
        | some(rng, columns, 3)
        for _ in range(60)
    ]
    (reward := tmp_path / "given.py").write_text(
        "def reward(completion, task):\n    return task['more'] | {'reward': task['score']}\n"
    )
    flags = ["--model", tiny_chat_model, "--threads", 1, "--max-tokens", 3, "--top-k", 5, "--seed", 1]
    path = tmp_path / "r.jsonl"
    tasks_path = write_jsonl(tmp_path / "tasks.jsonl", tasks)
    status, printed = run(
        capsys, "collect", tasks_path, *flags, "--reward", f"{reward}:reward", "--out", path
    )
    assert status == 0, printed
    assert len(check_every_reader(path, tiny_chat_model, capsys)) == 60


@pytest.mark.parametrize("index", ["task-7", 2**63, 1.5, True], ids=str)
def test_a_clients_own_task_index_stays_in_its_row(index, tiny_server, tmp_path, capsys):
    episode = f"/episodes/own-index-{index}"
    tiny_server.post(f"{episode}/v1/responses", {"input": "Hi", "max_output_tokens": 2})
    closed = tiny_server.post(f"{episode}/close", {"reward": 1, "extra": {"_ng_task_index": index}})
    path = write_jsonl(tmp_path / "r.jsonl", closed["rows"])
    assert run(capsys, "export", path, "--out", tmp_path / "r.parquet")[0] == 0
    [rollout] = read_rollouts(path)
    assert (rollout.task_index, rollout.row["_ng_task_index"]) == (None, index)
