"""What has been written to a store since it was opened: counts for /metrics, and changes for /view."""

import threading
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from itertools import islice

_CHANGES_KEPT = 2**15


@dataclass
class Totals:
    started: int = 0
    closed: int = 0
    # These two cover the episodes that began since the store was opened, each with its latest reward.
    rewarded: int = 0
    reward_sum: float = 0.0
    turns: Counter[str] = field(default_factory=Counter)  # By finish reason.
    forks: Counter[str] = field(default_factory=Counter)  # By cause.


class Activity:
    """Thread-safe. It never waits for the database, so an event loop may read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = Totals()
        self._first_number: int | None = None
        self._changes: deque[int] = deque(maxlen=_CHANGES_KEPT)  # The episodes' numbers, the latest last.
        self.revision = 0  # How many changes there have been.

    def totals(self) -> Totals:
        with self._lock:
            return replace(self._totals, turns=self._totals.turns.copy(), forks=self._totals.forks.copy())

    def changed_since(self, revision: int) -> tuple[int, set[int] | None]:
        """The current revision, and the episodes that have changed. None if that is no longer known."""
        with self._lock:
            count = self.revision - revision
            if not 0 <= count <= len(self._changes):
                return self.revision, None
            return self.revision, set(islice(reversed(self._changes), count))

    def began_here(self, number: int) -> bool:
        """Whether the episode began after the store was opened."""
        return self._first_number is not None and number >= self._first_number

    def episode_started(self, number: int, outlived: bool) -> None:
        with self._lock:
            if self._first_number is None:
                self._first_number = number
            self._totals.started += not outlived

    def turn_added(self, number: int, finish_reason: str | None, fork: str | None) -> None:
        with self._lock:
            self._totals.turns[finish_reason or "unknown"] += 1
            if fork is not None:
                self._totals.forks[fork] += 1
            self._note(number)

    def reward_changed(self, number: int, before: float | None, after: float | None) -> None:
        with self._lock:
            if self.began_here(number):
                self._totals.rewarded += (after is not None) - (before is not None)
                self._totals.reward_sum += (after or 0.0) - (before or 0.0)
            self._note(number)

    def episode_closed(self, number: int) -> None:
        with self._lock:
            self._totals.closed += 1
            self._note(number)

    def episode_changed(self, number: int) -> None:
        with self._lock:
            self._note(number)

    def _note(self, number: int) -> None:
        self._changes.append(number)
        self.revision += 1
