"""Sampled tokens for each CPU second of a gateway, before a fake upstream. Needs Linux and root.

    python benchmarks/gateway.py --rllm rllm/bin/python [CASE ...]

Beside `trueroll serve --upstream` run a proxy that only parses and writes JSON, and rllm-model-gateway if
--rllm names a Python that has it. All run in a network namespace that has only loopback. A gateway's time
includes that of its child processes. The gateways take turns, and each figure is the median of the rounds.

RLVR is ids in and out: prompts of 1,000 tokens, and 2,000 new ones with logprobs. Masks have 20 ids.
AGENT is a recorded chat with tools: 30 turns of 300 tokens, a context that grows to 30,000, and the close.
When it is streamed, the upstream sends an event only once the client has had a piece for the event before,
and no event may hold more than 16 tokens.
"""

import argparse
import asyncio
import json
import random
import resource
import socket
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop
from gateways.upstream import EXPERTS_PER_TOKEN, LAYERS, VOCAB_SIZE, FakeUpstream, Script
from gateways.workloads import Agent, Messages, Responses, Rlvr

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.chat_models import write_tokenizer
from tests.support.isolated import loopback_only, running
from trueroll.chat import Tokenizer

TRUEROLL = [sys.executable, "-m", "trueroll"]


class Case(NamedTuple):
    workload: Agent | Rlvr
    peers: tuple[str, ...]
    upstream: dict = {}  # Arguments of FakeUpstream.


CASES = {
    "agent": Case(Agent(), ("rllm", "proxy")),
    "agent-streamed": Case(Agent(stream=True, clients=16), ("rllm", "proxy")),
    "rlvr": Case(Rlvr(), ("proxy",)),
    "rlvr-masks": Case(Rlvr(), ("proxy",), {"masks": True}),
    "sglang": Case(Rlvr(), ("proxy",), {"kind": "sglang"}),
    "sglang-masks": Case(Rlvr(), ("proxy",), {"kind": "sglang", "masks": True}),
}
# These run only when they are named.
MORE_CASES = {
    "agent-masks": Case(Agent(), (), {"masks": True}),
    "responses": Case(Agent(protocol=Responses), ()),
    "messages": Case(Agent(protocol=Messages), ()),
    "tiny": Case(Rlvr(tokens=8, requests=30), ("proxy",)),
    "top-logprobs": Case(Rlvr(top_logprobs=5, requests=1), ("proxy",)),
    "experts": Case(Rlvr(requests=2), ("proxy",), {"experts": True}),
    "no-interval": Case(Rlvr(clients=8, requests=1), ("proxy",), {"takes_interval": False}),
}
COLLECT_CASES = {"collect": False, "collect-masks": True}


class Gateway(NamedTuple):
    name: str
    url: str
    pid: int

    def episode_url(self, number):
        paths = {"trueroll": f"/episodes/{number}", "rllm": f"/sessions/{number}", "proxy": ""}
        return self.url + paths[self.name]


def cpu_seconds(pid):
    """Of a process and its living descendants."""
    children = [
        int(child)
        for path in Path(f"/proc/{pid}/task").glob("*/children")
        for child in path.read_text().split()
    ]
    clock = ~pid << 3 | 2  # What clock_getcpuclockid(3) returns.
    return time.clock_gettime(clock) + sum(map(cpu_seconds, children))


def write_model(folder):
    """Qwen3's chat template over SmolLM2's vocabulary."""
    write_tokenizer(folder, "qwen3", smol=True, eos_token="<|im_end|>")
    config = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": LAYERS, "num_experts_per_tok": EXPERTS_PER_TOKEN}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


async def wait_until_up(http, url, process, log):
    while True:
        assert process.poll() is None, log.read_text()
        with suppress(aiohttp.ClientConnectionError):
            async with http.get(f"{url}/health"):
                return
        await asyncio.sleep(0.1)


@asynccontextmanager
async def started(name, fake, http, options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    store, log = options.folder / f"{name}-{port}.db", options.folder / f"{name}-{port}.log"
    if name == "trueroll":
        command = [*TRUEROLL, "serve", options.model, "--upstream", fake.url]
        command += ["--port", port, "--record", store, *["--return-sampling-mask"] * fake.masks]
    elif name == "rllm":
        command = [options.rllm, "-m", "rllm_model_gateway", "--host", "127.0.0.1", "--port", port]
        command += ["--worker", f"{fake.url}/v1", "--db-path", store, "--log-level", "warning"]
    else:
        command = [sys.executable, Path(__file__).with_name("gateways") / "proxy.py", port, fake.url]
    with running(command, log) as process:
        await wait_until_up(http, url := f"http://127.0.0.1:{port}", process, log)
        yield Gateway(name, url, process.pid)


async def serving_rates(case, script, options):
    names = [name for name in ("trueroll", *case.peers) if name != "rllm" or options.rllm]
    workload = replace(
        case.workload, clients=2 if options.quick else options.clients or case.workload.clients
    )
    warm_up = replace(workload, clients=2, **{"turns": 8} if isinstance(workload, Agent) else {"requests": 1})
    async with AsyncExitStack() as stack:
        fake = await stack.enter_async_context(FakeUpstream(script, **{"kind": "vllm"} | case.upstream))
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        gateways = [await stack.enter_async_context(started(name, fake, http, options)) for name in names]
        for gateway in gateways:
            await warm_up.run(http, gateway, fake)
        rates = {name: [] for name in names}
        for _ in range(options.rounds):
            for gateway in gateways:
                before = cpu_seconds(gateway.pid)
                tokens = await workload.run(http, gateway, fake)
                rates[gateway.name].append(tokens / (cpu_seconds(gateway.pid) - before))
    return rates


async def collect_rates(masks, script, options):
    """RLVR's lengths, and 8 samples to a task. The time to start, that of a run of one task, is left out."""

    async def seconds_for(num_tasks, fake):
        tasks = options.folder / "tasks.jsonl"
        tasks.write_text(
            "".join(json.dumps({"prompt": script.text(1000), "answer": "7"}) + "\n" for _ in range(num_tasks))
        )
        rows = Path(tempfile.mkdtemp(dir=options.folder)) / "rows.jsonl"
        command = [*TRUEROLL, "collect", tasks, "--model", options.model, "--upstream", fake.url]
        command += ["--out", rows, "-n", 8, "--max-tokens", 2000, "--reward", "contains"]
        command += ["--top-k", 20] * masks
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        with running(command, log := options.folder / "collect.log") as process:
            assert await asyncio.to_thread(process.wait) == 0, log.read_text()
        assert rows.read_bytes().count(b"\n") == 8 * num_tasks
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    num_tasks, rates = 4 if options.quick else 32, []
    async with FakeUpstream(script, "vllm", masks=masks) as fake:
        for _ in range(options.rounds):
            seconds = await seconds_for(1 + num_tasks, fake) - await seconds_for(1, fake)
            rates.append(num_tasks * 8 * 2000 / seconds)
    return {"trueroll": rates}


async def measure(options):
    script = Script(Tokenizer.load(options.model))
    print(
        f"{'tokens per CPU second':<22}{'trueroll':>10}{'rllm':>10}{'proxy':>10}{'of rllm':>9}{'of proxy':>9}"
    )
    for name in options.cases or [*CASES, *COLLECT_CASES]:
        if name in COLLECT_CASES:
            rates = await collect_rates(COLLECT_CASES[name], script, options)
        else:
            rates = await serving_rates((CASES | MORE_CASES)[name], script, options)
        medians = {gateway: statistics.median(rounds) for gateway, rounds in rates.items()}
        line = f"{name:<22}"
        for gateway in ("trueroll", "rllm", "proxy"):
            line += f"{medians[gateway]:>10,.0f}" if gateway in medians else " " * 10
        for peer in ("rllm", "proxy"):
            line += f"{medians['trueroll'] / medians[peer]:>9.2f}" if peer in medians else " " * 9
        print(line.rstrip(), flush=True)


if __name__ == "__main__":
    known = [*CASES, *COLLECT_CASES, *MORE_CASES]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"Of {', '.join(known)}.")
    parser.add_argument("--rllm", metavar="PYTHON", help="A Python that has rllm-model-gateway.")
    parser.add_argument("--clients", type=int, help="At once. Default: 32, or 16 that stream.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="A smoke run at a small size.")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(known):
        parser.error(f"There is no case {min(unknown)}. Choose from {', '.join(known)}.")
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        arguments.folder = Path(folder)
        arguments.model = write_model(arguments.folder / "model")
        with loopback_only():
            uvloop.run(measure(arguments))
