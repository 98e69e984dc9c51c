"""One SQLite file with one writer: its lock, its journal, and what happens if someone removes or moves it."""

import fcntl
import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trueroll.core import DataError
from trueroll.rollouts.permissions import narrow, open_like
from trueroll.rollouts.writer import writing

_log = logging.getLogger("trueroll")

# The files that SQLite and the lock keep beside a database.
COMPANIONS = ("-wal", "-shm", "-journal", "-lock")
# SQLite's write-ahead log needs memory that all users of the file share, which a network file system lacks.
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}
_BUSY_SECONDS = 60
MAGIC = b"SQLite format 3\0"


def is_database(path: Path) -> bool:
    return bool(_header(path))


def _header(path: Path) -> bytes:
    """A database's first bytes. For any other file, and for one that cannot be read, they are empty."""
    with suppress(OSError):
        if path.is_file():  # A pipe must not lose its first bytes.
            with path.open("rb") as file:
                return header if (header := file.read(19)).startswith(MAGIC) else b""
    return b""


def lacks_its_log(path: Path) -> bool:
    """Whether a database was copied or moved without the log that holds its latest commits."""
    return _header(path)[18:] == b"\2" and _stands_alone(path.resolve())


def missing_log_note(path: Path) -> str:
    return f"{path} was being recorded, and has no {path.name}-wal beside it. It may lack its latest turns."


def _check_not_cut_short(path: Path) -> None:
    """SQLite reads what is missing of the last page as zeros, which would pass for ids and logprobs."""
    page_size = int.from_bytes(_header(path)[16:18])
    if page_size and _stands_alone(path.resolve()) and _size(path) % page_size:
        raise DataError(f"{path} is cut short. Copy it again, or restore it from a copy.")


def _stands_alone(path: Path) -> bool:
    """Whether a database has no writer, and no log or journal that holds some of its pages."""
    has_pages_elsewhere = any(_size(_companion(path, suffix)) for suffix in ("-wal", "-journal"))
    return not has_pages_elsewhere and not _companion(path, "-lock").exists()


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def is_on_local_disk(path: Path) -> bool:
    """False where that cannot be told."""
    with suppress(OSError):
        device = path.stat().st_dev
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            mount, _, file_system = line.partition(" - ")
            if mount.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return file_system.split()[0] in _LOCAL_FILE_SYSTEMS
    return False


class Database:
    """Thread-safe. This class alone is a database in memory."""

    path: Path | None = None
    _after_commit: list[Callable[[], None]]  # Each transaction starts its own.

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._connection = _connect(":memory:")

    def query(self, statement: str, *values: Any) -> list[Any]:
        with self.lock:
            try:
                return self._connection.execute(statement, values).fetchall()
            except sqlite3.Error as error:
                raise self._error(error) from None

    def value(self, statement: str, *values: Any) -> Any:
        """The first column of the first row, or None if there is no row."""
        rows = self.query(statement, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Holds the lock. A transaction inside another is part of the outer one."""
        with self.lock:
            if self._connection.in_transaction:
                yield
                return
            self.check_in_place()
            self._after_commit = []
            self.query("BEGIN IMMEDIATE")
            try:
                yield
                self.query("COMMIT")
                for call in self._after_commit:
                    call()
            except BaseException:
                with suppress(sqlite3.Error):
                    self._connection.rollback()
                raise
            finally:
                self._after_commit = []

    def after_commit(self, call: Callable[..., None], *values: Any) -> None:
        """The call is made once the open transaction is committed, and never if it is rolled back."""
        with self.lock:
            if self._connection.in_transaction:
                self._after_commit.append(partial(call, *values))
            else:
                call(*values)

    def check_in_place(self) -> None:
        """Raises DataError if what is written now could not be found again."""

    def close(self) -> None:
        with self.lock:
            self._connection.close()

    def _error(self, error: sqlite3.Error) -> DataError:
        return DataError(f"The episodes in memory cannot be used: {error}.")


class DatabaseReader(Database):
    """May be open while a server writes the file."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.lock, self.path = threading.RLock(), path
        _check_not_cut_short(path)
        # After a kill in the middle of a transaction, only a connection that may write can roll it back.
        mode = "rw" if _size(_companion(path.resolve(), "-journal")) else "ro"
        try:
            self._connection = _connect(f"{path.resolve().as_uri()}?mode={mode}")
        except sqlite3.Error as error:
            raise self._error(error) from None

    def _error(self, error: sqlite3.Error) -> DataError:
        return DataError(
            f"Cannot read {self.path}: {error}. Check the file and its permissions. A store that is copied "
            "while its server runs, or after a kill, needs the files whose names begin with its own."
        )


class DatabaseWriter(Database):
    """Creates the file if need be, and keeps other writers out. A commit survives a kill of the process."""

    path: Path

    def __init__(self, path: Path, like: os.stat_result | None = None) -> None:
        """A new file is no wider in its permissions than `like`."""
        self.lock, self.path = threading.RLock(), path.resolve()
        self._had_header = False
        _check_not_cut_short(self.path)
        if _size(_companion(self.path, "-wal")) and not self.path.exists():  # SQLite would delete the log.
            raise DataError(
                f"{self.path} is gone, but its latest turns are still in {self.path.name}-wal. If it was "
                "moved, move all the files whose names begin with its own. To start anew, remove them."
            )
        self._open(like)

    def check_in_place(self) -> None:
        self._check_not_emptied()
        has_log = not self._uses_wal or _companion(self.path, "-wal").exists()
        is_in_place = _is_at(self.path, self._fd)
        if is_in_place and has_log:
            return
        if not is_in_place and (os.fstat(self._fd).st_nlink or self.path.exists()):
            raise DataError(f"{self.path} was moved or replaced while it was being recorded. Move it back.")
        self._put_back()

    def narrow(self, like: os.stat_result) -> None:
        for file in (self.path, *(_companion(self.path, suffix) for suffix in COMPANIONS)):
            with suppress(FileNotFoundError):
                narrow(file, like)

    def close(self) -> None:
        """Leaves one file, which can be read from a folder that is read-only."""
        with self.lock, ExitStack() as stack:
            stack.callback(self.release)
            self._check_not_emptied()
            try:
                self.check_in_place()
            except DataError:
                rescued = self.path.with_name(f"{self.path.stem}.rescued-{os.getpid()}.db")
                self._copy_to(rescued)
                # A moved file gets what is in its log. The log must not be left for another file of its name.
                self.query("PRAGMA wal_checkpoint(TRUNCATE)")
                self._unlink(("-wal", "-shm", "-journal"))
                raise DataError(
                    f"{self.path} was moved or replaced during the run. All of it is in {rescued}."
                ) from None
            # While a reader is open, the log stays. The checkpoint makes the file whole without it.
            with suppress(sqlite3.Error):
                self._connection.execute("PRAGMA busy_timeout = 0")
                self._connection.execute("PRAGMA wal_checkpoint(FULL)").fetchall()
                self._connection.execute("PRAGMA journal_mode = DELETE")

    def release(self) -> None:
        """Closes the database and leaves it as it is."""
        self._files.close()

    def remove(self) -> None:
        """Closes the database and deletes it."""
        with self.lock, self._files, writing(self.path):
            self._connection.close()
            self._unlink(("", *COMPANIONS))

    def _open(self, like: os.stat_result | None) -> None:
        with ExitStack() as files, writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and not self.path.is_file():
                raise DataError(f"{self.path} is not a regular file. Give the path of a .db file.")
            flags = os.O_RDWR | os.O_CREAT
            self._fd = os.open(self.path, flags, 0o666) if like is None else open_like(self.path, flags, like)
            # It is closed after the connection, since closing any descriptor drops SQLite's locks.
            files.callback(os.close, self._fd)
            files.enter_context(self._locked())
            self._uses_wal = is_on_local_disk(self.path)
            try:
                self._connection = files.enter_context(closing(_connect(self.path.as_uri())))
            except sqlite3.Error as error:
                raise self._error(error) from None
            self._files = files.pop_all()

    def start_writing(self) -> None:
        """To be called once the file is known to be ours, since this changes it."""
        settings = (
            "page_size = 16384",
            f"journal_mode = {'WAL' if self._uses_wal else 'TRUNCATE'}",
            "synchronous = NORMAL",
            "cache_size = -16384",  # In KiB.
            "schema_version",  # The first read opens the log.
        )
        for setting in settings:
            self.query(f"PRAGMA {setting}")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """The lock is on a file of its own: on NFS, one on the database would shut out SQLite itself."""
        path = _companion(self.path, "-lock")
        fd = open_like(path, os.O_RDWR, os.fstat(self._fd))
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_ours = _is_at(path, fd)  # A writer that stops removes the file.
            except BlockingIOError:
                is_ours = False
            except OSError as error:
                raise DataError(
                    f"Cannot lock {self.path}: {error.strerror}. Mount its file system with locks, or record "
                    "to a local disk."
                ) from None
            if not is_ours:
                raise DataError(
                    f"Another process is writing {self.path}. Wait for it, stop it or name another file."
                )
            try:
                yield
            finally:
                if _is_at(path, fd):
                    path.unlink()
        finally:
            os.close(fd)

    def _check_not_emptied(self) -> None:
        """SQLite would go on from its cache, and write pages to a file that nobody can read."""
        with writing(self.path):
            has_header = os.pread(self._fd, len(MAGIC), 0) == MAGIC
        if self._had_header and not has_header:
            raise DataError(
                f"{self.path} was emptied or overwritten while it was being recorded, and its episodes are "
                "lost. Restart the server with another record."
            )
        self._had_header = has_header

    def _put_back(self) -> None:
        """The open connection still reads the files that were removed."""
        copy, like = self.path.with_name(f".{self.path.name}.partial"), os.fstat(self._fd)
        self._copy_to(copy)
        self._files.close()
        with writing(self.path):
            self._unlink(COMPANIONS)
            copy.replace(self.path)
        self._open(like)
        self.start_writing()
        _log.warning("%s was removed while it was being recorded, and has been written again.", self.path)

    def _copy_to(self, path: Path) -> None:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            os.close(open_like(path, os.O_WRONLY | os.O_TRUNC, os.fstat(self._fd)))
        try:
            with closing(_connect(path.as_uri())) as copy:
                self._connection.backup(copy)
                copy.execute("PRAGMA journal_mode = DELETE")
        except sqlite3.Error as error:
            raise self._error(error) from None

    def _unlink(self, suffixes: Sequence[str]) -> None:
        for suffix in suffixes:
            _companion(self.path, suffix).unlink(missing_ok=True)

    def _error(self, error: sqlite3.Error) -> DataError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
            return DataError(f"{self.path} exists and holds no rollouts. Name another file.")
        return DataError(
            f"Cannot write {self.path}: {error}. What was written before is intact. "
            "Check the path, its permissions and the free space."
        )


def _connect(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


def _is_at(path: Path, fd: int) -> bool:
    """Whether the path still leads to this open file."""
    try:
        return os.path.samestat(path.stat(), os.fstat(fd))
    except OSError:
        return False


def _companion(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)
