"""Stores and rollout files as one JSONL file of NeMo Gym's rows."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from trueroll.core import DataError
from trueroll.rollouts import jsonfile
from trueroll.rollouts.database import is_database
from trueroll.rollouts.reading import Rollout, checked_rollouts
from trueroll.rollouts.records import AS_LISTS, store_rows, stored_rows
from trueroll.rollouts.rowfile import store_beside
from trueroll.rollouts.spool import RowTooLongError, row_pieces
from trueroll.rollouts.writer import writing

_log = logging.getLogger("trueroll")


def write_jsonl(files: Sequence[Path], out: Path, skip_without_ids: bool = False) -> int:
    """Returns the number of rows. `out` appears only when it is whole."""
    if store_beside(out).exists():
        raise DataError(f"A server is recording {out}, or was killed while it did. Give another --out.")
    count, partial = 0, out.with_name(f".{out.name}.{os.getpid()}.partial")
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as output:
                for file in files:
                    for pieces in _lines(file, skip_without_ids):
                        output.writelines(pieces)
                        count += 1
            if count:
                partial.replace(out)
        finally:
            partial.unlink(missing_ok=True)
    return count


def _lines(file: Path, skip_without_ids: bool) -> Iterator[Iterator[bytes]]:
    """Each line in pieces. A store's rows are never whole in memory."""
    if is_database(file):
        return (row_pieces(row, for_file=True) for row in store_rows(file, _log.warning))
    reading = AS_LISTS._replace(parse=json.loads)  # This parser keeps integers of any size.
    rollouts = checked_rollouts(stored_rows(file, _log.warning, reading=reading))
    return (_line(file, rollout) for rollout in rollouts if rollout.turns or not skip_without_ids)


def _line(file: Path, rollout: Rollout) -> Iterator[bytes]:
    text = json.dumps(rollout.row, separators=(",", ":"))  # orjson would turn NaN and Infinity into null.
    if len(text) + 1 >= jsonfile.MAX_ROW_CHARS:
        raise RowTooLongError(
            f"{file}, line {rollout.line}: the row has over {jsonfile.MAX_ROW_CHARS} characters, which no "
            "reader could read from a JSONL file. Export it to Parquet."
        )
    yield text.encode() + b"\n"
