"""The engine's side of a trainer's weight sync: its groups, and the one update that is open."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

import ml_dtypes
import numpy as np
import safetensors

from trueroll.core import MissingExtraError, ModelError, PauseMode, RequestError
from trueroll.core.params import refusal
from trueroll.core.resources import require_memory
from trueroll.core.transfer import Rendezvous, TensorSpec, WeightReceiver
from trueroll.engine.transfer import layout
from trueroll.engine.transfer.literals import tensors_by_dtype
from trueroll.engine.transfer.staging import Arrays

if TYPE_CHECKING:
    from trueroll.engine.engine import Engine
    from trueroll.engine.transfer.groups import Group

_SAFETENSORS_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
_MAX_COUNT = 2**26  # Of layers, or of the bytes that describe one.


@dataclass(eq=False)
class _OpenUpdate:
    ends_at_resume: bool  # It was opened by a bucket during a pause, and not by `begin`.
    tensors: Arrays = field(default_factory=dict)
    version: str | None = None
    running: PauseMode = "recompute"
    failure: str | None = None  # Of a bucket, which took the earlier ones with it.


@dataclass(eq=False)
class _Membership:
    where: Rendezvous
    group: "Group"
    turn: threading.Lock = field(default_factory=threading.Lock)  # Broadcasts are matched by their order.
    last_buckets: dict[int, Sequence[TensorSpec]] = field(default_factory=dict)  # By the sender's rank.

    def expect(self, tensors: Sequence[TensorSpec], source_rank: int) -> Sequence[TensorSpec]:
        """The tensors that this rank is about to broadcast. If it names none, they are its last ones."""
        if source_rank >= self.where.rank:
            raise refusal("src", source_rank, f"a rank of the trainer, below {self.where.rank}")
        if tensors:
            self.last_buckets[source_rank] = tensors
        elif source_rank not in self.last_buckets:
            raise RequestError(
                "Empty names stand for those of the last bucket, but this group has had none from rank "
                f"{source_rank}. Make the group again, and name the tensors.",
                "names",
            )
        return self.last_buckets[source_rank]


class EngineReceiver(WeightReceiver):
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._groups: dict[str, _Membership] = {}
        self._update: _OpenUpdate | None = None
        self._lock = threading.Lock()  # For both. Never held while waiting for a trainer or the engine.
        self._snapshot: str | None = None

    # Groups.

    def join(self, rendezvous: Rendezvous) -> None:
        try:
            from trueroll.engine.transfer import groups
        except ImportError:
            raise MissingExtraError("Receiving weights by broadcast", "train") from None
        self.leave(rendezvous.name)
        self.abandon()
        try:
            group = groups.join(rendezvous, self._engine.model.device.torch_device)
        except (RuntimeError, OSError) as error:
            raise ModelError(
                f"Could not join the group at {rendezvous.host}:{rendezvous.port} ({_first_line(error)}). "
                "Check that the trainer waits there as rank 0, with the same world size and backend."
            ) from None
        with self._lock:
            self._groups[rendezvous.name] = _Membership(rendezvous, group)

    def leave(self, group: str) -> None:
        with self._lock:
            member = self._groups.pop(group, None)
        if member and member.turn.acquire(blocking=False):  # Else the bucket under way closes it.
            member.group.close()

    @property
    def groups(self) -> list[str]:
        return list(self._groups)

    def close(self) -> None:
        self.abandon()
        for group in self.groups:
            self.leave(group)

    @contextmanager
    def _listening(self, name: str) -> Iterator[_Membership]:
        """After any error we cannot tell which broadcast is next, so we leave, which the sender notices."""
        if (member := self._groups.get(name)) is None:
            raise RequestError(f"This server is in no group {name!r:.200}. Make the group first, or again.")
        if not member.turn.acquire(blocking=False):
            raise RequestError(f"The group {name!r} is receiving a bucket. Send one bucket at a time.")
        in_step = False
        try:
            yield member
            in_step = True
        except RuntimeError as error:
            raise ModelError(
                f"A broadcast in the group {name!r} failed ({_first_line(error)}). The old weights stay. "
                "Make the group again, and send the whole update."
            ) from None
        finally:
            with self._lock:
                if self._groups.get(name) is member and in_step:
                    member.turn.release()
                else:
                    in_step = False
                    self._groups = {key: one for key, one in self._groups.items() if one is not member}
            if not in_step:
                member.group.close()

    # Buckets.

    def receive(
        self,
        group: str,
        tensors: Sequence[TensorSpec],
        *,
        source_rank: int = 0,
        concatenated_bytes: int | None = None,
        version: str | None = None,
        running: PauseMode = "recompute",
    ) -> bool:
        def take() -> Arrays:
            with self._listening(group) as member:
                expected = member.expect(tensors, source_rank)
                require_memory(layout.total_bytes(expected), "the bucket's weights")
                if concatenated_bytes is not None:
                    planned = layout.concatenated(expected, concatenated_bytes)
                elif member.where.chunk_bytes:
                    planned = layout.chunked(expected, member.where.chunk_bytes)
                else:
                    planned = layout.separate(expected)
                return _receive(member.group, planned, source_rank)

        return self._add_bucket(take, version, running)

    def receive_layers(self, group: str, version: str | None, running: PauseMode) -> None:
        """The number of layers; then for each, its description's size, that, and one broadcast per dtype."""
        tensors: Arrays = {}
        with self._listening(group) as member:
            for _ in range(_receive_count(member.group)):
                description = np.zeros(_receive_count(member.group), np.uint8)
                member.group.receive(description)
                for same_dtype in tensors_by_dtype(description.tobytes()):
                    require_memory(layout.total_bytes(same_dtype), "the layer's weights")
                    tensors |= _receive(member.group, layout.concatenated(same_dtype))
        self._engine.update_weights(tensors, version=version, running=running)

    def read(self, safetensors: bytes, *, partial: bool, version: str | None, running: PauseMode) -> bool:
        if partial:
            return self._add_bucket(lambda: _deserialize(safetensors), version, running)
        self._engine.update_weights(_deserialize(safetensors), version=version, running=running)
        return True

    def _add_bucket(self, take: Callable[[], Arrays], version: str | None, running: PauseMode) -> bool:
        with self._lock:
            paused = self._engine.stats().paused
            if self._update is None and paused:
                self._update = _OpenUpdate(ends_at_resume=True)
            elif self._update and self._update.ends_at_resume and not paused:  # It just missed its resume.
                self._update = None
            update = self._update
        if update is None:
            self._apply_alone(take(), version, running)
            return True
        try:
            tensors = take()
        except Exception as error:
            update.tensors, update.failure = {}, str(error)
            raise
        with self._lock:
            if update is not self._update:
                raise ModelError(
                    "The update was ended or replaced while this bucket came. Send it all again."
                )
            other_version = version is not None and update.version not in (None, version)
            if other_version or not update.tensors.keys().isdisjoint(tensors):
                update.tensors, update.version = {}, None  # The sender has started again: never mix the two.
            update.tensors |= tensors
            update.running = running
            if version is not None:
                update.version = version
        return False

    def _apply_alone(self, tensors: Arrays, version: str | None, running: PauseMode) -> None:
        try:
            self._engine.update_weights(tensors, version=version, running=running)
        except ModelError as error:
            raise ModelError(
                f"{error} If this is one bucket of several, pause first, or begin a weight update."
            ) from None

    # The open update.

    def begin(self) -> None:
        with self._lock:
            self._update = _OpenUpdate(ends_at_resume=False)

    def finish(self, version: str | None = None) -> None:
        with self._lock:
            update, self._update = self._update, None
        if update is None:
            raise RequestError("No weight update is open. Begin one, and send the whole model.")
        self._commit(update, version)

    def abandon(self) -> None:
        with self._lock:
            self._update = None

    def take_for_resume(self) -> Callable[[], None] | None:
        """The commit of the update that this pause has held, if there is one."""
        with self._lock:
            if (update := self._update) is None or not update.ends_at_resume:
                return None
            self._update = None
        return partial(self._commit, update, None)

    def label_staged(self, version: str) -> bool:
        """A version that comes inside an update names its weights. Returns whether it did."""
        with self._lock:
            if (update := self._update) is None:
                return False
            update.version = version
            return True

    def _commit(self, update: _OpenUpdate, version: str | None) -> None:
        version = update.version if version is None else version
        if update.tensors:
            self._engine.update_weights(update.tensors, version=version, running=update.running)
        elif update.failure:
            raise ModelError(f"A bucket of this update failed, so the old weights stay. {update.failure}")
        elif version is not None or update.ends_at_resume:
            raise ModelError("No weights have come, so the old ones stay, with their version.")

    def check(self, action: Literal["snapshot", "reset_tensors", "compare", "checksum"]) -> str:
        self._engine.require_weights()
        fingerprint = self._engine.model.fingerprint
        if action == "snapshot":
            self._snapshot = fingerprint
        elif action == "reset_tensors":
            self._engine.discard_weights()
        elif action == "compare" and self._snapshot is None:
            raise RequestError("There is nothing to compare with. Take a snapshot first.", "action")
        elif action == "compare" and self._snapshot != fingerprint:
            raise ModelError(f"The weights ({fingerprint}) differ from the snapshot ({self._snapshot}).")
        return fingerprint


def _receive(group: "Group", planned: layout.Layout, source_rank: int = 0) -> Arrays:
    buffer = np.empty(planned.offsets[-1], np.uint8)
    for start, end in planned.broadcasts:
        # gloo lets a short broadcast pass. The last value then stays a NaN, for which the update is refused.
        buffer[max(start, end - 4) : end] = 0xFF
        group.receive(buffer[start:end], source_rank)
    return planned.unpack(buffer)


def _receive_count(group: "Group") -> int:
    count = np.full(1, -1, np.int64)
    group.receive(count.view(np.uint8))
    if not 0 <= count[0] <= _MAX_COUNT:
        raise ModelError(f"The trainer sent {count[0]} where prime-rl sends a count. Make the group again.")
    return int(count[0])


def _deserialize(body: bytes) -> Arrays:
    require_memory(len(body), "the body's weights")
    try:
        entries = safetensors.deserialize(body)
    except safetensors.SafetensorError as error:
        raise ModelError(
            f"The body is not safetensors, or is cut short ({error}). Send a whole file."
        ) from None
    arrays = {}
    for name, entry in entries:
        if (dtype := _SAFETENSORS_DTYPES.get(entry["dtype"])) is None:
            raise ModelError(f"{name} is in {entry['dtype']}. Send it in bfloat16, float16 or float32.")
        arrays[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
    return arrays


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
