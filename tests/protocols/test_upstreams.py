"""trueroll's own server as an upstream of each kind. It is bit-exact, so the pool's samples must be too."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from typing import get_args

import pytest

from tests.support.engines import Hold
from tests.support.fake_upstream import request, run
from tests.support.operating import load_weights
from tests.support.tiny import write_tiny_model
from tests.support.upstreams import Cable, gateway, key_homed_at, upstream
from trueroll import Engine
from trueroll.core import Grammar, LogprobsMode, Sample

MESSAGES = [{"role": "user", "content": "Name a prime."}]
KINDS = ["vllm", "completions", "sglang", "dynamo", "chat"]


@pytest.fixture(scope="module")
def server(tiny_chat_model):
    with upstream(tiny_chat_model) as server:
        yield server


def turn(server, pool, **settings):
    prompt = server.backend.tokenizer.render(MESSAGES)
    settings = {"seed": 3, "top_k": 20, "convention": pool.info.convention} | settings
    return request(prompt, conversation={"messages": MESSAGES}, **settings)


def directly(server, asked):
    return server.backend.generate(list(asked.prompt_ids), asked.params)[0]


def essentials(sample):
    spans = [span[:3] for span in sample.weight_versions]
    return list(sample.prompt_token_ids), sample.token_ids, sample.logprobs, sample.finish_reason, spans


@pytest.mark.parametrize("kind", KINDS)
@run
async def test_the_pool_returns_the_engines_own_bits(server, kind):
    cases = [
        {},
        {"temperature": 0},
        {"top_k": 0},
        {"top_k": 0, "top_p": 0.001},
        {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3, "presence_penalty": 1},
        {"grammar": Grammar("choice", '["1+1", "a.b"]')},
        {"grammar": Grammar("json_schema", '{"enum": [10, 20]}')},
    ]
    async with gateway(kind, server) as pool:
        assert (pool.info.logprobs_mode, pool.info.bit_exact) == ("processed_logprobs", False)
        masks = kind in ("vllm", "sglang")
        for settings in cases[
            : 5 if kind == "dynamo" else None
        ]:  # Our server lacks Dynamo's guided_* fields.
            asked = turn(server, pool, **settings)
            want = directly(server, asked)
            for got in (*await pool.complete(asked), Sample.join([one async for one in pool.stream(asked)])):
                assert essentials(got) == essentials(want), settings
                assert got.drawn_logprobs == want.drawn_logprobs
                assert got.sampling_mask == (want.sampling_mask if masks else None)
        stop = want.token_ids[0]
        (got,) = await pool.complete(replace(asked, params=replace(asked.params, stop_token_ids=[stop])))
        assert (got.token_ids, got.finish_reason, got.stop_reason) == ([stop], "stop", stop)
        assert len({tuple(one.token_ids) for one in await pool.complete(turn(server, pool, n=4))}) == 4


@pytest.mark.parametrize("kind", ["vllm", "completions", "sglang", "chat"])
@run
async def test_alternatives_and_prompt_logprobs_pass_through(server, kind):
    def scores(positions):
        return [
            one and [candidate[:2] for candidate in (one.chosen, *one.top, *one.named)] for one in positions
        ]

    extra = {"logprobs_mode": "unfiltered_logprobs", "logprob_token_ids": [7], "return_mask_logprobs": True}
    async with gateway(kind, server) as pool:
        settings = {"logprobs": 2, "prompt_logprobs": 2, "prompt_logprobs_start": 4} | (
            extra if kind == "sglang" else {}
        )
        for count in (3, 0):
            asked = turn(server, pool, max_tokens=count, **settings)
            (got,), want = await pool.complete(asked), directly(server, asked)
            assert essentials(got) == essentials(want)
            assert scores(got.alternatives) == scores(want.alternatives or [])
            assert scores(got.prompt_logprobs) == scores(want.prompt_logprobs)
            if kind == "sglang" and count:
                assert got.mask.logprobs.tolist() == want.mask.logprobs.tolist()


@pytest.mark.parametrize("mode", get_args(LogprobsMode))
@run
async def test_the_probe_finds_the_distribution_of_the_logprobs(tiny_chat_model, mode):
    with upstream(tiny_chat_model, mode) as server:
        async with gateway("vllm", server) as pool:
            (got,) = await pool.complete(turn(server, pool))
    assert pool.info.logprobs_mode == got.logprobs_mode == mode
    assert (got.drawn_logprobs is not None) == pool.info.returns_masks == (mode == "processed_logprobs")


@pytest.mark.parametrize("kind", ["vllm", "sglang", "dynamo"])
@run
async def test_a_sample_that_moves_ends_as_if_it_had_not(server, tiny_chat_model, kind):
    with upstream(tiny_chat_model) as doomed:
        async with Cable(doomed) as cable, gateway(kind, cable, server) as pool:
            asked = turn(server, pool, max_tokens=12, affinity_key=await key_homed_at(pool, doomed))
            Hold.after_tokens(doomed.backend, 5)
            pieces, before = [], server.backend.stats().generated_tokens
            async for piece in pool.stream(asked):
                pieces.append(piece)
                if sum(len(one.token_ids) for one in pieces) == 5:
                    await cable.__aexit__()
    assert server.backend.stats().generated_tokens - before == 7
    assert essentials(Sample.join(pieces)) == essentials(directly(server, asked))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@run
async def test_an_update_passes_to_every_upstream(tiny_chat_model, tmp_path, kind):
    checkpoint = write_tiny_model(tmp_path, seed=1, tokenizer=True)
    with ExitStack() as stack:
        servers = [stack.enter_context(upstream(tiny_chat_model)) for _ in range(2)]
        fresh = stack.enter_context(Engine(checkpoint, threads=1))
        async with gateway(kind, *servers) as pool:
            assert [one.success for one in await load_weights(pool, str(tmp_path / "none"), "6")] == [
                False
            ] * 2
            assert pool.info.weight_version == "default"

            asked = turn(servers[0], pool, max_tokens=12, affinity_key=await key_homed_at(pool, servers[0]))
            before = directly(servers[0], asked)
            hold = Hold.after_tokens(servers[0].backend, 5)
            running = asyncio.create_task(pool.complete(asked))
            await hold.wait()
            assert [one.success for one in await load_weights(pool, checkpoint, "7")] == [True] * 2
            (got,) = await running
        assert [server.backend.info.weight_version for server in servers] == ["7", "7"]
        assert [span[:3] for span in got.weight_versions] == [("default", 0, 5), ("7", 5, 12)]
        assert got.logprobs[:5] == before.logprobs[:5]
        rescored = fresh.score([*asked.prompt_ids, *got.token_ids[:5]], got.token_ids[5:], asked.params)
        assert got.logprobs[5:] == rescored.logprobs
