"""Shows that `trueroll serve --upstream --record` loses no token to kills, in bounded memory. Linux only.

1. Many episodes are open at once: chats with tools, whose turns have 300 tokens with masks of 20 ids, and
   whose context grows by 1,000 tokens a turn. The gateway gets kill -9 at even intervals, and the clients
   send each failed call again. No episode is closed before all have had their last turn.
2. One episode of many turns of 50 tokens is closed, and its rows are read from the reply.

Then the record is read as plain JSON. Each token that a client got must be in one rewarded row, with its
logprob and its mask, and each episode must be one row. A reply that a kill kept from its client is masked.
Memory is the peak resident size of the gateway and its child processes.
"""

import argparse
import asyncio
import itertools
import json
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

import aiohttp
import orjson
import uvloop
from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.chat_models import write_tokenizer
from trueroll.chat import Tokenizer

MASK_WIDTH = 20
VOCAB_SIZE = 49280
VARIANTS = 16  # Of a reply. A request's seed chooses one.
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "read", "description": "Read a file.", "parameters": SCHEMA}}
]
CALL = '\n<tool_call>\n{"name": "read", "arguments": {"path": "stone.py"}}\n</tool_call><|im_end|>'
JSON = {"Content-Type": "application/json"}


class FakeUpstream:
    """Speaks vLLM's generate route, from bytes that it has made once."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        texts = {token: tokenizer.token_text(token) for token in range(500, 12000)}
        self._words = [token for token, text in texts.items() if text[0] == " " and text[1:].isalpha()]
        self._call = tokenizer.encode(CALL, add_special_tokens=False)
        self.tokens, self.text, self._choice = cache(self.tokens), cache(self.text), cache(self._choice)

    def tokens(self, count, variant):
        """The ids, logprobs and masks of a reply."""
        chance = random.Random(variant)
        ids = (chance.choices(self._words, k=max(count - len(self._call), 0)) + self._call)[:count]
        logprobs = [-chance.randrange(1, 2**20) / 2**18 for _ in ids]
        masks = [sorted((token + 2459 * rank) % VOCAB_SIZE for rank in range(MASK_WIDTH)) for token in ids]
        return ids, logprobs, masks

    def text(self, count, variant):
        return self._tokenizer.decode(random.Random(-variant - 1).choices(self._words, k=count))

    async def start(self):
        async def models(_):
            return web.json_response({"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 2**18}]})

        app = web.Application(client_max_size=2**26)
        app.router.add_post("/inference/v1/generate", self._generate)
        app.add_routes([web.get("/v1/models", models), web.get("/health", models)])
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0, backlog=4096).start()
        return f"http://127.0.0.1:{self.runner.addresses[0][1]}"

    async def _generate(self, request):
        body = orjson.loads(
            re.sub(rb'"token_ids":\[[^\]]*\]', b'"token_ids":[]', await request.read(), count=1)
        )
        settings = body["sampling_params"]
        is_certain = settings.get("top_p", 1) < 1e-3  # By this the gateway tells processed logprobs.
        reply = self._choice(settings["max_tokens"], (settings.get("seed") or 0) % VARIANTS, is_certain)
        if not body.get("stream"):
            return web.Response(body=reply, content_type="application/json")
        return web.Response(body=b"data: %s\n\ndata: [DONE]\n\n" % reply, content_type="text/event-stream")

    def _choice(self, count, variant, is_certain):
        ids, logprobs, masks = self.tokens(count, variant)
        entries = [
            {"token_id": token, "logprob": 0.0 if is_certain else logprob}
            for token, logprob in zip(ids, logprobs, strict=True)
        ]
        choice = {"index": 0, "token_ids": ids, "logprobs": {"content": entries}, "sampling_mask": masks}
        choice["finish_reason"] = "stop" if ids[-1] == self._call[-1] else "length"
        choice["weight_versions"] = [{"version": "default", "start": 0, "end": count}]
        return orjson.dumps({"choices": [choice]})


def family(pid):
    children = (path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(member for child in itertools.chain(*children) for member in family(int(child)))]


class Gateway:
    def __init__(self, model, upstream, record, http):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self._command = [sys.executable, "-m", "trueroll", "serve", model, "--upstream", upstream]
        self._command += ["--port", str(port), "--record", record, "--return-sampling-mask"]
        self.url, self.http, self._log = f"http://127.0.0.1:{port}", http, record.with_name("gateway.log")
        self.is_up = asyncio.Event()
        self.kills = self.peak_mb = self.cpu_seconds = 0

    async def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stderr=log)
        while True:
            assert self.process.poll() is None, self._log.read_text()
            with suppress(aiohttp.ClientError):
                async with self.http.get(f"{self.url}/health") as response:
                    if response.status == 200:
                        break
            await asyncio.sleep(0.05)
        self._cpu_at_start = self._cpu()
        self.is_up.set()

    def measure(self):
        """Adds what the running process has used since it was ready."""
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in family(self.process.pid))
        peaks = (int(found[1]) for status in statuses if (found := re.search(r"VmHWM:\s*(\d+)", status)))
        self.peak_mb = max(self.peak_mb, sum(peaks) * 1024 / 1e6)
        self.cpu_seconds += (now := self._cpu()) - self._cpu_at_start
        self._cpu_at_start = now

    def _cpu(self):
        clocks = (~pid << 3 | 2 for pid in family(self.process.pid))  # As clock_getcpuclockid(3) makes them.
        return sum(map(time.clock_gettime, clocks))

    async def kill_and_restart(self):
        self.measure()
        self.is_up.clear()
        self.kills += 1
        self.process.kill()
        self.process.wait()
        await self.start()

    async def stop(self):
        self.measure()
        self.process.terminate()
        assert await asyncio.to_thread(self.process.wait) == 0, self._log.read_text()

    async def post(self, path, make_body):
        """The reply's bytes. A call that a kill has cut off is sent again, with a new body."""
        while True:
            await self.is_up.wait()
            kills = self.kills
            try:
                async with self.http.post(self.url + path, data=make_body(), headers=JSON) as response:
                    reply = b"".join([chunk async for chunk in response.content.iter_any()])
            except aiohttp.ClientError:
                assert self.kills > kills or self.process.poll() is None, self._log.read_text()
                continue
            assert response.status == 200, reply
            return reply


class Agent:
    """Its history is shared between agents as far as it can be, so that thousands fit in memory."""

    seeds = itertools.count()  # Each request has its own, by which its turn is known in the record.

    def __init__(self, name, fake, turn_tokens, result_tokens):
        self.name, self.turn_tokens, self._result_tokens, self._fake = name, turn_tokens, result_tokens, fake
        self._history = [{"role": "user", "content": f"Task {name}. {fake.text(result_tokens, 0)}"}]
        self.answered = []  # The seeds of the replies that it got.
        self.reward = 1 + random.randrange(1000) / 1000

    async def take_turn(self, gateway):
        def body():
            self._seed = next(self.seeds)
            settings = {"max_tokens": self.turn_tokens, "top_k": MASK_WIDTH, "seed": self._seed}
            return orjson.dumps({"messages": self._history, "tools": TOOLS, **settings})

        reply = await gateway.post(f"/episodes/{self.name}/v1/chat/completions", body)
        [choice] = orjson.loads(reply)["choices"]
        assert choice["episode"]["fork"] in (None, "retry"), choice["episode"]
        self.answered.append(self._seed)
        calls, result = choice["message"]["tool_calls"], self._fake.text(self._result_tokens, self._seed % 64)
        self._history += [
            {"role": "assistant", "content": sys.intern(choice["message"]["content"]), "tool_calls": calls},
            {"role": "tool", "tool_call_id": calls[0]["id"], "content": result},
        ]

    async def close(self, gateway):
        reply = await gateway.post(
            f"/episodes/{self.name}/close", lambda: orjson.dumps({"reward": self.reward})
        )
        assert reply.endswith(b"}]}") and reply.count(b'"generation_token_ids"') >= len(self.answered)
        return len(reply)


async def run_with_kills(gateway, agents, options):
    """Turns go round the episodes, so that each is the least recently used when its next turn comes."""
    # A close counts as several turns, so that some kills fall among the closes.
    close_weight = max(options.turns // 8, 1)
    total, done = len(agents) * (options.turns + close_weight), 0

    async def work(steps, weight):
        nonlocal done
        for step in steps:
            await step(gateway)
            done += weight
            if gateway.is_up.is_set() and gateway.kills < min(
                done * (options.kills + 1) // total, options.kills
            ):
                await gateway.kill_and_restart()

    for method, weight in [("take_turn", 1)] * options.turns + [("close", close_weight)]:
        steps = (getattr(agent, method) for agent in agents)
        await asyncio.gather(*(work(steps, weight) for _ in range(options.clients)))
    while gateway.kills < options.kills:
        await gateway.kill_and_restart()


def rows_of(path):
    """Each row with lengths in place of its prompts, and its last prompt, which holds the others."""
    with path.open("rb") as file:
        for line in file:
            opening, *turns = line.split(b'"prompt_token_ids":[')
            prompts, rests = zip(*(turn.split(b"]", 1) for turn in turns), strict=True)
            assert all(map(prompts[-1].startswith, prompts)), "a row is not contiguous"
            counted = (
                b'"prompt_length":%d%s' % (p.count(b",") + 1, r) for p, r in zip(prompts, rests, strict=True)
            )
            yield orjson.loads(opening + b"".join(counted)), orjson.loads(b"[%s]" % prompts[-1])


def check_record(path, agents, fake):
    """Returns how many tokens are in rewarded rows, and how many replies are masked."""
    by_name, rewarded_rows, seeds = {agent.name: agent for agent in agents}, Counter(), Counter()
    tokens = masked = 0
    for row, last_prompt in rows_of(path):
        agent = by_name[row["trueroll"]["episode"]]
        row_seeds = [int(turn["seed"]) for turn in row["trueroll"]["turns"]]
        seeds.update(row_seeds)
        if row.get("mask_sample"):
            assert row["reward"] is None and not set(row_seeds) & set(agent.answered)
            masked += len(row_seeds)
            continue
        assert (row["reward"], row_seeds) == (agent.reward, agent.answered), f"{agent.name} is not whole"
        rewarded_rows[agent.name] += 1
        items = [item for item in row["response"]["output"] if "prompt_length" in item]
        sequence = last_prompt + items[-1]["generation_token_ids"]
        for seed, item in zip(row_seeds, items, strict=True):
            ids, logprobs, masks = fake.tokens(agent.turn_tokens, seed % VARIANTS)
            assert (item["generation_token_ids"], item["generation_log_probs"]) == (ids, logprobs)
            assert item["sampling_mask"] == masks
            assert sequence[item["prompt_length"] :][: len(ids)] == ids, "the history has drifted"
            tokens += len(ids)
    assert rewarded_rows == Counter(by_name.keys()) and set(seeds.values()) == {1}
    return tokens, masked


async def scenario(name, agents, run, fake, upstream, options):
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        record, began = Path(folder) / f"run.{options.format}", time.monotonic()
        connector, timeout = aiohttp.TCPConnector(limit=0, keepalive_timeout=2), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as http:
            gateway = Gateway(options.model, upstream, record, http)
            try:
                await gateway.start()
                await run(gateway)
                await gateway.stop()
            finally:
                gateway.process.kill()
        size, seconds = record.stat().st_size, time.monotonic() - began
        if options.format == "db":
            store, record = record, record.with_suffix(".jsonl")
            export = [sys.executable, "-m", "trueroll", "export", store, "--out", record]
            subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
        tokens, masked = check_record(record, agents, fake)
    print(
        f"{name}: {tokens:,} tokens, each in a rewarded row once, through {gateway.kills} kills.\n"
        f"  {masked} lost replies masked; peak {gateway.peak_mb:,.0f} MB; a record of {size / 1e6:,.0f} MB; "
        f"{tokens / gateway.cpu_seconds:,.0f} tokens per CPU second; {seconds:,.0f} s.",
        flush=True,
    )
    assert gateway.peak_mb < options.cap_mb, f"the gateway passed {options.cap_mb} MB"


async def main(options):
    fake = FakeUpstream(Tokenizer.load(options.model))
    upstream = await fake.start()
    crowd = [Agent(f"e{number}", fake, 300, 680) for number in range(options.episodes)]
    long = Agent("long", fake, 50, 10)

    async def run_crowd(gateway):
        await run_with_kills(gateway, crowd, options)

    async def run_long(gateway):
        for _ in range(options.long_turns):
            await long.take_turn(gateway)
        await long.close(gateway)

    if crowd:
        name = f"{options.episodes:,} open episodes of {options.turns} turns"
        await scenario(name, crowd, run_crowd, fake, upstream, options)
    if options.long_turns:
        await scenario(
            f"One episode of {options.long_turns:,} turns", [long], run_long, fake, upstream, options
        )
    await fake.runner.cleanup()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--episodes", type=int, default=2000)
    parser.add_argument("--turns", type=int, default=30)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--long-turns", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=32, help="Calls at once.")
    parser.add_argument("--cap-mb", type=int, default=1000)
    parser.add_argument("--format", choices=("jsonl", "db"), default="jsonl")
    parser.add_argument("--folder", help="For the record. The full size needs 12 GB.")
    arguments = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as model:
        # Qwen3's chat template over SmolLM2's vocabulary.
        arguments.model = write_tokenizer(model, "qwen3", smol=True, eos_token="<|im_end|>")
        Path(model, "config.json").write_text(json.dumps({"vocab_size": VOCAB_SIZE}))
        uvloop.run(main(arguments))
