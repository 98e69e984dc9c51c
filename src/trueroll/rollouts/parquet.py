"""Flat training rows as Parquet."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from trueroll.core import DataError, MissingExtraError
from trueroll.core.items import Json
from trueroll.core.mask import Bitmap, unpack_row
from trueroll.rollouts.flat import FlatRow, flatten
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.reading import Rollout
from trueroll.rollouts.rows import FORMAT
from trueroll.rollouts.turn import Turn, replay_entry
from trueroll.rollouts.writer import writing

try:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter
except ImportError:
    raise MissingExtraError("Writing Parquet", "parquet") from None

_log = logging.getLogger("trueroll")
_GROUP_VALUES = 2**21  # A row group is written once it holds this many ids, so memory stays flat.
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


def write_parquet(rollouts: Iterable[Rollout], path: Path) -> tuple[int, int]:
    """Counts the rows written and the rollouts without token ids. `path` appears only when it is whole."""
    written = skipped = undecoded = 0

    def records() -> Iterator[tuple[Json, int]]:
        nonlocal written, skipped, undecoded
        for rollout in rollouts:
            flats = flatten(rollout)
            written, skipped = written + len(flats), skipped + (not flats)
            for part, flat in enumerate(flats):
                undecoded += flat.lost_routing
                experts = 0 if flat.routed_experts is None else flat.routed_experts.size
                record: Json = {**_record(rollout, flat), "part": part}
                yield record, len(flat.token_ids) + (flat.mask.nbytes + len(record["extra"])) // 4 + experts

    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with ParquetWriter(partial, _SCHEMA, compression="zstd") as writer:
                for group in _groups(records()):
                    writer.write_table(pa.Table.from_pylist(group, _SCHEMA))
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


def _groups(records: Iterable[tuple[Json, int]]) -> Iterator[list[Json]]:
    group, size = [], 0
    for record, values in records:
        group.append(record)
        if (size := size + values + 256) >= _GROUP_VALUES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _record(rollout: Rollout, flat: FlatRow) -> Json:
    rows = flat.mask.packed_rows
    wide = [row.compressed if isinstance(row, Bitmap) else None for row in rows]
    return {
        "input_ids": flat.token_ids,
        "loss_mask": flat.loss_mask.astype(np.int8),
        "logprobs": flat.logprobs,
        # Null for a wide set, so that code which ignores `wide_masks` fails and does not read "no mask".
        "sampling_mask": [None if isinstance(row, Bitmap) else unpack_row(row).tolist() for row in rows],
        "wide_masks": wide if any(wide) else None,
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
        "routed_experts": None if flat.routed_experts is None else flat.routed_experts.tolist(),
        "group": rollout.group,
        "extra": _json_text(rollout.extra),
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
    }


def _json_text(value: object) -> str | None:
    return None if value is None else dumps(value).decode().rstrip()
