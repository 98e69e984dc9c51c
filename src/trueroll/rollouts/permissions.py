"""What is written beside a rollout file, or made from it, is open to nobody who cannot open that file."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


def open_like(path: Path, flags: int, source: os.stat_result) -> int:
    """Opens or creates a file that is no wider than `source`, and returns its descriptor."""
    fd = os.open(path, flags | os.O_CREAT, _allowed(source) & 0o666)
    try:
        narrow(fd, source)
    except OSError:
        os.close(fd)
        raise
    return fd


def narrow(target: Path | int, source: os.stat_result) -> None:
    """Takes from a file the permissions that `source` lacks."""
    status = os.stat(target)
    allowed = _allowed(source)
    if status.st_gid != source.st_gid:
        try:
            os.chown(target, -1, source.st_gid)
        except OSError:
            allowed = _for_another_group(allowed)
    if excess := status.st_mode & 0o777 & ~allowed:
        os.chmod(target, stat.S_IMODE(status.st_mode) & ~excess)


@contextmanager
def umask_like(sources: Sequence[Path]) -> Iterator[None]:
    """For a command that writes from these files. The umask is the whole process's, so a server cannot."""
    earlier = umask = os.umask(0o077)
    for path in sources:
        with suppress(OSError):  # The reader reports a file that is missing.
            source = path.stat()
            if stat.S_ISREG(source.st_mode):
                allowed = _allowed(source)
                umask |= 0o777 & ~(allowed if source.st_gid == os.getegid() else _for_another_group(allowed))
    os.umask(umask)
    try:
        yield
    finally:
        os.umask(earlier)


def _allowed(source: os.stat_result) -> int:
    """The owner may do anything. Whoever may read the file may also enter a folder that is made for it."""
    readers = source.st_mode & 0o044
    return stat.S_IRWXU | source.st_mode & 0o077 | readers >> 2


def _for_another_group(allowed: int) -> int:
    """The members of another group get only what everyone gets."""
    everyone = allowed & stat.S_IRWXO
    return allowed & (stat.S_IRWXU | everyone << 3 | everyone)
