"""What an operator or a trainer can ask of a server, whichever protocol it speaks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ConfigDict

from trueroll.core import PauseMode, RequestError
from trueroll.core.items import Json

Collective = Literal["gloo", "nccl"]
# What a sleeping engine has given up. With "scheduling" alone it has only stopped.
SleepTag = Literal["weights", "kv_cache", "scheduling"]
MEMORY_TAGS = frozenset({"weights", "kv_cache"})

# vLLM and prime-rl have one group each, and no name for it.
VLLM_GROUP, PRIME_RL_GROUP = "vLLM's", "prime-rl's"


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
    backend: Collective | None = None  # None is the one that the server was started with.
    stateless: bool = False  # vLLM's StatelessProcessGroup, and not a group of torch.distributed.
    timeout: float = 300  # Seconds: to join, and for each broadcast.
    chunk_bytes: int | None = None  # If the trainer packs every bucket into chunks.


@dataclass(frozen=True, eq=False)
class Call:
    """The HTTP request that an operation came as. In its JSON `fields`, a pickle is only a string."""

    path: str
    fields: Json = field(default_factory=dict)
    method: str = "POST"
    query: str = ""
    content: bytes | Path | None = None  # A body that is not JSON, or the file that holds it.


@dataclass(frozen=True, kw_only=True, eq=False)
class Operation:
    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    # A gateway forwards this call. Without one, it asks each upstream in that upstream's own dialect.
    call: Call | None = None
    # Why our engine cannot do it, though vLLM or SGLang behind a gateway may.
    engine_refusal: RequestError | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Pause(Operation):
    mode: PauseMode = "abort"
    clear_cache: bool = False


class Resume(Operation):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class ResetCache(Operation):
    running: bool = False  # Whether running requests compute their KV again too.
    external: bool = False  # Whether a KV connector's cache goes too.
    may_fail: bool = False  # As in vLLM, a cache that is in use gives a 200 whose `success` is false.


@dataclass(frozen=True, kw_only=True, eq=False)
class SetVersion(Operation):
    version: str
    abort_running: bool = False
    vouched: tuple[str, ...] = ()  # The URLs of upstreams that the caller has given these weights.


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadWeights(Operation):
    path: str
    version: str | None = None
    running: PauseMode = "recompute"
    keep_pause: bool = False
    from_group: bool = False  # A gateway has seen prime-rl make its group, so the folder holds no weights.


@dataclass(frozen=True, kw_only=True, eq=False)
class JoinGroup(Operation):
    rendezvous: Rendezvous


@dataclass(frozen=True, kw_only=True, eq=False)
class LeaveGroup(Operation):
    group: str


@dataclass(frozen=True, kw_only=True, eq=False)
class Begin(Operation):
    end_call: Call  # What ends this update in the same dialect, should the trainer never send it.


@dataclass(frozen=True, kw_only=True, eq=False)
class Bucket(Operation):
    """Some of a model's tensors: broadcast in `group`, or else in the call's own body."""

    group: str | None = None
    tensors: Sequence[TensorSpec] = ()  # Empty if the call does not say, as with pickled tensors.
    # The trainer's rank that broadcasts a bucket of vLLM's, where no names stand for that rank's last ones.
    source_rank: int | None = None
    concatenated_bytes: int | None = None  # A broadcast holds whole tensors, until it is over this size.
    version: str | None = None
    running: PauseMode = "recompute"
    more_follows: bool = False  # The trainer says that this is not the last bucket.
    is_whole_model: bool = False

    @property
    def names(self) -> list[str]:
        return [tensor.name for tensor in self.tensors]


@dataclass(frozen=True, kw_only=True, eq=False)
class End(Operation):
    version: str | None = None
    baseline: dict[str, str] | None = None  # The checksums that the weights should then have.


class Settle(Operation):
    """No route asks for this. It lets samples flow again, if nothing else holds them."""


class GiveUp(Operation):
    """No route asks for this. It follows when a trainer falls silent in the middle of an update."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CheckWeights(Operation):
    """A trainer's proof that a sync restores every weight. "reset" discards the weights."""

    action: Literal["snapshot", "reset", "compare", "checksum"] = "checksum"
    baseline: dict[str, str] | None = None  # Checksums to compare with, in place of the snapshot.


@dataclass(frozen=True, kw_only=True, eq=False)
class Sleep(Operation):
    level: int = 1  # At 2 the weights are discarded.
    tags: frozenset[str] = MEMORY_TAGS
    running: PauseMode = "abort"


@dataclass(frozen=True, kw_only=True, eq=False)
class Wake(Operation):
    tags: frozenset[str] | None = None  # None is all of them.


class IsSleeping(Operation):
    pass


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadAdapter(Operation):
    name: str
    path: str | None = None  # None if it comes as tensors.
    replace: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class UnloadAdapter(Operation):
    name: str


class PassOn(Operation):
    """A call that changes neither the weights nor whether they can be sampled."""


STAGED = "Staged, until the update ends."
NOTHING_CAME = "No weights have come, so the old ones stay, with their version."


class Result(NamedTuple):
    target: str  # "engine", or an upstream's URL.
    success: bool
    message: str


@dataclass(frozen=True)
class Report:
    """What came of an operation."""

    results: Sequence[Result]
    answer: Json = field(default_factory=dict)  # Further fields of the reply.
    failure_status: int = 400  # The HTTP status, if any result is a failure.

    @property
    def success(self) -> bool:
        return all(result.success for result in self.results)
