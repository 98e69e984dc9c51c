"""Processes that run a reward function on their main thread, where signals work and a hang can be killed.

This module is also their program: see `answer`.
"""

import asyncio
import inspect
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from trueroll.collect.calls import Worker, describe, load_object
from trueroll.collect.timeouts import TimeLimit
from trueroll.host.resources import usable_cores
from trueroll.host.worker_process import WorkerEndedError, WorkerProcess

_MAX_PROCESSES = 32
_GROW_AFTER = 0.5  # Seconds that a call waits for a free process before another is started.


class ProcessPool:
    """One process serves a quick function, so its globals stay in one place. More start while calls queue."""

    def __init__(self, name: str, apply: Callable[..., Any]) -> None:
        """Each process loads the function `name`, and answers a call with `apply(function, *arguments)`."""
        self._name, self._apply = name, apply
        self._processes: set[_Process] = set()
        self._idle: asyncio.Queue[_Process] = asyncio.Queue()
        self._turn = asyncio.Lock()
        self._computes = True  # And so gains nothing from more processes than cores, unlike one that waits.

    async def call(self, *arguments: Any, timeout: float | None) -> Any:
        """The time limit leaves out the wait for a process, and its start."""
        process = await self._free_process()
        started = time.monotonic()
        try:
            reply = await TimeLimit(self._name, timeout).enforce(process.ask(*arguments))
            result, error, cpu_seconds = pickle.loads(reply)
        except BaseException:
            self._processes.discard(process)
            process.kill()
            raise
        self._computes = cpu_seconds > (time.monotonic() - started) / 20
        self._idle.put_nowait(process)
        if error is not None:
            raise error
        return result

    async def aclose(self) -> None:
        while self._processes:
            self._processes.pop().kill()
        self._idle, self._turn = asyncio.Queue(), asyncio.Lock()

    async def _free_process(self) -> "_Process":
        queued = time.monotonic()
        async with self._turn:
            while self._processes:
                with suppress(TimeoutError):
                    patience = 0.05 if time.monotonic() - queued > _GROW_AFTER else _GROW_AFTER
                    async with asyncio.timeout(patience):
                        return await self._idle.get()
                cores = max(usable_cores(), 2)
                if len(self._processes) < (min(cores, _MAX_PROCESSES) if self._computes else _MAX_PROCESSES):
                    break
            process = _Process()
            try:
                await process.ask(sys.path, self._name, self._apply)
            except BaseException:
                process.kill()
                raise
            self._processes.add(process)
            return process


class _Process:
    """A worker process, and the thread that waits for it in place of the event loop."""

    def __init__(self) -> None:
        self._child = WorkerProcess(__file__, python_flags=["-u"])
        self._thread = Worker(timeout=None)

    async def ask(self, *question: Any) -> Any:
        try:
            return await self._thread.call(self._child.ask, *question)
        except WorkerEndedError as ended:
            raise RuntimeError(f"the reward's process ended with status {ended.status}") from None

    def kill(self) -> None:
        self._child.kill()
        self._thread.close()


_score: Callable[..., Any] | None = None  # In the child.


def answer(*question: Any) -> bytes:
    """The first question loads the function. Each later one is a call: its result, error and CPU time."""
    global _score
    if _score is None:
        threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
        sys.path[:], name, apply = question
        _score = partial(apply, load_object(name, "--reward"))
        return b""
    started = time.process_time()
    try:
        result = _score(*question)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
        return pickle.dumps((result, None, time.process_time() - started))
    except BaseException as error:
        return pickle.dumps((None, _portable(error), time.process_time() - started))


def _portable(error: BaseException) -> Exception:
    """An exception that the parent can unpickle and raise, with its traceback as a note."""
    copy = RuntimeError(describe(error))
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        with suppress(Exception):
            copy = pickle.loads(pickle.dumps(error))
    copy.add_note("".join(traceback.format_exception(error)))
    return copy


def _end_with_parent(parent: int) -> None:
    """An idle process sees its socket close. This is for a busy one, when the parent gets `kill -9`."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
