"""Stores and rollout files as one JSONL file of NeMo Gym's rows."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from trueroll.core import DataError
from trueroll.rollouts.database import is_database
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.reading import checked_rollouts
from trueroll.rollouts.records import store_rows, stored_rows
from trueroll.rollouts.rowfile import store_beside
from trueroll.rollouts.spool import row_pieces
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
    rows = stored_rows(file, _log.warning, parse=json.loads)  # This parser keeps integers of any size.
    rollouts = checked_rollouts(rows)
    return (iter([dumps(rollout.row)]) for rollout in rollouts if rollout.turns or not skip_without_ids)
