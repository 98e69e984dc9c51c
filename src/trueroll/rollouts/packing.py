"""A turn's ids, masks and routed experts as the little-endian arrays of a store."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trueroll.core import Mask, Routing
from trueroll.core.items import Json
from trueroll.core.mask import Bitmap

INT32, FLOAT64 = np.dtype("<i4"), np.dtype("<f8")

Ids = NDArray[np.int32]


def common_length(ids: Ids, others: Ids) -> int:
    """How many leading ids are the same in both."""
    length = min(len(ids), len(others))
    differs = ids[:length] != others[:length]
    return int(differs.argmax()) if differs.any() else length


def pack_mask(mask: Mask) -> tuple[bytes, bytes] | None:
    """Each row's width, and all the ids. None if a row is so wide that it is held as a bitmap."""
    rows: Any = mask.packed_rows
    if Bitmap in set(map(type, rows)):
        return None
    widths = np.fromiter(map(len, rows), INT32, len(rows)) // 4
    return widths.tobytes(), b"".join(rows)


def unpack_mask(packed_widths: bytes, packed_ids: bytes) -> Any:
    """Arrays that `dumps` writes as one list of ids for each token."""
    widths, ids = np.frombuffer(packed_widths, INT32), np.frombuffer(packed_ids, INT32)
    if len(ids) and (widths == widths[0]).all():
        return ids.reshape(len(widths), -1)
    return [ids[start:end] for start, end in pairwise([0, *np.cumsum(widths).tolist()])]


class RoutingPatch(NamedTuple):
    """The positions at which a turn's routing is new, or differs from its parent's, and their experts."""

    layout: Json  # What is needed to give the upstream's own encoding back.
    positions: bytes
    experts: bytes


def unpack_routing(patches: Sequence[RoutingPatch]) -> Routing:
    """From the patches of a turn's ancestors, earliest first, and last its own."""
    layout = patches[-1].layout
    length, *position_shape = layout["shape"]
    longest = max(patch.layout["shape"][0] for patch in patches)
    ids = np.zeros((longest, *position_shape), layout["dtype"])
    for patch in patches:
        experts = np.frombuffer(patch.experts, patch.layout["packed_as"])
        ids[np.frombuffer(patch.positions, INT32)] = experts.reshape(-1, *position_shape)
    return Routing(ids[:length], layout["start"], layout["encoding"])


def pack_routing(value: Any, shape: tuple[int, int] | None, parent: Routing | None) -> RoutingPatch | None:
    """None if `value` could not be given back exactly as it came."""
    routing = Routing.decode(value, shape)
    if routing is None or routing.encode() != value:
        return None
    ids, inherited = routing.ids, None if parent is None else parent.ids
    if inherited is not None and (inherited.shape[1:], inherited.dtype) != (ids.shape[1:], ids.dtype):
        inherited = None
    is_new = np.ones(len(ids), np.bool_)
    if inherited is not None:
        shared = min(len(ids), len(inherited))
        is_new[:shared] = (ids[:shared] != inherited[:shared]).any(axis=(1, 2))
    experts = ids[is_new]
    packed_as = "u1" if experts.min(initial=0) >= 0 and experts.max(initial=0) < 256 else "<i2"
    layout = {
        "shape": ids.shape,
        "dtype": ids.dtype.str,
        "start": routing.start,
        "encoding": routing.encoding,
        "inherits": inherited is not None,
        "packed_as": packed_as,
    }
    positions = np.flatnonzero(is_new).astype(INT32)
    return RoutingPatch(layout, positions.tobytes(), experts.astype(packed_as).tobytes())
