"""What `trueroll serve --upstream` costs, against a fake vLLM that answers at once. Linux only.

1. The time that it adds to a turn at 32k tokens of history: the turn through the gateway, less a request
   with as many ids sent straight to the fake. Medians.
2. 1,000 episodes at once, and tokens for each second of the gateway's own CPU time. The fake sends an event
   for each token. Paced, they arrive one by one, as from a GPU; otherwise many arrive together.
"""

import argparse
import asyncio
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import orjson
import uvloop
from aiohttp import web

GENERATE = "/inference/v1/generate"
REPLY = [419, 1223]  # "un", "der": the text encodes to another id, so a history that drifted shows.
WORDS = ["the", "river", "stone", "light", "over", "green", "house", "number", "quick", "table"]


class FakeUpstream:
    """POST /setup sets the pace, and how many requests must be open before the first is answered."""

    def __init__(self):
        self.pace, self.crowd, self.full = 0, 0, asyncio.Event()
        self.open = self.peak = 0
        self.prompt = b"{}"

    async def setup(self, request):
        report = {"peak": self.peak, "last": orjson.loads(self.prompt)}
        self.pace, self.crowd = await request.json()
        self.peak, self.full = 0, asyncio.Event()
        return web.json_response(report)

    async def generate(self, request):
        self.prompt = await request.read()
        count = int(re.search(rb'"max_tokens":(\d+)', self.prompt)[1])
        self.open += 1
        self.peak = max(self.peak, self.open)
        if self.open >= self.crowd:
            self.full.set()
        await self.full.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for position in range(count):
            token = REPLY[position % 2]
            entry = {"token_id": token, "logprob": -0.40244758129119873, "rank": 1}
            choice = {
                "index": 0,
                "token_ids": [token],
                "logprobs": {"content": [entry | {"top_logprobs": [entry]}]},
            }
            choice["finish_reason"] = "length" if position == count - 1 else None
            await response.write(b"data: " + orjson.dumps({"choices": [choice]}) + b"\n\n")
            if self.pace:
                await asyncio.sleep(self.pace)
        self.open -= 1
        await response.write_eof(b"data: [DONE]\n\n")
        return response

    async def serve(self):
        app = web.Application(client_max_size=2**26)
        app.add_routes([web.post(GENERATE, self.generate), web.post("/setup", self.setup)])
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        print(f"on http://127.0.0.1:{runner.addresses[0][1]}", file=sys.stderr, flush=True)
        await asyncio.Event().wait()


@contextmanager
def started(*arguments):
    """A server's process id and URL."""
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "a") as sink:
        process = subprocess.Popen([sys.executable, *arguments], stderr=sink)
        try:
            while not (found := re.search(r"on (http://\S+)\s", text := Path(log.name).read_text())):
                assert process.poll() is None, text
                time.sleep(0.05)
            yield process.pid, found[1]
        finally:
            process.kill()
            process.wait()


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


async def post(http, url, body):
    """The reply, and the seconds that it took. The client's own JSON is not timed."""
    data, start = orjson.dumps(body), time.perf_counter()
    async with http.post(url, data=data, headers={"Content-Type": "application/json"}) as response:
        reply = await response.read()
    assert response.status == 200, reply
    return reply, time.perf_counter() - start


async def turn(http, base, messages, words, tokens, stream=False):
    messages.append({"role": "user", "content": " ".join(random.choices(WORDS, k=words))})
    body = {"messages": messages, "max_tokens": tokens, "stream": stream}
    reply, seconds = await post(http, f"{base}/v1/chat/completions", body)
    if stream:
        deltas = [orjson.loads(event)["choices"][0]["delta"] for event in re.findall(rb"data: (\{.*)", reply)]
    else:
        deltas = [orjson.loads(reply)["choices"][0]["message"]]
    messages.append({"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)})
    assert messages[-1]["content"] == "under" * (tokens // 2)
    return seconds


async def setup(http, fake, pace=0, crowd=0):
    return orjson.loads((await post(http, f"{fake}/setup", [pace, crowd]))[0])


async def long_history(http, fake, base, history, repeats):
    """The history's length, and the milliseconds added."""
    messages, times = [], []
    for _ in range(32):
        await turn(http, base, messages, history // 32, 16)
    for _ in range(repeats):
        times.append(await turn(http, base, messages, 20, 16))
    sent = (await setup(http, fake))["last"]
    assert sent["token_ids"].count(REPLY[1]) == 8 * (31 + repeats), "the history drifted"
    direct = [(await post(http, fake + GENERATE, sent))[1] for _ in range(repeats)]
    return len(sent["token_ids"]), 1000 * (statistics.median(times) - statistics.median(direct))


async def crowd(http, fake, pid, url, *, episodes, tokens, pace, stream):
    """The most requests open at once, and tokens for each CPU second."""

    async def episode(name):
        messages = []
        for _ in range(4):
            await turn(http, f"{url}/episodes/{name}", messages, 100, tokens, stream)

    await setup(http, fake, pace, episodes)
    before = cpu_seconds(pid)
    await asyncio.gather(*(episode(f"{pace}-{stream}-{number}") for number in range(episodes)))
    used = max(cpu_seconds(pid) - before, 0.01)
    return (await setup(http, fake))["peak"], episodes * 4 * tokens / used


async def measure(options):
    history, repeats, many, few, tokens = (
        (2048, 5, 20, 4, 8) if options.quick else (32768, 41, 1000, 100, 128)
    )
    limits = {
        "connector": aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
        "timeout": aiohttp.ClientTimeout(),
    }
    with started(__file__, "--fake") as (_, fake), tempfile.TemporaryDirectory() as folder:
        serve = [
            "-m",
            "trueroll",
            "serve",
            options.model,
            "--port",
            "0",
            "--upstream",
            fake,
            "--max-model-len",
            "65536",
        ]
        async with aiohttp.ClientSession(**limits) as http:
            print(f"{'a turn':<36}{'history':>10}{'added ms':>10}")
            for name, flags, path in (
                ("with an episode id", [], "/episodes/long"),
                ("recognised by content", [], ""),
                ("with an episode id and --record", ["--record", f"{folder}/record.jsonl"], "/episodes/long"),
            ):
                with started(*serve, *flags) as (_, url):
                    length, added = await long_history(http, fake, url + path, history, repeats)
                print(f"{name:<36}{length:>10,}{added:>10.2f}", flush=True)

            print(f"\n{f'4 turns of {tokens} tokens':<36}{'at once':>10}{'tokens/CPU s':>14}{'peak MB':>9}")
            with started(*serve) as (pid, url):
                for episodes, pace in ((few, 0.02), (many, 0)):
                    for stream in (False, True):
                        load = {"episodes": episodes, "tokens": tokens, "pace": pace, "stream": stream}
                        peak, rate = await crowd(http, fake, pid, url, **load)
                        name = (
                            f"{'paced' if pace else 'unpaced'}, {'streamed' if stream else 'whole'} replies"
                        )
                        print(f"{name:<36}{peak:>10,}{rate:>14,.0f}{peak_megabytes(pid):>9.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="A smoke run at a small size.")
    parser.add_argument("--fake", action="store_true", help=argparse.SUPPRESS)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    random.seed(0)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    uvloop.run(FakeUpstream().serve() if arguments.fake else measure(arguments))
