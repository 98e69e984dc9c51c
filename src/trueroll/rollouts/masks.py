"""Sampling masks as JSON: plain lists, or a table of distinct sets where the lists would be long."""

import base64
import zlib
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError, Mask
from trueroll.core.mask import MAX_BITMAP_BYTES, WIDE, Bitmap, PackedRow, row_width, unpack_row
from trueroll.rollouts.arrays import id_array

_MAX_IDS = 2**36  # In one turn's masks together: 262,144 full masks of a vocabulary as large.


class ArrayMask(Mask):
    """A mask with no wide row, which stays in its two arrays until something asks for its packed rows."""

    def __init__(self, offsets: NDArray[np.int64], ids: NDArray[np.int32]) -> None:
        self.offsets, self.ids, self.logprobs = offsets, ids, None

    @cached_property
    def packed_rows(self) -> tuple[PackedRow, ...]:  # type: ignore[override]
        ids = self.ids.tobytes()
        self.packed_rows = tuple(ids[start:end] for start, end in pairwise((4 * self.offsets).tolist()))
        vars(self).pop("ids", None)  # They would be held twice. Mask builds them again if they are read.
        return self.packed_rows

    @property
    def id_count(self) -> int:
        return int(self.offsets[-1])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def occurrences(self, token_ids: Sequence[int]) -> NDArray[np.int64]:
        hits = np.flatnonzero(self.ids == np.repeat(np.asarray(token_ids), np.diff(self.offsets)))
        return np.diff(np.searchsorted(hits, self.offsets))


def mask_from_arrays(offsets: NDArray[np.int64], ids: NDArray[np.int32]) -> Mask:
    """`offsets` start at 0, and end at `len(ids)`."""
    is_wide = np.diff(offsets).max(initial=0) > WIDE
    return Mask(offsets, ids) if is_wide else ArrayMask(offsets, ids)


def sorted_mask(offsets: NDArray[np.int64], ids: NDArray[np.int32]) -> Mask:
    """With each row ascending. Other servers list a set by probability."""
    descends = np.zeros(len(ids) + 1, np.bool_)
    descends[1:-1] = ids[1:] < ids[:-1]
    descends[offsets] = False  # A new row may start with any id.
    if descends.any():
        keys = np.repeat(np.arange(len(offsets) - 1) << 32, np.diff(offsets)) + ids
        ids = np.sort(keys).astype(np.int32)
    return mask_from_arrays(offsets, ids)


def mask_to_json(mask: Mask | None) -> list[list[int]] | dict[str, Any] | None:
    if mask is None:
        return None
    if not any(isinstance(row, Bitmap) for row in mask.packed_rows):
        return mask.tolist()
    places = {row: place for place, row in enumerate(dict.fromkeys(mask.packed_rows))}
    return {"sets": list(map(_set_to_json, places)), "rows": [places[row] for row in mask.packed_rows]}


def _set_to_json(row: PackedRow) -> str | list[int]:
    if isinstance(row, Bitmap):
        return base64.b64encode(row.compressed).decode()
    return unpack_row(row).tolist()


def mask_from_json(value: object) -> Mask | None:
    if value is None or isinstance(value, Mask):
        return value
    if not isinstance(value, dict):
        return _from_lists(value)
    sets, rows = value.get("sets"), value.get("rows")
    if not (isinstance(sets, list) and isinstance(rows, list)):
        raise DataError("sampling_mask is an object without the lists `sets` and `rows`")
    if not all(type(place) is int and 0 <= place < len(sets) for place in rows):
        raise DataError("sampling_mask.rows names a set that sampling_mask.sets lacks")
    packed, total = {}, 0
    for place, uses in Counter(rows).items():  # A few bytes can stand for more ids than could be walked.
        packed[place] = _set_from_json(sets[place])
        total += uses * row_width(packed[place])
        if total > _MAX_IDS:
            raise DataError(f"one turn's sampling masks hold more than {_MAX_IDS} ids")
    return Mask.from_packed(packed[place] for place in rows)


def _set_from_json(value: object) -> PackedRow:
    if not isinstance(value, str):
        return _from_lists([value]).packed_rows[0]
    try:
        compressed = base64.b64decode(value, validate=True)
    except ValueError:
        raise DataError("a sampling mask's bitmap is not base64") from None
    return row_from_bitmap(compressed)


def row_from_bitmap(compressed: bytes) -> PackedRow:
    bitmap = Bitmap(compressed, int(np.bitwise_count(_inflate(compressed)).sum()))
    return bitmap if bitmap.width > WIDE else bitmap.ids().tobytes()


def _inflate(data: bytes) -> NDArray[np.uint8]:
    inflater = zlib.decompressobj()
    try:
        bitmap = inflater.decompress(data, MAX_BITMAP_BYTES)
    except zlib.error as error:
        raise DataError(f"a sampling mask's bitmap is damaged ({error})") from None
    if not inflater.eof:
        raise DataError(f"a sampling mask's bitmap is cut, or longer than {MAX_BITMAP_BYTES} bytes")
    return np.frombuffer(bitmap, np.uint8)


def _from_lists(rows: Any) -> Mask:
    if not isinstance(rows, list) or not set(map(type, rows)) <= {list}:
        raise DataError("sampling_mask is not one list of token ids per token")
    if (ids := id_array(list(chain.from_iterable(rows)))) is None:
        raise DataError("sampling_mask holds something other than token ids")
    return sorted_mask(np.cumsum([0, *map(len, rows)], dtype=np.int64), ids)
