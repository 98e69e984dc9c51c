"""Where a server's episodes are kept: a store, and under `--record FILE.jsonl` the rows in that file too."""

import logging
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from trueroll.core import DataError
from trueroll.rollouts.database import Database, DatabaseWriter, lacks_its_log, missing_log_note
from trueroll.rollouts.format1 import OpenFolder
from trueroll.rollouts.jsonfile import loads
from trueroll.rollouts.packing import Ids
from trueroll.rollouts.rowfile import (
    RowFile,
    check_store_is_whole,
    late_scores,
    store_beside,
    unfinished_write,
)
from trueroll.rollouts.rows import RowTurn, is_torn_row
from trueroll.rollouts.score import Score
from trueroll.rollouts.spool import RowTooLongError, Spool
from trueroll.rollouts.store import Store, StoredEpisode
from trueroll.rollouts.turn import Turn
from trueroll.rollouts.writer import RolloutWriter, writing

_log = logging.getLogger("trueroll")

STORE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_PROBE_BYTES = 2**20  # What a check for room writes to the store.


class Standing(NamedTuple):
    """What a reward for an episode is checked against."""

    turn_count: int
    score: Score
    closed: bool
    earlier_run: bool  # A server has stopped since it closed.


class Rows(NamedTuple):
    turns: list[RowTurn]
    spool: Spool  # The caller's to close.


class Recorder:
    """Thread-safe. A path that ends in .db is a store alone, and with no path the store is in memory.

    Locks are taken in this order: `changing`, the JSONL file's, the store's.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        self.path = None if path is None else Path(path)
        self._file: RowFile | None = None
        self._file_mode, self._is_closed = 0, False
        self._lock = threading.Lock()  # Briefly, for the fields below.
        self._episode_locks: WeakValueDictionary[str, AbstractContextManager[Any]] = WeakValueDictionary()
        self._failure: str | None = None
        self._too_long: dict[int, str] = {}  # Why the file refused an episode, by its number.
        if self.path is None:
            self.store = Store(Database())
            self.store.create_tables()
            return
        with ExitStack() as undo:
            if self.path.suffix.lower() in STORE_SUFFIXES:
                if lacks_its_log(self.path):
                    _log.warning("%s", missing_log_note(self.path))
                self._open_store(DatabaseWriter(self.path), undo)
            else:
                writer = undo.enter_context(RolloutWriter(self.path))
                _check_appendable(self.path)
                check_store_is_whole(self.path)
                self._open_store(DatabaseWriter(store_beside(self.path), writer.stat()), undo)
                self._file = RowFile(writer, self.store)
                undo.callback(self._file.close)
                self._recover(self._file, writer)
            undo.pop_all()

    def changing(self, episode: str) -> AbstractContextManager[Any]:
        """Held while an episode is scored or closed. Writing a long one holds up no other."""
        with self._lock:
            return self._episode_locks.setdefault(episode, threading.RLock())

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._watched(), self.store.database.transaction():
            yield

    def add_turn(self, episode: str, turn: Turn, *, named: bool = True, parent_ids: Ids | None = None) -> int:
        """Returns the number of the episode in the store. `parent_ids` are as in `Store.add_turn`.

        A turn of a closed episode becomes a row of its own, with the same score, at the next `finish`.
        """
        with self.transaction():
            self._follow_permissions()
            stored = self.store.episode(episode)
            if stored is not None and not stored.closed:
                number = stored.number
            else:
                number = self.store.add_episode(episode, named, outlived=turn.fork == "closed")
                if stored is not None:
                    self.store.set_score(episode, stored.score)
            self.store.add_turn(number, turn, parent_ids)
            return number

    def standing(self, episode: str) -> Standing | None:
        """Of the latest episode of this id: in the store, or else in the rows that earlier runs wrote."""
        if stored := self.store.episode(episode):
            return Standing(stored.turn_count, stored.score, bool(stored.closed), bool(stored.earlier_run))
        if self._file is None or (written := self._file.latest(episode)) is None:
            return None
        tails = self._file.tails(written)
        turns = [turn for tail in tails for turn in tail["trueroll"]["turns"]]
        turn_rewards = {turn["id"]: turn["reward"] for turn in turns if "reward" in turn}
        score = Score(tails[0].get("reward"), turn_rewards=turn_rewards)
        return Standing(max(turn["id"] for turn in turns) + 1, score, closed=True, earlier_run=True)

    def update_score(self, episode: str, change: Score) -> None:
        """For the episode that `standing` finds. On return, the rewards are in any rows that were written."""
        with self.changing(episode), self._watched():
            stored = self.store.episode(episode)
            file = self._file if stored is None or stored.file_end is not None else None
            if file is not None:
                file.check_in_place()
            if stored is not None:
                with self.transaction():
                    self.store.set_score(episode, stored.score.updated(change))
                if "mask_sample" in stored.score.extra:  # In a row, the client's own looks like ours.
                    change = Score(extra={"mask_sample": stored.score.extra["mask_sample"]}).updated(change)
            if file is not None:
                if (written := file.latest(episode)) is None:
                    raise DataError(f"{self.path} holds no episode {episode!r:.80}. Check the id.")
                file.change_score(written, change)

    def finish(self, episode: str, *, keep_rows: bool = False) -> Rows | None:
        """Closes the episode, and appends to the JSONL file whatever of it is not there yet.

        With `keep_rows`, it returns the episode's rows if this call has made them.
        """
        with self.changing(episode), ExitStack() as undo:
            if (stored := self.store.episode(episode)) and not stored.closed:
                with self.transaction():
                    self.store.close_episode(stored.number)
            kept = None
            for part in self._unwritten("name = ?", episode):
                rows = self._write(part)
                if keep_rows and stored and part.number == stored.number:
                    kept = rows
                    undo.callback(rows.spool.close)
                else:
                    rows.spool.close()
            undo.pop_all()
            return kept

    def rows(self, episode: StoredEpisode, *, for_file: bool = False) -> Rows:
        turns = self.store.turns(episode)
        folder = None if self.path is None else self.path.parent
        return Rows(turns, Spool(self.store.rows(episode, turns), folder, for_file=for_file))

    def failure(self) -> str | None:
        """Why turns cannot be recorded now.

        After a failure it tries to write again: a server that reports one is sent no further turns.
        """
        try:
            with self._watched():
                with self.store.database.lock:
                    self.store.database.check_in_place()
                if self._file is not None:
                    self._file.check_in_place()
                if self._failure is None:
                    return None
                for probe in (bytes(_PROBE_BYTES), None):
                    with self.transaction():
                        self.store.set_note("probe", probe)
                self._write_closed()
        except DataError as error:
            return str(error)
        with self._lock:
            self._failure = None
        _log.warning("%s can be written again.", self.path)
        return None

    def close(self) -> None:
        """A store alone keeps its episodes open. A JSONL file gets them all, and its store is removed."""
        if self._is_closed:
            return
        self._is_closed, database = True, self.store.database
        with ExitStack() as files:
            if self._file is not None:
                files.callback(self._file.close)
            with ExitStack() as keep_store:
                keep_store.callback(database.close)
                self._end_run()
                if self._file is not None and isinstance(database, DatabaseWriter):
                    self._file.close()  # The rows are on disk before their store goes.
                    keep_store.pop_all()
                    database.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After an error, such as a restart that failed, the episodes stay as a kill would leave them."""
        if error_type is None or self._is_closed or not self.store.value("SELECT 1 FROM episodes LIMIT 1"):
            self.close()
            return
        self._is_closed = True
        with ExitStack() as files:
            if self._file is not None:
                files.callback(self._file.close)
            self.store.database.close()

    def _open_store(self, database: DatabaseWriter, undo: ExitStack) -> None:
        with ExitStack() as leave_alone:
            leave_alone.callback(database.release)
            self.store = Store(database)
            is_blank = self.store.is_blank()
            database.start_writing()
            leave_alone.pop_all()
        undo.callback(database.close)
        if is_blank:
            self.store.create_tables()
        with database.transaction():
            self.store.query("UPDATE episodes SET interrupted = 1 WHERE NOT closed")

    def _end_run(self) -> None:
        if self._file is not None:
            self._file.check_in_place()
        with self.transaction():
            if self._file is not None:
                self.store.query("UPDATE episodes SET closed = 1 WHERE NOT closed")
                self.store.query("DELETE FROM open_turns")
            self.store.query("UPDATE episodes SET earlier_run = 1 WHERE closed AND NOT earlier_run")
        if self._file is not None:
            self._write_closed()
            self._file.enter_late_scores()
        if self._too_long:
            raise RowTooLongError(
                f"{next(iter(self._too_long.values()))} The store is {self.store.database.path}."
            )

    def _unwritten(self, condition: str, *values: Any) -> list[StoredEpisode]:
        if self._file is None:
            return []
        return self.store.episodes(f"closed AND file_end IS NULL AND {condition} ORDER BY number", *values)

    def _write(self, episode: StoredEpisode) -> Rows:
        assert self._file is not None
        if episode.number in self._too_long:
            raise RowTooLongError(self._too_long[episode.number])
        try:
            with self._watched():
                self._file.check_in_place()
                rows = self.rows(episode, for_file=True)
                try:
                    self._file.append(episode, rows.spool)
                except BaseException:
                    rows.spool.close()
                    raise
                return rows
        except RowTooLongError as error:
            self._too_long[episode.number] = str(error)
            _log.error("%s", error)
            raise

    def _write_closed(self) -> None:
        for episode in self._unwritten("TRUE"):
            with suppress(RowTooLongError):
                self.finish(episode.name)

    def _recover(self, file: RowFile, writer: RolloutWriter) -> None:
        """Completes what a kill has interrupted."""
        if unfinished := unfinished_write(self.store):
            for episode in self._unwritten("number = ?", unfinished[0]):
                self._write(episode).spool.close()
        folder = OpenFolder(writer.path)
        folder.move_journals(self.store, writer)
        writer.mend()
        folder.move_late_scores(file)
        for written, score in late_scores(self.store).items():
            file.change_score(written, score)
        self._write_closed()

    def _follow_permissions(self) -> None:
        """The JSONL file's may have been narrowed since the last turn."""
        database = self.store.database
        if self._file is not None and isinstance(database, DatabaseWriter):
            record = self._file.status_if_in_place()
            if record is not None and record.st_mode != self._file_mode:
                with writing(database.path):
                    database.narrow(record)
                self._file_mode = record.st_mode

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Around a write. The log hears once of a failure, and once of its end."""
        try:
            yield
        except RowTooLongError:
            raise
        except DataError as error:
            with self._lock:
                if self._failure is None:
                    _log.error("Turns and episodes are refused until they can be recorded. %s", error)
                self._failure = str(error)
            raise


def _check_appendable(path: Path) -> None:
    """Refuse to add rows to a file that holds something else."""
    with writing(path), path.open("rb") as file:
        line = file.readline(2**20)
        if len(line) == 2**20 and not is_torn_row(line):  # A long row of ours is known by its beginning.
            line += b"" if line.endswith(b"\n") else file.readline()
    try:
        fits = "response" in loads(line)
    except (ValueError, TypeError, RecursionError):
        fits = is_torn_row(line)
    if not fits:
        raise DataError(f"{path} exists and holds no rollouts. Name another file.")
