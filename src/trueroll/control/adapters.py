"""The LoRA adapters of a gateway's pool: which load of each name is current, and which upstreams lack it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trueroll.control import operations as op
from trueroll.control.commands import (
    Outcome,
    Outcomes,
    Procedure,
    Source,
    Sources,
    Verdict,
    is_intact,
    send,
    vacate,
)
from trueroll.control.replicas import Replica
from trueroll.core.errors import UnknownAdapterError


@dataclass(frozen=True)
class Adapter:
    loads: int  # How many different sets of weights have had this name.
    path: str | None  # None once it is unloaded.
    source: Source | None = None


class PoolAdapters:
    def __init__(self, listed: Iterable[str], sources: Sources) -> None:
        # Names that an upstream has listed or sampled from, or that a call has tried to load or unload.
        self.known = set(listed)
        self._sampled = set(self.known)  # A first load through us is a reload, for these.
        self.changed: dict[str, Adapter] = {}  # Through us. An upstream that restarts has none of these.
        self._sources = sources
        self.were_changed = False  # Whether a call has tried to load or unload one.

    @property
    def paths(self) -> dict[str, str]:
        return {name: adapter.path for name, adapter in self.changed.items() if adapter.path is not None}

    @property
    def sampled_without_us(self) -> set[str]:
        """Adapters that the upstreams were given directly, and whose first label is therefore taken."""
        return self._sampled - self.changed.keys()

    def loads(self, name: str) -> int:
        """For a `Ticket`. It is 0 for an adapter that the upstreams were given without us."""
        return self.changed[name].loads if name in self.changed else 0

    def check(self, name: str | None) -> None:
        """An upstream that was launched with an adapter has it again after a restart."""
        if name in self.changed and self.changed[name].path is None:
            raise UnknownAdapterError(name, self.paths)

    def note_sampled(self, name: str) -> None:
        self.known.add(name)
        self._sampled.add(name)

    def note_restart(self, replica: Replica) -> None:
        replica.lacking_adapters, replica.lost_adapters = set(self.changed), set()

    def note_missing(self, replica: Replica, name: str) -> None:
        """The upstream has answered that it has no such adapter."""
        if name in self.paths and name not in replica.lacking_adapters:
            replica.lacking_adapters.add(name)
            replica.lost_adapters.add(name)

    def change(
        self, operation: op.LoadAdapter | op.UnloadAdapter, replicas: Sequence[Replica]
    ) -> Procedure[Outcomes]:
        """No sample may start meanwhile: an upstream's reply does not say which load it came from."""
        name, is_load = operation.name, isinstance(operation, op.LoadAdapter)
        self.known.add(name)
        self.were_changed = True
        yield from vacate(replicas, "move" if is_load else "wait", name)
        path = operation.path if isinstance(operation, op.LoadAdapter) else None
        source = yield from self._sources.note(operation, path)
        disturbances = {replica: replica.disturbances for replica in replicas}
        outcomes = yield from send(operation, replicas)
        if any(outcome.verdict in (Verdict.DONE, Verdict.LOST) for outcome in outcomes.values()):
            loads = self.loads(name) or int(name in self._sampled)
            self.changed[name] = Adapter(loads + 1, path or "", source) if is_load else Adapter(loads, None)
            for replica, outcome in outcomes.items():
                replica.lost_adapters.discard(name)
                if outcome.done and replica.disturbances == disturbances[replica]:
                    replica.lacking_adapters.discard(name)
                else:
                    replica.lacking_adapters.add(name)
        return outcomes

    def restore(self, replica: Replica, name: str) -> Procedure[Outcome | None]:
        """Give the replica the current load of this adapter, if that can be repeated."""
        source = self.changed[name].source
        if source is None or not (yield from is_intact(source)):
            return None
        yield from vacate([replica], "evict", name)
        # If a lost adapter is back, another gateway has loaded it. An unload would fail that gateway's
        # samples, and it would then restore the adapter in its turn.
        if name not in replica.lost_adapters:
            yield from send(op.UnloadAdapter(name=name), [replica])  # It may have the one from its launch.
        disturbances = replica.disturbances
        outcome = (yield from send(source.operation, [replica]))[replica]
        may_be_back = name in replica.lost_adapters and outcome.verdict is Verdict.REFUSED  # A sample tells.
        if (outcome.done or may_be_back) and replica.disturbances == disturbances:
            replica.lacking_adapters.discard(name)
            replica.lost_adapters.discard(name)
        return outcome
