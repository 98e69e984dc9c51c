"""Processes that run a reward function on their main thread, where signals work and a hang can be killed.

This module is also their program: see `answer`.
"""

import asyncio
import inspect
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from trueroll.collect.calls import load_object
from trueroll.collect.timeouts import timed_out
from trueroll.core import RequestError
from trueroll.host.resources import usable_cores
from trueroll.host.threads import DaemonThreads, is_abandoned
from trueroll.host.worker_pool import WorkerPool
from trueroll.host.worker_process import WorkerEndedError, WorkerProcess

_MAX_PROCESSES = 32
_PATIENCE = 0.5  # Seconds that a call waits for a free process before another is started.


class RewardProcesses:
    """One process serves a quick function, so its globals stay in one place. More start while calls queue."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._cores = min(max(usable_cores(), 2), _MAX_PROCESSES)
        self._pool = WorkerPool(partial(_start_process, name), _PATIENCE)
        self._pool.max_workers = self._cores
        # The pool grows only while calls wait for it, so there are more threads than processes.
        self._threads = DaemonThreads(2 * _MAX_PROCESSES, "trueroll-reward")

    async def call(self, apply: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """`apply(function, *arguments)`. The time limit leaves out the wait for a process, and its start."""
        try:
            return await asyncio.wrap_future(self._threads.submit(self._call, timeout, apply, *arguments))
        except WorkerEndedError as ended:
            raise RuntimeError(f"the reward's process ended with status {ended.status}") from None

    def close(self) -> None:
        self._pool.close()

    def _call(self, seconds: float, *call: Any) -> Any:
        with self._pool.borrow() as process:
            started = time.monotonic()

            def is_late() -> bool:
                return time.monotonic() - started > seconds

            try:
                result, cpu_seconds = process.ask(*call, abandoned=lambda: is_late() or is_abandoned())
            except WorkerEndedError:
                if is_late():
                    raise timed_out(self._name, seconds) from None
                raise
        # Only a function that mostly waits gains from more processes than cores.
        mostly_waits = cpu_seconds <= (time.monotonic() - started) / 20
        self._pool.max_workers = _MAX_PROCESSES if mostly_waits else self._cores
        return result


def _start_process(name: str) -> WorkerProcess:
    process = WorkerProcess(__file__, python_flags=["-u"])
    try:
        process.ask(sys.path, name, abandoned=is_abandoned)
    except RequestError as error:  # The function loaded in the parent, so another attempt may succeed.
        process.kill()
        raise RuntimeError(str(error)) from None
    return process


_function: Callable[..., Any] | None = None  # In the child.


def answer(*question: Any) -> tuple[Any, float] | None:
    """The first question loads the function. The rest are calls, which get a result and its CPU time."""
    global _function
    if _function is None:
        sys.path[:], name = question
        _function = load_object(name, "--reward")
        return None
    apply, *arguments = question
    started = time.process_time()
    result = apply(_function, *arguments)
    if inspect.iscoroutine(result):
        result = asyncio.run(result)
    return result, time.process_time() - started
