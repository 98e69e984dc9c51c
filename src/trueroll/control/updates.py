"""When a weight update of several calls opens, and when it ends. The engine and the gateway share this table.

Trainers bracket their buckets in three ways. slime pauses, sends buckets and resumes. TRL begins, sends and
ends. Others only send, and have the cache flushed with or after their last bucket.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from trueroll.control import operations as op
from trueroll.core import RequestError
from trueroll.core.images import is_tower_tensor

_LAYER_NUMBER = re.compile(r"\.([0-9]{1,6})\.")


class Phase(Enum):
    IDLE = auto()
    BEGUN = auto()  # A begin has opened the update.
    IN_PAUSE = auto()  # A bucket has opened it under a pause.
    LOOSE = auto()  # A bucket has opened it with neither.


class Event(Enum):
    BEGIN = auto()
    BUCKET = auto()
    BUCKET_IN_PAUSE = auto()
    LAST_BUCKET = auto()  # Outside a pause, it completes the model and announces no more.
    END = auto()
    PAUSE = auto()
    RESUME = auto()
    FLUSH = auto()  # The cache is flushed, and the buckets so far make a whole model.
    SILENCE = auto()
    SUPERSEDE = auto()  # A whole model comes in one call, or a new trainer makes its group.


class Action(Enum):
    DROP = auto()  # What has come so far must never be served.
    OPEN = auto()
    CLOSE = auto()  # Once the operation has run, the update takes effect if it is whole.


DROP, OPEN, CLOSE = Action

# Any pair that is not listed leaves the phase as it is, and does nothing.
TRANSITIONS: dict[tuple[Phase, Event], tuple[Phase, set[Action]]] = {
    (Phase.IDLE, Event.BEGIN): (Phase.BEGUN, {OPEN}),
    (Phase.IDLE, Event.BUCKET): (Phase.LOOSE, {OPEN}),
    (Phase.IDLE, Event.BUCKET_IN_PAUSE): (Phase.IN_PAUSE, {OPEN}),
    (Phase.IDLE, Event.LAST_BUCKET): (Phase.IDLE, {OPEN, CLOSE}),
    (Phase.BEGUN, Event.BEGIN): (Phase.BEGUN, {DROP, OPEN}),
    (Phase.BEGUN, Event.END): (Phase.IDLE, {CLOSE}),
    (Phase.BEGUN, Event.RESUME): (Phase.IDLE, {CLOSE}),
    (Phase.BEGUN, Event.SILENCE): (Phase.IDLE, {CLOSE}),
    (Phase.BEGUN, Event.SUPERSEDE): (Phase.IDLE, {DROP}),
    (Phase.IN_PAUSE, Event.BEGIN): (Phase.BEGUN, {DROP, OPEN}),
    (Phase.IN_PAUSE, Event.END): (Phase.IDLE, {CLOSE}),
    (Phase.IN_PAUSE, Event.PAUSE): (Phase.IDLE, {DROP}),  # Only a trainer that starts again pauses twice.
    (Phase.IN_PAUSE, Event.RESUME): (Phase.IDLE, {CLOSE}),
    (Phase.IN_PAUSE, Event.SILENCE): (Phase.IDLE, {CLOSE}),
    (Phase.IN_PAUSE, Event.SUPERSEDE): (Phase.IDLE, {DROP}),
    (Phase.LOOSE, Event.BEGIN): (Phase.BEGUN, {DROP, OPEN}),
    (Phase.LOOSE, Event.BUCKET_IN_PAUSE): (Phase.IN_PAUSE, set()),
    (Phase.LOOSE, Event.LAST_BUCKET): (Phase.IDLE, {CLOSE}),
    (Phase.LOOSE, Event.END): (Phase.IDLE, {CLOSE}),
    (Phase.LOOSE, Event.RESUME): (Phase.IDLE, {CLOSE}),
    (Phase.LOOSE, Event.FLUSH): (Phase.IDLE, {CLOSE}),
    (Phase.LOOSE, Event.SILENCE): (Phase.IDLE, {CLOSE}),
    (Phase.LOOSE, Event.SUPERSEDE): (Phase.IDLE, {DROP}),
}

_PLAIN_EVENTS: dict[type[op.Operation], Event] = {
    op.Begin: Event.BEGIN,
    op.End: Event.END,
    op.Pause: Event.PAUSE,
    op.Resume: Event.RESUME,
    op.GiveUp: Event.SILENCE,
    op.LoadWeights: Event.SUPERSEDE,
    op.JoinGroup: Event.SUPERSEDE,
}


class Contents(NamedTuple):
    """What buckets have announced."""

    names: frozenset[str] = frozenset()
    unnamed_buckets: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.names or self.unnamed_buckets)

    @property
    def tower_names(self) -> frozenset[str]:
        return frozenset(filter(is_tower_tensor, self.names))

    def plus(self, names: Collection[str]) -> "Contents":
        return Contents(self.names.union(names), self.unnamed_buckets + (not names))


@dataclass(eq=False)
class Update:
    end_call: op.Call | None = None  # Only if a begin has opened it.
    version: str | None = None  # The last that the trainer named.
    contents: Contents = field(default_factory=Contents)


class Step(NamedTuple):
    """What one operation does to the updates."""

    dropped: Update | None
    update: Update | None  # The one that the operation is a part of.
    closes: bool  # Whether `update` ends with this operation.


class Updates:
    """`is_whole` says whether these contents make a model. A server that checks that itself may say yes.

    It is also told whether the trainer has shown that it is done.
    """

    def __init__(self, is_whole: Callable[[Contents, bool], bool] = lambda contents, is_done: True) -> None:
        self.phase = Phase.IDLE
        self.open: Update | None = None
        self.last_tensors: dict[int, Sequence[op.TensorSpec]] = {}  # By the rank that sent them.
        self._is_whole = is_whole

    def with_tensors(self, operation: op.Operation) -> op.Operation:
        """In a bucket of vLLM's, no names stand for those of the same rank's last bucket."""
        if isinstance(operation, op.JoinGroup):
            self.last_tensors.clear()
        if not isinstance(operation, op.Bucket) or operation.source_rank is None:
            return operation
        tensors = operation.tensors or self.last_tensors.get(operation.source_rank, ())
        self.last_tensors[operation.source_rank] = tensors
        return replace(operation, tensors=tensors)

    def advance(self, operation: op.Operation, *, paused: bool) -> Step:
        if isinstance(operation, op.End) and self.open is None:
            raise RequestError("No weight update is open. Begin one, and send the whole model.")
        dropped = None
        if isinstance(operation, op.Bucket) and operation.is_whole_model:
            return Step(self.drop(), Update(None, operation.version, Contents().plus(operation.names)), True)
        if isinstance(operation, op.Bucket) and self.open and _starts_again(operation, self.open):
            dropped, self.open = self.open, Update(self.open.end_call)

        event = self._event(operation, paused)
        self.phase, actions = TRANSITIONS.get((self.phase, event), (self.phase, set()))  # type: ignore[arg-type]
        if DROP in actions:
            dropped, self.open = self.open, None
        if OPEN in actions:
            self.open = Update(operation.end_call if isinstance(operation, op.Begin) else None)
        update = self.open
        if update and isinstance(operation, op.Bucket):
            update.contents = update.contents.plus(operation.names)
        if update and (version := _version_named_by(operation)) is not None:
            update.version = version
        if CLOSE in actions:
            self.open = None
        return Step(dropped, update, CLOSE in actions)

    def drop(self) -> Update | None:
        """Forget the open update, and return it."""
        dropped, self.open, self.phase = self.open, None, Phase.IDLE
        return dropped

    def _event(self, operation: op.Operation, paused: bool) -> Event | None:
        so_far = self.open.contents if self.open else Contents()
        match operation:
            case op.Bucket() if paused:
                return Event.BUCKET_IN_PAUSE
            case op.Bucket(more_follows=False) if self._is_whole(so_far.plus(operation.names), False):
                return Event.LAST_BUCKET
            case op.Bucket():
                return Event.BUCKET
            case op.ResetCache() if self.open and self._is_whole(so_far, True):
                return Event.FLUSH
        return _PLAIN_EVENTS.get(type(operation))


def _starts_again(bucket: op.Bucket, update: Update) -> bool:
    """A trainer that has died is followed by one that repeats a tensor, or names another version."""
    if update.contents.is_empty:
        return False
    has_other_version = bucket.version is not None and update.version not in (None, bucket.version)
    return has_other_version or not update.contents.names.isdisjoint(bucket.names)


def _version_named_by(operation: op.Operation) -> str | None:
    match operation:
        case op.Bucket() | op.End() | op.SetVersion(vouched=()):
            return operation.version
    return None


class Coverage:
    """Whether buckets make a whole model, for a gateway, which has the model's config but not its weights.

    They must bring every tensor that an upstream has ever been sent, and tensors of every layer. Buckets that
    name no tensors must be as many as in the last such update.

    A trainer may freeze a vision tower, and leave it out. But until the trainer is done, a tower that it has
    sent before may still follow.
    """

    def __init__(self, num_layers: int = 0, num_outer_tensors: int = 0) -> None:
        self._num_layers = num_layers
        self._num_outer_tensors = num_outer_tensors  # The embeddings, the last norm and the head.
        self.sent = Contents()

    def is_whole(self, contents: Contents, is_done: bool) -> bool:
        if contents.unnamed_buckets:
            return contents.unnamed_buckets >= self.sent.unnamed_buckets
        text_names = contents.names - contents.tower_names
        numbers = [_LAYER_NUMBER.search(name) for name in text_names]
        layers = {int(number[1]) for number in numbers if number}
        has_all_layers = layers.issuperset(range(self._num_layers))
        has_outer_tensors = numbers.count(None) >= self._num_outer_tensors
        has_all_sent = contents.names >= (
            self.sent.names - self.sent.tower_names if is_done else self.sent.names
        )
        return bool(text_names) and has_all_layers and has_outer_tensors and has_all_sent

    def has_tower(self, contents: Contents) -> bool:
        """Whether whole contents bring the vision tower too. Buckets that name no tensors are trusted to."""
        names = contents.tower_names
        has_layers = any(map(_LAYER_NUMBER.search, names))  # Some trainers send only the projection.
        return bool(contents.unnamed_buckets) or (has_layers and names >= self.sent.tower_names)

    def note_written(self, names: Collection[str]) -> None:
        self.sent = self.sent._replace(names=self.sent.names.union(names))

    def note_finished(self, contents: Contents) -> None:
        if contents.unnamed_buckets:
            self.sent = self.sent._replace(unnamed_buckets=contents.unnamed_buckets)
