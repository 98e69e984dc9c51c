"""`serve --record` under load, killed at random moments. TRUEROLL_KILLS sets how many kills."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import httpx2
import pytest

from tests.support.served import serve_process, wait_until
from trueroll.rollouts import read_rollouts

KILLS = int(os.environ.get("TRUEROLL_KILLS", "3"))
CLIENTS = 6


class Load:
    """Conversations that go on across restarts. Each request has a seed of its own, by which it is known."""

    def __init__(self):
        self.seeds, self.episodes = count(), count()
        self.answered, self.rewarded = {}, set()
        self.open = [None] * CLIENTS

    def converse(self, url, client):
        chance = random.Random(next(self.seeds))
        with (
            httpx2.Client(base_url=url, timeout=120, trust_env=False) as http,
            suppress(httpx2.TransportError),
        ):
            for _ in range(10_000):
                name, messages = self.open[client] or (f"e{next(self.episodes)}", [])
                base = f"/episodes/{name}" if client % 3 else ""
                messages = [*messages, {"role": "user", "content": f"Go on, {name}."}]
                choice = self.ask(http, base, messages, stream=chance.random() < 0.5)
                self.open[client] = (name, [*messages, choice["message"]])
                if len(messages) > 6 or chance.random() < 0.3:
                    self.open[client] = None
                    episode, route = choice["episode"]["id"], chance.choice(["reward", "close"])
                    http.post(f"/episodes/{episode}/{route}", json={"reward": 1}).raise_for_status()
                    self.rewarded.add(choice["seed"])

    def ask(self, http, base, messages, stream):
        seed = next(self.seeds)
        body = {"messages": messages, "max_tokens": 4, "top_k": 20, "seed": seed, "return_token_ids": True}
        with http.stream("POST", f"{base}/v1/chat/completions", json=body | {"stream": stream}) as response:
            text = ""
            for line in filter(None, response.raise_for_status().iter_lines()):
                [choice] = json.loads(line.removeprefix("data: "))["choices"]
                message = choice.get("message") or choice["delta"]
                text += message.get("content") or ""
                if choice["finish_reason"]:
                    self.answered[seed] = (message["prompt_token_ids"], message["generation_token_ids"])
                    return choice | {"message": message | {"role": "assistant", "content": text}}
        raise AssertionError("the reply ended without a finish reason")


def check(path, load):
    """Returns how many turns the file holds."""
    rows = [(turn, rollout.reward) for rollout in read_rollouts(path) for turn in rollout.turns]
    assert max(Counter(turn.params.seed for turn, _ in rows).values()) == 1
    recorded = {turn.params.seed: (list(turn.prompt_token_ids), turn.token_ids) for turn, _ in rows}
    assert recorded.items() >= load.answered.items()
    assert {turn.params.seed for turn, reward in rows if reward == 1} >= load.rewarded
    return len(rows)


@pytest.mark.timeout(300 + 30 * KILLS)
def test_kills_lose_no_answered_turn_and_double_none(tiny_chat_model, tmp_path):
    path, load, chance = tmp_path / "rollouts.jsonl", Load(), random.Random(0)
    for _ in range(KILLS):
        with (
            serve_process(tiny_chat_model, "--record", str(path)) as (server, http, _),
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            enough = len(load.answered) + chance.randrange(1, 30)
            clients = [pool.submit(load.converse, http.base_url, client) for client in range(CLIENTS)]
            try:
                wait_until(lambda: len(load.answered) >= enough)  # noqa: B023 (called at once)
                time.sleep(chance.random() * 0.03)
            finally:
                server.kill()
        for client in clients:
            client.result()
        check(path, load)  # As the kill left it.

    with serve_process(tiny_chat_model, "--record", str(path)) as (server, _, _):
        server.send_signal(signal.SIGTERM)
        assert server.wait() == 0
    turns = check(path, load)
    assert os.listdir(tmp_path) == [path.name]
    verify = [sys.executable, "-m", "trueroll", "verify", path, "--model", tiny_chat_model, "--json"]
    report = json.loads(subprocess.run(verify, capture_output=True, check=True).stdout)
    assert (report["verdict"], report["turns"]) == ("exact", turns)
    print(
        f"{KILLS} kills: {len(load.answered)} turns answered, {len(load.rewarded)} rewarded, {turns} recorded"
    )


def test_a_restart_that_fails_ends_no_episode(tiny_chat_model, tmp_path):
    path, messages = tmp_path / "rollouts.jsonl", []

    def ask(http):
        messages.append({"role": "user", "content": "Go on."})
        reply = http.post("/episodes/e/v1/chat/completions", json={"messages": messages, "max_tokens": 4})
        messages.append(reply.json()["choices"][0]["message"])

    with serve_process(tiny_chat_model, "--record", str(path)) as (_, http, _):
        ask(http)
    mistyped = [sys.executable, "-m", "trueroll", "serve", tmp_path / "typo", "--port", "0", "--record", path]
    assert subprocess.run(mistyped, capture_output=True).returncode == 2
    with serve_process(tiny_chat_model, "--record", str(path)) as (_, http, _):
        ask(http)
        http.post("/episodes/e/close", json={"reward": 1}).raise_for_status()
    assert [(rollout.reward, len(rollout.turns)) for rollout in read_rollouts(path)] == [(1, 2)]
