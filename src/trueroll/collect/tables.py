"""The rows of a task file: JSONL, JSON, CSV or Parquet. The content decides which, not the name."""

import codecs
import copy
import json
import re
from collections.abc import Collection, Generator, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from trueroll.collect.columns import Columns
from trueroll.collect.csvfile import CsvFile
from trueroll.core import DataError
from trueroll.core.errors import needs_extra
from trueroll.rollouts.jsonfile import Broken, json_rows, open_text


class TableRow(NamedTuple):
    place: str  # Such as "line 3".
    value: Any  # `Broken` if it cannot be read.
    header: Collection[str] = ()  # In CSV and Parquet, whose rows come without their empty cells.


def table_rows(path: Path, columns: Columns, encoding: str | None = None) -> Generator[TableRow, None, None]:
    if encoding is not None:
        try:
            "".encode(codecs.lookup(encoding).name)
        except LookupError:
            raise DataError(f"--encoding is {encoding!r}; give one such as utf-8 or cp1252.") from None
    with open_text(path, encoding) as file:
        head = file.buffer.peek(4096)  # type: ignore[attr-defined]
        if head.startswith(b"PAR1"):
            yield from _parquet_rows(path)
        elif head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise DataError(f"{path} is a spreadsheet or a zip archive. Save the tasks as CSV or JSONL.")
        elif encoding is None and b"\0" in head[:8]:
            raise DataError(
                f"{path} is not UTF-8. Save it as UTF-8, or name its encoding: --encoding utf-16."
            )
        elif _is_json(path, text := head.decode(file.encoding, "ignore")):
            is_array = text.lstrip(" \t\r\n\ufeff").startswith("[")
            for number, row in json_rows(file, json.loads):
                unit = "entry" if is_array and not isinstance(row, Broken) else "line"
                yield TableRow(f"{unit} {number}", row)
        else:
            table = CsvFile(path, file, columns)
            yield from (TableRow(f"line {line}", row, table.names) for line, row in table)


def given_rows(rows: Any) -> Generator[TableRow, None, None]:
    """Rows from Python. The padding of a `datasets.Dataset` is dropped, as that of its Parquet file is."""
    if hasattr(rows, "to_json") and hasattr(
        rows, "iterrows"
    ):  # A DataFrame, which iterates over its columns.
        rows = rows.to_dict("records")
    is_padded = hasattr(rows, "features")
    for number, row in enumerate([rows] if isinstance(rows, Mapping) else rows):
        if not isinstance(row, Mapping):
            yield TableRow(f"entry {number}", row)
        else:
            copied = copy.deepcopy(dict(row))
            yield TableRow(f"entry {number}", without_nulls(copied) if is_padded else copied, list(row))


def _is_json(path: Path, head: str) -> bool:
    looks = re.match(r'[\s\ufeff]*(\{\s*["}]|\[\s*[{\]])', head)
    return bool(looks) or not {".json", ".jsonl", ".ndjson"}.isdisjoint(map(str.lower, path.suffixes))


def _parquet_rows(path: Path) -> Iterator[TableRow]:
    with needs_extra("Reading Parquet", "parquet"):
        import pyarrow
        from pyarrow.parquet import ParquetFile
    try:
        with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(256))
            header = file.schema_arrow.names
            for number, row in enumerate(rows, 1):
                yield TableRow(f"row {number}", without_nulls(row), header)
    except (pyarrow.ArrowException, ValueError) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error} Write or download it again.") from None


def without_nulls(value: Any) -> Any:
    """Parquet pads each object with its column's other keys, which a tool's schema would show the model."""
    if isinstance(value, dict):
        return {key: without_nulls(entry) for key, entry in value.items() if entry is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
