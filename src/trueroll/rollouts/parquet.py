"""Flat training rows as Parquet."""

import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError, Mask, MissingExtraError
from trueroll.core.items import Json
from trueroll.core.mask import Bitmap
from trueroll.rollouts.flat import FlatRow, flatten
from trueroll.rollouts.images import StoredSpan
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.masks import ArrayMask
from trueroll.rollouts.reading import Rollout
from trueroll.rollouts.rows import FORMAT, IMAGE_FORMAT
from trueroll.rollouts.turn import Turn, replay_entry
from trueroll.rollouts.writer import writing

try:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile, ParquetWriter
except ImportError:
    raise MissingExtraError("Writing Parquet", "parquet") from None

_log = logging.getLogger("trueroll")
_GROUP_BYTES = 2**23  # A row group is written once it is this large, so memory stays flat.
_ROW_BYTES = 1024  # Allowed for the small values of a row, and again for those of each turn.
_SPAN = {"version": pa.string(), "start": pa.int32(), "end": pa.int32(), "fingerprint": pa.string()}
_TURN = {
    "start": pa.int32(),
    "end": pa.int32(),
    "output_start": pa.int32(),
    "settings": pa.string(),
    "logprobs_mode": pa.string(),
    "finish_reason": pa.string(),
    "lora_name": pa.string(),
    "stale_kv_start": pa.int32(),
    "undecoded_experts": pa.string(),
    "id": pa.int32(),
    "fork": pa.string(),
    "reward": pa.float64(),
    "logits_processors": pa.list_(pa.string()),
    "dtype": pa.string(),
}
_SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
        "sampling_mask": pa.list_(pa.list_(pa.int32())),
        "wide_masks": pa.list_(pa.binary()),
        "weight_versions": pa.list_(pa.struct(_SPAN)),
        "reward": pa.float64(),
        "turns": pa.list_(pa.struct(_TURN)),
        "task_index": pa.int64(),
        "rollout_index": pa.int64(),
        "episode": pa.string(),
        "branch": pa.int32(),
        "unused": pa.bool_(),
        "interrupted": pa.bool_(),
        "truncated": pa.bool_(),
        "bit_exact": pa.bool_(),
        "routed_experts": pa.list_(pa.list_(pa.list_(pa.int16()))),
        "group": pa.string(),
        "part": pa.int32(),
        "extra": pa.string(),
    },
    metadata={"trueroll.format": str(FORMAT)},
)
_IMAGE_SPAN = {"sha256": pa.string(), "start": pa.int32(), "end": pa.int32(), "pixels_digest": pa.string()}
_IMAGE_COLUMNS = {
    "turns": pa.list_(pa.struct(_TURN | {"image_count": pa.int32()})),
    "images": pa.list_(pa.struct({"bytes": pa.binary(), "path": pa.string()})),  # As `datasets` keeps images.
    "image_spans": pa.list_(pa.struct(_IMAGE_SPAN)),
    "model": pa.string(),  # Its processor resized the images.
}
_IMAGE_SCHEMA = pa.schema(
    {column.name: column.type for column in _SCHEMA} | _IMAGE_COLUMNS,
    metadata={
        "trueroll.format": str(IMAGE_FORMAT),
        "huggingface": json.dumps({"info": {"features": {"images": [{"_type": "Image"}]}}}),
    },
)
# A record holds each of these as an Arrow array with an entry for each token, or as None.
_TOKEN_COLUMNS = ("input_ids", "loss_mask", "logprobs", "sampling_mask", "routed_experts")
_WRITER_OPTIONS = {
    "compression": "zstd",
    # For ids and logprobs, a dictionary and statistics would take most of the time that writing takes.
    "use_dictionary": ["routed_experts" + ".list.element" * 3],
    "write_statistics": [column.name for column in _SCHEMA if not pa.types.is_nested(column.type)],
}
# With a dictionary, the rows of one row group share each image's bytes.
_IMAGE_WRITER_OPTIONS = _WRITER_OPTIONS | {
    "use_dictionary": [*_WRITER_OPTIONS["use_dictionary"], "images.list.element.bytes"],
    "dictionary_pagesize_limit": 4 * _GROUP_BYTES,
}


def write_parquet(rollouts: Iterable[Rollout], path: Path) -> tuple[int, int]:
    """Counts the rows written and the rollouts without token ids. `path` appears only when it is whole."""
    written = skipped = undecoded = 0

    def records() -> Iterator[Json]:
        nonlocal written, skipped, undecoded
        for rollout in rollouts:
            flats = flatten(rollout)
            written, skipped = written + len(flats), skipped + (not flats)
            for part, flat in enumerate(flats):
                undecoded += flat.lost_routing
                yield {**_record(rollout, flat), "part": part}

    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _write_groups(_groups(records()), partial)
            if written:
                partial.replace(path)
        except (pa.ArrowInvalid, OverflowError, UnicodeError) as error:
            raise DataError(f"A value does not fit its Parquet column: {error}. Repair that row.") from None
        finally:
            partial.unlink(missing_ok=True)
    if undecoded:
        _log.warning(
            "The routed experts of %d rows cannot be aligned with their tokens. They are kept as they were "
            "recorded, in turns[].undecoded_experts.",
            undecoded,
        )
    return written, skipped


def _write_groups(groups: Iterable[list[Json]], path: Path) -> None:
    """Only a file with images has their columns, so the first image starts the file again."""
    with ExitStack() as files:
        writer = files.enter_context(ParquetWriter(path, _SCHEMA, **_WRITER_OPTIONS))
        schema = _SCHEMA
        for group in groups:
            if schema is _SCHEMA and any(record["images"] for record in group):
                writer.close()
                earlier = files.enter_context(ParquetFile(path))
                path.unlink()  # It can still be read while it is open.
                schema = _IMAGE_SCHEMA
                writer = files.enter_context(ParquetWriter(path, schema, **_IMAGE_WRITER_OPTIONS))
                for number in range(earlier.num_row_groups):
                    writer.write_table(_with_image_columns(earlier.read_row_group(number)))
            writer.write_table(_table(group, schema))


def _with_image_columns(text: pa.Table) -> pa.Table:
    no_images: list[list[Json]] = [[]] * len(text)
    added = {"turns": text["turns"].to_pylist(), "images": no_images, "image_spans": no_images}
    columns = dict(zip(text.column_names, text.columns, strict=True))
    return pa.Table.from_pydict(columns | added | {"model": [None] * len(text)}, schema=_IMAGE_SCHEMA)


def _groups(records: Iterable[Json]) -> Iterator[list[Json]]:
    group, size = [], 0
    for record in records:
        group.append(record)
        if (size := size + _size(record)) >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _size(record: Json) -> int:
    arrays = sum(record[name].get_total_buffer_size() for name in _TOKEN_COLUMNS if record[name] is not None)
    texts = [record["extra"], *(turn["undecoded_experts"] for turn in record["turns"])]
    bitmaps = record["wide_masks"] or []
    small = _ROW_BYTES * (1 + len(record["turns"])) + 8 * len(bitmaps)
    images = (image["bytes"] for image in record["images"])
    return arrays + small + sum(len(value) for value in (*texts, *bitmaps, *images) if value)


def _table(records: Sequence[Json], schema: pa.Schema) -> pa.Table:
    columns = []
    for column in schema:
        values = [record[column.name] for record in records]
        build = _join_arrays if column.name in _TOKEN_COLUMNS else pa.array
        columns.append(build(values, column.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _join_arrays(arrays: Sequence[pa.Array | None], list_type: pa.ListType) -> pa.Array:
    """A column with one list for each array."""
    present = [array for array in arrays if array is not None]
    if not present:
        return pa.nulls(len(arrays), list_type)
    offsets = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)])
    return _lists(offsets, pa.concat_arrays(present), [array is None for array in arrays])


def _lists(offsets: NDArray[np.int64], values: pa.Array, nulls: Sequence[bool] = ()) -> pa.Array:
    null_mask = pa.array(nulls, pa.bool_()) if any(nulls) else None
    return pa.ListArray.from_arrays(_int32(offsets), values, mask=null_mask)


def _int32(values: NDArray[np.int64]) -> pa.Array:
    narrowed = values.astype(np.int32)  # Arrow's own cast is slower.
    if not (narrowed == values).all():
        raise OverflowError("a token id, or a row's count of ids, is 2**31 or more")
    return pa.array(narrowed)


def _mask_columns(mask: Mask) -> Json:
    if isinstance(mask, ArrayMask):
        return {"sampling_mask": _lists(mask.offsets, pa.array(mask.ids)), "wide_masks": None}
    bitmaps = [row.compressed if isinstance(row, Bitmap) else None for row in mask.packed_rows]
    listed = Mask.from_packed(b"" if isinstance(row, Bitmap) else row for row in mask.packed_rows)
    # Null for a wide set, so that code which ignores `wide_masks` fails and does not read "no mask".
    is_wide = [bitmap is not None for bitmap in bitmaps]
    return {
        "sampling_mask": _lists(listed.offsets, pa.array(listed.ids), is_wide),
        "wide_masks": bitmaps if any(is_wide) else None,
    }


def _experts(ids: NDArray[np.int16]) -> pa.Array:
    tokens, layers, k = ids.shape
    per_layer = _lists(np.arange(tokens * layers + 1) * k, pa.array(ids.ravel()))
    return _lists(np.arange(tokens + 1) * layers, per_layer)


def _record(rollout: Rollout, flat: FlatRow) -> Json:
    return {
        "input_ids": _int32(flat.token_ids),
        "loss_mask": pa.array(flat.loss_mask.view(np.int8)),
        "logprobs": pa.array(flat.logprobs),
        **_mask_columns(flat.mask),
        "weight_versions": [span._asdict() for span in flat.weight_versions],
        "reward": flat.reward,
        "turns": [_turn(turn, flat.lost_routing) for turn in flat.turns],
        "task_index": rollout.task_index,
        "rollout_index": rollout.rollout_index,
        "episode": rollout.episode,
        "branch": rollout.branch,
        "unused": rollout.unused,
        "interrupted": rollout.interrupted,
        "truncated": rollout.truncated,
        "bit_exact": all(turn.bit_exact for turn in flat.turns),
        "routed_experts": None if flat.routed_experts is None else _experts(flat.routed_experts),
        "group": rollout.group,
        "extra": _json_text(rollout.extra),
        "images": [{"bytes": span.image.data, "path": None} for span in flat.images],
        "image_spans": [StoredSpan.of(span).to_json() for span in flat.images],
        "model": flat.turns[-1].model if flat.images else None,
    }


def _turn(turn: Turn, lost_routing: bool) -> Json:
    start, settings = len(turn.prompt_token_ids), replay_entry(turn)["settings"]
    return {
        "start": start,
        "end": start + len(turn.token_ids),
        "output_start": start if turn.output_start is None else turn.output_start,
        "settings": _json_text(settings),
        "logprobs_mode": turn.logprobs_mode,
        "finish_reason": turn.finish_reason,
        "lora_name": turn.lora_name,
        "stale_kv_start": None if turn.stale_kv_start is None else start + turn.stale_kv_start,
        "undecoded_experts": _json_text(turn.routed_experts) if lost_routing else None,
        "id": turn.id,
        "fork": turn.fork,
        "reward": turn.reward,
        "logits_processors": list(turn.logits_processors),
        "dtype": turn.dtype,
        "image_count": len(turn.images) or None,
    }


def _json_text(value: object) -> str | None:
    return None if value is None else dumps(value).decode().rstrip()
