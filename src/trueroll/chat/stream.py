"""Joining streamed pieces: several requests into one stream, and each sample's pieces into a whole."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Self

from trueroll.core import Sample


@dataclass(frozen=True)
class Progress:
    """News of one sample."""

    position: int  # Of its request, among those of the call.
    piece: Sample  # What is new.
    whole: Sample | None  # With the sample's last piece.
    _pieces: list[Sample]

    def so_far(self) -> Sample:
        """All of the sample, up to the latest piece that has been read."""
        self._pieces[:] = [self.whole or Sample.join(self._pieces)]  # So that each piece is joined once.
        return self._pieces[0]


class Joiner:
    """Tasks `add` pieces as fast as they come, and one reader iterates. The first error ends the stream.

    What piles up behind a slow reader is joined: if the pieces [1], [2] and [3] of a sample come while the
    reader is busy, its next Progress holds the one piece [1, 2, 3].
    """

    def __init__(self) -> None:
        # Both by (position, sample index).
        self._unread: dict[tuple[int, int], list[Sample]] = {}
        self._read: dict[tuple[int, int], list[Sample]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._error: BaseException | None = None
        self._news = asyncio.Event()

    def start(self, producer: Coroutine[Any, Any, None]) -> None:
        """Run `producer` as a task. The stream lasts until all tasks have ended."""
        task = asyncio.create_task(producer)
        task.add_done_callback(self._task_ended)
        self._tasks.add(task)

    def add(self, position: int, piece: Sample) -> None:
        self._unread.setdefault((position, piece.index), []).append(piece)
        self._news.set()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Progress:
        while not self._unread:
            if self._error:
                raise self._error
            if not self._tasks:
                raise StopAsyncIteration
            self._news.clear()
            await self._news.wait()
        position, _ = key = next(iter(self._unread))
        new = self._unread.pop(key)
        pieces = self._read.setdefault(key, [])
        pieces += new
        if new[-1].finish_reason is None:
            return Progress(position, Sample.join(new), None, pieces)
        pieces[:] = [Sample.join(pieces)]
        return Progress(position, Sample.join(new), pieces[0], pieces)

    def whole_samples(self) -> list[Progress]:
        """All that has been read, as one piece for each sample, by position and index."""
        samples = []
        for (position, _), pieces in sorted(self._read.items()):
            whole = Sample.join(pieces)
            samples.append(Progress(position, whole, whole, pieces))
        return samples

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        error = None if task.cancelled() else task.exception()
        self._error = self._error or error
        self._news.set()
