"""A gloo group that lives in a worker process.

gloo aborts the process that gets a longer broadcast than it expects, so the server must not be that process.
The worker (gloo_worker.py) receives each broadcast into memory that it shares with us, and we copy it out.
"""

import mmap
import os
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trueroll.control.operations import Rendezvous
from trueroll.engine.transfer.group import Group
from trueroll.host.resources import require_memory
from trueroll.host.worker_process import WorkerEndedError, WorkerProcess

_KEPT_BYTES = 2**28  # Fresh pages are slow to fill, so this much shared memory stays between broadcasts.


class GlooGroup(Group):
    def __init__(self, where: Rendezvous) -> None:
        if hasattr(os, "memfd_create"):  # Unlike /dev/shm, it has no small limit in a container.
            self._file = open(os.memfd_create("trueroll-broadcast"), "r+b")  # noqa: SIM115
        else:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._shared: NDArray[np.uint8] = np.empty(0, np.uint8)
        program = Path(__file__).with_name("gloo_worker.py")
        self._process = WorkerProcess(program, may_crash=True, pass_fds=[self._file.fileno()])
        try:
            self._process.ask("join", where)
        except WorkerEndedError as ended:
            raise RuntimeError(f"gloo ended its process with status {ended.status}") from None

    def __del__(self) -> None:
        self._file.close()

    def receive(self, out: NDArray[np.uint8], source_rank: int = 0) -> None:
        size = len(out)
        if size > len(self._shared):
            require_memory(2 * size, "a broadcast and its copy")
            self._file.truncate(size)
            self._shared = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)
        # gloo lets a short broadcast pass. The last value then stays a NaN, for which the update is refused.
        self._shared[:size][-4:] = 0xFF
        try:
            self._process.ask("receive", self._file.fileno(), len(self._shared), size, source_rank)
        except WorkerEndedError as ended:
            raise RuntimeError(
                f"gloo ended its process with status {ended.status}, as it does if a broadcast is longer "
                f"than the {size:,} bytes that were announced"
            ) from None
        out[:] = self._shared[:size]
        if size > _KEPT_BYTES:
            self._shared = np.empty(0, np.uint8)
            self._file.truncate(0)

    def close(self) -> None:
        self._process.kill()  # That closes its sockets, which fails a broadcast that waits for us.
