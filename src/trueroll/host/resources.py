"""The cores and memory that this process may use, and how running out of them shows."""

import ctypes
import errno
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trueroll.core.mask_budget import MaskBudget


class Room(NamedTuple):
    """What is left under one limit on memory."""

    free_bytes: int
    limit: str  # Its name, for the user.


class DeviceMemoryError(MemoryError):
    """A GPU's memory ran out. The message is whole: the host's limits play no part."""


# A cgroup's limit, and the entry of its memory.stat that cannot be reclaimed: in version 2, then in 1.
_CGROUP_MEMORY = (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss"))
# A resource limit, and the entry of /proc/self/status that counts against it.
_RLIMITS = ((resource.RLIMIT_AS, "VmSize:", "ulimit -v"), (resource.RLIMIT_DATA, "VmData:", "ulimit -d"))
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_M_ARENA_MAX = -8  # From glibc's malloc.h.
_EXHAUSTED_BYTES = 2**25  # With less than this free, a thread's stack or a shared library may not fit.


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask's size, capped by the CPU quota of our cgroup and of each one above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups(root, "cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in files for word in _read(folder / name).split()]
        if len(words) == 2 and all(word.isdecimal() for word in words):  # Else "max" or -1: no quota.
            # Rounded down: a thread more than the quota gets the whole process throttled.
            cores = min(cores, int(words[0]) // int(words[1]))
    return max(cores, 1)


def available_memory(root: Path = Path("/")) -> Room:
    """The tightest of all limits: the machine's memory, each cgroup above us, `ulimit -v` and `-d`."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    rooms = [Room(_entry(root / "proc/meminfo", "MemAvailable:") * 1024 or physical, "the machine's memory")]
    for folder in _cgroups(root, "memory"):
        for limit_file, usage in _CGROUP_MEMORY:
            if (limit := _read(folder / limit_file).strip()).isdecimal():
                used = _entry(folder / "memory.stat", usage)
                rooms.append(Room(int(limit) - used, f"the cgroup's limit of {megabytes(int(limit))}"))
    for kind, usage, command in _RLIMITS:
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            used = _entry(root / "proc/self/status", usage) * 1024
            rooms.append(Room(cap - used, f"the `{command}` of {megabytes(cap)}"))
    tightest = min(rooms)
    return Room(max(tightest.free_bytes, 0), tightest.limit)


def conserve_address_space() -> None:
    """glibc reserves a 64 MB heap for each thread, and `ulimit -v` counts it. Under that limit, share one."""
    is_capped = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if is_capped and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """glibc gives large freed blocks back at once, so a loop over large arrays faults each page in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**24)
        mallopt(_M_TRIM_THRESHOLD, 2**26)


def require_memory(needed_bytes: int, what: str) -> None:
    """Ask before a large allocation: past a cgroup's or the machine's limit, the system kills unannounced."""
    free_bytes = available_memory().free_bytes
    if needed_bytes > free_bytes:
        raise MemoryError(f"{what} need {megabytes(needed_bytes)}, and {megabytes(free_bytes)} are free")


def out_of_memory_message(error: BaseException) -> str | None:
    """What to tell the user, if this error or one that led to it means that memory ran out."""
    if (cause := next(filter(_is_out_of_memory, _causes(error)), None)) is None:
        return None
    if isinstance(cause, DeviceMemoryError):
        return str(cause)
    detail = str(cause).strip().partition("\n")[0][:200] or type(cause).__name__
    return (
        f"Out of memory ({detail}). The tightest limit is {available_memory().limit}. Raise it, or use a "
        "smaller model, fewer threads or fewer requests at once."
    )


def megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # threading, the loader and Rust (whose panics are no Exceptions) have no type for it, so we measure.
    is_untyped = type(error) in (RuntimeError, ImportError) or not isinstance(error, Exception)
    return is_untyped and available_memory().free_bytes < _EXHAUSTED_BYTES


def _causes(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            yield current
            pending += filter(None, (current.__cause__, current.__context__))
            pending += current.exceptions if isinstance(current, BaseExceptionGroup) else ()


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of our cgroup and of each one above it. A container sees its own group as the top one."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # Version 2.
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        group = Path(path.lstrip("/"))
        yield from (mount / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _entry(path: Path, name: str) -> int:
    lines = map(str.split, _read(path).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [name]), 0)


def mask_budget(megabytes: int | None) -> MaskBudget:
    """By default a quarter of the free memory, since the KV cache takes up to half."""
    return MaskBudget(megabytes * 2**20 if megabytes else available_memory().free_bytes // 4)
