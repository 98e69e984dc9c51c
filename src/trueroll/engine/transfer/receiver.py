"""Reading a trainer's weights: from the broadcasts of its group, or from a body of safetensors."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import safetensors

from trueroll.control.operations import Bucket, Rendezvous
from trueroll.core import MissingExtraError, ModelError, RequestError
from trueroll.core.params import refusal
from trueroll.engine.transfer import layout
from trueroll.engine.transfer.gloo import GlooGroup
from trueroll.engine.transfer.gpu_room import GpuRoom
from trueroll.engine.transfer.group import Group, GroupError
from trueroll.engine.transfer.literals import tensors_by_dtype
from trueroll.engine.transfer.staging import Arrays
from trueroll.host.resources import require_memory

_SAFETENSORS_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32}
_MAX_COUNT = 2**26  # Of layers, or of the bytes that describe a layer.


@dataclass(eq=False)
class _Membership:
    where: Rendezvous
    group: Group
    turn: threading.Lock = field(default_factory=threading.Lock)  # Broadcasts are matched by their order.


class Receiver:
    """Calls block, and may come from any thread."""

    def __init__(self, room: GpuRoom | None) -> None:
        self._room = room
        self._groups: dict[str, _Membership] = {}
        self._lock = threading.Lock()  # It is never held while waiting for a trainer.

    def join(self, rendezvous: Rendezvous) -> None:
        """Replaces a group of the same name."""
        self.leave(rendezvous.name)
        group: Group
        try:
            if rendezvous.backend == "gloo":
                group = GlooGroup(rendezvous)
            else:
                from trueroll.engine.transfer.nccl import join_nccl

                group = join_nccl(rendezvous, self._room)
        except ImportError:
            raise MissingExtraError("Receiving weights by broadcast", "train") from None
        except (RuntimeError, OSError) as error:
            raise ModelError(
                f"Could not join the group at {rendezvous.host}:{rendezvous.port} ({_first_line(error)}). "
                "Check that the trainer waits there as rank 0, with the same world size and backend."
                + _remedy(error)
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
                "Make the group again, and send the whole update." + _remedy(error)
            ) from None
        finally:
            with self._lock:
                if self._groups.get(name) is member and in_step:
                    member.turn.release()
                else:
                    in_step = False
                    self._groups = {key: other for key, other in self._groups.items() if other is not member}
            if not in_step:
                member.group.close()

    def receive(self, bucket: Bucket) -> Arrays:
        tensors, source_rank = bucket.tensors, bucket.source_rank or 0
        with self._listening(bucket.group or "") as member:
            if source_rank >= member.where.rank:
                raise refusal("src", source_rank, f"a rank of the trainer, below {member.where.rank}")
            if not tensors:
                raise RequestError(
                    "Empty names stand for those of the last bucket, but this group has had none from rank "
                    f"{source_rank}. Make the group again, and name the tensors.",
                    "names",
                )
            require_memory(layout.total_bytes(tensors), "the bucket's weights")
            if bucket.concatenated_bytes is not None:
                planned = layout.concatenated(tensors, bucket.concatenated_bytes)
            elif member.where.chunk_bytes:
                planned = layout.chunked(tensors, member.where.chunk_bytes)
            else:
                planned = layout.separate(tensors)
            return member.group.receive_tensors(planned, source_rank)

    def receive_layers(self, group: str) -> Arrays:
        """A whole model, as prime-rl sends it.

        First comes the number of layers. Each layer is then the size of its description, the description,
        and one broadcast for each dtype.
        """
        tensors: Arrays = {}
        with self._listening(group) as member:
            for _ in range(_receive_count(member.group)):
                description = np.zeros(_receive_count(member.group), np.uint8)
                member.group.receive(description)
                for same_dtype in tensors_by_dtype(description.tobytes()):
                    require_memory(layout.total_bytes(same_dtype), "the layer's weights")
                    tensors |= member.group.receive_tensors(layout.concatenated(same_dtype))
        return tensors


def _receive_count(group: Group) -> int:
    count = np.zeros(1, np.int64)
    group.receive(count.view(np.uint8))
    if not 0 <= count[0] <= _MAX_COUNT:
        raise ModelError(f"The trainer sent {count[0]} where prime-rl sends a count. Make the group again.")
    return int(count[0])


def read_safetensors(body: bytes) -> Arrays:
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


def _remedy(error: Exception) -> str:
    return f" {error.remedy}" if isinstance(error, GroupError) else ""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]
