"""Sampling masks as JSON: plain lists, or a table of distinct sets where the lists would be long."""

import base64
import zlib
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError, Mask

WIDE = 1024  # A set of more ids than this is stored as a bitmap.
_MAX_BITMAP_BYTES = 2**19  # Four million ids: far past any vocabulary.
_MAX_IDS = 2**30  # In one turn's masks together.


def pack(ids: NDArray[np.int32]) -> bytes:
    """A zlib-compressed bitmap: id i is bit i % 8 (lowest first) of byte i // 8."""
    bits = np.zeros(int(ids.max()) + 1, np.bool_)
    bits[ids] = True
    return zlib.compress(np.packbits(bits, bitorder="little").tobytes())


def unpack(data: bytes) -> NDArray[np.int32]:
    return np.flatnonzero(np.unpackbits(_inflate(data), bitorder="little")).astype(np.int32)


def _inflate(data: bytes) -> NDArray[np.uint8]:
    inflater = zlib.decompressobj()
    try:
        bitmap = inflater.decompress(data, _MAX_BITMAP_BYTES)
    except zlib.error as error:
        raise DataError(f"a sampling mask's bitmap is damaged ({error})") from None
    if not inflater.eof:
        raise DataError(f"a sampling mask's bitmap is cut, or longer than {_MAX_BITMAP_BYTES} bytes")
    return np.frombuffer(bitmap, np.uint8)


def mask_to_json(mask: Mask | None) -> list[list[int]] | dict[str, Any] | None:
    if mask is None:
        return None
    if np.diff(mask.offsets).max(initial=0) <= WIDE:
        return mask.tolist()
    places: dict[bytes, int] = {}
    sets: list[str | list[int]] = []
    rows = []
    for ids in map(mask.row, range(len(mask))):
        rows.append(places.setdefault(ids.tobytes(), len(sets)))
        if rows[-1] == len(sets):
            sets.append(base64.b64encode(pack(ids)).decode() if len(ids) > WIDE else ids.tolist())
    return {"sets": sets, "rows": rows}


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
    stored, total = {}, 0
    for place, uses in Counter(rows).items():  # Counted first: a few bytes can stand for gigabytes of ids.
        found = stored[place] = _set_from_json(sets[place])
        size = int(np.bitwise_count(_inflate(found)).sum()) if isinstance(found, bytes) else len(found)
        if (total := total + uses * size) > _MAX_IDS:
            raise DataError(f"one turn's sampling masks hold more than {_MAX_IDS} ids")
    decoded = {place: unpack(ids) if isinstance(ids, bytes) else ids for place, ids in stored.items()}
    return Mask.from_rows([decoded[place] for place in rows])


def _set_from_json(value: object) -> NDArray[np.int32] | bytes:
    if not isinstance(value, str):
        return _from_lists([value]).ids
    try:
        return base64.b64decode(value, validate=True)
    except ValueError:
        raise DataError("a sampling mask's bitmap is not base64") from None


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
