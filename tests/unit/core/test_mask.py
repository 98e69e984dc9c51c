"""A Mask gives back what it was given, however it holds its rows."""

import json
import pickle
import zlib
from base64 import b64encode

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trueroll.core import Mask
from trueroll.core.mask import WIDE
from trueroll.protocols.wire import id_rows
from trueroll.rollouts.masks import mask_from_json, mask_to_json

VOCABULARY = 3001
WIDTHS = st.lists(st.sampled_from([0, 1, 7, WIDE, WIDE + 1, 2000, VOCABULARY]), max_size=5)


@given(WIDTHS, st.integers(0, 6), st.integers(0, 99))
def test_every_view_agrees_with_plain_lists(widths, cut, seed):
    generator = np.random.RandomState(seed)
    rows = [sorted(generator.permutation(VOCABULARY)[:width].tolist()) for width in widths]
    logprobs = [[-float(token) for token in row] for row in rows]
    flat = [token for row in rows for token in row]
    mask = Mask.from_rows(rows, logprobs)

    assert mask.tolist() == [mask.row(at).tolist() for at in range(len(mask))] == rows
    assert (mask.ids.tolist(), mask.ids.dtype, mask.id_count) == (flat, np.int32, len(flat))
    assert (mask.offsets.tolist(), mask.offsets.dtype) == (np.cumsum([0, *widths]).tolist(), np.int64)
    assert (
        orjson.loads(orjson.dumps(id_rows(mask.ids, mask.offsets), option=orjson.OPT_SERIALIZE_NUMPY)) == rows
    )
    assert Mask(mask.offsets, mask.ids) == pickle.loads(pickle.dumps(mask)) == mask
    assert mask_from_json(json.loads(json.dumps(mask_to_json(mask)))) == mask_from_json(rows) == mask

    joined = Mask.join([mask.head(cut), Mask.from_rows(rows[cut:], logprobs[cut:])])
    assert (joined.tolist(), (-joined.logprobs).tolist()) == (rows, flat)

    tokens = generator.randint(VOCABULARY + 20, size=len(rows)).tolist()
    assert mask.occurrences(tokens).tolist() == list(map(list.count, rows, tokens))


@pytest.mark.parametrize("odd", [[5], [-1], [2**31 - 1], [1999]])
def test_a_wide_row_that_no_bitmap_can_hold_is_kept_as_it_is(odd):
    row = [*range(2000), *odd]
    assert Mask.from_rows([row]).tolist() == [row]


def test_equality_is_that_of_the_sets_and_not_of_their_compression():
    def stored(bitmap):
        return mask_from_json({"sets": [b64encode(zlib.compress(bitmap, 0)).decode()], "rows": [0]})

    assert stored(b"\xff" * 200 + b"\0\0") == Mask.from_rows([range(1600)])
    assert stored(b"\xfe" + b"\xff" * 199 + b"\1") != Mask.from_rows([range(1600)])
    assert mask_to_json(stored(b"\5")) == [[0, 2]]
