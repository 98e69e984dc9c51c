"""Records open episodes turn by turn, so that a kill loses no answered turn and doubles none.

An episode's rows are known only when it ends. Until then its turns go to a journal of its own in the folder
FILE.open. To finish, the journal notes where in FILE its rows will lie, the rows are appended, and the
journal is removed. After a kill, that note and the size of FILE tell whether the rows arrived.
"""

import hashlib
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps, loads, whole_lines
from trueroll.rollouts.late import LateLog
from trueroll.rollouts.permissions import make_folder_like, narrow, open_like
from trueroll.rollouts.rows import FORMAT, check_format, episode_rows, is_torn_row
from trueroll.rollouts.score import Score
from trueroll.rollouts.turn import Turn, origin, parse_turn, replay_entry, token_fields
from trueroll.rollouts.writer import RolloutWriter, append_whole, writing

_log = logging.getLogger("trueroll")
_PROBE_BYTES = 2**20  # The most that a check for room writes.


class _FailedWrite(NamedTuple):
    message: str
    offset: int
    size: int


class Recorder:
    """Appends episodes to a rollout file, after those that a killed run left open. Thread-safe."""

    def __init__(self, path: str | Path) -> None:
        self._writer = RolloutWriter(path)
        self._folder = journal_folder(self._writer.path)
        self._late = LateLog(self._writer, self._folder)
        self._lock = threading.RLock()  # Briefly, for the fields below.
        self._appending = threading.Lock()  # For the rollout file; taken after a journal's lock.
        self._journal_locks: WeakValueDictionary[Path, AbstractContextManager[Any]] = WeakValueDictionary()
        self._failed: _FailedWrite | None = None
        try:
            self._recover()
        except BaseException:
            self._writer.close()
            raise

    def add_turn(self, episode: str, turn: Turn) -> None:
        items = {"context": turn.context, "items": turn.items, "tools": turn.tools}
        parts = {"tokens": token_fields(turn), "entry": replay_entry(turn), "common": origin(turn)}
        self._note(self._path(episode), {"format": FORMAT, "episode": episode, "turn": parts | items})

    def set_score(self, episode: str, score: Score) -> None:
        """For an open episode. The last call counts."""
        self._note(self._path(episode), score.to_json())

    def written_turns(self, episode: str) -> int:
        """How many turns the latest finished episode of this id has. The first call reads the whole file."""
        with self._appending:
            size = self._writer.size
        return self._late.turn_count(episode, size)

    def score_late(self, episode: str, score: Score) -> None:
        """Update the score of the latest finished episode of this id."""
        if not self.written_turns(episode):
            raise DataError(f"{self._writer.path} holds no episode {episode!r:.80}. Check the id.")
        with self._watched(self._late.path, len(dumps(score.to_json()))):
            self._late.add(episode, score)

    def finish(self, episode: str) -> list[Json]:
        """Append the episode's rows and return them. Later turns under its id begin a new episode."""
        return self._finish(self._path(episode))

    def failure(self) -> str | None:
        """Why the last write failed, until a write like it succeeds.

        That is tried here, on a scratch file: a server that reports a failure is sent no further turns.
        """
        if (failed := self._failed) is None:
            return None
        try:
            with tempfile.TemporaryFile(dir=self._folder) as scratch:
                scratch.seek(failed.offset + max(failed.size - _PROBE_BYTES, 0))
                scratch.write(os.urandom(min(failed.size, _PROBE_BYTES)))  # Zeros could be compressed away.
        except OSError:
            return failed.message
        with self._lock:
            if self._failed is failed:
                self._recovered()
        return None

    def close(self) -> None:
        """Finish every open episode, enter the late scores and release the file."""
        try:
            for path in journal_paths(self._folder):
                self._finish(path)
            with self._appending:
                self._late.enter()
            with suppress(OSError):
                self._folder.rmdir()
        finally:
            with self._appending:
                self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _path(self, episode: str) -> Path:
        return self._folder / f"{hashlib.sha256(episode.encode(errors='surrogatepass')).hexdigest()}.journal"

    def _journal_lock(self, path: Path) -> AbstractContextManager[Any]:
        """One for each episode, so that finishing a long one holds up no other's turns."""
        with self._lock:
            return self._journal_locks.setdefault(path, threading.RLock())

    @contextmanager
    def _watched(self, path: Path, size: int) -> Iterator[None]:
        """Around an append of `size` bytes. The log hears once of a failure, and once of its end."""
        try:
            yield
        except DataError as error:
            offset = 0
            with suppress(OSError):
                offset = path.stat().st_size
            with self._lock:
                if self._failed is None:
                    _log.error("Turns and episodes are refused until they can be recorded. %s", error)
                self._failed = _FailedWrite(str(error), offset, size)
            raise
        # A short line can still fit in a file's last block when the disk is full.
        with self._lock:
            if self._failed is not None and size >= self._failed.size:
                self._recovered()

    def _recovered(self) -> None:
        self._failed = None
        _log.warning("%s can be written again.", self._writer.path)

    def _note(self, path: Path, entry: Json) -> None:
        data = dumps(entry)
        with self._journal_lock(path), self._watched(path, len(data)), writing(path):
            record = self._writer.stat()  # Its permissions may have changed since the last turn.
            narrow(self._folder, record)
            fd = open_like(path, os.O_WRONLY | os.O_APPEND, record)
            try:
                append_whole(fd, data)
            finally:
                os.close(fd)

    def _finish(self, path: Path, interrupted: bool = False) -> list[Json]:
        with self._journal_lock(path), writing(path):
            if (journal := Journal.read(path)) is None:
                return []
            rows = journal.rows(interrupted)
            self._append(b"".join(map(dumps, rows)), path, journal.size)
            return rows

    def _append(self, data: bytes, path: Path, journal_size: int) -> None:
        with self._appending:
            start = self._writer.size
            os.truncate(path, journal_size)
            self._note(path, {"span": [start, start + len(data)]})
            try:
                with self._watched(self._writer.path, len(data)):
                    self._writer.append_lines(data)
            except DataError:
                os.truncate(path, journal_size)  # Other rows may come to lie there.
                raise
            path.unlink()

    def _recover(self) -> None:
        check_appendable(self._writer.path)
        with writing(self._folder):
            make_folder_like(self._folder, self._writer.stat())
            if self._late.path.exists():
                narrow(self._late.path, self._writer.stat())
            for path in journal_paths(self._folder):
                if (span := written_span(path)) is None:
                    continue
                if self._writer.size >= span.stop:
                    path.unlink()
                else:
                    self._writer.truncate(min(span.start, self._writer.size))
                    os.truncate(path, Journal.read(path).size)  # type: ignore[union-attr]
        self._writer.mend()
        self._late.check_rows_exist(self._writer.size)
        for path in journal_paths(self._folder):
            self._finish(path, interrupted=True)


def check_appendable(path: Path) -> None:
    """Refuse to add rows to a file that holds something else."""
    with writing(path), path.open("rb") as file:
        line = file.readline()
    try:
        fits = "response" in loads(line)
    except (ValueError, TypeError, RecursionError):
        fits = is_torn_row(line)
    if not fits:
        raise DataError(f"{path} exists and holds no rollouts. Name another file.")


@dataclass
class Journal:
    episode: str = ""
    turns: list[Turn] = field(default_factory=list)
    score: Score = field(default_factory=Score)
    size: int = 0  # In bytes, up to the last whole turn or reward.

    @classmethod
    def read(cls, path: Path) -> Self | None:
        journal = cls()
        try:
            for line in whole_lines(path):
                if "span" in (entry := loads(line)):
                    break
                if "turn" in entry:
                    check_format(entry)
                    journal.episode = str(entry["episode"])
                    journal.turns.append(_checked(parse_turn(**entry["turn"])))
                else:
                    journal.score = Score.from_json(entry)
                journal.size += len(line)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(
                f"Cannot read the open episode in {path}: {error}. Move that file away."
            ) from None
        return journal

    def rows(self, interrupted: bool) -> list[Json]:
        notes = {"interrupted": True} if interrupted else None
        return episode_rows(self.turns, episode=self.episode, notes=notes, **vars(self.score))


def _checked(turn: Turn) -> Turn:
    lists = (turn.context, turn.items, turn.tools)
    if not turn.items or not all(type(one) is list and set(map(type, one)) <= {dict} for one in lists):
        raise DataError("a turn's items are not lists of objects")
    if not all(isinstance(item.get("type"), str) for item in (*turn.context, *turn.items)):
        raise DataError("an item has no type")
    if turn.parent is not None and turn.parent >= turn.id:
        raise DataError(f"turn {turn.id} does not come after its parent")
    return turn


def written_span(path: Path) -> range | None:
    """The bytes of the rollout file that this journal's rows were about to take."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 80, 0))
        if found := re.search(rb'(?:^|\n)\{"span":\[(\d+),(\d+)\]\}\n$', file.read()):
            return range(int(found[1]), int(found[2]))
    return None


def journal_folder(path: Path) -> Path:
    return path.with_name(path.name + ".open")


def journal_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.journal"))
