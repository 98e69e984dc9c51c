"""The rows that `export` wrote, as rollouts again: the tokens and all that a trainer needs, without text."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueroll.core import DataError, Image, ImageSpan, Mask, MissingExtraError, RequestError, Routing
from trueroll.core.items import TOKEN_FIELDS, Json
from trueroll.core.mask import pack_row
from trueroll.core.routing import UNROUTED
from trueroll.rollouts.jsonfile import loads
from trueroll.rollouts.masks import ArrayMask, row_from_bitmap
from trueroll.rollouts.reading import Rollout
from trueroll.rollouts.records import Paths, record_files
from trueroll.rollouts.rows import check_format
from trueroll.rollouts.turn import Turn, parse_turn
from trueroll.vision import WIDEST_LIMITS, read_image


def read_exported(path: Paths, *, arrays: bool = False) -> Iterator[Rollout]:
    """Each `line` is the row's number, from 1. `row` holds the task's and the episode's own keys.

    `path` may also be a list of paths, a folder or a pattern. Rows are then numbered on from file to file.
    With `arrays`, each turn's ids and logprobs are memoryviews of the file's columns, which is faster.
    """
    rows_before = 0
    for file in record_files(path, (".parquet",)):
        number = 0
        for number, rollout in enumerate(_file_rollouts(file, arrays), 1):
            yield replace(rollout, line=rows_before + number) if rows_before else rollout
        rows_before += number


def _file_rollouts(path: Path, arrays: bool) -> Iterator[Rollout]:
    try:
        import pyarrow as pa
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise MissingExtraError("Reading Parquet", "parquet") from None
    from trueroll.rollouts.columns import records_of

    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            stated = (file.schema_arrow.metadata or {}).get(b"trueroll.format", b"1")
            check_format({"format": int(stated) if stated.isdigit() else stated})
            batches = file.iter_batches(16, use_threads=False)
            records = (record for batch in batches for record in records_of(batch, arrays))
            for number, record in enumerate(records, 1):
                yield from_exported(record, number)
    except (OSError, pa.ArrowException, DataError) as error:
        reason = str(error).rstrip(".")
        raise DataError(f"Cannot read {path}: {reason}. Give a file that `trueroll export` wrote.") from None


def from_exported(record: Mapping[str, Any], line: int = 0) -> Rollout:
    """Raises DataError, whose message is a clause. Columns that an earlier release lacked may be absent."""
    try:
        images = _images(record)
        turns = [_turn(record, place, images) for place in range(len(record["turns"]))]
        task_index = record["task_index"]
        return Rollout(
            row=loads(record.get("extra") or "{}"),
            line=line,
            turns=turns,
            input=[],
            output=[],
            reward=record["reward"],
            task_index=task_index,
            rollout_index=record["rollout_index"],
            group=record.get("group") or (None if task_index is None else str(task_index)),
            episode=record["episode"],
            branch=record["branch"] + (record.get("part") or 0),
            unused=record["unused"],
            interrupted=record["interrupted"],
            truncated=record["truncated"],
        )
    except KeyError as error:
        raise DataError(f"the column {error} is missing") from None
    except (RequestError, TypeError, ValueError, IndexError, OverflowError) as error:
        where = f"row {line}" if line else "the row"
        raise DataError(f"{where} is not as it was exported ({str(error).rstrip('.')})") from None


def _images(record: Mapping[str, Any]) -> list[ImageSpan]:
    images, spans = record.get("images") or [], record.get("image_spans") or []
    if len(images) != len(spans):
        raise ValueError(f"an image is missing or was added: it has {len(images)}, and {len(spans)} spans")
    return [
        ImageSpan(_image(image, span), span["start"], span["end"], span["pixels_digest"])
        for image, span in zip(images, spans, strict=True)
    ]


def _image(stored: Any, span: Mapping[str, Any]) -> Image:
    if hasattr(stored, "getbands"):  # `datasets` has decoded it, so only the pixels' digest can vouch for it.
        return read_image(stored, WIDEST_LIMITS, "the column images")
    if not isinstance(data := stored["bytes"], bytes) or (image := Image(data)).digest != span["sha256"]:
        raise ValueError(f"the image at positions {span['start']} to {span['end']} is missing or was changed")
    return image


def _turn(record: Mapping[str, Any], place: int, images: list[ImageSpan]) -> Turn:
    entry = record["turns"][place]
    start, end, ids = entry["start"], entry["end"], record["input_ids"]
    if not 0 <= start <= end <= len(ids):
        raise ValueError(f"turn {place} lies outside input_ids")
    values = ids[:start], ids[start:end], record["logprobs"][start:end]
    stale = entry["stale_kv_start"]
    replay = {
        **entry,
        "settings": entry["settings"] and loads(entry["settings"]),
        "output_start": None if entry["output_start"] == start else entry["output_start"],
        "stale_kv_start": None if stale is None else stale - start,
        "weights": [
            {**span, "start": span["start"] - start, "end": span["end"] - start}
            for span in record["weight_versions"]
            if start <= span["start"] < end
        ],
        "bit_exact": record["bit_exact"],
    }
    routed_from = record["turns"][place - 1]["end"] - 1 if place else 0
    undecoded = entry["undecoded_experts"]
    experts = loads(undecoded) if undecoded else _routing(record["routed_experts"], routed_from, end - 1)
    tokens = dict(zip(TOKEN_FIELDS, values, strict=True))
    tokens |= {"sampling_mask": _mask(record, start, end), "routed_experts": experts}
    seen = tuple(span for span in images if span.start < start)
    return parse_turn(tokens, replay, {"model": record.get("model")}, seen)


def _mask(record: Mapping[str, Any], start: int, end: int) -> Mask | None:
    rows = record["sampling_mask"]
    if isinstance(rows, ArrayMask):
        first, last = rows.offsets[start], rows.offsets[end]
        return (
            ArrayMask(rows.offsets[start : end + 1] - first, rows.ids[first:last]) if first < last else None
        )
    if all(row == [] for row in rows[start:end]):
        return None
    return Mask.from_packed(
        row_from_bitmap(record["wide_masks"][t]) if rows[t] is None else pack_row(np.array(rows[t], np.int32))
        for t in range(start, end)
    )


def _routing(experts: list[Any] | NDArray[np.int16] | None, start: int, end: int) -> Json | None:
    if experts is None:
        return None
    ids: NDArray[np.int16] = np.array(experts[start:end], np.int16)
    return None if (ids == UNROUTED).all() else Routing(ids, start).encode("object")
