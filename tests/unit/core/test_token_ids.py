"""A prompt that is held as an array reads as the tuple that it stands for."""

import numpy as np

from trueroll.core import Request
from trueroll.core.request import CheckedIds
from trueroll.core.token_ids import TokenIds, json_with_ids


def test_it_is_indexed_extended_compared_and_written_as_a_tuple_is():
    ids = TokenIds(np.array([7, 0, 8, 0, 9], np.int32)[::2]) + (4,)  # noqa: RUF005
    assert ids == (7, 8, 9, 4) == tuple(ids)
    assert ids not in [(7, 8, 9), (7, 8, 9, 5)]
    assert (ids[-1], type(ids[-1]), ids[1:3], len(ids)) == (4, int, (8, 9), 4)
    assert json_with_ids({"ids": ids}) == b'{"ids":[7,8,9,4]}'


def test_a_request_keeps_it_if_its_start_is_known_to_be_sound():
    ids = TokenIds(np.array([7, 8, 50], np.int32))
    request = Request(ids, checked=CheckedIds(ids, 2, 9))
    assert request.prompt_ids is ids
    assert request.checked.highest == 50
