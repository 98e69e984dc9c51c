"""Appending rows so that a kill, a full disk or a second writer can do no harm."""

import fcntl
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from trueroll.core import DataError
from trueroll.core.items import Json
from trueroll.rollouts.jsonfile import dumps, loads
from trueroll.rollouts.permissions import open_like


class RolloutWriter:
    """Appends to a JSONL file, which it creates if need be and locks until `close`."""

    def __init__(self, path: str | Path, beside: "RolloutWriter | None" = None) -> None:
        """A file that is written `beside` another is no wider in its permissions."""
        self.path = Path(path)
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND
            if beside is None:
                self._fd = os.open(self.path, flags, 0o666)
            else:
                self._fd = open_like(self.path, flags, beside.stat())
        if not stat.S_ISREG(os.fstat(self._fd).st_mode):
            os.close(self._fd)
            raise DataError(f"{self.path} is not a regular file. Give the path of a .jsonl file.")
        try:
            with writing(self.path):
                try:
                    fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise DataError(
                        f"Another process is writing {self.path}. Wait for it, stop it or name another file."
                    ) from None
                except OSError as error:
                    raise DataError(
                        f"Cannot lock {self.path}: {error.strerror}. Mount its file system with locks, or "
                        "write to a local disk."
                    ) from None
        except DataError:
            os.close(self._fd)
            raise

    @property
    def size(self) -> int:
        return self.stat().st_size

    def stat(self) -> os.stat_result:
        return os.fstat(self._fd)

    def append(self, rows: Sequence[Json]) -> None:
        """On return the rows survive a kill of this process. If the write fails, none of them is left."""
        self.append_lines(b"".join(map(dumps, rows)))

    def append_lines(self, data: bytes | memoryview) -> None:
        with writing(self.path):
            start = self.size
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[os.write(self._fd, rest) :]
            except BaseException:
                with suppress(OSError):
                    os.ftruncate(self._fd, start)
                raise

    def overwrite(self, start: int, data: bytes) -> None:
        with writing(self.path):
            flags = fcntl.fcntl(self._fd, fcntl.F_GETFL)
            fcntl.fcntl(self._fd, fcntl.F_SETFL, flags & ~os.O_APPEND)  # Or Linux would ignore the offset.
            try:
                done = 0
                while done < len(data):
                    done += os.pwrite(self._fd, data[done:], start + done)
            finally:
                fcntl.fcntl(self._fd, fcntl.F_SETFL, flags)

    def read(self, start: int, size: int) -> bytes:
        with writing(self.path):
            return os.pread(self._fd, size, start)

    def lines(self) -> Iterator[bytes]:
        """Of the open file, even if it has been removed."""
        with writing(self.path), open(self._fd, "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._fd)

    def truncate(self, size: int) -> None:
        with writing(self.path):
            os.ftruncate(self._fd, size)

    def mend(self) -> None:
        """Drop the torn line that a kill left, or end a last line that lacks only its newline."""
        start = size = self.size
        while start:
            block = max(start - 2**16, 0)
            found = os.pread(self._fd, start - block, block).rfind(b"\n")
            start = block + found + 1
            if found >= 0:
                break
        if not (last := os.pread(self._fd, size - start, start)):
            return
        try:
            loads(last)
        except (ValueError, RecursionError):
            if last.strip() and not last.startswith((b"{", b"\0")):
                raise DataError(f"{self.path} does not end in a rollout row. Name another file.") from None
            self.truncate(start)
        else:
            self.append_lines(b"\n")

    def close(self) -> None:
        if self._fd >= 0:
            fd, self._fd = self._fd, -1
            with writing(self.path):
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror or error}. What was written before is intact. "
            "Check the path, its permissions and the free space."
        ) from None
