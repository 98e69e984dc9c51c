"""Multi-turn runs: Python environments, and the faults of a resources server."""

import asyncio
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.collecting import EXAMPLES, call, speaking, tokenizer
from trueroll.collect import Environment
from trueroll.rollouts import flatten, read_rollouts

GUESSING = ("--env", f"{EXAMPLES / 'guessing.py'}:Guessing")
TASK = {"prompt": "Guess.", "secret": 3}


def in_turn(*replies, **info):
    return speaking(lambda prompt, _: replies[prompt.count("<|im_start|>assistant") - 1], **info)


def outputs(row):
    return [item["output"] for item in row["response"]["output"] if item["type"] == "function_call_output"]


def test_tool_turns_are_contiguous_and_each_rollout_has_its_own_state(collect):
    def say(prompt, index):
        guess = index + prompt.count("higher than")
        return "Got it." if "Correct." in prompt else call("guess", f'{{"number":{guess}}}')

    backend = speaking(say)
    ran = collect([TASK], backend, *GUESSING, "-n", 3, template="qwen2_5")
    rollouts = list(read_rollouts(ran.path))
    assert [(len(r.turns), r.breaks, r.reward, r.row["guesses"]) for r in rollouts] == [
        (5, [], 1, 4),
        (4, [], 1, 3),
        (3, [], 1, 2),
    ]
    assert outputs(rollouts[2].row) == ["No, it is higher than 2. Guess again.", "Correct."]
    [flat] = flatten(rollouts[2])
    sampled = call("guess", '{"number":2}'), call("guess", '{"number":3}'), "Got it.", ""
    assert tokenizer().decode(flat.token_ids[flat.loss_mask].tolist()) == "<|im_end|>".join(sampled)
    assert len({(request.params.seed, request.sample_index) for request in backend.requests}) == 10
    again = collect([TASK], speaking(say), *GUESSING, "-n", 3, template="qwen2_5", out="again.jsonl")
    assert again.path.read_bytes() == ran.path.read_bytes()


def test_the_models_mistakes_come_back_as_tool_results(collect):
    calls = [call("close", "{}"), call("guess", '{"n": 1}'), call("guess", '{"number": 3}')]
    ran = collect([TASK], in_turn("\n".join(calls), "Done."), *GUESSING, template="qwen2_5")
    unknown, invalid, right = outputs(ran.rows[0])
    assert (unknown, right) == ('{"detail":"Not Found"}', "Correct.")
    assert "Invalid tool call arguments" in invalid


def test_a_task_cannot_name_a_method(collect):
    ran = collect([TASK | {"tools": [{"name": "close"}]}], None, *GUESSING)
    assert "line 1: the task has the tool 'close'" in ran.err


def test_tools_without_an_environment_run_one_turn_and_an_ignoring_template_is_recorded(collect):
    tasks, backend = [TASK | {"tools": [{"name": "guess"}]}], in_turn(call("guess", "{}"))
    [row] = collect(tasks, backend, template="qwen2_5").rows
    assert [item["type"] for item in row["response"]["output"]] == ["function_call"]
    [row] = collect(tasks, backend, "--overwrite").rows
    assert "template_ignores_tools" in row["trueroll"]["turns"][0]["warnings"]


@pytest.mark.parametrize(
    ("flags", "info", "end", "turns", "truncated"),
    [
        (["--max-turns", 2], {}, "max_turns", 2, False),
        (["--max-tokens", 1], {}, "length", 1, True),
        ([], {"max_model_len": 70}, "context", 2, True),
    ],
)
def test_a_rollout_that_is_cut_is_still_scored(collect, flags, info, end, turns, truncated):
    [rollout] = read_rollouts(collect([TASK], speaking(lambda *_: "1", **info), *GUESSING, *flags).path)
    assert (rollout.row["trueroll"]["end"], len(rollout.turns)) == (end, turns)
    assert (rollout.truncated, rollout.reward) == (truncated, 0)


def test_a_fork_gives_two_rows_which_resume_as_one(collect):
    backend = in_turn("<think>\nsmall\n</think>\n\n1", "<think>\nmore\n</think>\n\n3")
    assert len(collect([TASK], backend, *GUESSING, template="qwen3", out="kept.jsonl").rows) == 1
    flags = (*GUESSING, "--reasoning-history", "fork")
    path = collect([TASK], backend, *flags, template="qwen3").path
    first, second = read_rollouts(path)
    assert [len(first.turns), len(second.turns), first.reward, second.reward] == [1, 1, 1, 1]
    assert second.turns[0].fork
    assert "small" not in tokenizer().decode(second.turns[0].prompt_token_ids)
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.index(b"\n") + 1])
    assert "rollouts     1\n" in collect([TASK], backend, *flags, "--resume", template="qwen3").out
    assert path.read_bytes() == whole


def test_blocking_code_overlaps_with_other_rollouts_and_with_generation(collect, env):
    together, generated = threading.Barrier(4, timeout=30), threading.Event()

    class Slow(Environment):
        def step(self, messages):
            if self.task["_ng_task_index"] == 1:
                return "Again." if len(messages) == 2 else None
            together.wait()
            assert generated.wait(30)

    def say(prompt, _):
        if "Again." in prompt:
            generated.set()
        return "Yes."

    ran = collect([TASK, TASK], speaking(say), *env(Slow), "-n", 4, "--retries", 0)
    assert (ran.code, len(ran.rows)) == (0, 8)


def test_a_failed_rollout_is_retried_afresh_and_never_scored(collect, env):
    attempts, closed = Counter(), []

    class Flaky(Environment):
        async def reward(self, messages):
            attempts[repeat := self.task["_ng_rollout_index"]] += 1
            if attempts[repeat] <= repeat:
                raise ConnectionError("the judge is away")
            return 0.5

        def close(self):
            closed.append(self)

    ran = collect([TASK], in_turn("Yes."), *env(Flaky), "-n", 3, "--retries", 1)
    assert (ran.code, [row["reward"] for row in ran.rows], len(set(closed))) == (1, [0.5, 0.5], 5)
    attempted = sorted((row["_ng_rollout_index"], row["_ng_attempt_index"]) for row in ran.failures)
    assert attempted == [(1, 0), (2, 0), (2, 1)]
    assert ran.failures[0]["_ng_failure_message"] == "ConnectionError: the judge is away"
    ran = collect([TASK], in_turn("Yes."), *env(Flaky), "-n", 3, "--resume")
    assert (ran.code, [row["_ng_rollout_index"] for row in ran.rows]) == (0, [0, 1, 2])


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("return float('nan')", "the reward is nan"),
        ("return '1'", "the reward is '1'"),
        ("return {'reward': 1, 'pairs': {(1, 2): 3}}", "keys must be"),
        ("raise SystemExit", "SystemExit"),
        ("import threading; threading.Event().wait(60)", "took over 0.5 s"),
    ],
)
def test_a_reward_that_is_no_number_is_a_failure(collect, tmp_path, code, message):
    (module := tmp_path / f"{tmp_path.name}.py").write_text(f"def score(reply, task): {code}")
    limit = 0.5 if "took over" in message else 60
    ran = collect([TASK], in_turn("Yes."), "--reward", f"{module}:score", "--retries", 0, "--timeout", limit)
    assert (ran.code, ran.path.exists()) == (1, False)
    assert message in ran.failures[0]["_ng_failure_message"]


def test_a_reward_function_gets_the_reply_and_the_task(collect, tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text("def score(reply, task): return len(reply) / task['secret']")
    monkeypatch.chdir(tmp_path)
    assert collect([TASK], in_turn("Oh yes"), "--reward", "my_rewards:score").rows[0]["reward"] == 2


def test_a_file_is_loaded_whatever_other_module_has_its_name(collect, tmp_path):
    for value, name in enumerate(["a/math.py", "b/math.py", "a/same.py", "b/same.py", "a/v1.2.py"]):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(f"import math\ndef score(reply, task): return math.floor({value}.5)")
        ran = collect([TASK], in_turn("Yes."), "--reward", f"{path}:score", "--overwrite")
        assert [row["reward"] for row in ran.rows] == [value]


def test_a_dead_backend_ends_the_run_and_stops_the_other_tasks(collect):
    backend = in_turn("Yes.")

    async def complete(request):
        if "Wait" in tokenizer().decode(request.prompt_ids):
            await asyncio.Event().wait()
        raise RuntimeError

    backend.complete, backend.failure = complete, lambda: "The engine died."
    ran = collect([{"prompt": "Wait"}, TASK], backend)
    _columns, error = filter(None, ran.err.splitlines())  # An older rich adds an empty line.
    assert (ran.code, error) == (2, "error: The engine died. Add --resume to go on from here.")


@pytest.fixture
def resources():
    """A stand-in for faults. `verdicts` are its answers to /verify, in turn."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(404, "")

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.calls.append((self.path, self.headers["Cookie"]))
            replies = {"/seed_session": (200, "{}"), "/add": (500, '{"odd" :1}')}
            self.answer(*replies.get(self.path) or server.verdicts.pop(0))

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Set-Cookie", f"session=s{len(server.calls)}==.x; path=/")
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.url = [], f"http://user:hunter2@127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_declared_tools_reach_the_server_and_cookies_follow_each_reply(collect, resources):
    resources.verdicts = [(200, '{"reward": 0.25, "note": "n", "response": {}}')]
    backend = in_turn(call("verify", "{}") + "\n" + call("add", "{}"), "Done.")
    [row] = collect(
        [TASK | {"tools": [{"name": "add"}]}], backend, "--env", resources.url, template="qwen2_5"
    ).rows
    assert resources.calls == [
        ("/seed_session", None),
        ("/add", "session=s1==.x"),
        ("/verify", "session=s2==.x"),
    ]
    assert (outputs(row), row["reward"], row["note"]) == (['{"detail":"Not Found"}', '{"odd" :1}'], 0.25, "n")
    for name in ("verify", "../verify", "a?b", ".."):
        ran = collect([TASK | {"tools": [{"name": name}]}], None, "--env", resources.url, "--overwrite")
        assert f"cannot be named {name!r}" in ran.err


@pytest.mark.parametrize(
    "verdict",
    [
        (500, "down"),
        (200, "<html>"),
        (200, "{}"),
        (200, '{"reward": 0, "_ng_failure_class": "judge_failed"}'),
    ],
)
def test_a_failed_verifier_is_no_reward_of_zero(collect, resources, caplog, verdict):
    resources.verdicts = [verdict]
    ran = collect([TASK], in_turn("Done."), "--env", resources.url, "--retries", 0)
    assert (ran.code, ran.path.exists(), len(ran.failures)) == (1, False, 1)
    assert "hunter2" not in str(ran.failures) + ran.err + caplog.text
