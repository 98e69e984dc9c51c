"""One rule for resuming, as the server applies it to a chat that a pause has aborted."""

import asyncio
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from tests.support.scripted import NoControl, ScriptedBackend
from trueroll.core import Request, Routing, SamplingParams
from trueroll.server import Service, Settings

PROMPT = (5, 6)


class AbortsOnce(ScriptedBackend):
    """Its first reply ends as aborted. Request number i routes every position to expert i, if `routed[i]`."""

    def __init__(self, script, routed=(False, False), **info):
        super().__init__(script, chunk=99, **info)
        self.routed = routed

    def piece(self, request, index, ids, start, finish):
        attempt = len(self.requests) - 1
        experts = np.full((len(request.prompt_ids) + len(ids) - 1, 1, 1), attempt)
        piece = super().piece(request, index, ids, start, finish if attempt else "abort")
        return replace(piece, routed_experts=Routing(experts).encode() if self.routed[attempt] else None)


def held(backend, **settings):
    service = Service(backend, None, None, Settings(), NoControl())
    stream = service.generate([Request(PROMPT, SamplingParams(**settings))], streaming=False, hold=True)

    async def read():
        return [progress.whole async for progress in stream]

    with patch.object(service.control, "has_interrupted_since", return_value=True):
        [sample] = asyncio.run(read())
    assert sample.prompt_token_ids == PROMPT
    return sample


@pytest.mark.parametrize(
    ("settings", "info", "resumed"),
    [
        ({}, {}, True),
        ({"min_tokens": 3}, {}, True),
        ({"presence_penalty": 1}, {}, False),
        ({"presence_penalty": 1}, {"reads_output_start": True}, True),
        ({}, {"chat_only": True}, False),
    ],
)
def test_a_sample_goes_on_where_it_can_and_otherwise_starts_again(settings, info, resumed):
    backend = AbortsOnce([[7, 8], [9, 2]], **info)
    sample = held(backend, max_tokens=5, **settings)
    second = backend.requests[1]
    # A chat-only upstream refuses any output_start, so a fresh start must have none.
    expected = ([7, 8, 9, 2], (5, 6, 7, 8), 2, 3) if resumed else ([9, 2], PROMPT, None, 5)
    assert (sample.token_ids, second.prompt_ids, second.output_start, second.params.max_tokens) == expected


@pytest.mark.parametrize(
    ("first_is_routed", "ids", "experts"), [(True, [7, 8, 9, 2], [0, 0, 0, 1, 1]), (False, [9, 2], [1, 1, 1])]
)
def test_each_token_has_the_experts_of_the_pass_that_sampled_it(first_is_routed, ids, experts):
    sample = held(AbortsOnce([[7, 8], [9, 2]], (first_is_routed, True), returns_routed_experts=True))
    assert sample.token_ids == ids
    assert sample.routing == Routing(np.reshape(experts, (-1, 1, 1)))


@pytest.mark.parametrize(
    ("ids", "ending"), [([7, 2], ("stop", None)), ([7, 9], ("stop", 9)), ([7, 7, 7], ("length", None))]
)
def test_a_sample_that_was_aborted_at_its_end_is_not_continued(ids, ending):
    sample = held(AbortsOnce([ids]), max_tokens=3, stop_token_ids=[9])
    assert (sample.token_ids, sample.finish_reason, sample.stop_reason) == (ids, *ending)
