"""What a gateway sends its upstreams for each operation, so that to a trainer the pool is one engine.

The driver runs one `perform` at a time, and starts no sample while `holds_samples` is true. An update goes
through the same steps however it comes: look at the upstreams, freeze them, write, look again, move the pool
to those that took it, and release.
"""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from trueroll.control import operations as op
from trueroll.control.adapters import PoolAdapters
from trueroll.control.commands import (
    Look,
    Outcome,
    Outcomes,
    Procedure,
    Score,
    Send,
    Source,
    Sources,
    Verdict,
    send,
    vacate,
)
from trueroll.control.labels import new_identity
from trueroll.control.ledger import Ledger
from trueroll.control.replicas import (
    CATCHING_UP,
    CURRENT,
    TORN,
    UNSURE,
    WRITING,
    Change,
    Evidence,
    Health,
    Replica,
)
from trueroll.control.updates import Contents, Coverage, Step, Update, Updates
from trueroll.core import PauseMode, RequestError

WAY_BACK = (
    "To bring it back, repeat the update; or give it the weights yourself, and name its URL in the "
    '"upstreams" of POST /update_weight_version.'
)
_BY_US = Outcome(
    Verdict.DONE, "It has no route for this, or has failed; the gateway does it for its own requests."
)
_LEADER_DIED = Outcome(Verdict.LOST, "The gateway that sent this call has died.")
_MISSED_A_PART = Outcome(Verdict.REFUSED, "It has failed an earlier part of this update. Send it all again.")
_END_OF_STAGING = op.Call("/end_weight_update")
_BEGIN_STAGING = op.Begin(call=op.Call("/begin_weight_update"), end_call=_END_OF_STAGING)


class PoolMachine:
    def __init__(
        self, replicas: Sequence[Replica], coverage: Coverage | None = None, adapters: Iterable[str] = ()
    ) -> None:
        self.ledger = Ledger(replicas)
        self.replicas = self.ledger.replicas
        self.sources = Sources()
        self.adapters = PoolAdapters(adapters, self.sources)
        self.updates = Updates(self._may_end)
        self.paused = False  # By an operator, and not by us for the length of an update.
        self.asleep: frozenset[str] = frozenset()  # The tags that are still to be woken.
        self.holds_samples = False
        self.is_led = False  # Another gateway is changing the upstreams, so we draw no conclusions.
        self.source: Source | None = None  # Of the pool's weights.
        self.coverage = coverage or Coverage()
        self.missed_call: set[Replica] = set()  # They have missed a call of this update, or restarted in it.
        self.loads_by_broadcast = False  # In prime-rl's group, a "folder" holds no weights.
        self._unscored_move: Collection[Replica] | None = None  # Those that were vouched for in it.

    @property
    def is_waiting(self) -> bool:
        """Whether samples wait for a trainer's next call."""
        return bool(self.paused or self.asleep or self.updates.open)

    def failure(self) -> str | None:
        """Why no sample can be served, unless it only has to wait."""
        if self.asleep or self.updates.open or self.ledger.in_flux:
            return None
        if any(replica.is_serving for replica in self.replicas):
            return None
        if cause := next((replica.problem for replica in self.replicas if not replica.is_down), None):
            return f"No healthy upstream has the weights {self.ledger.label!r}. {cause} {WAY_BACK}"
        return f"No upstream is healthy. {self.replicas[0].health_problem}"

    # Events.

    def observe(self, replica: Replica, seen: Evidence) -> None:
        if self.is_led:  # The leader's state will replace ours, so an outage that only we saw is noted later.
            seen = replace(seen, refusals=replica.seen.refusals)
        if disturbance := self.ledger.observe(replica, seen):
            self.adapters.note_restart(replica)
            self.missed_call.add(replica)
            if disturbance is Change.RESTARTED and not replica.slept_unseen:
                replica.missed_wakes.clear()
        replica.slept_unseen = False
        if replica.health is Health.UNREACHABLE:
            replica.health = Health.DOWN  # Its next health check decides.
        if seen.paused and not (replica.paused_by_us or self.is_led or replica.is_down):
            replica.health = Health.PAUSED
        elif replica.health is Health.PAUSED:
            replica.health = Health.UP
        self._judge([replica])

    def admit(self, replica: Replica) -> None:
        self.ledger.admit(replica)
        self.adapters.note_restart(replica)
        self._judge([replica])

    def note_unreachable(self, replica: Replica, problem: str) -> None:
        self.ledger.mark_down(replica, Health.UNREACHABLE, problem)

    def _judge(self, replicas: Iterable[Replica]) -> None:
        for replica in replicas:
            is_settled = not (self.asleep or self.is_led or replica in self.ledger.in_flux)
            if is_settled and self.ledger.judge(replica, paused=self.paused):
                self.source = None

    # Operations.

    def perform(self, operation: op.Operation) -> Procedure[Outcomes]:
        if isinstance(operation, op.GiveUp) and not self.updates.open:  # Another gateway has seen to it.
            return {}
        if isinstance(operation, op.SetVersion) and operation.vouched:
            yield from self._drop(self.updates.drop())
        operation = self.updates.with_tensors(operation)
        step = self.updates.advance(operation, paused=self.paused)
        yield from self._drop(
            step.dropped, is_still_begun=isinstance(operation, op.Bucket) and not step.closes
        )
        outcomes = yield from self._run(operation, step)
        if step.closes and step.update:
            outcomes = _failures_first(outcomes, (yield from self._close(step.update, operation)))
        if isinstance(operation, op.Resume | op.GiveUp):
            self.paused = False
        if self.holds_samples or isinstance(operation, op.Resume):
            released = yield from self._release(everyone=isinstance(operation, op.Resume))
            if isinstance(operation, op.Resume):
                outcomes = _failures_first(released, outcomes)
        if step.closes or (isinstance(operation, op.LoadWeights | op.SetVersion) and not step.update):
            # An upstream's own word does not count if its weights then prove to be others.
            holders = [replica for replica in self.replicas if replica.holding is CURRENT]
            outcomes = _failures_first(outcomes, self._left_out(holders))
        return outcomes

    def recover(self, interrupted: op.Operation) -> Procedure[None]:
        """The gateway that ran this operation has died in it, and this is the state from before it.

        The operation runs again, but its own call is not sent: it counts as lost, on every upstream.
        """
        is_harmless = isinstance(interrupted, op.Pause | op.Resume | op.ResetCache | op.SetVersion)
        procedure, result = self.perform(interrupted), None
        self.holds_samples = True
        with suppress(StopIteration, RequestError):
            while True:
                for replica in self.replicas:  # The dead gateway may have reached those that we cannot.
                    if replica.health is Health.UNREACHABLE and not is_harmless:
                        replica.health = Health.DOWN
                command = procedure.send(result)
                is_own_call = isinstance(command, Send) and type(command.operation) is type(interrupted)
                if is_own_call and not is_harmless:
                    result = dict.fromkeys(cast(Send, command).replicas, _LEADER_DIED)
                else:
                    result = yield command
        for replica in self.replicas:  # The dead gateway may have paused any of them.
            replica.paused_by_us = True
        self.holds_samples = True
        yield from self._release(everyone=False)

    def _run(self, operation: op.Operation, step: Step) -> Procedure[Outcomes]:
        match operation:
            case op.Pause():
                self.paused = True
                outcomes = yield from self._freeze(operation.mode)
                if operation.clear_cache:  # Only vLLM's own pause does that.
                    yield from send(op.ResetCache(), self.replicas)
                return outcomes
            case op.Resume() | op.GiveUp():
                return {}
            case op.Settle():
                self.holds_samples = True
                return {}
            case op.SetVersion() if step.update:
                return dict.fromkeys(self.replicas, Outcome(Verdict.DONE, op.STAGED))
            case op.SetVersion():
                return (yield from self._set_version(operation))
            case op.LoadWeights():
                return (yield from self._load(operation))
            case op.Begin() | op.Bucket() | op.End():
                return (yield from self._write(operation))
            case op.CheckWeights(action="reset"):
                return (yield from self._discard(operation))
            case op.Sleep():
                return (yield from self._sleep(operation))
            case op.Wake():
                return (yield from self._wake(operation))
            case op.LoadAdapter() | op.UnloadAdapter():
                self.holds_samples = True
                yield Look(self.replicas)
                return (yield from self.adapters.change(operation, self.replicas))
            case op.JoinGroup():
                yield Look(self.replicas)  # One that is back must not be passed by.
                self.loads_by_broadcast |= operation.rendezvous.name == op.PRIME_RL_GROUP
        return (yield from send(operation, self.replicas))

    # Holding samples, and letting them go.

    def _freeze(self, mode: PauseMode) -> Procedure[Outcomes]:
        """Afterwards no upstream computes a token of ours, whether or not it can be paused."""
        self.holds_samples = True
        # An engine of ours that has restarted under a pause needs another, in order to stage buckets.
        running = [
            replica
            for replica in self.replicas
            if not replica.paused_by_us or (replica.stages and not replica.seen.paused)
        ]
        if mode == "abort":
            yield from vacate(self.replicas, "abort")
        elif mode == "wait":
            yield from vacate(running, "wait")
        outcomes = yield from send(op.Pause(mode=mode), running)
        for replica, outcome in outcomes.items():
            replica.paused_by_us |= outcome.verdict in (Verdict.DONE, Verdict.LOST)
        unpaused = [replica for replica, outcome in outcomes.items() if not outcome.done]
        yield from vacate(unpaused, "move")
        already = dict.fromkeys(self.replicas, Outcome(Verdict.DONE, "Already paused."))
        return already | outcomes | dict.fromkeys(unpaused, _BY_US)

    def _release(self, *, everyone: bool) -> Procedure[Outcomes]:
        """Resume the upstreams, unless something still holds the samples. An operator resumes `everyone`."""
        if self.paused or self.updates.open or (self.asleep and not everyone):
            return {}
        # A sample must not go on where the weights are no longer the pool's.
        yield from vacate([replica for replica in self.replicas if replica.holding is not CURRENT], "evict")
        targets = [replica for replica in self.replicas if everyone or replica.paused_by_us]
        outcomes = yield from self.resume(targets)
        if not self.asleep:
            yield Look(self.replicas)
            yield from self._compare_scores()
            for replica in list(self.replicas):
                yield from self.verify(replica)
            self.holds_samples = False
        return outcomes

    def resume(self, replicas: Sequence[Replica]) -> Procedure[Outcomes]:
        outcomes = yield from send(op.Resume(), replicas)
        for replica, outcome in outcomes.items():
            if outcome.verdict in (Verdict.DONE, Verdict.REFUSED):  # The next look shows if it stays paused.
                replica.paused_by_us = False
            elif outcome.verdict is Verdict.NO_ROUTE or not replica.paused_by_us:
                replica.paused_by_us, outcomes[replica] = False, _BY_US
            elif not replica.is_down:  # Its health checks try again.
                replica.health = Health.DOWN
                replica.health_problem = f"The upstream {replica.url} could not be resumed. {outcome.message}"
        # It may be running after all, and the next update would take it for paused.
        yield from vacate([replica for replica in replicas if replica.paused_by_us], "evict")
        return outcomes

    # Canaries.

    def can_score(self, replica: Replica) -> bool:
        is_running = not (replica.is_frozen or replica.missed_wakes or self.paused or self.asleep)
        return replica.canary is not None and replica.health is Health.UP and is_running

    def verify(self, replica: Replica) -> Procedure[None]:
        """Let its canary decide on a replica whose weights are in doubt."""
        ledger, label = self.ledger, self.ledger.label
        if replica.holding is UNSURE and self.can_score(replica) and not ledger.in_flux:
            # A peer is scored too, since a trainer may have updated the upstreams without a word to us.
            peers = [peer for peer in self.replicas if peer.holding is CURRENT and self.can_score(peer)]
            scores = yield Score([replica, *([] if ledger.pinned else peers[:1])])
            if ledger.label == label and not ledger.in_flux:
                ledger.weigh(replica, scores)

    def _compare_scores(self) -> Procedure[None]:
        if (vouched := self._unscored_move) is not None:
            self._unscored_move = None
            takers = [taker for taker in self.replicas if taker.holding is CURRENT and self.can_score(taker)]
            self.ledger.compare((yield Score(takers)), vouched)

    # Updates.

    def _prepare(self, running: PauseMode | None) -> Procedure[None]:
        """Learn what each upstream holds before we change it."""
        if not self.ledger.in_flux:
            yield Look(self.replicas)
            self.ledger.in_flux = set(self.replicas)
            self.missed_call = set()
        self.holds_samples = True
        if running is not None:
            yield from self._freeze(running)

    def _adopt(
        self,
        version: str | None,
        takers: Collection[Replica],
        identity: str | None = None,
        vouched: Collection[Replica] = (),
    ) -> Procedure[None]:
        """Move the pool to the weights of `takers`, and tell them its label."""
        self.ledger.move(version, takers, identity, vouched)
        self._unscored_move = vouched
        label = self.ledger.label
        others = [taker for taker in takers if taker.holding is CURRENT and taker.seen.version != label]
        self.ledger.written.update(others)
        outcomes = yield from send(op.SetVersion(version=label), others)
        for replica, outcome in outcomes.items():
            if outcome.done and replica.seen.version is not None:  # For one that tells it only in replies.
                replica.seen = replace(replica.seen, version=label)
        if others:
            yield Look(others)
        for replica in others:
            if replica.holding is CURRENT:  # One that has kept its own version is translated from now on.
                self.ledger.accept(replica)

    def _settle(self) -> Procedure[None]:
        """Judge the upstreams again. One that failed may yet take the update, so its samples leave."""
        yield from vacate([replica for replica in self.replicas if replica.holding is not CURRENT], "evict")
        self.ledger.in_flux = set()
        self._judge(self.replicas)

    def _takers(self, candidates: Collection[Replica]) -> Procedure[list[Replica]]:
        """Those that still hold what they took, as far as another look can tell."""
        yield Look(self.replicas)
        for replica in candidates:
            if replica.stages and replica.health is Health.UNREACHABLE:  # We lack its new fingerprint.
                replica.apply(Change.MISSED)
            elif replica.health is Health.DOWN:  # It has just shown that it works.
                replica.health = Health.UP
        return [replica for replica in candidates if replica.holding is CURRENT]

    def _left_out(self, takers: Collection[Replica]) -> Outcomes:
        """A 200 from an upstream does not count if it has not ended up with the new weights."""
        return {
            replica: Outcome(Verdict.REFUSED, replica.problem or "It has not taken the update.")
            for replica in self.replicas
            if replica not in takers
        }

    def _load(self, operation: op.LoadWeights) -> Procedure[Outcomes]:
        yield from self._prepare(operation.running)
        path = None if self.loads_by_broadcast else operation.path
        source = yield from self.sources.note(operation, path)
        # The same files under the same version are the same update, sent again.
        identity = f"{source.path} {source.stamp}" if source and source.stamp else new_identity()
        label = self.ledger.labels.propose(operation.version, identity)
        outcomes = yield from send(
            replace(operation, version=label, from_group=self.loads_by_broadcast), self.replicas
        )
        self.ledger.written.update(replica for replica, outcome in outcomes.items() if outcome.done)
        for replica, outcome in outcomes.items():
            if outcome.done and replica not in self.missed_call:
                replica.apply(Change.COMPLETED)
                replica.lacks_tower = False
            elif outcome.verdict in (Verdict.DONE, Verdict.LOST):
                replica.apply(Change.MISSED)
        takers = yield from self._takers([replica for replica, outcome in outcomes.items() if outcome.done])
        outcomes = _failures_first(outcomes, self._left_out(takers))
        has_touched = any(outcome.verdict in (Verdict.DONE, Verdict.LOST) for outcome in outcomes.values())
        has_old = any(replica.holding is CURRENT or replica.stages for replica in self.replicas)
        # If none is known to hold either, the pool waits for the new weights, whose load may still finish.
        if takers or (has_touched and not has_old):
            yield from self._adopt(operation.version, takers, identity)
            self.source = source
        self.paused |= operation.keep_pause and bool(takers)
        yield from self._settle()
        return outcomes

    def _set_version(self, operation: op.SetVersion) -> Procedure[Outcomes]:
        """This is also how a trainer that loads the upstreams by itself tells us of new weights."""
        by_url = {replica.url: replica for replica in self.replicas}
        if unknown := set(operation.vouched) - by_url.keys():
            raise RequestError(f"{min(unknown)} is none of the upstreams, {', '.join(by_url)}.", "upstreams")
        yield from self._prepare(None)
        ledger = self.ledger
        is_same_label = ledger.labels.propose(operation.version, ledger.labels.identity) == ledger.label
        vouched = [by_url[url] for url in operation.vouched]
        if is_same_label:  # Nobody's word outweighs a fingerprint.
            vouched = [replica for replica in vouched if not (replica.stages and ledger.fingerprint)]
        holders = [replica for replica in self.replicas if replica.holding is CURRENT or replica in vouched]
        if takers := [replica for replica in holders if replica.health is not Health.UNREACHABLE]:
            if vouched:
                self.coverage.sent = Contents()
            for replica in vouched:
                replica.lacks_tower = False
            identity = ledger.labels.identity if is_same_label else None
            yield from self._adopt(operation.version, takers, identity, vouched)
            if not (is_same_label or ledger.fingerprint):
                self.source = None
        yield from self._settle()
        return dict.fromkeys(self.replicas, Outcome(Verdict.DONE))

    def _may_end(self, contents: Contents, is_done: bool) -> bool:
        return all(replica.stages for replica in self.replicas) or self.coverage.is_whole(contents, is_done)

    def _write(self, operation: op.Begin | op.Bucket | op.End) -> Procedure[Outcomes]:
        """Nothing is sampled from half-written weights, whether or not the trainer has paused."""
        # Our engine must not join these buckets to those of an earlier update, which it may still have.
        is_part = isinstance(operation, op.Bucket) and not operation.is_whole_model
        staging = [replica for replica in self.replicas if replica.stages and is_part]
        if not self.ledger.in_flux:
            yield from self._prepare("recompute")
            yield from self._send_part(_BEGIN_STAGING, staging)
        outcomes = dict.fromkeys(self.missed_call.intersection(staging), _MISSED_A_PART)
        targets = [replica for replica in self.replicas if replica not in outcomes]
        outcomes |= yield from self._send_part(operation, targets)
        if isinstance(operation, op.Bucket) and any(outcome.done for outcome in outcomes.values()):
            self.coverage.note_written(operation.names)
        # An upstream that has failed a part keeps the update open, so that the rest cannot pass for a whole.
        is_under_way = any(
            _is_in_update(replica) or (replica in self.ledger.written and not replica.stages)
            for replica in self.replicas
        )
        if not is_under_way:
            yield from self._drop(self.updates.drop())
        if self.updates.open and isinstance(operation, op.Bucket):
            for replica, outcome in outcomes.items():
                outcomes[replica] = outcome._replace(message=op.STAGED) if outcome.done else outcome
        return outcomes

    def _send_part(self, operation: op.Operation, replicas: Iterable[Replica]) -> Procedure[Outcomes]:
        outcomes = yield from send(operation, replicas)
        for replica, outcome in outcomes.items():
            is_untouched = outcome.verdict in (Verdict.NO_ROUTE, Verdict.SKIPPED) or (
                outcome.verdict is Verdict.REFUSED and isinstance(operation, op.Begin)
            )
            if not is_untouched:
                replica.apply(Change.WROTE if outcome.done else Change.FAILED)
                self.ledger.written.add(replica)
            if not outcome.done:
                self.missed_call.add(replica)
        return outcomes

    def _drop(self, update: Update | None, *, is_still_begun: bool = False) -> Procedure[None]:
        """What was written in place cannot be taken back, so those upstreams need a whole update.

        `is_still_begun` is for buckets that start again under the same begin.
        """
        if update is None:
            return
        in_place = [replica for replica in self.replicas if _is_in_update(replica) and not replica.stages]
        if update.end_call and not is_still_begun:  # vLLM refuses a new update while another is open.
            yield from self._end_on_torn(update)
            yield from self._send_part(op.End(call=update.end_call), in_place)
        for replica in self.replicas:
            is_intact = update.contents.is_empty and replica not in self.missed_call
            replica.apply(Change.PATCHED if is_intact else Change.CUT_SHORT)
        yield Look(self.replicas)
        yield from self._settle()

    def _end_on_torn(self, update: Update) -> Procedure[None]:
        """An upstream that has failed a part may still have the update open. Its answer changes nothing."""
        if update.end_call:
            written = [replica for replica in self.replicas if replica in self.ledger.written]
            torn = [replica for replica in written if replica.holding is TORN and not replica.stages]
            yield from send(op.End(call=update.end_call), torn)

    def _close(self, update: Update, operation: op.Operation) -> Procedure[Outcomes]:
        """An update that its trainer begins and ends counts as it is. Any other must cover the model."""
        is_ended = isinstance(operation, op.End) or (
            isinstance(operation, op.Bucket) and operation.is_whole_model
        )
        outcomes: Outcomes = {}
        if not is_ended:
            yield from self._end_on_torn(update)
            ending = [
                replica
                for replica in self.replicas
                if _is_in_update(replica) and (update.end_call or replica.stages)
            ]
            outcomes = yield from self._send_part(op.End(call=update.end_call or _END_OF_STAGING), ending)
        if not self.paused or isinstance(operation, op.GiveUp):  # Else the KV is the trainer's business.
            outcomes = _failures_first(outcomes, (yield from self._drop_old_kv()))

        has_weights = not update.contents.is_empty
        is_whole = has_weights and self.coverage.is_whole(
            update.contents, not isinstance(operation, op.GiveUp)
        )
        written = list(filter(_is_in_update, self.replicas))
        for replica in written:
            if replica in self.missed_call:
                replica.apply(Change.CUT_SHORT)
            elif is_whole or (has_weights and replica.stages):
                self._note_tower(replica, update.contents)
                replica.apply(Change.COMPLETED)
            else:
                is_meant = (is_ended and update.end_call is not None) or not has_weights
                replica.apply(Change.PATCHED if is_meant else Change.CUT_SHORT)
        takers = yield from self._takers(written)
        outcomes = _failures_first(outcomes, self._left_out(takers))
        if takers and has_weights:
            self.coverage.note_finished(update.contents)
            yield from self._adopt(update.version, takers)
            self.source = None
        elif update.version is not None and not has_weights:
            outcomes = dict.fromkeys(self.replicas, Outcome(Verdict.REFUSED, op.NOTHING_CAME))
        yield from self._settle()
        return outcomes

    def _note_tower(self, replica: Replica, contents: Contents) -> None:
        """An update without the tower leaves each upstream its own, which may not be the pool's."""
        if replica.stages or self.coverage.has_tower(contents):
            replica.lacks_tower = False
        elif replica.holding is CATCHING_UP and not contents.names >= self.coverage.sent.tower_names:
            replica.lacks_tower = True

    def _drop_old_kv(self) -> Procedure[Outcomes]:
        """An upstream that keeps its prefix cache would sample from both sets of weights."""
        in_place = [replica for replica in self.replicas if _is_in_update(replica) and not replica.stages]
        outcomes = yield from send(op.ResetCache(running=True), in_place)
        failures = {
            replica: outcome
            for replica, outcome in outcomes.items()
            if outcome.verdict not in (Verdict.DONE, Verdict.NO_ROUTE)
        }
        self.missed_call.update(failures)
        return failures

    # Memory.

    def _discard(self, operation: op.CheckWeights) -> Procedure[Outcomes]:
        self.holds_samples = True
        yield from vacate(self.replicas, "move")
        outcomes = yield from send(operation, self.replicas)
        self._note_discarded(outcomes)
        return outcomes

    def _note_discarded(self, outcomes: Outcomes) -> None:
        """Our engine refuses to sample without weights. The others would sample noise."""
        for replica, outcome in outcomes.items():
            if outcome.verdict in (Verdict.DONE, Verdict.LOST) and not replica.stages:
                replica.apply(Change.DISCARDED)
                replica.lacks_tower = True
                self.missed_call.add(replica)
                self.ledger.written.add(replica)

    def _sleep(self, operation: op.Sleep) -> Procedure[Outcomes]:
        self.holds_samples = True
        how = operation.running if operation.running in ("abort", "wait") else "move"
        yield from vacate(self.replicas, how)  # type: ignore[arg-type]
        outcomes = yield from send(operation, self.replicas)
        for replica, outcome in outcomes.items():
            if outcome.verdict in (Verdict.DONE, Verdict.LOST):
                self.asleep |= operation.tags
                replica.slept_unseen = True
        if operation.level == 2 and "weights" in operation.tags:
            self._note_discarded(outcomes)
        yield Look(self.replicas)  # A restart that shows later must not be taken for one that woke it.
        return outcomes

    def _wake(self, operation: op.Wake) -> Procedure[Outcomes]:
        """A request can crash an upstream that is asleep, so one that fails to wake gets none."""
        outcomes = yield from send(operation, self.replicas)
        if all(outcome.verdict in (Verdict.REFUSED, Verdict.NO_ROUTE) for outcome in outcomes.values()):
            return outcomes
        self.asleep -= (operation.tags or self.asleep) | {"scheduling"}
        for replica, outcome in outcomes.items():
            if not outcome.done:
                replica.missed_wakes.append(operation)
        return outcomes


def _is_in_update(replica: Replica) -> bool:
    return replica.holding in (WRITING, CATCHING_UP)


def _failures_first(outcomes: Outcomes, later: Outcomes) -> Outcomes:
    """For each replica its first failure, or else its first outcome."""
    merged = dict(outcomes)
    for replica, outcome in later.items():
        if replica not in merged or (merged[replica].done and not outcome.done):
            merged[replica] = outcome
    return merged
