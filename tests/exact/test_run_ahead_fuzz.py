"""Random arrivals, aborts and commands land among overlapped steps. No token's bits or label are wrong."""

import asyncio
import os
import random
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import bits, load_weights, prompt, seeded, small_engine
from tests.support.families import family_folder
from tests.support.invariants import check_invariants
from trueroll import Request
from trueroll.devices.cpu import CpuDevice

SEEDS = int(os.environ.get("TRUEROLL_FUZZ_SEEDS", "1"))  # Set it for a long run.
MODES = ["abort", "wait", "recompute", "keep"]
SETTINGS = [
    {},
    {"repetition_penalty": 1.4, "frequency_penalty": 0.5},
    {"logprobs": 2, "prompt_logprobs": 0},
    {"min_tokens": 3, "top_k": 0, "top_p": 1},
]


class Traffic:
    """Clients and a trainer, which act at random. A client's next turn finds the last one in the cache."""

    def __init__(self, engine, folders, rng):
        self.engine, self.folders, self.rng = engine, folders, rng
        self.prefixes = [prompt(length, seed) for length in (1, 3, 58, 63, 64, 122) for seed in (0, 1)]
        self.answered, self.steps_ahead = [], 0

    async def run(self, actions):
        loop = self.engine.loop

        def after_step():
            self.steps_ahead += loop.runner.is_ahead
            if not loop.runner.is_ahead:
                check_invariants(loop.scheduler)

        loop.after_step, clients = after_step, []
        for number in range(actions):
            choice = self.rng.random()
            if choice < 0.65:
                clients.append(asyncio.create_task(self.client(str(number))))
            elif choice < 0.8:
                await self.engine.abort([str(number - back) for back in self.rng.sample(range(8), 3)])
            elif choice < 0.85 and clients:
                self.rng.choice(clients[-4:]).cancel()
            else:
                await self.command()
            await asyncio.sleep(self.rng.choice([0, 0, 0.002]))
        for ended in await asyncio.gather(*clients, return_exceptions=True):
            assert not isinstance(ended, Exception), ended
        loop.after_step = None

    async def client(self, request_id):
        rng = self.rng
        params = seeded(
            seed=rng.randrange(4),
            n=rng.choice([1, 1, 3]),
            max_tokens=rng.choice([3, 4, 8, 14, 30]),
            stop_token_ids=rng.sample(range(203), rng.choice([0, 20, 60])),
            **rng.choice(SETTINGS),
        )
        ids, adapter = rng.choice(self.prefixes), rng.choice([None, None, "a"])
        for _ in range(rng.choice([1, 2, 3])):
            request = Request(ids, params, request_id=request_id, lora_name=adapter)
            samples = await self.engine.complete(request)
            self.answered += [(request, sample) for sample in samples]
            ids = [*ids, *rng.choice(samples).token_ids, *rng.choice([[], [7], [7, 8]])]

    async def command(self):
        engine, rng = self.engine, self.rng
        kind, mode = rng.randrange(6), rng.choice(MODES)
        if kind < 2:
            await load_weights(engine, rng.choice(self.folders), running=mode)
        elif kind == 2:
            await engine.pause(mode)
            await load_weights(engine, rng.choice(self.folders))
            await engine.resume()
        elif kind == 3:
            await asyncio.to_thread(engine.sleep, rng.randrange(2), running=mode)
            await asyncio.to_thread(engine.wake_up)
        elif kind == 4:
            await asyncio.to_thread(engine.release_kv)
        else:
            await engine.reset_prefix_cache(running=rng.random() < 0.5)


def check_sample(request, sample, references):
    """Each stretch of tokens is what the weights on its label give. Those from stale KV have no reference."""
    spans, length = sample.weight_versions, len(sample.token_ids)
    edges = [0, *(span.end for span in spans)]
    assert [(span.start, span.end) for span in spans] == list(pairwise(edges)) and edges[-1] == length
    fresh = length if sample.stale_kv_start is None else sample.stale_kv_start
    for span in (span for span in spans if span.start < fresh):
        end = min(span.end, fresh)
        alone = replace(request, params=replace(request.params, n=1), sample_index=sample.index)
        (scored,) = references[span.fingerprint].score_batch([(alone, sample.token_ids[:end])])
        assert scored.redrawn_ids[span.start :] == sample.token_ids[span.start : end]
        assert scored.logprobs[span.start :] == sample.logprobs[span.start : end]
        if len(spans) == 1 and end == length:
            assert bits(scored)[:4] == bits(sample)[:4]
    return fresh


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", ["gemma3", "mixtral", "qwen3_next"])
def test_random_traffic_changes_no_bit_and_leaks_no_page(monkeypatch, tmp_path, family, seed):
    rng, folders = random.Random(f"{family} {seed}"), [family_folder(family, number) for number in (0, 1)]
    flags = {
        "dtype": "int16",
        "lora_modules": {"a": write_adapter(tmp_path, folders[0], targets=("o_proj",))},
    }
    limits = {
        "kv_cache_tokens": rng.choice([320, 512, 4096]),
        "max_num_batched_tokens": rng.choice([23, 64, 512]),
        "max_num_seqs": rng.choice([3, 16]),
    }
    monkeypatch.setattr(CpuDevice, "runs_ahead", True)
    with small_engine(folders[0], **flags, **limits) as engine:
        traffic = Traffic(engine, folders, rng)
        asyncio.run(asyncio.wait_for(traffic.run(60), 300))
        engine.loop.call(check_invariants, engine.loop.scheduler)
        assert engine.stats().kv_tokens_used == 0 and not engine.loop.unanswered()
    assert traffic.steps_ahead

    monkeypatch.setattr(CpuDevice, "runs_ahead", False)
    with ExitStack() as stack:
        references = {}
        for folder in folders:
            own = stack.enter_context(
                small_engine(folder, device="cpu", enable_prefix_caching=False, **flags)
            )
            references |= {own.fingerprint(name): own for name in (None, "a")}
        assert sum(check_sample(request, sample, references) for request, sample in traffic.answered) > 20
