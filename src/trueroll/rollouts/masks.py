"""Sampling masks as JSON: plain lists, or a table of distinct sets where the lists would be long."""

import base64
import zlib
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError, Mask
from trueroll.core.mask import MAX_BITMAP_BYTES, WIDE, Bitmap, PackedRow, row_width, unpack_row

_MAX_IDS = 2**36  # In one turn's masks together: 262,144 full masks of a vocabulary as large.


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
    if value is None:
        return None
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
    flat = list(chain.from_iterable(rows))
    if not set(map(type, flat)) <= {int} or min(flat, default=0) < 0 or max(flat, default=0) >= 2**31:
        raise DataError("sampling_mask holds something other than token ids")
    ids = np.array(flat, np.int32)
    widths = np.fromiter(map(len, rows), np.int64, len(rows))
    keys = np.repeat(np.arange(len(rows)) << 32, widths) + ids
    if (np.diff(keys) < 0).any():  # Other servers list a set by probability.
        ids = ids[np.argsort(keys)]
    return Mask(np.concatenate([[0], np.cumsum(widths)]), ids)
