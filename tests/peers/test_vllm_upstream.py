"""Real vLLM on CPU as an upstream. TRUEROLL_VLLM_PYTHON names a Python that has it (0.32)."""

from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from tests.support.fake_upstream import request, run
from tests.support.gateways import assert_contiguous, converse, finished, gateway, turns_of
from tests.support.isolated import kill
from tests.support.operating import load_weights, pause, reset_prefix_cache, resume, set_weight_version
from tests.support.tiny import SMOL
from tests.support.upstreams import Cable
from tests.support.vllm_server import PYTHON, URL
from trueroll.chat import call_grammar
from trueroll.core import BackendError, Grammar, Sample
from trueroll.gateway import PoolLimits, ServedModel, UpstreamPool

pytestmark = [pytest.mark.skipif(not PYTHON, reason="set TRUEROLL_VLLM_PYTHON"), pytest.mark.timeout(1500)]

MESSAGES = [{"role": "user", "content": "What is 2+2?"}]
OFF = {"type": "function", "function": {"name": "off"}}
# vLLM's bfloat16 logits are multiples of 1/8 here, so the gap of one token can be twice that.
MEAN_GAP = 0.1


@asynccontextmanager
async def pool_for(vllm, urls=(URL,), **options):
    model = ServedModel.load(SMOL, vllm.backend.tokenizer)
    async with aclosing(await UpstreamPool.open(urls, model, **options)) as pool:
        yield pool


def turn(vllm, **settings):
    return request(vllm.backend.tokenizer.render(MESSAGES), conversation={"messages": MESSAGES}, **settings)


def mean_gap(vllm, samples, params, mode):
    gaps = [
        np.subtract(
            one.logprobs,
            vllm.backend.score(
                one.prompt_token_ids, one.token_ids, replace(params, logprobs_mode=mode)
            ).logprobs,
        )
        for one in samples
    ]
    return np.abs(np.concatenate(gaps)).mean()


@pytest.mark.parametrize("kind", [None, "chat"])
@run(seconds=600)
async def test_the_logprobs_belong_to_the_distribution_that_they_are_labelled_with(vllm, kind, caplog):
    caplog.set_level("INFO", "trueroll.gateway")
    async with pool_for(vllm, kind=kind) as pool:
        route = "/inference/v1/generate" if vllm.mode == "raw_logprobs" else "/v1/completions"
        route = "/v1/chat/completions" if kind else route
        assert f"{route} is " in caplog.text
        assert (pool.info.logprobs_mode, pool.info.max_model_len) == (vllm.mode, 512)
        assert "does not tokenize" not in caplog.text and not pool.info.returns_masks
        asked = turn(vllm, n=4, seed=0, temperature=1.6, logprobs=2)
        samples = await pool.complete(asked)
    other = "raw_logprobs" if vllm.mode == "processed_logprobs" else "processed_logprobs"
    gap, control = (mean_gap(vllm, samples, asked.params, mode) for mode in (vllm.mode, other))
    print(f"{route} {vllm.mode}: mean gap {gap:.3f}; against {other} {control:.3f}")
    assert gap < MEAN_GAP < control / 3
    assert len({tuple(one.token_ids) for one in samples}) == 4
    assert {len(position.top) for one in samples for position in one.alternatives} == {2}


@run(seconds=600)
async def test_settings_take_effect(vllm):
    decode = vllm.backend.tokenizer.decode
    async with pool_for(vllm) as pool:

        async def one(**settings):
            return (await pool.complete(turn(vllm, **{"temperature": 0} | settings)))[0]

        ended = await one(min_tokens=3, logit_bias={2: 100})
        assert (ended.token_ids[3:], ended.finish_reason) == ([2], "stop")
        assert ended.weight_versions == [("default", 0, len(ended.token_ids), None)]
        assert (await one(stop_token_ids=[ended.token_ids[1]])).token_ids == ended.token_ids[:2]
        assert (await one(stop=[decode(ended.token_ids[1:2])])).token_ids == ended.token_ids[:2]
        assert (await one(max_tokens=2, logit_bias={77: 100})).token_ids == [77, 77]
        assert (await one(max_tokens=2, allowed_token_ids=[78])).token_ids == [78, 78]
        assert decode((await one(grammar=Grammar("choice", '["pear"]'))).token_ids) == "pear<|im_end|>"
        assert (await one(max_tokens=1, priority=3)).token_ids == ended.token_ids[:1]
        forced = await one(grammar=call_grammar(vllm.backend.tokenizer, [OFF], parallel=False), max_tokens=40)
        assert decode(forced.token_ids).startswith('<tool_call>\n{"name": "off", "arguments": {')
        scored = await one(max_tokens=0, prompt_logprobs=1)
        assert [position.chosen.token_id for position in scored.prompt_logprobs[1:]] == list(
            scored.prompt_token_ids[1:]
        )
        (clamped,) = await pool.complete(request([100] * 510, max_tokens=None, ignore_eos=True))
        assert (len(clamped.token_ids), clamped.finish_reason) == (2, "length")


@run(seconds=600)
async def test_stock_vllm_ignores_the_required_prefix_and_is_caught(vllm):
    history = [*MESSAGES, {"role": "assistant", "content": "under"}, {"role": "user", "content": "Again."}]
    prompt = vllm.backend.tokenizer.render(MESSAGES)
    async with pool_for(vllm, kind="chat") as pool:
        canonical, drifted = (
            request(
                prompt,
                max_tokens=1,
                conversation={"messages": history, "required_prefix_token_ids": prompt + ids},
            )
            for ids in ([5941, 2], [419, 1223, 2])
        )
        assert (await pool.complete(canonical))[0].prompt_token_ids[len(prompt)] == 5941
        with pytest.raises(BackendError, match="does not begin with the earlier turns"):
            await pool.complete(drifted)


@run(seconds=600)
async def test_a_cut_stream_goes_on_from_the_ids_so_far(vllm, caplog):
    async with Cable(vllm) as cable, pool_for(vllm, [URL, cable.url]) as pool:  # The second goes first.
        asked, pieces = turn(vllm, max_tokens=24, ignore_eos=True, seed=1), []
        async for piece in pool.stream(asked):
            pieces.append(piece)
            if len(pieces) == 3:
                await cable.__aexit__()
        assert f"The upstream {cable.url} " in caplog.text
    sample = Sample.join(pieces)
    assert len(sample.token_ids) == 24 and mean_gap(vllm, [sample], asked.params, vllm.mode) < MEAN_GAP


@run(seconds=600)
async def test_a_pause_and_a_new_version_in_the_middle_of_a_sample(vllm):
    if vllm.mode != "raw_logprobs":
        pytest.skip("this one has no control routes")
    async with pool_for(vllm) as pool:
        asked, pieces = turn(vllm, max_tokens=24, ignore_eos=True, seed=1), []
        async for piece in pool.stream(asked):
            pieces.append(piece)
            if len(pieces) == 3:
                steps = [
                    await pause(pool, "recompute"),
                    await set_weight_version(pool, "7"),
                    await resume(pool),
                ]
                assert [result.message for (result,) in steps] == ["Done."] * 3
        sample = Sample.join(pieces)
        assert [span.version for span in sample.weight_versions] == ["default", "7"]
        assert len(sample.token_ids) == 24 and mean_gap(vllm, [sample], asked.params, vllm.mode) < MEAN_GAP
        (result,) = await load_weights(pool, "/no/such/checkpoint", "8")  # Stock vLLM cannot load from disk.
        assert not result.success and "no route" in result.message
        assert (await reset_prefix_cache(pool))[0].success
        assert (await pool.complete(turn(vllm, max_tokens=1)))[0].weight_versions[0].version == "7"


def test_the_commands(vllm, tmp_path):
    record, tasks, out = (tmp_path / name for name in ("record.jsonl", "tasks.jsonl", "out.jsonl"))
    with gateway(SMOL, "--upstream", URL, "--logprobs-mode", vllm.mode, "--record", record) as http:
        converse(http, "cats", temperature=1.3, seed=0)
    (turns,) = turns_of(record)
    assert len(turns) == 3
    assert_contiguous(turns)
    tasks.write_text('{"prompt": "What is 2+2?", "answer": "4"}\n')
    settings = ["-n", 4, "--top-k", 50, "--top-p", 0.95, "--max-tokens", 8, "--seed", 0]
    done = finished("collect", tasks, "--model", SMOL, "--out", out, "--upstream", URL, *settings)
    assert done.returncode == 0, done.stderr
    assert len(turns_of(out)) == 4 and vllm.mode in out.read_text()
    print(finished("verify", record, "--model", SMOL).stdout)


@run(seconds=600)
async def test_a_kill_ends_the_sample_as_aborted_with_its_tokens(vllm):
    async with pool_for(vllm, limits=PoolLimits(backoff=0.01)) as pool:
        asked, pieces = turn(vllm, max_tokens=200, ignore_eos=True, seed=1), []
        async for piece in pool.stream(asked):
            pieces.append(piece)
            if len(pieces) == 8:
                kill(vllm.process)
    sample = Sample.join(pieces)
    assert sample.finish_reason == "abort" and 8 <= len(sample.token_ids) < 200
    assert mean_gap(vllm, [sample], asked.params, vllm.mode) < MEAN_GAP
