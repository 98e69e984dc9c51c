"""Chat templates run in worker processes. One that loops or grows holds neither our GIL nor our memory."""

import atexit
import os
import pickle
import queue
import resource
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trueroll.core import BackendError, OverloadedError, RequestError
from trueroll.host.worker_process import WorkerEndedError, WorkerProcess

# For one render.
CPU_SECONDS = 5.0
MEMORY_BYTES = 2**29
CHARACTERS = 2**26

_SANDBOX = Path(__file__).with_name("sandbox.py")
_PATIENCE = 0.2  # Seconds in which no render began, before another worker is started.
_SPARE_WORKERS = 4


class TemplateError(Exception):
    """What the template raised, or why it does not compile."""


class TemplateLimitError(RequestError):
    def __init__(self, limit: str) -> None:
        super().__init__(
            f"The chat template went past its limit of {limit}. Send a shorter conversation, or repair the "
            "template and give it as --chat-template.",
            "messages",
        )


class _Pool:
    """Grows while every worker is held by a slow render, so that quick ones do not wait behind those."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._workers: set[WorkerProcess] = set()
        self._lock = threading.RLock()
        self._last_begun = 0.0
        self._stopped = False

    def run(self, job: bytes) -> tuple[str, str]:
        outcome, text = self._run_on(self._take(), job)
        if outcome == "died":  # It may have been killed while it was idle.
            return self._run_on(self._start(), job)
        return outcome, text

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for worker in list(self._workers):
                worker.kill()

    def _take(self) -> WorkerProcess:
        while True:
            try:
                worker = self._idle.get(timeout=_PATIENCE / 4 if self._workers else 0)
            except queue.Empty:
                with self._lock:
                    if not self._workers or time.monotonic() - self._last_begun > _PATIENCE:
                        return self._start()
            else:
                self._last_begun = time.monotonic()
                return worker

    def _start(self) -> WorkerProcess:
        with self._lock:
            if self._stopped:
                raise OverloadedError("The chat template was not rendered: the process is stopping.")
            try:
                rlimits = [(resource.RLIMIT_AS, MEMORY_BYTES)]
                worker = WorkerProcess(_SANDBOX, python_flags=["-S"], rlimits=rlimits)
            except OSError as error:
                raise BackendError(f"Cannot start a process for the chat template: {error}.") from None
            self._workers.add(worker)
            self._last_begun = time.monotonic()
            return worker

    def _run_on(self, worker: WorkerProcess, job: bytes) -> tuple[str, str]:
        outcome = "interrupted"
        try:
            outcome, text = worker.ask(job, cpu_seconds=CPU_SECONDS)
        except WorkerEndedError as ended:
            outcome, text = "time" if ended.out_of_time else "died", f"exit status {ended.status}"
        finally:
            if outcome in ("text", "error") and self._idle.qsize() < _SPARE_WORKERS:
                self._idle.put(worker)
            else:
                self._workers.discard(worker)
                worker.kill()
        return outcome, text


_pool = _Pool()
atexit.register(_pool.stop)
os.register_at_fork(after_in_child=_pool.forget)  # Two processes on one socket would swap their prompts.


def stop_rendering() -> None:
    """For a process that is about to exit, and would wait for its threads: every render fails from now on."""
    _pool.stop()


def render(source: str, context: Mapping[str, Any] | None) -> str:
    """The template's text. With no context, it is only compiled."""
    try:
        job = pickle.dumps((source, context, CHARACTERS))
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise TemplateError(f"it takes plain data only ({error})") from None
    outcome, text = _pool.run(job)
    match outcome:
        case "text":
            return text
        case "error":
            raise TemplateError(text)
        case "time":
            raise TemplateLimitError(f"{CPU_SECONDS:g} s of CPU time")
        case "memory":
            raise TemplateLimitError(f"{MEMORY_BYTES >> 20} MiB of memory")
        case "length":
            raise TemplateLimitError(f"{CHARACTERS:,} characters")
    raise BackendError(f"The process that renders the chat template ended with {text}.")
