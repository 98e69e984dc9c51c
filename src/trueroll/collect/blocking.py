"""Coroutines called from plain code, which may be a notebook's, whose thread already runs an event loop."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")


class BlockingLoop:
    """One loop for all calls, so that an environment's clients and semaphores last from call to call."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels the work, and waits for it to clean up."""
        if not _has_running_loop():
            return self._runner.run(work)
        loop = self._runner.get_loop()
        task = loop.create_task(work)
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        if not _has_running_loop():
            self._runner.close()
            return
        thread = threading.Thread(target=self._runner.close)
        thread.start()
        thread.join()


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    with closing(BlockingLoop()) as loop:
        return loop.run(work)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
