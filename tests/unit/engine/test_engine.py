"""The Python API: what goes in, what stops a sample, and what is refused."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support.engines import all_bits, prompt, seeded, small_engine
from tests.support.tiny import write_tiny_model
from trueroll import Engine, Request, Sample, SamplingParams
from trueroll.core import ContextLengthError, Grammar, RequestError
from trueroll.core.request import CheckedIds
from trueroll.devices import base
from trueroll.host.resources import Room


@pytest.fixture(scope="module")
def engine(tiny_model):
    with small_engine(tiny_model, max_model_len=400) as engine:
        yield engine


@pytest.fixture(scope="module")
def chat(tiny_chat_model):
    with Engine(tiny_chat_model, threads=1) as engine:
        yield engine


def test_every_form_of_a_prompt_gives_the_same_samples(chat):
    messages = [{"role": "user", "content": "Ping"}]
    ids, params = chat.tokenizer.render(messages), seeded(n=2, max_tokens=5)
    expected = chat.generate(Request(ids, params))
    forms = [messages, chat.tokenizer.decode(ids), ids, tuple(ids), np.array(ids)]
    for form in forms:
        assert all_bits(chat.generate(form, params)) == all_bits(expected)
    assert all_bits(asyncio.run(chat.agenerate(forms, params))) == all_bits(expected) * len(forms)
    assert expected[0].text == chat.tokenizer.decode(expected[0].token_ids, skip_special_tokens=True)


def test_without_a_tokenizer_the_bits_are_the_same(chat, tiny_chat_model):
    with small_engine(tiny_chat_model) as bare:
        (sample,) = bare.generate([5, 6], seeded(max_tokens=5))
    assert sample.text is None
    assert all_bits([sample]) == all_bits(chat.generate([5, 6], seeded(max_tokens=5)))


def test_a_stop_string_ends_the_ids_at_the_token_that_completes_it(chat):
    async def streamed(params):
        return Sample.gather([piece async for piece in chat.astream("Hi", params)])

    (whole,) = chat.generate("Hi", seeded(max_tokens=12))
    before, inside = chat.tokenizer.decode(whole.token_ids[:4]), chat.tokenizer.decode(whole.token_ids[4:6])
    params = seeded(max_tokens=12, stop=[inside[1:-1]])
    generated = chat.stats().generated_tokens
    for (sample,) in (chat.generate("Hi", params), asyncio.run(streamed(params))):
        assert (sample.token_ids, sample.text) == (whole.token_ids[:6], before + inside[0])
        assert (sample.finish_reason, sample.stop_reason) == ("stop", inside[1:-1])
    assert chat.stats().generated_tokens == generated + 12


def test_an_id_that_the_tokenizer_lacks_is_valid(tmp_path):
    with Engine(write_tiny_model(tmp_path, tokenizer=True, vocab_size=49160), threads=1) as engine:
        (sample,) = engine.generate([49159], seeded(allowed_token_ids=[49155], max_tokens=2))
    assert (sample.token_ids, sample.text) == ([49155, 49155], "")


def test_every_eos_id_stops_and_generation_config_sets_nothing_else(tmp_path, engine):
    model = write_tiny_model(tmp_path)
    settings = {"eos_token_id": [2, 9], "temperature": 0.1, "top_k": 2, "repetition_penalty": 2}
    Path(model, "generation_config.json").write_text(json.dumps(settings))
    with small_engine(model) as other:

        def ending(token, **settings):
            params = SamplingParams(**{"logit_bias": {token: 99}, "max_tokens": 3} | settings)
            (sample,) = other.generate([5], params)
            assert sample.token_ids[-1] == token
            return len(sample.token_ids), sample.finish_reason, sample.stop_reason

        assert ending(2) == ending(2, max_tokens=1) == (1, "stop", None)
        assert ending(9) == (1, "stop", 9)
        assert ending(9, min_tokens=2) == (3, "stop", 9)
        assert ending(2, ignore_eos=True) == (3, "length", None)
        assert ending(7, ignore_eos=True, stop_token_ids=np.array([7, 8])) == (1, "stop", 7)
        neutral = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)
        assert all_bits(other.generate([5], neutral)) == all_bits(engine.generate([5], neutral))


def test_samples_differ_and_adjacent_seeds_share_none(engine):
    samples = engine.generate([[5, 6]] * 4, [seeded(seed=seed, n=8, max_tokens=12) for seed in (-1, 0, 1, 2)])
    assert len({tuple(sample.token_ids) for sample in samples}) == 32
    assert [sample.index for sample in samples] == [*range(8)] * 4


def test_an_unseeded_sample_reports_the_seed_that_repeats_it(engine):
    first, second = engine.generate([[5, 6]] * 2, seeded(seed=None))
    assert first.token_ids != second.token_ids
    assert engine.generate([5, 6], seeded(seed=first.seed)) == [first]


def test_masks_are_null_when_off_or_with_no_filter(engine):
    on, off, unfiltered = engine.generate(
        [[5]] * 3, [seeded(), seeded(return_sampling_mask=False), seeded(top_k=203, top_p=1)]
    )
    assert (off.mask, unfiltered.mask, off.logprobs) == (None, None, on.logprobs)
    assert all(token in row for token, row in zip(on.token_ids, on.sampling_mask, strict=True))


def test_prompt_logprobs_are_the_models_own_even_when_cached(engine):
    ids = prompt(400)
    expected = engine.score(ids[:1], ids[1:]).logprobs
    assert (
        engine.kernels.log_softmax(np.vstack([*engine.logits(ids[:1], ids[1:])]))[
            range(399), ids[1:]
        ].tolist()
        == expected
    )
    for start, cached in ((0, 0), (70, 64), (999, 384)):
        params = seeded(n=2, max_tokens=0, temperature=0.5, prompt_logprobs=0, prompt_logprobs_start=start)
        for sample in engine.generate(ids, params):
            found = [entry and entry.chosen.logprob for entry in sample.prompt_logprobs]
            assert found == [None] * min(start + 1, 400) + expected[start:]
            assert (sample.token_ids, sample.finish_reason, sample.cached_tokens) == ([], "length", cached)


def test_output_is_clamped_to_the_context(engine):
    for max_tokens in (None, 50):
        (sample,) = engine.generate(prompt(397), seeded(max_tokens=max_tokens))
        assert (len(sample.token_ids), sample.finish_reason) == (3, "length")


@pytest.mark.parametrize("flags", [{}, {"max_num_seqs": 3}, {"kv_cache_tokens": 96}], ids=str)
def test_a_group_prefills_its_prompt_once(tiny_model, flags):
    with small_engine(tiny_model, enable_prefix_caching=False, **flags) as engine:
        assert len(engine.generate(prompt(70), seeded(n=20, max_tokens=20))) == 20
        assert (engine.stats().prefilled_tokens, engine.stats().generated_tokens) == (70, 400)


def test_the_next_turn_reuses_the_last_under_the_same_salt_only(engine):
    (first,) = engine.generate(Request(prompt(40, 7), seeded(max_tokens=30), cache_salt="a"))
    turn = [*first.prompt_token_ids, *first.token_ids, 5]
    cached = [
        engine.generate(Request(turn, seeded(), cache_salt=salt))[0].cached_tokens
        for salt in ("a", "b", None)
    ]
    assert cached == [64, 0, 0]


def test_a_resumed_request_counts_its_earlier_output_towards_min_tokens(engine):
    params = SamplingParams(min_tokens=5, max_tokens=4, logit_bias={2: 99})
    (sample,) = engine.generate(Request([5, 6, 7, 8], params, output_start=1))
    assert (len(sample.token_ids), sample.finish_reason) == (3, "stop")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda e: e.generate([203]), "Token id 203 is out of vocabulary.*0 to 202"),
        (lambda e: e.generate([-1]), "prompt holds -1"),
        (lambda e: e.generate([1.0]), "prompt holds 1.0"),
        (lambda e: e.generate([]), "empty"),
        (lambda e: e.generate([[5], []]), "empty"),
        (lambda e: e.generate(7), "prompt is 7"),
        (lambda e: e.generate(prompt(400)), "context length is 400 tokens.*400 tokens.*--max-model-len"),
        (lambda e: e.generate([5], {"n": 2}), "set it to a SamplingParams"),
        (lambda e: e.generate([[5], [6]], [seeded()]), "2 prompts and 1 params"),
        (lambda e: e.generate(Request([5]), seeded()), "its own params"),
        (lambda e: e.generate([5], seeded(top_p=0)), "top_p is 0; set it to a number above 0"),
        (lambda e: e.generate([5], seeded(min_tokens=41)), "min_tokens is 41.*40"),
        (lambda e: e.generate([5], seeded(logit_bias={203: 1})), "in logit_bias"),
        (lambda e: e.generate([5], seeded(allowed_token_ids=[2], min_tokens=1)), "no finite logit"),
        (lambda e: e.generate([5], seeded(logit_bias={5: 3e38}, temperature=0.1)), "infinite"),
        (lambda e: e.generate("text"), "text or messages needs a tokenizer"),
        (lambda e: e.generate([5], seeded(stop="x")), r"\(stop\) needs a tokenizer"),
        (lambda e: e.generate([5], seeded(grammar=Grammar("regex", "a"))), r"\(grammar\) needs a tokenizer"),
        (lambda e: e.generate([5], seeded(extra_args={"budget": 1})), "'budget'.*--logits-processors"),
        (lambda e: e.generate(Request([5], lora_name="mine")), "adapter 'mine' is not loaded"),
        (lambda e: e.generate(Request([5], return_routed_experts=True)), "return_routed_experts"),
        (lambda e: e.score([5], [203]), "in output_ids"),
        (lambda e: e.score([203], [5]), "in prompt"),
        (lambda e: e.score(prompt(399), [5, 6]), "context length is 400 tokens.*401"),
        (lambda e: e.update_weights({}, running="later"), "running is 'later'"),
        (lambda e: e.update_weights({}, version=3), "version is 3"),
    ],
)
def test_a_bad_request_gets_its_value_and_the_remedy(engine, call, words):
    with pytest.raises(RequestError, match=words) as caught:
        call(engine)
    reads_as_overflow = "context length" in str(caught.value) or "max_tokens" in str(caught.value)
    assert reads_as_overflow == isinstance(caught.value, ContextLengthError)
    assert engine.failure() is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"max_model_len": 4096}, "max_model_len is 4096.*2048"),
        ({"max_num_seqs": 0}, "max_num_seqs is 0"),
        ({"max_num_batched_tokens": 1.5}, "max_num_batched_tokens is 1.5"),
        ({"logprobs_mode": "raw"}, "logprobs_mode is 'raw'.*raw_logprobs"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"chat_template": "x.jinja"}, "--chat-template needs a tokenizer"),
    ],
)
def test_a_bad_flag_gets_its_value_and_the_remedy(tiny_model, flags, words):
    with pytest.raises(RequestError, match=words):
        small_engine(tiny_model, **flags)


def test_the_pool_is_bounded_by_memory_and_bounds_the_prompt(tiny_model, engine, monkeypatch):
    monkeypatch.setattr(
        base, "available_memory", lambda: Room(200 * engine.model.kv_bytes_per_token, "a cap")
    )
    with (
        small_engine(tiny_model) as small,
        pytest.raises(ContextLengthError, match=r"100 tokens.*--kv-cache-tokens"),
    ):
        small.generate(prompt(100))
    with pytest.raises(RequestError, match=r"kv_cache_tokens is 201.*200"):
        small_engine(tiny_model, kv_cache_tokens=201)


def test_ids_that_replace_a_requests_checked_ones_are_checked(engine):
    ids = (5, 6, 7)
    request = Request(ids, checked=CheckedIds(ids, 2, 6))
    assert replace(request, priority=1).checked == (ids, 3, 7)
    with pytest.raises(RequestError, match="holds True"):
        replace(request, prompt_ids=(True, 6, 7))
    with pytest.raises(RequestError, match="203 is out of vocabulary"):
        engine.generate(replace(request, prompt_ids=(203, 6, 7)))
