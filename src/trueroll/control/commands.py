"""What a gateway's control plane asks of its driver, which does the I/O.

A procedure is a generator. It yields a command, and is sent what came of it. The driver ends every command
within a time-out, so every procedure ends too.
"""

from collections.abc import Generator, Iterable, Sequence
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from trueroll.control.operations import Operation
from trueroll.control.replicas import Health, Replica


class Verdict(Enum):
    DONE = auto()
    REFUSED = auto()  # The upstream has answered, and said no.
    NO_ROUTE = auto()
    LOST = auto()  # It failed or never answered, so it may have done any part of the operation.
    SKIPPED = auto()  # It was not asked, since it cannot be reached.


class Outcome(NamedTuple):
    verdict: Verdict
    message: str = "Done."
    answer: Any = None

    @property
    def done(self) -> bool:
        return self.verdict is Verdict.DONE


Outcomes = dict[Replica, Outcome]


class Send(NamedTuple):
    """Ask all at once, since in a collective call each waits for the others. Gives `Outcomes`."""

    operation: Operation
    replicas: Sequence[Replica]


class Look(NamedTuple):
    """Read each one's evidence, and hand it to the machine's `observe` or `note_unreachable` as it comes."""

    replicas: Sequence[Replica]


class Score(NamedTuple):
    """Gives the canary of each replica that yields one in time."""

    replicas: Sequence[Replica]


# What becomes of running samples. A sample is movable if it can go on elsewhere, or start again unseen.
#   abort: all end with the tokens that they have.
#   evict: the movable ones wait for their next attempt, and the others end.
#   move:  the movable ones wait for their next attempt, and the others finish.
#   wait:  all finish.
Vacation = Literal["abort", "evict", "move", "wait"]


class Vacate(NamedTuple):
    """Leave the replicas with no sample, or none of one adapter. At the time-out, the rest are evicted."""

    replicas: Sequence[Replica]
    how: Vacation
    lora_name: str | None = None


class Stamp(NamedTuple):
    """Gives what changes when the folder is written again, or None if the gateway cannot see the folder."""

    path: str


T = TypeVar("T")
Command = Send | Look | Score | Vacate | Stamp
Procedure = Generator[Command, Any, T]


def send(operation: Operation, replicas: Iterable[Replica]) -> Procedure[Outcomes]:
    """One upstream that has gone must not cost every call its whole time-out."""
    outcomes = {replica: Outcome(Verdict.SKIPPED, replica.health_problem) for replica in replicas}
    if reachable := [replica for replica in outcomes if replica.health is not Health.UNREACHABLE]:
        outcomes |= yield Send(operation, reachable)
    return outcomes


def vacate(replicas: Iterable[Replica], how: Vacation, lora_name: str | None = None) -> Procedure[None]:
    """Nothing waits for a sample that cannot finish."""
    ways: dict[Vacation, list[Replica]] = {}
    for replica in replicas:
        is_stuck = replica.is_frozen or replica.health is not Health.UP
        ways.setdefault("evict" if is_stuck and how != "abort" else how, []).append(replica)
    for way, chosen in ways.items():
        yield Vacate(chosen, way, lora_name)


class Source(NamedTuple):
    """A load that can be repeated for an upstream that has lost it, as long as its folder stays the same."""

    operation: Operation
    path: str
    stamp: str | None


class Sources:
    """Trainers write each checkpoint to a new folder, or else all of them to one."""

    def __init__(self) -> None:
        self.paths: set[str] = set()

    def note(self, operation: Operation, path: str | None) -> Procedure[Source | None]:
        """Call it before the load. None if we could not tell when the folder holds other weights."""
        if path is None:
            return None
        stamp = yield Stamp(path)
        is_reused = path in self.paths
        self.paths.add(path)
        return None if is_reused and stamp is None else Source(operation, path, stamp)


def is_intact(source: Source) -> Procedure[bool]:
    return bool((yield Stamp(source.path)) == source.stamp)
