"""A `PoolMachine`'s state as JSON, which is how several gateways over one pool share it.

What a gateway finds out for itself, such as whether it can reach an upstream, is not part of it.
"""

from dataclasses import replace
from typing import Any

from pydantic import BaseModel, TypeAdapter

from trueroll.control import operations as op
from trueroll.control.adapters import Adapter
from trueroll.control.commands import Source
from trueroll.control.ledger import Launch
from trueroll.control.pool import PoolMachine
from trueroll.control.replicas import CURRENT, UNSURE, Change, Evidence, Holding, Replica, Tenure
from trueroll.control.updates import Contents, Phase, Update


class SavedOperation(BaseModel):
    kind: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, operation: op.Operation) -> "SavedOperation":
        # Only these calls are ever sent again as they came. Others may hold tensors.
        is_folder = isinstance(operation, op.LoadAdapter) and operation.path is not None
        is_repeatable = is_folder or isinstance(operation, op.Wake)
        bare = replace(operation, call=operation.call if is_repeatable else None, engine_refusal=None)
        return cls(
            kind=type(bare).__name__, fields=_ADAPTERS[type(bare).__name__].dump_python(bare, mode="json")
        )

    def read(self) -> op.Operation:
        return _ADAPTERS[self.kind].validate_python(self.fields)


_ADAPTERS: dict[str, TypeAdapter[Any]] = {
    kind.__name__: TypeAdapter(kind) for kind in op.Operation.__subclasses__()
}


class _SavedSource(BaseModel):
    operation: SavedOperation
    path: str
    stamp: str | None


class _SavedReplica(BaseModel):
    seen: Evidence
    holding: Holding
    last_change: Change
    tenure: Tenure
    lacking_adapters: set[str]
    lacks_tower: bool
    paused_by_us: bool
    missed_wakes: list[SavedOperation]
    slept_unseen: bool
    in_flux: bool
    written: bool
    missed_call: bool
    undisturbed: bool


class Snapshot(BaseModel):
    label: str
    identities: dict[str, str]
    fingerprint: str | None
    canary: list[list[tuple[int, float]]] | None
    launch: Launch
    at_launch: bool
    source: _SavedSource | None
    replicas: dict[str, _SavedReplica]
    adapters: dict[str, tuple[int, str | None, _SavedSource | None]]
    paused: bool
    asleep: frozenset[str]
    phase: Phase
    update: Update | None
    sent: Contents
    last_tensors: dict[int, list[op.TensorSpec]]
    used_paths: set[str]
    loads_by_broadcast: bool


class Doubt(BaseModel):
    """What one gateway holds against an upstream. Another may not have seen the restart behind it."""

    is_unsure: bool
    lacking_adapters: set[str]


def doubts(machine: PoolMachine) -> dict[str, Doubt]:
    return {
        replica.url: Doubt(is_unsure=replica.holding is UNSURE, lacking_adapters=replica.lacking_adapters)
        for replica in machine.replicas
    }


def add_doubts(machine: PoolMachine, others: dict[str, Doubt]) -> None:
    """A leader takes these over before it hands on a snapshot, which would otherwise erase them."""
    for replica in machine.replicas:
        if doubt := others.get(replica.url):
            replica.lacking_adapters |= doubt.lacking_adapters & machine.adapters.changed.keys()
            replica.lost_adapters -= doubt.lacking_adapters
            if doubt.is_unsure and replica.holding is CURRENT:
                replica.apply(Change.OUTAGE)
                machine.ledger.undisturbed.discard(replica)


def take(machine: PoolMachine) -> Snapshot:
    ledger = machine.ledger
    replicas = {
        replica.url: _SavedReplica(
            seen=replica.seen,
            holding=replica.holding,
            last_change=replica.last_change,
            tenure=replica.tenures[-1],
            lacking_adapters=replica.lacking_adapters,
            lacks_tower=replica.lacks_tower,
            paused_by_us=replica.paused_by_us,
            missed_wakes=list(map(SavedOperation.of, replica.missed_wakes)),
            slept_unseen=replica.slept_unseen,
            in_flux=replica in ledger.in_flux,
            written=replica in ledger.written,
            missed_call=replica in machine.missed_call,
            undisturbed=replica in ledger.undisturbed,
        )
        for replica in machine.replicas
    }
    return Snapshot.model_validate(
        {
            "label": ledger.label,
            "identities": ledger.labels.identities,
            "fingerprint": ledger.fingerprint,
            "canary": ledger.canary,
            "launch": ledger.launch,
            "at_launch": ledger.at_launch,
            "source": _saved_source(machine.source),
            "replicas": replicas,
            "adapters": {
                name: (adapter.loads, adapter.path, _saved_source(adapter.source))
                for name, adapter in machine.adapters.changed.items()
            },
            "paused": machine.paused,
            "asleep": machine.asleep,
            "phase": machine.updates.phase,
            "update": machine.updates.open and replace(machine.updates.open),
            "sent": machine.coverage.sent,
            "last_tensors": machine.updates.last_tensors,
            "used_paths": machine.sources.paths,
            "loads_by_broadcast": machine.loads_by_broadcast,
        }
    )


def install(machine: PoolMachine, snapshot: Snapshot) -> None:
    """Whether samples are held is left to the caller."""
    ledger = machine.ledger
    has_moved = ledger.label != snapshot.label
    ledger.labels.current, ledger.labels.identities = snapshot.label, dict(snapshot.identities)
    ledger.fingerprint, ledger.canary = snapshot.fingerprint, snapshot.canary
    ledger.launch, ledger.at_launch = snapshot.launch, snapshot.at_launch
    machine.source = _source(snapshot.source)
    machine.paused, machine.asleep = snapshot.paused, snapshot.asleep
    machine.updates.phase = snapshot.phase
    machine.updates.open = snapshot.update and replace(snapshot.update)
    machine.updates.last_tensors = dict(snapshot.last_tensors)
    machine.coverage.sent = snapshot.sent
    machine.sources.paths = set(snapshot.used_paths)
    machine.loads_by_broadcast = snapshot.loads_by_broadcast
    machine.adapters.changed = {
        name: Adapter(loads, path, _source(source))
        for name, (loads, path, source) in snapshot.adapters.items()
    }
    machine.adapters.known.update(snapshot.adapters)
    for replica in machine.replicas:
        if replica.url in snapshot.replicas:
            _install_replica(machine, replica, snapshot.replicas[replica.url])
        else:  # The other gateway does not have it, and so has sent it nothing.
            machine.adapters.note_restart(replica)
            if has_moved:
                replica.apply(Change.MISSED)


def _install_replica(machine: PoolMachine, replica: Replica, saved: _SavedReplica) -> None:
    ledger = machine.ledger
    replica.seen = ledger.judged[replica] = replace(saved.seen, refusals=replica.seen.refusals)
    replica.holding, replica.last_change = saved.holding, saved.last_change
    if replica.tenures[-1] != saved.tenure:
        replica.tenures.append(saved.tenure)
    replica.lacking_adapters, replica.lost_adapters = set(saved.lacking_adapters), set()
    replica.lacks_tower = saved.lacks_tower
    replica.paused_by_us, replica.slept_unseen = saved.paused_by_us, saved.slept_unseen
    replica.missed_wakes = [
        wake for wake in map(SavedOperation.read, saved.missed_wakes) if isinstance(wake, op.Wake)
    ]
    memberships = (
        (ledger.in_flux, saved.in_flux),
        (ledger.written, saved.written),
        (ledger.undisturbed, saved.undisturbed),
        (machine.missed_call, saved.missed_call),
    )
    for replicas, is_member in memberships:
        if is_member:
            replicas.add(replica)
        else:
            replicas.discard(replica)


def _saved_source(source: Source | None) -> _SavedSource | None:
    return source and _SavedSource(
        operation=SavedOperation.of(source.operation), path=source.path, stamp=source.stamp
    )


def _source(saved: _SavedSource | None) -> Source | None:
    return Source(saved.operation.read(), saved.path, saved.stamp) if saved else None
