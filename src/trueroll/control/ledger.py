"""Which weights a pool serves, and which of its upstreams hold them, judged from what each one shows.

A fingerprint settles the matter, but only our engine has one. Of the others we see a version, signs of a
restart, and a canary, which tells only weights that are far apart.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from trueroll.control.labels import Labels, new_identity, version_asked_for
from trueroll.control.replicas import CURRENT, TORN, UNSURE, Change, Evidence, Health, Replica, Tenure
from trueroll.core import BackendError
from trueroll.core.canary import Canary, canaries_agree

log = logging.getLogger("trueroll.gateway")


class Launch(NamedTuple):
    """What a restart may bring back."""

    versions: frozenset[str]
    canary: Canary | None


class Ledger:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        _check_same_weights(replicas)
        first = replicas[0]
        self.replicas = list(replicas)
        self.fingerprint = first.seen.fingerprint
        self.canary = first.canary
        self.labels = Labels(first.seen.version or "default", self.fingerprint or new_identity())
        self.pinned = False  # Then an update that is made without us does not move the pool.
        self.at_launch = True  # The pool has never moved, so a restart brings back its weights.
        # We are changing the weights of these, so their versions and fingerprints prove nothing for now.
        self.in_flux: set[Replica] = set()
        # These have been sent weights or a version since the last look at them.
        self.written: set[Replica] = set()
        self.launch = Launch(frozenset({"default", self.label}), first.canary)
        self.judged = {replica: replica.seen for replica in replicas}
        self._was_down: set[Replica] = set()  # Since the last look.
        self.undisturbed: set[Replica] = set()  # No sign of a restart since they took the pool's weights.
        for replica in replicas:
            self.accept(replica)

    @property
    def label(self) -> str:
        return self.labels.current

    # What happens to a replica.

    def admit(self, replica: Replica) -> None:
        """A newcomer has to prove its weights, as a replica does that has restarted."""
        self.replicas.append(replica)
        self.judged[replica] = replica.seen
        replica.tenures.append(Tenure(None, ""))
        replica.apply(Change.RESTARTED)

    def mark_down(self, replica: Replica, health: Health, problem: str) -> None:
        replica.health, replica.health_problem = health, problem
        self._was_down.add(replica)

    def observe(self, replica: Replica, seen: Evidence) -> Change | None:
        """Note a look at the replica. Returns the restart or outage that it shows."""
        before, replica.seen = replica.seen, seen
        disturbance = self._disturbance(replica, before, seen)
        if disturbance:
            # A part of the weights that it was sent may have gone to the new process.
            replica.apply(Change.INTERRUPTED if replica in self.written else disturbance)
            replica.disturbances += 1
            self.undisturbed.discard(replica)
        self._was_down.discard(replica)
        if replica not in self.in_flux:
            self.written.discard(replica)
        return disturbance

    def _disturbance(self, replica: Replica, before: Evidence, seen: Evidence) -> Change | None:
        if seen.processes is not None and before.processes is not None:
            if before.processes and seen.processes and seen.processes.isdisjoint(before.processes):
                return Change.RESTARTED
            return None if seen.processes <= before.processes else Change.OUTAGE
        if seen.version != before.version and seen.version in self.launch.versions:
            return Change.RESTARTED
        had_outage = replica in self._was_down or seen.refusals != before.refusals
        has_kept_version = seen.version == before.version and self._outlives_no_restart(seen.version)
        is_same_process = has_kept_version and replica not in self.written  # We may have set that version.
        return Change.OUTAGE if had_outage and not is_same_process else None

    def _outlives_no_restart(self, version: str | None) -> bool:
        return version is not None and version not in self.launch.versions

    def judge(self, replica: Replica, *, paused: bool) -> bool:
        """Draw conclusions from the last look. Returns whether the pool has followed this replica."""
        seen, before = replica.seen, self.judged[replica]
        self.judged[replica] = seen
        has_changed = (seen.version, seen.fingerprint) != (before.version, before.fingerprint)
        has_pools_fingerprint = self.fingerprint is not None and seen.fingerprint == self.fingerprint
        has_other_fingerprint = bool(self.fingerprint and seen.fingerprint) and not has_pools_fingerprint
        has_new_version = seen.version != replica.tenures[-1].own_version
        has_pools_version = self._is_pools_version(seen.version)

        if has_changed and (has_other_fingerprint or not has_pools_version) and self._may_lead(replica):
            log.info("The upstream %s was updated to %r; the pool follows.", replica.url, seen.version)
            replica.apply(Change.COMPLETED)
            self.move(seen.version, [replica])
            self.canary = None
            return True
        if has_pools_fingerprint:
            self.accept(replica)
        elif has_other_fingerprint:
            replica.apply(Change.DIFFERS)
        elif has_new_version and has_pools_version and self._outlives_no_restart(seen.version):
            if replica.holding is CURRENT:
                self.accept(replica)
            replica.apply(Change.CLAIMED)
        elif has_new_version and replica.holding is CURRENT:
            replica.apply(Change.DIFFERS)
        if replica.holding is UNSURE and replica.canary is None and self._has_alibi(replica, paused):
            self.accept(replica)
        return False

    def _is_pools_version(self, version: str | None) -> bool:
        return version in (self.label, version_asked_for(self.label))

    def _may_lead(self, replica: Replica) -> bool:
        """Whether its new version means that a trainer has updated it directly, and will update the rest."""
        version = replica.seen.version
        is_whole = replica.stages or replica.holding is not TORN
        if self.pinned or not is_whole or not self._outlives_no_restart(version):
            return False
        is_alone = not any(other.is_serving for other in self.replicas if other is not replica)
        return is_alone or (replica.holding is CURRENT and version not in self.labels)

    def _has_alibi(self, replica: Replica, paused: bool) -> bool:
        """Whether it holds the pool's weights, unless its scores say otherwise."""
        version, tenure = replica.seen.version, replica.tenures[-1]
        is_unchanged = tenure == Tenure(version, self.label)
        if is_unchanged and replica in self.undisturbed:
            return True
        if self._outlives_no_restart(version) and self._is_pools_version(version):
            return tenure.label == self.label or version != tenure.own_version
        # Under a pause a trainer may be loading weights that we know nothing of.
        return self.at_launch and not paused and version in (None, self.label)

    # Canaries.

    def weigh(self, replica: Replica, scores: Mapping[Replica, Canary]) -> None:
        """Judge a replica by its canary. Any other in `scores` holds the pool's weights."""
        for scored, canary in scores.items():
            scored.canary = canary
            if scored is not replica and scored.holding is CURRENT:
                self.canary = canary
        if replica not in scores:
            return
        if _apart(replica.canary, self.canary):
            replica.apply(Change.SCORED_APART)
        elif replica.holding is UNSURE and (self._has_alibi(replica, False) or self._kept_update(replica)):
            self.accept(replica)
            self.canary = self.canary or replica.canary

    def _kept_update(self, replica: Replica) -> bool:
        """It scores as the pool does, and a restart would have brought back other scores."""
        is_unchanged = replica.tenures[-1] == Tenure(replica.seen.version, self.label)
        has_moved = self.canary is not None and _apart(replica.canary, self.launch.canary)
        return is_unchanged and has_moved and not replica.is_front_end

    def compare(self, scores: Mapping[Replica, Canary], vouched: Collection[Replica]) -> None:
        """After an update, leave out the replicas that score apart from the most credible one."""
        for replica, canary in scores.items():
            replica.canary = canary

        def credibility(replica: Replica) -> tuple[bool, ...]:
            # One that scores as at the launch has restarted, and one that scores as before missed the update.
            is_not_launch = _apart(replica.canary, self.launch.canary)
            return replica not in vouched, is_not_launch, _apart(replica.canary, self.canary)

        leader = _most_credible(list(scores), credibility)
        self.canary = leader.canary if leader else None
        for replica in scores:
            if leader is None:
                replica.apply(Change.DIFFERS)
            elif not _alike(replica, leader):
                replica.apply(Change.SCORED_APART)

    # New weights.

    def move(
        self,
        version: str | None,
        takers: Collection[Replica],
        identity: str | None = None,
        vouched: Collection[Replica] = (),
    ) -> None:
        """The pool's weights are now those of `takers`. Without a fingerprint, `identity` may tell them."""

        def credibility(replica: Replica) -> tuple[bool, ...]:
            return replica not in vouched, replica.seen.fingerprint != self.fingerprint

        printed = [replica for replica in takers if replica.stages]
        leader = _most_credible(printed, credibility)
        self.fingerprint = leader.seen.fingerprint if leader else None
        self.labels.assign(version, self.fingerprint or identity or new_identity())
        self.at_launch = False
        for replica in self.replicas:
            if replica not in takers:
                replica.apply(Change.MISSED)
            elif replica.stages and replica.seen.fingerprint != self.fingerprint:
                replica.apply(Change.DIFFERS)
            else:
                self.accept(replica)

    def accept(self, replica: Replica) -> None:
        """It holds the pool's weights, under whatever version it shows now."""
        replica.apply(Change.COMPLETED)
        self.undisturbed.add(replica)
        self.judged[replica] = replica.seen
        tenure = Tenure(replica.seen.version, self.label)
        if replica.tenures[-1:] != [tenure]:
            replica.tenures.append(tenure)


def _check_same_weights(replicas: Sequence[Replica]) -> None:
    """At the start nothing says which of two upstreams is right, so the gateway does not choose."""
    first = replicas[0]
    for other in replicas[1:]:
        versions = [replica.seen.version or "default" for replica in (first, other)]
        if versions[0] != versions[1]:
            how = f"their versions are {versions[0]!r} and {versions[1]!r}"
        elif not _alike(first, other):
            how = "their fingerprints differ" if first.stages else "they score a test text apart"
        else:
            continue
        raise BackendError(
            f"The upstreams {first.url} and {other.url} have different weights: {how}. Load the same into "
            "both, or leave one out."
        )


def _apart(first: Canary | None, second: Canary | None) -> bool:
    return first is not None and second is not None and not canaries_agree(first, second)


def _alike(first: Replica, second: Replica) -> bool:
    if first.stages and second.stages:
        return first.seen.fingerprint == second.seen.fingerprint
    return not _apart(first.canary, second.canary)


def _most_credible(
    replicas: Sequence[Replica], credibility: Callable[[Replica], tuple[bool, ...]]
) -> Replica | None:
    """By credibility, and then by how many are like it. None if that leaves it open."""
    merit = {
        replica: (*credibility(replica), sum(_alike(replica, other) for other in replicas))
        for replica in replicas
    }
    best = [replica for replica in replicas if merit[replica] == max(merit.values())]
    return best[0] if best and all(_alike(best[0], other) for other in best) else None
