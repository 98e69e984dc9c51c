"""--timeout for calls that share one event loop, which any of them may block.

Async rewards and environments run on the collector's loop, so that they can share clients and semaphores, and
use signals. `asyncio.timeout` cannot stop a coroutine that never awaits, and it would expire the calls that
only waited for that coroutine. So each step of the user's coroutines, from one `await` to the next, is timed:

- A call is charged for the time since it began, less the time that other calls' steps held the loop.
- A step that is still running when its call has no time left is interrupted by a signal. That is an overrun.
- An async call that was waiting during an overrun may have seen time-outs of its own expire, and taken them
  for a verdict. Its result is discarded with `StalledError`, and the rollout begins again.
"""

import asyncio
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

_INTERRUPT = signal.SIGURG  # Rewards use SIGALRM themselves. This signal is ignored by default.
_BLOCKING_SECONDS = 0.1  # A shorter step is never interrupted, so a call that was cancelled can clean up.


class StalledError(Exception):
    """Another rollout's overrun stalled this call. The attempt is neither scored nor counted as failed."""


class _LoopUse:
    """What the user's coroutines have done with the event loop."""

    held_seconds = 0.0
    overruns = 0
    interrupt_at = math.inf  # For the step that is running, on the monotonic clock.


loop_use = _LoopUse()
_current: ContextVar["TimeLimit | None"] = ContextVar("time_limit", default=None)


def timed_out(name: str, seconds: float) -> TimeoutError:
    return TimeoutError(f"{name} took over {seconds:g} s; --timeout allows more")


class TimeLimit:
    """The limit of one call."""

    def __init__(self, name: str, seconds: float) -> None:
        self._name = name
        self._seconds = seconds
        self._started = time.monotonic()
        self._held_before, self._overruns_before = loop_use.held_seconds, loop_use.overruns
        self._held_itself = 0.0
        self._uses_loop = self._ended = False
        self.expired = False

    async def enforce(self, call: Awaitable[Any]) -> Any:
        """The call's result, unless it came too late or was stalled."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if (left := self._seconds_left()) > 0:
                timer = loop.call_later(left, check)
            else:
                self.expired = True
                scope.reschedule(loop.time())

        timer = loop.call_later(self._seconds, check)
        try:
            async with asyncio.timeout(None) as scope:
                result = await call
        except (Exception, asyncio.CancelledError):
            run_is_stopping = task.cancelling() > cancellations
            if not run_is_stopping:
                self._check_outcome()
            raise
        finally:
            timer.cancel()
            self._ended = True
        self._check_outcome()  # The call may have caught its cancellation, or never have awaited.
        return result

    async def on_loop(self, call: Awaitable[Any]) -> Any:
        """Awaits the user's code with its steps timed, and those of the tasks that it starts."""
        self._uses_loop = True
        loop = asyncio.get_running_loop()
        if loop.get_task_factory() is None:
            loop.set_task_factory(_timed_task)
        if threading.current_thread() is threading.main_thread():  # No other thread gets signals.
            _start_watchdog()
        token = _current.set(self)
        try:
            return await _TimedCoroutine(call.__await__(), self)
        finally:
            _current.reset(token)

    def step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        started = time.monotonic()
        # A task can outlive the call that started it, and then has the whole limit for each step.
        allowed = self._seconds if self._ended else self._seconds_left()
        loop_use.interrupt_at = started + max(allowed, _BLOCKING_SECONDS)
        try:
            return resume(*arguments)
        finally:
            loop_use.interrupt_at = math.inf
            step_seconds = time.monotonic() - started
            self._held_itself += step_seconds
            loop_use.held_seconds += step_seconds
            if step_seconds >= allowed and not self._ended:
                self.expired = True
            # Only a call that fails may start others again, or two rollouts could restart each other forever.
            if self.expired and step_seconds >= max(allowed, _BLOCKING_SECONDS):
                loop_use.overruns += 1

    def _seconds_left(self) -> float:
        held_by_others = loop_use.held_seconds - self._held_before - self._held_itself
        return self._seconds - (time.monotonic() - self._started - held_by_others)

    def _check_outcome(self) -> None:
        if self.expired:
            raise timed_out(self._name, self._seconds) from None
        if self._uses_loop and loop_use.overruns > self._overruns_before:
            raise StalledError from None


class _TimedCoroutine(Coroutine[Any, Any, Any], Generator[Any, Any, Any]):
    def __init__(self, coroutine: Any, limit: TimeLimit) -> None:
        self._coroutine, self._limit = coroutine, limit

    def send(self, value: Any) -> Any:
        return self._limit.step(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._limit.step(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # anyio, and so httpx, reads the state of a task's coroutine.


def _timed_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    limit = _current.get()
    timed = coroutine if limit is None else _TimedCoroutine(coroutine, limit)
    return asyncio.Task(timed, loop=loop, **options)


@cache
def _start_watchdog() -> None:
    def interrupt(_signal: int, frame: FrameType | None) -> None:
        in_users_code = frame is not None and frame.f_code is not TimeLimit.step.__code__
        if in_users_code and time.monotonic() > loop_use.interrupt_at:
            raise asyncio.CancelledError  # `except Exception` does not catch it.

    def watch(main_thread: int) -> None:
        while True:
            time.sleep(_BLOCKING_SECONDS)
            if time.monotonic() > loop_use.interrupt_at:
                signal.pthread_kill(main_thread, _INTERRUPT)

    signal.signal(_INTERRUPT, interrupt)
    threading.Thread(
        target=watch, args=(threading.get_ident(),), daemon=True, name="trueroll-watchdog"
    ).start()
