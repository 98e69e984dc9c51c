"""How evenly a gateway spreads agents' episodes over its upstreams, and how often their prefixes are cached.

    python benchmarks/placement.py [--against SRC] [--episodes N] [--upstreams N]

The episodes share a long system prompt, start one after another, and wait for a tool between their turns.
Each fake upstream caches every block of 16 ids that it has seen. `--against` is another checkout's `src`.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.fake_upstream import GENERATE, Fake
from tests.support.served import serve_process
from tests.support.tiny import write_tiny_model

BLOCK, TURNS, REPLY_TOKENS = 16, 8, 32
SYSTEM = " ".join(f"Rule {number}: keep the tests green." for number in range(100))
# An editable install's finder comes before PYTHONPATH, so both runs would measure the installed code.
SITECUSTOMIZE = """
import sys
from importlib.machinery import PathFinder
sys.meta_path.insert(0, PathFinder)
"""


class CachingUpstream(Fake):
    def __init__(self):
        super().__init__({GENERATE: self._reply, "/v1/models": {"data": [{"id": "m"}]}})
        self.blocks = set()
        self.turns = self.prompt_tokens = self.cached_tokens = 0

    async def _reply(self, body):
        prompt = body["token_ids"]
        ids = [1000 + index for index in range(body["sampling_params"]["max_tokens"])]
        if len(ids) == REPLY_TOKENS:  # The rest are the gateway's probes.
            self.turns += 1
            self.prompt_tokens += len(prompt)
            self.cached_tokens += BLOCK * sum(key in self.blocks for key in block_keys(prompt))
            await asyncio.sleep(0.3)
            self.blocks.update(block_keys(prompt + ids))
        logprobs = {"content": [{"token_id": token, "logprob": -1.5} for token in ids]}
        return {"choices": [{"index": 0, "token_ids": ids, "logprobs": logprobs, "finish_reason": "length"}]}


def block_keys(ids):
    key = 0
    for end in range(BLOCK, len(ids) + 1, BLOCK):
        yield (key := hash((key, *ids[end - BLOCK : end])))


async def play(session, index):
    rng = random.Random(index)
    await asyncio.sleep(0.1 * index)
    messages = [{"role": "system", "content": SYSTEM}]
    for _ in range(TURNS):
        words = 20 if len(messages) == 1 else 60
        messages.append({"role": "user", "content": " ".join(str(rng.randrange(100)) for _ in range(words))})
        body = {"model": "m", "messages": messages, "max_tokens": REPLY_TOKENS}
        async with session.post(f"/episodes/{index}/v1/chat/completions", json=body) as response:
            messages.append((await response.json())["choices"][0]["message"])
        await asyncio.sleep(rng.uniform(0.5, 2.5))
    (await session.post(f"/episodes/{index}/close", json={"reward": 1})).close()


async def measure(model, source, args):
    async with AsyncExitStack() as stack:
        upstreams = [await stack.enter_async_context(CachingUpstream()) for _ in range(args.upstreams)]
        flags = ["--upstream-model=m", *(f"--upstream={upstream.url}" for upstream in upstreams)]
        server = serve_process(model, *flags, PYTHONPATH=f"{source}:{model}")
        _, http, _ = await asyncio.to_thread(stack.enter_context, server)
        connector = aiohttp.TCPConnector(limit=0)
        session = aiohttp.ClientSession(str(http.base_url), connector=connector, raise_for_status=True)
        await stack.enter_async_context(session)
        await asyncio.gather(*(play(session, index) for index in range(args.episodes)))
    turns = [upstream.turns for upstream in upstreams]
    cached = sum(upstream.cached_tokens for upstream in upstreams)
    hits = cached / sum(upstream.prompt_tokens for upstream in upstreams)
    print(f"{source}: the busiest has {max(turns) / fmean(turns):.2f} times the mean, prefix hits {hits:.3f}")
    print(f"  Turns by upstream: {turns}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--against", type=Path)
    parser.add_argument("--episodes", type=int, default=128)
    parser.add_argument("--upstreams", type=int, default=8)
    args = parser.parse_args()
    if args.against and not (args.against / "trueroll").is_dir():
        parser.error(f"{args.against} has no trueroll package. Name a checkout's src folder.")
    with tempfile.TemporaryDirectory() as folder:
        model = str(write_tiny_model(folder, tokenizer=True, max_position_embeddings=8192))
        Path(model, "sitecustomize.py").write_text(SITECUSTOMIZE)
        for source in filter(None, (Path(__file__).parents[1] / "src", args.against)):
            asyncio.run(measure(model, source, args))


if __name__ == "__main__":
    main()
