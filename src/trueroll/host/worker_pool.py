"""Worker processes that are kept for the next question."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from trueroll.core import OverloadedError
from trueroll.host.worker_process import WorkerProcess

_BRIEF_WAIT = 0.05  # Seconds. While workers come free this often, a queue is moving and needs no more.


class WorkerPool:
    """Thread-safe. A caller who has waited `patience` seconds for a free worker starts another."""

    def __init__(
        self, start: Callable[[], WorkerProcess], patience: float = 0, max_idle: float = math.inf
    ) -> None:
        self.max_workers = math.inf
        self._start, self._patience, self._max_idle = start, patience, max_idle
        self._closed = False
        self._forget_workers()

    @contextmanager
    def borrow(self, fresh: bool = False) -> Iterator[WorkerProcess]:
        """Kill the worker if it must not be lent again. A `fresh` worker is started for this caller."""
        worker = self._add_worker() if fresh else self._take()
        try:
            yield worker
        finally:
            if worker.alive and self._idle.qsize() < self._max_idle:
                self._idle.put(worker)
            else:
                self._remove(worker)

    def close(self) -> None:
        """Kills the busy workers too, and lends no more."""
        self._closed = True
        for worker in list(self._workers):
            self._remove(worker)

    def _forget_workers(self) -> None:
        self._owner = os.getpid()
        self._workers: set[WorkerProcess] = set()
        self._idle: SimpleQueue[WorkerProcess] = SimpleQueue()
        self._turn = threading.Lock()  # Only the first caller in line may start a worker.

    def _take(self) -> WorkerProcess:
        if self._owner != os.getpid():  # A fork on its parent's sockets would get the parent's answers.
            self._forget_workers()
        deadline = time.monotonic() + self._patience
        with self._turn:
            while self._workers:
                wait = max(deadline - time.monotonic(), min(self._patience, _BRIEF_WAIT))
                with suppress(Empty):
                    worker = self._idle.get(timeout=wait)
                    if worker.alive:
                        return worker
                    self._remove(worker)
                if self._idle.empty() and len(self._workers) < self.max_workers:
                    break
            return self._add_worker()

    def _add_worker(self) -> WorkerProcess:
        if not self._closed:
            worker = self._start()
            self._workers.add(worker)
            if not self._closed:  # `close` may have run during the start.
                return worker
            self._remove(worker)
        raise OverloadedError("No worker process can be started, because this process is stopping.")

    def _remove(self, worker: WorkerProcess) -> None:
        self._workers.discard(worker)
        worker.kill()
