"""A run's files: its rollouts in the order of the tasks, its failures, and what a stopped run had done."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from trueroll.collect.agent import RULES
from trueroll.collect.summary import Summary
from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts import RolloutWriter
from trueroll.rollouts.jsonfile import dumps, loads
from trueroll.rollouts.rows import NewerFormatError, check_format, is_torn_row
from trueroll.rollouts.writer import writing

# Finished tasks wait this long for a slow one before them, so that equal runs give equal files.
_HOLD_BYTES = 2**25
_HOLD_SECONDS = 300
_BLOCK = 4096


def failures_path(path: Path) -> Path:
    return path.parent / f"{path.stem}_failures.jsonl"


def check_out(out: Path, tasks: Path | None) -> None:
    if out.suffix.lower() in (".parquet", ".csv", ".gz", ".zst"):
        raise DataError(
            f"--out is {out}, but collect writes plain JSONL. Name a .jsonl file; export makes Parquet of it."
        )
    for name, path in (("--out", out), ("The failures file of --out", failures_path(out))):
        if tasks is not None and path.exists() and tasks.exists() and path.samefile(tasks):
            raise DataError(f"{name} is the task file, {tasks}. Give another --out.")


class Output:
    """Takes the lock at once, but changes no existing file until `begin`."""

    def __init__(self, path: str | Path, *, resume: bool = False, overwrite: bool = False) -> None:
        if resume and overwrite:
            raise DataError("--resume keeps the file and --overwrite drops it; give one of them.")
        self.path = Path(path)
        self.failures_path = failures_path(self.path)
        self.earlier_run: Json | None = None  # The settings of the run to resume.
        self.resuming = resume
        self._overwrite = overwrite
        self._done: dict[int, int] = {}  # A bit for each finished rollout, in blocks of _BLOCK.
        self._waiting: dict[int, bytes] = {}
        self._waiting_bytes = 0
        self._waiting_since = 0.0
        self._next = 0
        self._failures: RolloutWriter | None = None
        self._created = not self.path.exists()
        with ExitStack() as files:
            self._writer = files.enter_context(RolloutWriter(self.path))
            if self._writer.size and not (resume or overwrite):
                raise DataError(
                    f"{self.path} already exists. Add --resume to finish that run, --overwrite to replace "
                    "it, or give another --out."
                )
            if resume and (first := next(self._stored_rows(), None)):
                header = first[1]["trueroll"]
                self.earlier_run = run = header["run"]
                if (rules := header.get("rules", 1)) != RULES:
                    raise DataError(
                        f"Cannot resume {self.path}: it has rows of rules {rules}, and this trueroll has "
                        f"rules {RULES}, so a task may give another prompt or reward. Finish it with the "
                        f"version that began it, or sample it again with --seed {run.get('seed')} and "
                        "another --out."
                    )
            self._files = files.pop_all()

    def begin(self, summary: Summary) -> None:
        """Count the whole rollouts that the file has, and drop whatever a kill left after them."""
        self._n = summary.n
        whole = 0
        rows: list[Json] = []
        for end, row in () if self._overwrite else self._stored_rows():
            try:
                header, key = row["trueroll"], (row["_ng_task_index"], row["_ng_rollout_index"])
                is_of_this_run = (header["run"], header["rules"]) == (self.earlier_run, RULES)
                if not is_of_this_run or header["branch"] != len(rows) or self.has(*key):
                    raise ValueError
                rows.append(row)
                if len(rows) == header["branches"]:
                    summary.add(rows, resumed=True)
                    block, bit = self._bit(*key)
                    self._done[block] = self._done.get(block, 0) | bit
                    whole, rows = end, []
            except (KeyError, TypeError, ValueError):
                raise self._not_resumable("is doubled, out of place, or from another run") from None
        self._writer.truncate(whole)
        if whole:
            self._writer.mend()
        if self._overwrite:
            with writing(self.failures_path):
                self.failures_path.unlink(missing_ok=True)

    def has(self, task: int, repeat: int) -> bool:
        block, bit = self._bit(task, repeat)
        return bool(self._done.get(block, 0) & bit)

    def add(self, place: int, rows: list[Json]) -> None:
        """Take the rows of one task. `place` counts the run's tasks from 0."""
        data = b"".join(map(dumps, rows))
        if not self._waiting_bytes:
            self._waiting_since = time.monotonic()
        self._waiting[place] = data
        self._waiting_bytes += len(data)
        while self._next in self._waiting:
            self._write(self._next)
            del self._waiting[self._next]
            self._next += 1
            self._waiting_since = time.monotonic()
        if self._waiting_bytes > _HOLD_BYTES or time.monotonic() - self._waiting_since > _HOLD_SECONDS:
            for later in sorted(self._waiting):
                self._write(later)

    def add_failure(self, row: Json) -> None:
        if self._failures is None:
            self._failures = self._files.enter_context(RolloutWriter(self.failures_path, beside=self._writer))
            self._failures.mend()
        self._failures.append([row])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._created and not self._writer.size:
            with suppress(OSError):
                self.path.unlink()
        self._files.close()

    def _write(self, place: int) -> None:
        data, self._waiting[place] = self._waiting[place], b""
        self._waiting_bytes -= len(data)
        if data:
            self._writer.append_lines(data)

    def _bit(self, task: int, repeat: int) -> tuple[int, int]:
        block, bit = divmod(task * self._n + repeat, _BLOCK)
        return block, 1 << bit

    def _stored_rows(self) -> Iterator[tuple[int, Any]]:
        """Each row, with the offset at which it ends."""
        with writing(self.path), self.path.open("rb") as file:
            for self._line, line in enumerate(file, 1):
                if not line.strip():
                    continue
                try:
                    row = loads(line)
                    check_format(row["trueroll"])
                    row["trueroll"]["run"].keys()  # Raises unless it is an object.
                except NewerFormatError as error:
                    raise DataError(f"Cannot resume {self.path}: {error}. Upgrade trueroll.") from None
                except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                    if is_torn_row(line):
                        return
                    raise self._not_resumable("is not a row that collect wrote") from None
                yield file.tell(), row

    def _not_resumable(self, reason: str) -> DataError:
        return DataError(
            f"Cannot resume {self.path}: line {self._line} {reason}. Remove that line, or give another --out."
        )
