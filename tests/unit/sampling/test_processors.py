"""Custom logits processors: the batch-update contract, state, failures and loading."""

import asyncio
import logging
import subprocess
import sys
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest

from tests.support.engines import Hold, all_bits, prompt, seeded, small_engine
from trueroll import Engine, LogitsProcessor, Request, Sample
from trueroll.core import BackendError, RequestError
from trueroll.sampling import AdapterLogitsProcessor, MoveDirectionality, ThinkingBudget, process_dict_updates

CROWD = [
    Request(
        prompt(10 + 7 * i, i),
        seeded(n=1 + i % 3, max_tokens=3 + 11 * (i % 5), extra_args={"ban": i % 4}),
        priority=-(i % 2),
    )
    for i in range(9)
]
latest = deque(maxlen=1)  # The processor that an engine made last.
CRAMPED = {"kv_cache_tokens": 192, "max_num_seqs": 5, "max_num_batched_tokens": 8}


class Counting(AdapterLogitsProcessor):
    """Forces id 2 on its sixth call, by a count that the ids cannot tell."""

    def __init__(self, config):
        super().__init__(config)
        self.calls = []
        latest.append(self)

    def new_req_logits_processor(self, params):
        self.calls.append(calls := [])

        def count(output_ids, logits):
            calls.append(len(output_ids))
            logits[2] = 1e4 if len(calls) == 6 else -np.inf
            return logits

        return count


class BatchCounting(LogitsProcessor):
    """The same, written for the batch."""

    def __init__(self, config):
        self.rows, self.calls = {}, []
        latest.append(self)

    def update_state(self, batch_update):
        process_dict_updates(self.rows, batch_update, self.new_state)

    def new_state(self, params, prompt_ids, output_ids):
        self.calls.append([])
        return self.calls[-1], output_ids

    def apply(self, logits):
        for row, (calls, output_ids) in self.rows.items():
            calls.append(len(output_ids))
            logits[row, 2] = 1e4 if len(calls) == 6 else -np.inf
        return logits


class Strict(LogitsProcessor):
    """Follows the contract to the letter, and bans ids that depend on each row's own request and output."""

    def __init__(self, config):
        self.rows, self.seen, self.limit = {}, Counter(), config.max_num_seqs
        latest.append(self)

    def update_state(self, update):
        self.seen["quiet"] += update is None
        if update is None:
            return
        assert not set(update.removed) & {row for row, *_ in update.added}
        for row in update.removed:
            del self.rows[row]
        for row, params, _, output_ids in update.added:
            self.rows[row] = (params.extra_args or {}, output_ids)
        for a, b, direction in update.moved:
            if direction is MoveDirectionality.SWAP:
                self.rows[a], self.rows[b] = self.rows[b], self.rows[a]
            else:
                self.rows[b] = self.rows.pop(a)
        self.seen.update(
            [direction.name for *_, direction in update.moved] + ["removed"] * len(update.removed)
        )
        assert sorted(self.rows) == list(range(update.batch_size)) and update.batch_size <= self.limit
        if any(arguments.get("fault") == "update" for arguments, _ in self.rows.values()):
            raise KeyError("planted")

    def apply(self, logits):
        assert logits.shape == (len(self.rows), 203) and logits.dtype == np.float32
        result = logits.copy()
        for row, (arguments, output_ids) in self.rows.items():
            result[row, (arguments.get("ban", 0) + sum(output_ids)) % 4 :: 4] = -np.inf
            if len(output_ids) == 2 and (fault := arguments.get("fault")):
                result[row] = {"empty": -np.inf, "nan": np.nan}[fault]
        return result


class Faulty(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params):
        fault = (params.extra_args or {}).get("fault")
        if fault == "start":
            raise KeyError("planted")
        if fault == "harmless":
            return lambda output_ids, logits: logits
        return {"call": lambda output_ids, logits: 1 / 0, "none": lambda output_ids, logits: None}.get(fault)

    @classmethod
    def validate_params(cls, params):
        if (params.extra_args or {}).get("fault") == "invalid":
            raise ValueError("fault is invalid")


class KeepsBestTwo(LogitsProcessor):
    def __init__(self, config):
        self.updates, self.inputs = 0, []
        latest.append(self)

    def is_argmax_invariant(self):
        return True

    def update_state(self, batch_update):
        self.updates += 1

    def apply(self, logits):
        self.inputs.append(logits.copy())
        return np.where(logits >= np.sort(logits)[:, -2:-1], logits, -np.inf)


@pytest.mark.parametrize("processor", [Counting, BatchCounting])
def test_state_survives_chunked_prefill_and_preemption(tiny_model, processor):
    request = Request(prompt(50), seeded(n=2, ignore_eos=False))

    async def preempt_after_three_tokens(engine):
        hold, scheduler = Hold.after_tokens(engine, 6), engine.loop.scheduler
        task = asyncio.create_task(engine.complete(request))
        await hold.wait()
        engine.loop.post(lambda: scheduler.preempt(scheduler.running[0]))
        return await task

    with small_engine(tiny_model, logits_processors=[processor]) as engine:
        undisturbed = engine.generate(request)
    flags = {"max_num_batched_tokens": 8, "enable_prefix_caching": False}
    with small_engine(tiny_model, logits_processors=[processor], **flags) as engine:
        samples = asyncio.run(preempt_after_three_tokens(engine))
        assert (engine.stats().preemptions, engine.stats().prefilled_tokens) == (1, 100)
        assert latest[-1].calls == [list(range(6))] * 2
    assert [sample.token_ids[5:] for sample in samples] == [[2]] * 2
    assert all_bits(samples) == all_bits(undisturbed)


def test_rows_follow_their_samples_and_scoring_replays_them(tiny_model):
    async def arrive_one_by_one(engine):
        tasks = []
        for request in CROWD:
            tasks.append(asyncio.create_task(engine.complete(request)))
            await engine.abort([])
        return [sample for group in await asyncio.gather(*tasks) for sample in group]

    with small_engine(tiny_model, logits_processors=[Strict], max_num_seqs=1) as engine:
        alone = engine.generate(CROWD)
    with small_engine(tiny_model, logits_processors=[Strict], **CRAMPED) as engine:
        assert all_bits(engine.generate(CROWD)) == all_bits(alone)
        assert all_bits(asyncio.run(arrive_one_by_one(engine))) == all_bits(alone)
        requests = [request for request in CROWD for _ in range(request.params.n)]
        scored = engine.score_batch(zip(requests, [sample.token_ids for sample in alone], strict=True))
        assert (+latest[-1].seen).keys() == {"quiet", "removed", "UNIDIRECTIONAL", "SWAP"}
    assert all_bits(scored) == all_bits(alone)
    assert all(
        token % 4 != sum(alone[0].token_ids[:t]) % 4
        for t, row in enumerate(alone[0].sampling_mask)
        for token in row
    )


def test_raw_logprobs_are_taken_before_processors(tiny_model):
    params = seeded(logprobs_mode="raw_logprobs", logprobs=5)
    with small_engine(tiny_model, logits_processors=[Strict]) as engine:
        (sample,) = engine.generate(prompt(9), params)
    with small_engine(tiny_model) as engine:
        plain = engine.score(prompt(9), sample.token_ids, params)
    assert (sample.logprobs, sample.alternatives) == (plain.logprobs, plain.alternatives)
    assert sample.mask != plain.mask


def test_an_argmax_invariant_processor_sees_temperature_and_never_a_greedy_batch(tiny_model):
    greedy = seeded(temperature=0, logprobs_mode="unfiltered_logprobs", max_tokens=4)
    with small_engine(tiny_model, logits_processors=[KeepsBestTwo]) as engine:
        (alone,) = engine.generate([5, 6], greedy)
        assert (latest[-1].updates, latest[-1].inputs) == (4, [])
        mixed, warm = engine.generate([[5, 6]] * 2, [greedy, seeded(temperature=0.7, top_p=1)])
        (raw,) = engine.logits([5, 6], [0])
        assert (latest[-1].inputs[0][1] == raw[0] / np.float32(0.7)).all()
    assert all_bits([mixed]) == all_bits([alone])
    with small_engine(tiny_model) as engine:
        assert all_bits([warm]) == all_bits(
            engine.generate([5, 6], seeded(temperature=0.7, top_k=2, top_p=1))
        )


@pytest.mark.parametrize(
    ("processor", "fault", "error", "words"),
    [
        (Strict, "apply", BackendError, "Strict failed: KeyError"),
        (Strict, "update", BackendError, "Strict failed: KeyError"),
        (Strict, "empty", RequestError, "no finite logit"),
        (Strict, "nan", RequestError, "NaN"),
        (Faulty, "start", BackendError, "Faulty failed: KeyError"),
        (Faulty, "call", BackendError, "Faulty failed: ZeroDivisionError"),
        (Faulty, "none", BackendError, "returned NoneType"),
        (Faulty, "invalid", RequestError, "fault is invalid"),
    ],
)
def test_a_request_whose_processor_fails_fails_alone(tiny_model, processor, fault, error, words):
    bad = Request(prompt(5), seeded(n=2, extra_args={"fault": fault}))

    async def streamed(engine):
        return Sample.gather([piece async for piece in engine.stream(bad)])

    async def run(engine):
        await engine.pause("keep")
        calls = [
            engine.agenerate(CROWD[:4]),
            engine.complete(bad),
            streamed(engine),
            engine.agenerate(CROWD[4:]),
        ]
        return await asyncio.gather(*calls, engine.resume(), return_exceptions=True)

    with small_engine(tiny_model, logits_processors=[processor]) as engine:
        before, *failures, after, _ = asyncio.run(run(engine))
        assert all_bits(before + after) == all_bits(engine.generate(CROWD))
        with pytest.raises(error, match=words):
            engine.generate(bad)
        assert (engine.failure(), engine.stats().kv_tokens_used) == (None, 0)
    assert all(isinstance(failure, error) and words in str(failure) for failure in failures)


def test_an_entry_point_loads_when_named_and_is_logged(tiny_model, tmp_path, monkeypatch, caplog):
    (package := tmp_path / "plugin-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[vllm.logits_processors]\nstrict = {__name__}:Strict\n")
    monkeypatch.syspath_prepend(tmp_path)
    with small_engine(tiny_model) as engine:
        assert engine.info.logits_processors == ()
    with (
        caplog.at_level(logging.INFO),
        small_engine(tiny_model, logits_processors=["strict", f"{__name__}:Faulty"]) as engine,
    ):
        assert engine.info.logits_processors == (f"{__name__}:Strict", f"{__name__}:Faulty")
    assert [message.split(":")[-1] for message in caplog.messages] == ["Strict.", "Faulty."]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("no_such_module:Thing", "cannot be imported.*no_such_module"),
        ("json:Thing", "cannot be imported.*Thing"),
        ("json:dumps", "is not a class"),
        ("unlisted", "no installed entry point"),
        (dict, "lacks a processor's methods"),
        (LogitsProcessor, "did not start"),
        (ThinkingBudget, "skip-tokenizer-init"),
    ],
)
def test_what_is_no_processor_is_refused(tiny_model, given, words):
    with pytest.raises(RequestError, match=words):
        small_engine(tiny_model, logits_processors=[given])


@pytest.mark.slow
def test_processors_written_for_vllm_run_unchanged(tiny_model):
    """In a process of its own, since it registers stand-ins for vLLM's modules."""
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "tests.support.vllm_check", tiny_model, "stand-ins"]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)


def test_stand_ins_fill_only_what_an_installed_vllm_lacks(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("SamplingParams = 'real'")
    script = """
import trueroll.sampling
trueroll.sampling.provide_vllm_modules()
from vllm import SamplingParams
from vllm.v1.sample.logits_processor import BatchUpdate
assert (SamplingParams, BatchUpdate) == ("real", trueroll.sampling.BatchUpdate)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("budget", [0, 3])
def test_the_thinking_budget_closes_the_block(tiny_chat_model, budget):
    with Engine(tiny_chat_model, threads=1, logits_processors=["trueroll.sampling:ThinkingBudget"]) as engine:
        assert engine.info.enforces_thinking_budget
        params = seeded(max_tokens=12, extra_args={"thinking_budget": budget})
        capped, unopened = engine.generate(["Why? <think>\n", "Why?"], params)
        free, plain = engine.generate(["Why? <think>\n", "Why?"], seeded(max_tokens=12))
        closing = engine.tokenizer.encode("</think>")
        assert capped.token_ids[: budget + len(closing)] == free.token_ids[:budget] + closing
        assert capped.sampling_mask[budget] == closing[:1] and len(capped.sampling_mask[-1]) > 1
        assert all_bits([unopened]) == all_bits([plain])
        resumed = [*capped.prompt_token_ids, *capped.token_ids[: budget + 1]]
        (rest,) = engine.generate(Request(resumed, params, output_start=len(capped.prompt_token_ids)))
        assert rest.token_ids[: 11 - budget] == capped.token_ids[budget + 1 :]
        with pytest.raises(RequestError, match="thinking_budget is 'x'"):
            engine.generate("Why?", seeded(extra_args={"thinking_budget": "x"}))


def test_a_processor_written_per_request_brings_only_its_own_rows_to_the_host(tiny_model, monkeypatch):
    with small_engine(tiny_model, logits_processors=[Faulty]) as engine:
        sampler, shapes = engine.model.device.sampler, []
        monkeypatch.setattr(sampler, "download", lambda array: shapes.append(array.shape) or array)
        params = [seeded(n=3), seeded(extra_args={"fault": "harmless"})]
        *others, own = engine.generate([[5], [5]], params)
    assert shapes == [(1, 203)] * 40
    assert all_bits([own]) == all_bits(others[:1])
