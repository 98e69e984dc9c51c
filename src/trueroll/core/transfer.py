"""Weights that arrive without a disk: what a trainer announces, and what a backend does with it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from trueroll.core.backend import PauseMode

Collective = Literal["gloo", "nccl"]
# What a sleeping engine has given up. With "scheduling" alone it has only stopped.
SleepTag = Literal["weights", "kv_cache", "scheduling"]


class TensorSpec(NamedTuple):
    name: str
    dtype: str  # As torch names it.
    shape: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """Where a trainer waits, as rank 0 of a group, for the engines that it will broadcast to."""

    name: str
    host: str
    port: int
    rank: int
    world_size: int
    backend: Collective
    stateless: bool = False  # vLLM's StatelessProcessGroup, and not a group of torch.distributed.
    timeout: float = 300  # Seconds: to join, and for each broadcast.
    chunk_bytes: int | None = None  # If the trainer packs every bucket into chunks.


class WeightReceiver(ABC):
    """Calls block, and may come from any thread.

    The buckets of an update are those between `begin` and `finish`, or else between a pause and its resume.
    They are staged, and take effect together, with their version. Any other bucket must be a whole model.
    """

    @abstractmethod
    def join(self, rendezvous: Rendezvous) -> None:
        """Replaces a group of the same name, and drops what is staged: its sender has gone."""

    @abstractmethod
    def leave(self, group: str) -> None: ...

    @abstractmethod
    def begin(self) -> None:
        """Drops an update that was never finished."""

    @abstractmethod
    def receive(
        self,
        group: str,
        tensors: Sequence[TensorSpec],
        *,
        source_rank: int = 0,
        concatenated_bytes: int | None = None,
        version: str | None = None,
        running: "PauseMode" = "recompute",
    ) -> bool:
        """Take one bucket from the group. Returns whether the weights have changed.

        Empty `tensors` stand for those of the last bucket from `source_rank` in this group.
        With `concatenated_bytes`, a broadcast holds whole tensors, until it is over that size.
        """

    @abstractmethod
    def receive_layers(self, group: str, version: str | None, running: "PauseMode") -> None:
        """Take a whole model as prime-rl sends it, announced over the group itself."""

    @abstractmethod
    def read(self, safetensors: bytes, *, partial: bool, version: str | None, running: "PauseMode") -> bool:
        """Take a whole model, or if `partial` one bucket. Returns whether the weights have changed."""

    @abstractmethod
    def finish(self, version: str | None = None) -> None: ...

    @abstractmethod
    def check(self, action: Literal["snapshot", "reset_tensors", "compare", "checksum"]) -> str:
        """SGLang's proof that a sync restores every weight. Returns the fingerprint."""
