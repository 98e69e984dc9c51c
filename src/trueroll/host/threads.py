"""Threads for work that may hang, or that its caller may give up."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Job = tuple[Future[Any], Callable[[], Any]]

_running: ContextVar[Future[Any] | None] = ContextVar("running_job", default=None)


class DaemonThreads:
    """Unlike in a ThreadPoolExecutor, a running job can be cancelled, and does not hold up the exit.

    Threads start when they are needed. They end once nothing refers to this object and their jobs are done.
    """

    def __init__(self, count: int, name: str) -> None:
        self._name = name
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._idle, self._unstarted = threading.Semaphore(0), threading.Semaphore(count)
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            try:
                threading.Thread(None, _serve, self._name, (self._jobs, self._idle), daemon=True).start()
            except RuntimeError:  # The system has no thread to give, so a later job must try again.
                self._unstarted.release()
                raise
        future: Future[T] = Future()
        self._jobs.put((future, partial(function, *arguments, **keywords)))
        return future


def is_abandoned() -> bool:
    """Whether the caller has cancelled the job that this thread is running."""
    future = _running.get()
    return future is not None and future.cancelled()


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _serve(jobs: SimpleQueue[_Job | None], idle: threading.Semaphore) -> None:
    while job := jobs.get():
        with suppress(InvalidStateError):  # The job was cancelled while it ran.
            _run(*job)
        del job  # An idle thread must not keep the last job's objects alive.
        idle.release()
    jobs.put(None)  # This ends the next thread.


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.cancelled():
        return
    token = _running.set(future)
    try:
        future.set_result(function())
    except BaseException as error:
        # SystemExit would stop an event loop, and StopIteration cannot be raised into one.
        is_plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
        future.set_exception(error if is_plain else RuntimeError(describe(error)))
    finally:
        _running.reset(token)
