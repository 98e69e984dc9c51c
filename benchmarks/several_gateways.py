"""Two gateways behind stock nginx against one alone, under weight updates. Needs Linux, root and nginx.

Each gateway gets gateway.py's AGENT workload, while a trainer updates the fake upstream through the same
URL as the agents use. Afterwards the stores are read: each episode must be one rewarded row with no fork, and
each token's label must name the weights that made it. The two set-ups take turns, and each figure is the
median of the rounds.
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop
from gateway import TRUEROLL, Gateway, cpu_seconds, wait_until_up, write_model
from gateways.trained import TrainedUpstream, logprob_under, update
from gateways.upstream import Script
from gateways.workloads import Agent

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.isolated import loopback_only, running
from tests.support.nginx import GATEWAY_PORTS, nginx
from trueroll.chat import Tokenizer
from trueroll.rollouts import read_rollouts

WARM_UP_TURNS = 8


class Tally(NamedTuple):
    tokens: int
    turns_across_updates: int


def checked_tally(store, turns):
    """Of the episodes of so many turns, which leaves out those of the warm-up."""
    tokens = across = 0
    for rollout in read_rollouts(store, arrays=True):
        assert rollout.reward == 1 and len(rollout.turns) in (turns, WARM_UP_TURNS), "an episode is not whole"
        for turn in rollout.turns:
            assert turn.fork is None, f"an episode has forked: {turn.fork}"
            labelled = [
                logprob_under(span.version)
                for span in turn.weight_versions
                for _ in range(span.start, span.end)
            ]
            assert labelled == list(turn.logprobs), "a token has a wrong label"
            if len(rollout.turns) == turns:
                tokens += len(labelled)
                across += len(turn.weight_versions) > 1
    return Tally(tokens, across)


async def train(http, url, stop, seconds_between):
    for version in itertools.count(1):
        await update(http, url, version)
        await asyncio.sleep(seconds_between)
        if stop.is_set():
            return version


async def rates_of(ports, script, options):
    """Each gateway's tokens per CPU second."""
    folder = Path(tempfile.mkdtemp(dir=options.folder))
    urls, stores = [f"http://127.0.0.1:{port}" for port in ports], [folder / f"{port}.db" for port in ports]
    workload = Agent(clients=options.clients * len(ports), turns=options.turns)
    async with AsyncExitStack() as stack:
        fake = await stack.enter_async_context(TrainedUpstream(script))
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        pids = []
        for port, url, store in zip(ports, urls, stores, strict=True):
            command = [*TRUEROLL, "serve", options.model, "--upstream", fake.url, "--port", port]
            command += ["--record", store, *(f"--peer={peer}" for peer in urls if peer != url)]
            process = stack.enter_context(running(command, log := store.with_suffix(".log")))
            await wait_until_up(http, url, process, log)
            pids.append(process.pid)
        front = Gateway("trueroll", stack.enter_context(nginx()) if len(ports) > 1 else urls[0], pid=0)
        await Agent(clients=4 * len(ports), turns=WARM_UP_TURNS).run(http, front, fake)

        before, stop = list(map(cpu_seconds, pids)), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            training = tasks.create_task(train(http, front.url, stop, options.seconds_between))
            tokens = await workload.run(http, front, fake)
            stop.set()
        seconds = [cpu_seconds(pid) - earlier for pid, earlier in zip(pids, before, strict=True)]
    tallies = [checked_tally(store, options.turns) for store in stores]
    assert sum(tally.tokens for tally in tallies) == tokens, "the stores lack tokens"
    across = sum(tally.turns_across_updates for tally in tallies)
    print(
        f"{len(ports)} gateways: {tokens:,} tokens and {training.result()} updates, which {across} turns "
        "crossed. No fork and no wrong label.",
        flush=True,
    )
    return [tally.tokens / used for tally, used in zip(tallies, seconds, strict=True)]


async def measure(options):
    script = Script(Tokenizer.load(options.model))
    rounds = [
        await rates_of(GATEWAY_PORTS[:1], script, options) + await rates_of(GATEWAY_PORTS, script, options)
        for _ in range(options.rounds)
    ]
    alone, *behind_nginx = map(statistics.median, zip(*rounds, strict=True))
    print(f"One gateway alone: {alone:,.0f} tokens per CPU second.")
    for rate in behind_nginx:
        print(f"One of two behind nginx: {rate:,.0f}, or {rate / alone:.0%}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--clients", type=int, default=32, help="For each gateway.")
    parser.add_argument("--turns", type=int, default=30, help=f"More than {WARM_UP_TURNS}.")
    parser.add_argument("--seconds-between", type=float, default=1.0, help="Between updates.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments.folder = Path(folder)
        arguments.model = write_model(arguments.folder / "model")
        with loopback_only():
            uvloop.run(measure(arguments))
