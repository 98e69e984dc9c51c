"""How many cores this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The affinity mask's size, capped by the CPU quota of our cgroup and of each one above it."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down: a thread more than the quota gets the whole process throttled.
    return max(1, min([cores, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    for line in _words(root / "proc/self/cgroup") or ["0::/"]:
        controllers, _, path = line.partition(":")[2].partition(":")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                limit = _words(root / "sys/fs/cgroup" / folder / "cpu.max")
            elif "cpu" in controllers.split(","):
                legacy = root / "sys/fs/cgroup/cpu" / folder
                limit = _words(legacy / "cpu.cfs_quota_us") + _words(legacy / "cpu.cfs_period_us")
            else:
                continue
            if len(limit) == 2 and all(word.isdecimal() for word in limit):  # Else "max" or -1: no quota.
                yield int(limit[0]) // int(limit[1])


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
