"""The JSONL file of `serve --record FILE.jsonl`, which its store fills as episodes close.

Each episode enters the file once. The store notes where its rows will begin, they are appended, and the store
notes where they end. After a kill in between, the same bytes are made again, and only the rest is appended.

A late score is noted in the store, and then written over the tails of the episode's rows (see tails.py). What
does not fit there stays in the store, where our readers find it, until the file is written anew at the stop.
"""

import json
import logging
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts.database import lacks_its_log
from trueroll.rollouts.jsonfile import dumps
from trueroll.rollouts.permissions import narrow
from trueroll.rollouts.score import Score
from trueroll.rollouts.spool import Spool
from trueroll.rollouts.store import Store, StoredEpisode, read_score
from trueroll.rollouts.tails import (
    LateScores,
    Uses,
    Written,
    opens_use,
    padded,
    reward_room,
    split_row,
    tail_json,
)
from trueroll.rollouts.writer import RolloutWriter, writing

_log = logging.getLogger("trueroll")

STORE_SUFFIX = ".store"


def store_beside(path: Path) -> Path:
    return Path(f"{path.resolve()}{STORE_SUFFIX}")


def check_store_is_whole(path: Path) -> None:
    """A store without its log may not know that an episode is in the file, and would give it again."""
    if lacks_its_log(store := store_beside(path)):
        raise DataError(
            f"{store} was copied or moved without {store.name}-wal, so it may be out of date. Bring all the "
            f"files whose names begin with {path.name}, or move the store away and lose its open episodes."
        )


def late_scores(store: Store) -> dict[Written, Score]:
    rows = store.query("SELECT name, use, score FROM late_scores")
    return {Written(name, use): read_score(score) for name, use, score in rows}


def unfinished_write(store: Store) -> tuple[int, int] | None:
    """The number of an episode whose rows may be partly in the file, and the offset at which they begin."""
    noted = store.note("writing")
    return None if noted is None else tuple(json.loads(noted))


class RowFile:
    """Thread-safe. Its lock is taken before the store's."""

    def __init__(self, writer: RolloutWriter, store: Store) -> None:
        self._writer, self._store, self._transaction = writer, store, store.database.transaction
        self.path = writer.path.resolve()
        self._identity = writer.stat()
        self._lock = threading.RLock()
        self._end: int = store.value("SELECT coalesce(max(file_end), 0) FROM episodes")  # Of our last row.
        self._check_rows_are_there()
        if not writer.size:
            with self._transaction():
                store.set_note("indexed", True)

    def status_if_in_place(self) -> os.stat_result | None:
        """None if the path no longer leads to the file. It takes no lock."""
        with suppress(OSError):
            if os.path.samestat(status := self.path.stat(), self._identity):
                return status
        return None

    def check_in_place(self) -> None:
        """Raises DataError if rows that are appended now could not be found again."""
        if (status := self.status_if_in_place()) and status.st_size >= self._end:
            return  # A health check does not wait for a long episode to be written.
        with self._lock:
            self._check_rows_are_there()
            if self.status_if_in_place():
                return
            if self._writer.stat().st_nlink or self.path.exists():
                raise DataError(
                    f"{self.path} was moved or replaced while it was being recorded. Move it back. "
                    f"{self._where_episodes_are()}"
                )
            self._replace_with(self._writer.lines())
            _log.warning("%s was removed while it was being recorded, and has been written again.", self.path)

    def append(self, episode: StoredEpisode, spool: Spool) -> None:
        with self._lock:
            self.check_in_place()
            size = start = self._writer.size
            if (unfinished := unfinished_write(self._store)) and unfinished[0] == episode.number:
                start = min(unfinished[1], size)
            with self._transaction():
                self._store.set_note("writing", dumps([episode.number, start]))
            try:
                self._complete(start, size, spool.chunks())
                with self._transaction():
                    statement = "UPDATE episodes SET file_start = ?, file_end = ? WHERE number = ?"
                    self._store.query(statement, start, start + spool.size, episode.number)
                    self._store.set_note("writing", None)
                    for place, tail in spool.tails:
                        use = self._last_use(episode.name) + opens_use(tail)
                        self._add_tail(
                            Written(episode.name, use), start + place.start, start + place.stop, tail
                        )
            except BaseException:
                with suppress(DataError):
                    self._writer.truncate(size)
                raise
            self._end = start + spool.size

    def latest(self, name: str) -> Written | None:
        """The last episode of this name. The first call reads any rows that are older than the store."""
        with self._lock:
            self._index()
            use = self._last_use(name) if name.isprintable() else 0
            return Written(name, use) if use else None

    def tails(self, written: Written) -> list[Json]:
        with self._lock:
            return [tail for _, _, tail in self._places(written)]

    def change_score(self, written: Written, change: Score) -> None:
        """On return, its rewards are in the file."""
        with self._lock:
            self.check_in_place()
            waiting = self._store.value("SELECT score FROM late_scores WHERE name = ? AND use = ?", *written)
            score = read_score(waiting).updated(change)
            with self._transaction():
                statement = "INSERT OR REPLACE INTO late_scores VALUES (?, ?, ?)"
                self._store.query(statement, *written, dumps(score.to_json()))
            if self._overwrite(written, score):
                with self._transaction():
                    self._store.query("DELETE FROM late_scores WHERE name = ? AND use = ?", *written)
            elif not self._overwrite(written, replace(score, extra={}, group=None)):
                self.enter_late_scores()  # The rows have no room, as those of `collect` have none.

    def enter_late_scores(self) -> None:
        """Replaces the file, if any score is waiting, by one that holds them all."""
        with self._lock:
            if not (scores := late_scores(self._store)):
                return
            self.check_in_place()
            with self._transaction():  # The rows are about to move.
                self._store.set_note("indexed", False)
                self._store.set_note("writing", None)  # An append that failed has left nothing there.
                self._store.query("UPDATE episodes SET file_start = 0, file_end = 0 WHERE file_end")
            self._end = 0
            self._replace_with(_with_scores(self._writer.lines(), LateScores(scores)))
            self._end = self._writer.size
            with self._transaction():
                self._store.query("DELETE FROM late_scores")

    def close(self) -> None:
        with self._lock:
            self._writer.close()

    def _check_rows_are_there(self) -> None:
        if self._end and self._writer.read(self._end - 2, 2) != b"}\n":
            raise DataError(
                f"{self.path} has lost rows that were recorded in it. Put it back as it was, or move its "
                f"store away to start anew. {self._where_episodes_are()}"
            )

    def _where_episodes_are(self) -> str:
        return f"`trueroll export {self._store.database.path} --out ROWS.jsonl` gives this run's episodes."

    def _complete(self, start: int, size: int, chunks: Iterable[bytes]) -> None:
        """Appends what the file lacks of these bytes, which begin at `start`."""
        for chunk in chunks:
            present = self._writer.read(start, min(len(chunk), size - start)) if start < size else b""
            if not chunk.startswith(present):
                raise DataError(
                    f"{self.path} has changed since its server was killed. Move it and its store away. "
                    f"{self._where_episodes_are()}"
                )
            self._writer.append_lines(chunk[len(present) :])
            start += len(chunk)

    def _last_use(self, name: str) -> int:
        return self._store.value("SELECT max(use) FROM tails WHERE name = ?", name) or 0

    def _add_tail(self, written: Written, start: int, end: int, tail: Json) -> None:
        self._store.query("INSERT INTO tails VALUES (?, ?, ?, ?, ?)", *written, start, end, dumps(tail))

    def _index(self) -> None:
        """Fills the table of tails from the file."""
        if self._store.note("indexed"):
            return
        with self._transaction():
            self._store.query("DELETE FROM tails")
        tails = _tails_in(self._writer.lines())
        while some := list(islice(tails, 256)):
            with self._transaction():  # A short one, so that turns go on meanwhile.
                for found in some:
                    self._add_tail(*found)
        with self._transaction():
            self._store.set_note("indexed", True)

    def _places(self, written: Written) -> list[tuple[int, range, Json]]:
        self._index()
        statement = "SELECT rowid, file_start, file_end, json FROM tails WHERE name = ? AND use = ?"
        rows = self._store.query(statement, *written)
        return [(rowid, range(start, end), json.loads(tail)) for rowid, start, end, tail in rows]

    def _overwrite(self, written: Written, score: Score) -> bool:
        """False, with nothing written, unless the score fits in each of the episode's rows."""
        places = self._places(written)
        for _, place, tail in places:
            score.apply(tail)
            # Extra keys must not take the room that later rewards need.
            reserved = reward_room(tail) if score.extra or score.group else 0
            if len(tail_json(tail)) + reserved + 2 > len(place) or not self._holds(place, written.episode):
                return False
        for rowid, place, tail in places:
            self._writer.overwrite(place.start, padded(tail, len(place)))
            with self._transaction():
                self._store.query("UPDATE tails SET json = ? WHERE rowid = ?", dumps(tail), rowid)
        return True

    def _holds(self, place: range, episode: str) -> bool:
        """Whether a tail of this episode still lies there. Someone may have edited the file."""
        found = self._writer.read(place.start - 2, len(place) + 2)
        is_tail = found.startswith(b"}},") and found.find(b"\n") == len(found) - 1
        return is_tail and dumps({"episode": episode})[1:-2] in found

    def _replace_with(self, pieces: Iterable[bytes | memoryview]) -> None:
        partial, record = self.path.with_name(f".{self.path.name}.partial"), self._writer.stat()
        with writing(self.path):
            partial.unlink(missing_ok=True)  # A kill may have left one with other permissions.
            new = RolloutWriter(partial, beside=self._writer)
            try:
                for piece in pieces:
                    new.append_lines(piece)
                new.sync()
                partial.chmod(stat.S_IMODE(record.st_mode))
                narrow(partial, record)
                partial.replace(self.path)
            except BaseException:
                partial.unlink(missing_ok=True)
                new.close()
                raise
        new.path = self._writer.path
        old, self._writer, self._identity = self._writer, new, new.stat()
        old.close()


def _tails_in(lines: Iterable[bytes]) -> Iterator[tuple[Written, int, int, Json]]:
    """Each tail with its episode, start and end. It has no room if another program has saved its row."""
    uses, end = Uses(), 0
    for line in lines:
        start, end = end, end + len(line)
        if (row := split_row(line)) and (written := uses.of(row.tail)):
            yield written, start + len(row.head) if row.is_verbatim else end, end, row.tail


def _with_scores(lines: Iterable[bytes], scores: LateScores) -> Iterator[bytes | memoryview]:
    """Each row of ours gets room as well, so that the next late reward needs no new file."""
    for line in lines:
        if (row := split_row(line)) is None:
            yield line
            continue
        if score := scores.of(row.tail):
            score.apply(row.tail)
        yield row.head
        yield padded(row.tail)
