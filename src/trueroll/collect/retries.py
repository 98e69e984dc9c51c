"""Rollouts that run side by side, and further attempts at those that fail."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from typing import TypeVar

from trueroll.core import RequestError

T = TypeVar("T")
_RETRY_DELAY = 0.5  # In seconds, doubled each time.


async def retrying(
    attempt: Callable[[], Awaitable[T]], retries: int, on_error: Callable[[Exception, int, bool], None]
) -> T | None:
    """None if every attempt failed. `on_error` gets the error, the attempt's number and if it is the last."""
    for number in count():
        try:
            return await attempt()
        except Exception as error:
            refused = isinstance(error, RequestError)  # It would be refused again.
            is_last = refused or number == retries
            on_error(error, number, is_last)
            if is_last:
                break
        await asyncio.sleep(min(_RETRY_DELAY * 2 ** min(number, 16), 30))
    return None


async def all_of(jobs: Sequence[Awaitable[T]]) -> list[T]:
    """Like gather, but the first error stops the others and is raised as it is."""
    tasks = list(map(asyncio.ensure_future, jobs))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            if not task.cancelling():  # type: ignore[attr-defined]
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
