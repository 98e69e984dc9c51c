import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.chat_models import sample_of
from tests.support.scripted import ScriptedBackend
from trueroll.chat import TextStream, add_text
from trueroll.core import Request, Sample, SamplingParams

ANSWER = [369, 9617, 487, 19369, 198]  # ab, </, ans, >. and a newline


def streamed(tokenizer, replies, chunk=1, **settings):
    request = Request([1], SamplingParams(n=len(replies), **settings))
    backend = ScriptedBackend(replies, chunk=chunk)

    async def run():
        texts, pieces = [TextStream(tokenizer, request) for _ in replies], []
        async for piece in backend.stream(request):
            if texts[piece.index].stop_reason is None:  # This backend runs past a stop string.
                pieces.append(texts[piece.index].apply(piece))
        return pieces

    return asyncio.run(run())


@pytest.mark.parametrize("chunk", [1, 2, 5])
def test_a_stop_string_cuts_text_exactly_and_ids_after_its_token(smol, chunk):
    pieces = streamed(smol, [ANSWER, [369, 2]], chunk, stop=["</ans>"], top_k=2)
    first, second = Sample.gather(pieces)
    assert (first.text, first.token_ids, first.stop_reason) == ("ab", ANSWER[:4], "</ans>")
    assert (first.finish_reason, len(first.logprobs), len(first.mask)) == ("stop", 4, 4)
    assert (second.text, second.token_ids, second.stop_reason) == ("ab", [369, 2], None)
    assert not any("<" in piece.text for piece in pieces)


@pytest.mark.parametrize(
    ("ids", "settings", "text", "count"),
    [
        (ANSWER, {"stop": ["</ans>"], "include_stop_str_in_output": True}, "ab</ans>", 4),
        (ANSWER, {"stop": ["b</ans>", "/a"]}, "ab<", 3),
        (ANSWER[:3], {"stop": ["</ans>"]}, "ab</ans", 3),
        (ANSWER * 2, {"stop": ["</ans>"], "min_tokens": 4}, "ab</ans>.\nab", 9),
        (ANSWER, {"stop": ["</ans>"], "min_tokens": 3}, "ab", 4),
        ([369, 198], {"stop_token_ids": [198]}, "ab", 2),
        ([369, 1, 2], {"skip_special_tokens": False}, "ab<|im_start|>", 3),
        ([369, 2], {"skip_special_tokens": False, "include_stop_str_in_output": True}, "ab<|im_end|>", 2),
        ([], {}, "", 0),
    ],
)
def test_text_settings(smol, ids, settings, text, count):
    (sample,) = Sample.gather(streamed(smol, [ids], **settings))
    assert (sample.text, sample.token_ids) == (text, ids[:count])


@given(st.lists(st.integers(0, 400), max_size=30))
def test_streamed_text_equals_a_whole_decode_even_for_broken_characters(smol, ids):
    stream = TextStream(smol, Request([1]))
    assert "".join(map(stream.push, ids)) + stream.finish() == smol.decode(ids, skip_special_tokens=True)


@given(
    st.text("ab日 ", max_size=20), st.lists(st.text("ab日", min_size=1, max_size=4), min_size=1, max_size=3)
)
def test_the_first_stop_string_to_be_completed_ends_the_text(smol, text, stops):
    sample = Sample.join(streamed(smol, [smol.encode(text)], stop=stops))
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert sample.text == (text[: min(ends)[1]] if ends else text)


def test_a_split_character_arrives_once_also_across_a_resume(smol):
    ids = smol.encode("a🙂b")
    assert len(ids) > 3
    assert [piece.text for piece in streamed(smol, [ids]) if piece.text] == ["a", "🙂", "b"]
    first = add_text(sample_of(ids[:2], "abort"), smol, Request([1]))
    second = add_text(sample_of(ids[2:], "length"), smol, Request([1, *ids[:2]], output_start=1))
    assert (first.text, second.text) == ("a", "🙂b")


def test_a_stop_string_may_begin_before_a_resume(smol):
    request = Request([1, *ANSWER[:2]], SamplingParams(stop=["</ans>"]), output_start=1)
    stopped = add_text(sample_of(ANSWER[2:], "length"), smol, request)
    assert (stopped.text, stopped.token_ids, stopped.finish_reason) == ("", ANSWER[2:4], "stop")
    assert add_text(sample_of([369], "length"), smol, request).text == "ab"


def test_a_stop_string_is_found_when_the_backend_does_not_say_why_it_stopped(smol):
    sample = add_text(sample_of(ANSWER[:4], "stop"), smol, Request([1], SamplingParams(stop="</ans>")))
    assert (sample.text, sample.stop_reason) == ("ab", "</ans>")
