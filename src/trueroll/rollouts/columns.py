"""The rows of an export, with the columns that have an entry for each token read as arrays.

That is done only where a value is as `export` writes it. One that holds nulls, as for wide masks, or that
another program has saved in other types, comes as Python lists, which `from_exported` checks one by one.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from trueroll.core.items import Json
from trueroll.core.mask import WIDE
from trueroll.rollouts.masks import ArrayMask

_TYPES = {
    "input_ids": pa.list_(pa.int32()),
    "logprobs": pa.list_(pa.float32()),
    "sampling_mask": pa.list_(pa.list_(pa.int32())),
    "routed_experts": pa.list_(pa.list_(pa.list_(pa.int16()))),
}


def records_of(batch: pa.RecordBatch, arrays: bool) -> list[Json]:
    """Masks and routed experts are always arrays where they can be; ids and logprobs only with `arrays`."""
    records: list[Json] = [{} for _ in range(len(batch))]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name == "loss_mask":  # The turns say which tokens were sampled.
            continue
        if column.type == _TYPES.get(name):
            values = [None if row.values is None else _read(name, row.values, arrays) for row in column]
        else:
            values = column.to_pylist()
        for record, value in zip(records, values, strict=True):
            record[name] = value
    return records


def _read(name: str, per_token: pa.Array, arrays: bool) -> Any:
    if (unnested := _unnest(per_token)) is None:
        return per_token.to_pylist()
    offsets, numbers = unnested
    if name == "sampling_mask":
        is_wide = np.diff(offsets[0]).max(initial=0) > WIDE
        return per_token.to_pylist() if is_wide else ArrayMask(offsets[0], numbers)
    if name == "routed_experts":
        lengths = [np.diff(level) for level in offsets]
        is_regular = len(numbers) and all((level == level[0]).all() for level in lengths)
        return numbers.reshape(-1, *(level[0] for level in lengths)) if is_regular else per_token.to_pylist()
    return numbers.data if arrays else numbers.tolist()


def _unnest(array: pa.Array) -> tuple[list[NDArray[np.int64]], NDArray[Any]] | None:
    """The offsets of each level of lists, from 0, and the numbers inside them. None if any entry is null."""
    levels = []
    while pa.types.is_list(array.type) and not array.null_count:
        offsets = np.from_dlpack(array.offsets).astype(np.int64)  # `to_numpy` would import pandas.
        array = array.values[offsets[0] : offsets[-1]]
        levels.append(offsets - offsets[0])
    return None if array.null_count else (levels, np.from_dlpack(array).copy())
