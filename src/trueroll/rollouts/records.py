"""The unchecked rows of JSONL files, of stores, and of what a server keeps beside a JSONL file."""

import glob
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trueroll.core import DataError
from trueroll.core.items import ALL_TOKEN_FIELDS, Json
from trueroll.rollouts.array_rows import loads_with_arrays
from trueroll.rollouts.database import COMPANIONS, MAGIC, is_database, lacks_its_log, missing_log_note
from trueroll.rollouts.format1 import OpenFolder
from trueroll.rollouts.jsonfile import Broken, json_rows, loads, open_text
from trueroll.rollouts.masks import sorted_mask
from trueroll.rollouts.recorder import STORE_SUFFIXES
from trueroll.rollouts.rowfile import (
    STORE_SUFFIX,
    check_store_is_whole,
    late_scores,
    store_beside,
    unfinished_write,
)
from trueroll.rollouts.score import Score
from trueroll.rollouts.spool import row_pieces
from trueroll.rollouts.store import Store, StoredEpisode
from trueroll.rollouts.tails import LateScores

Paths = str | PathLike[str] | Iterable[str | PathLike[str]]
RECORD_SUFFIXES = (".jsonl", *STORE_SUFFIXES, ".jsonl.gz", ".jsonl.bz2", ".jsonl.xz", ".jsonl.zst")
_Tell = Callable[[str], None]
_BESIDE_A_RECORD = (".open", *COMPANIONS, STORE_SUFFIX, *(STORE_SUFFIX + suffix for suffix in COMPANIONS))


class Reading(NamedTuple):
    """How a row gets its values."""

    parse: Callable[[str], Any]  # A line of JSON.
    convert: Callable[[Any], Any]  # A token field, as a store gives it.


def _as_lists(value: Any) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [row.tolist() for row in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def _as_arrays(value: Any) -> Any:
    """As `loads_with_arrays` gives it. A mask that is not sound stays in lists, which name the fault."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return value.astype(value.dtype.char, copy=False).data
    if isinstance(value, np.ndarray):
        offsets, ids = np.arange(len(value) + 1) * value.shape[1], value.flatten()
    elif isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        offsets, ids = np.cumsum([0, *map(len, value)]), np.concatenate(value)
    else:
        return value
    return sorted_mask(offsets, ids) if ids.min(initial=0) >= 0 else _as_lists(value)


AS_LISTS = Reading(loads, _as_lists)
AS_ARRAYS = Reading(loads_with_arrays, _as_arrays)


class StoredRow(NamedTuple):
    file: Path
    line_in_file: int
    line: int  # Counted through all the files.
    row: Any  # `Broken` for a line that is not JSON.
    late_score: Score | None  # It is not in the row yet.


def record_files(paths: Paths, suffixes: tuple[str, ...] = RECORD_SUFFIXES) -> list[Path]:
    """The files that some paths, folders and patterns stand for, each once. `suffixes` apply to folders."""
    files: dict[Path, Path] = {}
    for path in map(Path, [paths] if isinstance(paths, str | PathLike) else paths):
        for file in _expanded(path, suffixes):
            files.setdefault(file.resolve(), file)
    # A shell's pattern also matches what lies beside a record, and the record's reader includes that.
    companions = {f"{real}{suffix}" for real in files for suffix in _BESIDE_A_RECORD}
    return [file for real, file in files.items() if str(real) not in companions]


def _expanded(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    if path.is_dir() and path.suffix != ".open":
        found = [file for file in path.iterdir() if file.name.lower().endswith(suffixes)]
        found = [file for file in found if "_failures.jsonl" not in file.name]  # Those of `collect`.
        found = [file for file in found if file.with_suffix("") not in found]  # As `gzip --keep` leaves them.
    elif not path.exists() and glob.has_magic(str(path)):
        found = list(map(Path, glob.glob(str(path))))
    else:
        return [path]
    if not found:
        kinds = " or ".join(suffixes[:2])
        raise DataError(f"Cannot read {path}: it stands for no {kinds} file. Check the path.")
    return sorted(found)


def stored_rows(
    paths: Paths, on_note: _Tell, on_cut_short: _Tell | None = None, reading: Reading = AS_LISTS
) -> Iterator[StoredRow]:
    """The first three arguments are those of `read_rollouts`."""
    lines_before = 0
    for file in record_files(paths):
        if lines_before:
            on_note(f"The rows of {file} are numbered from line {lines_before + 1}.")
        read = (
            _store_rows(file, on_note, reading)
            if is_database(file)
            else _file_rows(file, on_note, on_cut_short, reading)
        )
        line = 0
        for line, row, late_score in read:
            yield StoredRow(file, line, lines_before + line, row, late_score)
        lines_before += line


def store_rows(path: Path, on_note: _Tell) -> Iterator[Json]:
    """A store's rows, as `lazy_rows` gives them."""
    if lacks_its_log(path):
        on_note(missing_log_note(path))
    with Store.reading(path) as store:
        episodes = store.episodes("TRUE ORDER BY number")
        yield from _rows_of(store, episodes)
    if open_count := sum(not episode.closed for episode in episodes):
        on_note(f"{path}: {open_count} of its episodes are still open.")


def _rows_of(store: Store, episodes: Iterable[StoredEpisode]) -> Iterator[Json]:
    for episode in episodes:
        yield from store.rows(episode if episode.closed else episode._replace(interrupted=True))


def parsed_row(row: Json, reading: Reading) -> Any:
    """By way of its line, so that a row from a store is the same as that row from a file.

    The token fields are left out of that line, since they grow with the square of the turns.
    """
    items, token_fields = [], []
    for item in row["response"]["output"]:
        token_fields.append({key: reading.convert(item.pop(key)) for key in ALL_TOKEN_FIELDS if key in item})
        items.append(item)
    row["response"]["output"] = items
    parsed = reading.parse(b"".join(row_pieces(row)).decode().rstrip())
    for item, fields in zip(parsed["response"]["output"], token_fields, strict=True):
        item |= fields
    return parsed


def _store_rows(path: Path, on_note: _Tell, reading: Reading) -> Iterator[tuple[int, Any, None]]:
    for line, row in enumerate(store_rows(path, on_note), 1):
        yield line, parsed_row(row, reading), None


def _file_rows(
    path: Path, on_note: _Tell, on_cut_short: _Tell | None, reading: Reading
) -> Iterator[tuple[int, Any, Score | None]]:
    with ExitStack() as files:
        store = _store_of(path, files)
        # The late scores are read first, since a server that stops moves them into a new file.
        late = LateScores(OpenFolder(path).late_scores() | (late_scores(store) if store else {}))
        file = files.enter_context(open_text(path, newline=None))
        opening = file.buffer.peek(len(MAGIC))  # type: ignore[attr-defined]
        if opening.startswith(MAGIC):
            raise DataError(f"{path} is a store that is compressed or piped. Give the plain .db file.")
        if opening.startswith(b"PAR1"):
            raise DataError(f"{path} is Parquet. Give the JSONL file of rollouts that it was exported from.")
        # The size is read before the episodes. One that ends from here on lies past it, and is read once.
        size = path.stat().st_size
        folder = OpenFolder(path)
        size, unwritten = _unwritten(store, size) if store else (size, [])
        size = folder.whole_size(size)
        recording = store is not None or folder.path.is_dir()
        lines = _count_lines(path, size) if recording else math.inf
        line = 0
        for number, row in json_rows(file, reading.parse):
            if number > lines:
                break
            line = number
            if isinstance(row, Broken) and row.torn and (recording or number > 1):
                tell = on_note if recording or on_cut_short is None else on_cut_short
                tell(f"{path}, line {line}: skipped the last row, which is cut short.")
            else:
                yield line, row, late.of(row)
        if store and unwritten:
            for row in _rows_of(store, unwritten):
                yield (line := line + 1), parsed_row(row, reading), None
            on_note(
                f"{path}: also read {len(unwritten)} episodes that are still open, from {store_beside(path)}."
            )
        journal_count = 0
        for journal in folder.journals(size):
            if store is None or not store.note(journal.key):
                journal_count += 1
                for row in journal.rows():
                    yield (line := line + 1), row, None
        if journal_count:
            on_note(f"{path}: also read {journal_count} episodes that are still open, from {folder.path}.")


def _store_of(path: Path, files: ExitStack) -> Store | None:
    try:
        check_store_is_whole(path)
        return files.enter_context(Store.reading(store_beside(path)))
    except DataError:
        if store_beside(path).exists():
            raise
        return None  # There is none, or its server has just stopped.


def _unwritten(store: Store, size: int) -> tuple[int, list[StoredEpisode]]:
    """How many of the file's `size` bytes hold whole episodes, and the episodes that those bytes lack."""
    unfinished = unfinished_write(store)
    episodes = store.episodes("file_end IS NULL OR file_end > ? ORDER BY number", size)
    starts = [episode.file_start for episode in episodes if episode.file_start is not None]
    if unfinished and any(episode.number == unfinished[0] for episode in episodes):
        starts.append(unfinished[1])
    return min([size, *starts]), episodes


def _count_lines(path: Path, size: int) -> int:
    """How many lines begin in the first `size` bytes."""
    count, last = 0, b"\n"
    with path.open("rb") as file:
        while chunk := file.read(min(size - file.tell(), 2**20)):
            count, last = count + chunk.count(b"\n"), chunk[-1:]
    return count + (last != b"\n")
