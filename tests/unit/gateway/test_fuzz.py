"""Spoilt streams of every kind end in one of our errors, or in a sample that is whole and well typed."""

import copy
import json
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from tests.support.fake_upstream import PROMPT, request, run
from tests.support.turns import places
from trueroll.core import TruerollError
from trueroll.gateway.clients.base import Profile
from trueroll.gateway.clients.chat import ChatClient
from trueroll.gateway.clients.connection import Connection, UnavailableError
from trueroll.gateway.clients.dynamo import DynamoClient
from trueroll.gateway.clients.sglang import SglangClient
from trueroll.gateway.clients.vllm import CompletionsClient, VllmClient

IDS, LOGPROBS, VOCABULARY = [9, 8], [-0.5, -0.25], 100
USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
SPANS = [{"version": "6", "start": 0, "end": 1}, {"version": "7", "start": 1, "end": 2}]
ODD = [None, True, -1, 0, 9, 1.5, 2**63, -1e300, 1e300, "", "9", "error", [], [[]], [9, 9], {}, {"a": 1}]


def entry(place):
    own = {"token_id": IDS[place], "logprob": LOGPROBS[place], "rank": 1}
    return own | {"top_logprobs": [dict(own), {"token": "token_id:4", "logprob": -2}]}


def ending(place):
    return {"finish_reason": "length", "stop_reason": None, "weight_versions": SPANS} if place else {}


def scores(place):
    return {"token_logprobs": [LOGPROBS[place]], "top_logprobs": [{"token_id:4": -2}]}


def generate(place):
    choice = {"token_ids": [IDS[place]], "logprobs": {"content": [entry(place)]}}
    return {"choices": [choice | {"sampling_mask": [[4, IDS[place]]]} | ending(place)], "usage": USAGE}


def completions(place):
    choice = {"token_ids": [IDS[place]], "logprobs": scores(place), "prompt_token_ids": PROMPT}
    return {"choices": [choice | ending(place)], "usage": USAGE}


def dynamo(place):
    lists = {"prompt_token_ids": PROMPT, "completion_token_ids": IDS, "completion_logprobs": LOGPROBS}
    nvext = {"completion_token_ids": [IDS[place]]} | ({"engine_data": lists} if place else {})
    return {"choices": [{"logprobs": scores(place)} | ending(place)], "nvext": nvext, "usage": USAGE}


def sglang(place):
    meta = {
        "completion_tokens": place + 1,
        "cached_tokens": 1,
        "finish_reason": {"type": "length", "status_code": None} if place else None,
        "weight_versions": SPANS,
        "output_token_logprobs": [[LOGPROBS[place], IDS[place], None]],
        "output_top_logprobs": [[[-2, 4, None]]],
        "output_token_sampling_mask": [[IDS[place], 4]],
        "output_token_sampling_logprobs": [[-0.5, -1]],
    }
    return {"output_ids": [IDS[place]], "meta_info": meta}


def chat():
    choice = {"token_ids": IDS, "logprobs": {"content": [entry(0), entry(1)]}, "message": {}} | ending(1)
    return {"choices": [choice], "prompt_token_ids": PROMPT, "usage": USAGE}


STREAMS = {
    kind: json.loads(json.dumps(events))  # No part is shared, so a change is in one place.
    for kind, events in {
        VllmClient: [generate(0), generate(1)],
        CompletionsClient: [completions(0), completions(1)],
        DynamoClient: [dynamo(0), dynamo(1)],
        SglangClient: [sglang(0), sglang(1)],
        ChatClient: [chat()],
    }.items()
}


class Wire(Connection):
    """Answers with `chunks`, cut just there; a socket would join them at will."""

    chunks = ()

    @asynccontextmanager
    async def _open(self, *_):
        async def iter_any():
            for chunk in self.chunks:
                yield chunk

        yield SimpleNamespace(content_type="text/event-stream", content=SimpleNamespace(iter_any=iter_any))


@asynccontextmanager
async def reader(kind):
    """A function from chunks to the reply that was read from them, and the error if there was one."""
    wire = Wire("http://unused.invalid")
    profile = Profile(model="m", vocab_size=VOCABULARY, returns_masks=kind in (VllmClient, SglangClient))
    client = kind(wire, profile)
    asked = request(
        max_tokens=2,
        top_k=2,
        logprobs=1,
        return_mask_logprobs=kind is SglangClient,
        conversation={"messages": []},
    )

    async def read(chunks):
        wire.chunks, reply = chunks, client.expect(asked)
        try:
            await client.fill(reply)
        except TruerollError as error:
            return reply, error
        assert_well_typed(reply)
        return reply, None

    try:
        yield read
    finally:
        await wire.aclose()


def assert_well_typed(reply):
    sample = reply.take()
    assert sample.finish_reason and type(sample.cached_tokens) is int and sample.cached_tokens >= 0
    assert list(sample.prompt_token_ids) == PROMPT or reply.prompt_ids
    assert all(type(token) is int and 0 <= token < VOCABULARY for token in sample.token_ids)
    assert all(type(logprob) is float and logprob <= 0 for logprob in sample.logprobs)
    for token, row in zip(sample.token_ids, sample.sampling_mask or (), strict=False):
        assert row.count(token) == 1
    for one in (one for position in sample.alternatives for one in (position.chosen, *position.top)):
        assert type(one.token_id) is int and one.token_id >= 0 and type(one.logprob) is float
        assert one.rank is None or type(one.rank) is int
    assert all(
        type(span.start) is type(span.end) is int and span.start <= span.end for span in reply.spans or ()
    )


def encoded(events, line_end="\n"):
    lines = [": keep-alive", *(f"data: {json.dumps(event)}" for event in events), "data: [DONE]"]
    return "".join(line + 2 * line_end for line in lines).encode()


@pytest.mark.parametrize("kind", STREAMS)
@run
async def test_every_value_of_a_stream_replaced_or_removed(kind):
    outcomes = set()
    async with reader(kind) as read:
        for *path, key in places(STREAMS[kind]):
            for value in (*ODD, ...):
                holder = events = copy.deepcopy(STREAMS[kind])
                for step in path:
                    holder = holder[step]
                holder.pop(key) if value is ... else holder.__setitem__(key, value)
                outcomes.add((await read([encoded(events)]))[1] is None)
    assert outcomes == {True, False}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("kind", STREAMS)
@run
async def test_a_stream_split_anywhere_is_the_same_and_cut_anywhere_a_prefix(kind, line_end):
    data = encoded(STREAMS[kind], line_end)
    async with reader(kind) as read:
        for place in range(len(data)):
            reply, error = await read([data[:place], data[place:]])
            assert (reply.ids, reply.logprobs, error) == (IDS, LOGPROBS, None)
            reply, error = await read([data[:place]])
            assert reply.ids == IDS[: len(reply.ids)]
            assert isinstance(error, UnavailableError) or (error, reply.ids) == (None, IDS)


@pytest.mark.parametrize("kind", STREAMS)
@run
async def test_random_bytes_in_a_stream(kind):
    rng, data, refused = random.Random(0), encoded(STREAMS[kind]), 0
    async with reader(kind) as read:
        for _ in range(500):
            place = rng.randrange(len(data))
            noise = rng.choice([rng.randbytes(2), b"\n", b"[" * 2000, b"9" * 400, b"e999", b"\\ud800", b""])
            refused += bool((await read([data[:place] + noise + data[place + rng.randrange(4) :]]))[1])
    assert 0 < refused < 500
