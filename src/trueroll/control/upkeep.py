"""How an upstream leaves a gateway's pool and comes back to it, with no human.

These procedures run beside the operations. The driver cancels a `restore` when an operation arrives, so
that is written to be safe wherever it stops.
"""

import logging
from dataclasses import replace
from typing import Literal

from trueroll.control import operations as op
from trueroll.control.commands import Look, Outcome, Procedure, Score, Verdict, is_intact, send, vacate
from trueroll.control.pool import PoolMachine
from trueroll.control.replicas import CURRENT, UNSURE, Change, Health, Replica

log = logging.getLogger("trueroll.gateway")

_STRIKES = 2  # Failed health checks in a row that take an upstream out.
_LONGEST_REST = 8  # Health checks between two tries of a load that fails.

# "hung" is for an upstream that answers a look but not its health check, and "unreachable" for one
# that fails the look.
CheckResult = Literal["passed", "hung", "failed", "unreachable"]


class Upkeep:
    """Of one replica."""

    def __init__(self, machine: PoolMachine, replica: Replica) -> None:
        self._machine, self._ledger, self._replica = machine, machine.ledger, replica
        self._strikes = 0
        self._failed_loads = 0  # In a row.
        self._rest = 0  # Health checks until the next load is tried.

    @property
    def may_check_health(self) -> bool:
        """SGLang checks its health by sampling a token, which it cannot do while it is paused or asleep."""
        return not (self._machine.holds_samples or self._machine.is_led)

    def note_health(self, result: CheckResult, problem: str = "") -> None:
        """Call it after a look, which tells an upstream that is only held up from one that has gone."""
        replica = self._replica
        if not self.may_check_health:
            return
        has_failed = result == "unreachable" or (result == "failed" and not replica.seen.paused)
        self._strikes = self._strikes + 1 if has_failed else 0
        if self._strikes >= _STRIKES:
            health = Health.UNREACHABLE if result == "unreachable" else Health.DOWN
            self._ledger.mark_down(replica, health, problem)
        elif has_failed or replica.paused_by_us:
            return
        elif replica.seen.paused:
            replica.health = Health.PAUSED
        else:
            replica.health = Health.UP if result == "passed" else Health.STALLED
            replica.health_problem = problem

    def watch_canary(self) -> Procedure[None]:
        """While the pool is pinned, look for an update that has changed no label."""
        replica = self._replica
        if self._ledger.pinned and replica.holding is CURRENT and self._machine.can_score(replica):
            self._ledger.weigh(replica, (yield Score([replica])))

    def restore(self) -> Procedure[None]:
        """Give the replica what it has missed: a resume, a wake, the pool's weights and its adapters."""
        machine, replica = self._machine, self._replica
        if machine.holds_samples or replica.health is Health.UNREACHABLE:
            return
        while replica.missed_wakes:
            outcomes = yield from send(replica.missed_wakes[0], [replica])
            if outcomes[replica].verdict not in (Verdict.DONE, Verdict.NO_ROUTE):
                return
            del replica.missed_wakes[:1]
        if replica.paused_by_us:
            yield from machine.resume([replica])
            yield Look([replica])  # At a resume, our engine takes what it had staged.
        if replica.health is not Health.UP:
            return
        yield from machine.verify(replica)
        if self._rest:
            self._rest -= 1
            return
        if replica.holding is not CURRENT:
            yield from self._restore_weights()
        for name in sorted(replica.lacking_adapters):
            if replica.holding is CURRENT and (
                outcome := (yield from machine.adapters.restore(replica, name))
            ):
                self._note_load(f"the adapter {name!r}", outcome)

    def _restore_weights(self) -> Procedure[None]:
        ledger, replica, source = self._ledger, self._replica, self._machine.source
        label, disturbances = ledger.label, replica.disturbances
        if source is None or not (yield from is_intact(source)):
            return
        yield from vacate([replica], "evict")
        replica.apply(Change.MISSED)
        assert isinstance(source.operation, op.LoadWeights)
        load = replace(source.operation, version=label, keep_pause=False)
        outcome = (yield from send(load, [replica]))[replica]
        self._note_load(f"the weights {label!r}", outcome)
        if not outcome.done:
            return
        was_intact = yield from is_intact(source)
        yield Look([replica])
        is_still_right = (ledger.label, replica.disturbances) == (label, disturbances)
        if was_intact and is_still_right and not (replica.stages or replica.is_down):
            ledger.accept(replica)
            replica.lacks_tower = False
            if replica.canary is not None:
                replica.holding, replica.last_change = UNSURE, Change.CLAIMED
                yield from self._machine.verify(replica)

    def _note_load(self, what: str, outcome: Outcome) -> None:
        self._failed_loads = 0 if outcome.done else self._failed_loads + 1
        self._rest = min(self._failed_loads, _LONGEST_REST)
        level = logging.INFO if outcome.done else logging.WARNING
        log.log(level, "Giving %s to the upstream %s: %s", what, self._replica.url, outcome.message)
