"""Clients on a gateway over two `trueroll serve` upstreams, which are killed and restarted in turn.

A restarted upstream has its launch weights. An operator tries to relabel the pool, and only then updates it.
No sample may come from the launch weights, and each must equal its solo run on the weights that it names.
Exits with 1 if that fails. soak.py runs this too.
"""

import argparse
import asyncio
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.tiny import write_tiny_model
from trueroll import Engine, SamplingParams

SETTINGS = {"max_tokens": 12, "top_k": 20, "ignore_eos": True}
PROMPTS = [[20 + case, 40, 60] for case in range(16)]
CLIENTS = 4


class Server:
    """A `trueroll serve` process, which keeps its port through a restart."""

    def __init__(self, log, *arguments):
        self.log, self.arguments, self.port = Path(log), arguments, "0"

    def launch(self):
        command = [sys.executable, "-m", "trueroll", "serve", *self.arguments, "--port", self.port]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*command, "--threads", "1"], stderr=log)
        return self

    def wait(self):
        while not (found := re.search(r" on (http://\S+:(\d+))\n", self.log.read_text())):
            assert self.process.poll() is None, self.log.read_text()
            time.sleep(0.1)
        self.url, self.port = found.groups()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        self.kill()
        self.launch().wait()


class Restarts:
    def __init__(self, session, folders, solo):
        self.session, self.folders, self.solo = session, folders, solo
        self.counts, self.problems = Counter(), []
        self.running = True

    async def post(self, path, body=None, status=200):
        async with self.session.post(path, json=body) as response:
            text = await response.text()
            assert response.status == status, f"{path}: {response.status} {text[:300]}"
            return text

    async def in_pool(self):
        async with self.session.get("/weight_info") as response:
            return [one["problem"] is None for one in (await response.json())["upstreams"]]

    async def sample(self, case, stream):
        """Up to its first change of weights, a sample is the solo run's. A label is NAME-NUMBER."""
        body = {"token_ids": PROMPTS[case], "sampling_params": SETTINGS | {"seed": case}, "stream": stream}
        text = await self.post("/inference/v1/generate", body)
        events = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if stream else [text]
        assert not any("error" in json.loads(event) for event in events), events[-1]
        choices = [choice for event in events for choice in json.loads(event)["choices"]]
        ids, spans = [token for one in choices for token in one["token_ids"]], choices[-1]["weight_versions"]
        assert len(ids) == SETTINGS["max_tokens"] == spans[-1]["end"], text
        assert all(span["version"] != "default" for span in spans), text
        end = spans[0]["end"]
        assert ids[:end] == self.solo[spans[0]["version"][0]][case][:end], text
        self.counts["samples equal to the solo run"] += 1

    async def client(self, number):
        cases = itertools.cycle(range(len(PROMPTS)))
        while self.running and len(self.problems) < 20:
            try:
                await self.sample(next(cases), stream=bool(number % 2))
            except Exception as error:
                self.problems.append(f"{type(error).__name__}: {error}"[:600])
            await asyncio.sleep(0.05)

    async def update(self, name, number):
        await self.post(
            "/update_weights", {"weight_dir": self.folders[name], "weight_version": f"{name}-{number}"}
        )
        while not all(await self.in_pool()):  # One that was down waits for its next health check.
            await asyncio.sleep(0.1)

    async def operate(self, upstreams, seconds):
        end = time.monotonic() + seconds
        for number in itertools.count():
            victim, paused, name = number % 2, number % 3 == 0, "ab"[number % 2]
            if paused:
                await self.post("/pause?mode=keep")
            await asyncio.to_thread(upstreams[victim].restart)
            await self.post("/resume")
            self.counts["restarts under a pause" if paused else "restarts under load"] += 1
            await asyncio.sleep(1)
            # The relabel is refused until the gateway has given the restarted upstream the pool's weights.
            label = {"new_version": f"{name}-relabelled-{number}"}
            async with self.session.post("/update_weight_version", json=label) as response:
                assert response.status in (200, 400), await response.text()
                assert response.status == 400 or all(await self.in_pool())
            await asyncio.sleep(1)
            assert (await self.in_pool())[1 - victim]
            await self.update("ba"[number % 2], number + 1)
            if number and time.monotonic() > end:
                return


async def load(gateway, upstreams, folders, solo, seconds):
    async with aiohttp.ClientSession(gateway.url) as session:
        run = Restarts(session, folders, solo)
        await run.update("a", 0)
        clients = asyncio.gather(*map(run.client, range(CLIENTS)))
        try:
            await asyncio.wait_for(run.operate(upstreams, seconds), seconds + 480)
        except (AssertionError, TimeoutError) as error:
            run.problems.append(f"The operator: {error!r}")
        run.running = False
        await clients
    return run


def restarting_upstreams(seconds):
    """Prints the counts, and returns the problems. It makes two restarts at least."""
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folders = {
            name: write_tiny_model(f"{scratch}/{name}", seed=seed, tokenizer=True)
            for seed, name in enumerate(["a", "b", "launch"])
        }
        upstreams = [Server(f"{scratch}/{number}.log", folders["launch"]) for number in range(2)]
        for upstream in upstreams:
            stack.callback(upstream.launch().kill)
        solo = {}
        for name in "ab":
            with Engine(folders[name], threads=1) as engine:
                solo[name] = [
                    engine.generate(prompt, SamplingParams(seed=case, **SETTINGS))[0].token_ids
                    for case, prompt in enumerate(PROMPTS)
                ]
        flags = []
        for upstream in upstreams:
            upstream.wait()
            flags += ["--upstream", upstream.url]
        gateway = Server(f"{scratch}/gateway.log", folders["launch"], *flags).launch()
        stack.callback(gateway.kill)
        gateway.wait()
        run = asyncio.run(load(gateway, upstreams, folders, solo, seconds))
        logged = gateway.log.read_text()
    for name, count in sorted(run.counts.items()):
        print(f"{name:34} {count:9}")
    if "Traceback" in logged or "gets no samples" not in logged:
        run.problems.append(f"The gateway's log has a traceback, or names no restart:\n{logged[-3000:]}")
    return run.problems


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    sys.exit("\n".join(restarting_upstreams(parser.parse_args().seconds)) or None)
