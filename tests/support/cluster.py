"""A simulated cluster around a gateway's control plane: its upstreams, its samples and its driver.

Nothing here does I/O, so a seed fixes a whole run. The upstreams know what they really hold, which the
control plane never sees, and `Cluster` checks the five rules against that.
"""

import random
from contextlib import suppress
from dataclasses import dataclass, field

from trueroll.control import operations as op
from trueroll.control import snapshots
from trueroll.control.commands import Look, Outcome, Score, Send, Stamp, Vacate, Verdict
from trueroll.control.labels import Labels
from trueroll.control.pool import PoolMachine
from trueroll.control.replicas import Evidence, Health, Replica
from trueroll.control.tickets import Ticket
from trueroll.control.updates import Coverage, Updates
from trueroll.control.upkeep import Upkeep
from trueroll.core import RequestError, WeightSpan

TENSORS = ("embed", "layers.0.w", "layers.1.w", "norm")
LAUNCH = (0,) * len(TENSORS)  # Weights are the number of the checkpoint that each tensor is from.
NOISE = (-1,) * len(TENSORS)
ADAPTER = "policy"
DONE, REFUSED = Outcome(Verdict.DONE), Outcome(Verdict.REFUSED, "No.")
NO_ROUTE, LOST = Outcome(Verdict.NO_ROUTE, "No route."), Outcome(Verdict.LOST, "No answer.")
_MOST_COMMANDS = 200  # For one procedure. Each ends within a time-out, so this bounds the call.


class RuleBroken(AssertionError):
    def __init__(self, rule, what):
        super().__init__(f"Rule {rule}: {what}")
        self.rule = rule


def is_whole(weights):
    return len(set(weights)) == 1 and weights != NOISE


@dataclass(eq=False)
class Sample:
    upstream: "Upstream"
    ticket: Ticket
    lora_name: str | None
    movable: bool
    streams: bool  # Otherwise its tokens arrive together, at the end.
    truth: list = field(default_factory=list)  # What made each token.
    versions: list = field(default_factory=list)  # What the upstream called that.


class Upstream:
    """`kind` is trueroll, which stages buckets, or one that writes in place: vllm, sglang or bare.

    vLLM shows its process, SGLang only a version, and a bare server neither. That one cannot pause, either.
    """

    def __init__(self, kind):
        self.kind, self.starts, self.refusals = kind, 0, 0
        self.fault = None  # "down", "hangs" or "refuses".
        self.samples = []
        self.launch()

    def launch(self):
        self.weights, self.adapter, self.starts = LAUNCH, 0, self.starts + 1
        self.labels = Labels("default", LAUNCH)
        self.version = None if self.kind == "bare" else "default"
        self.paused = self.asleep = False
        self.updates, self.staged = Updates(), {}
        self.samples.clear()

    def evidence(self):
        return Evidence(
            version=self.version,
            fingerprint=str(self.weights) if self.kind == "trueroll" else None,
            processes=frozenset([str(self.starts)]) if self.kind in ("trueroll", "vllm") else None,
            refusals=self.refusals,
            paused=self.paused and self.kind != "sglang",
        )

    @property
    def runs(self):
        return not (self.paused or self.asleep or self.fault in ("down", "hangs"))

    def take(self, weights, version):
        self.weights = weights
        if self.kind == "trueroll":
            self.version = self.labels.assign(version, weights)
        elif self.version is not None and version is not None:
            self.version = version

    def apply(self, operation, folders):
        closing = self._stage(operation) if self.kind == "trueroll" else None
        match operation:
            case op.Pause() | op.Resume() | op.SetVersion() if self.kind == "bare":
                return NO_ROUTE
            case op.Pause() | op.Resume():
                self.paused = isinstance(operation, op.Pause)
            case op.SetVersion() if not self.updates.open:
                self.take(self.weights, operation.version)
            case op.LoadWeights():
                self.take((folders[operation.path],) * len(TENSORS), operation.version)
            case op.Bucket() if self.kind != "trueroll":
                step = operation.call.fields["step"]
                held = zip(TENSORS, self.weights, strict=True)
                self.take(
                    tuple(step if name in operation.names else old for name, old in held), operation.version
                )
            case op.Sleep():
                self.asleep = True
                if operation.level == 2 and self.kind != "trueroll":
                    self.weights = NOISE
            case op.Wake():
                self.asleep = False
            case op.LoadAdapter():
                self.adapter = folders[operation.path]
            case op.UnloadAdapter():
                self.adapter = None
        return closing or DONE

    def _stage(self, operation):
        try:
            step = self.updates.advance(operation, paused=self.paused)
        except RequestError:
            return REFUSED
        if step.dropped:
            self.staged = {}
        if isinstance(operation, op.Bucket):
            self.staged |= dict.fromkeys(operation.names, operation.call.fields["step"])
        if not step.closes:
            return None
        staged, self.staged = self.staged, {}
        if staged.keys() == set(TENSORS):
            self.take(tuple(staged[name] for name in TENSORS), step.update.version)
            return DONE
        return DONE if not staged and step.update.version is None else REFUSED


class Cluster:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.kind = self.random.choice(["trueroll", "vllm", "sglang", "bare"])
        self.upstreams = {}
        for number in range(self.random.randint(1, 3)):
            upstream = Upstream(self.kind)
            self.upstreams[Replica(f"u{number}", upstream.evidence())] = upstream
        self.machine = PoolMachine(list(self.upstreams), Coverage(2, 2), [ADAPTER])
        self.upkeep = {replica: Upkeep(self.machine, replica) for replica in self.upstreams}
        self.folders = {}  # The checkpoint or adapter that each path holds.
        self.fault_rate = 0.0
        self.weights_by_label = {}
        self.trace = []
        self.tokens = 0

    # The driver.

    def perform(self, operation):
        """The outcomes, or None if the operation is refused outright."""
        self.trace.append(operation)
        try:
            if self.random.random() < self.fault_rate:
                return self._die_in(operation)
            return self.drive(self.machine.perform(operation))
        except RequestError:
            return None

    def _die_in(self, operation):
        """The gateway that leads the operation dies, and a peer takes over with what it was last told."""
        machine = self.machine

        def announce(pending):
            state = snapshots.take(machine).model_dump_json(), snapshots.SavedOperation.of(pending)
            told[:] = *state, {replica: (list(replica.tenures), replica.seen) for replica in machine.replicas}

        def leading(procedure):
            result = None
            with suppress(StopIteration):
                while True:
                    command = procedure.send(result)
                    if isinstance(command, Send) and isinstance(command.operation, op.Resume):
                        announce(op.Settle())
                    result = yield command
            announce(op.Settle())

        told = []
        announce(operation)
        self.drive(leading(machine.perform(operation)), self.random.randrange(8))
        self.trace.append("the gateway dies")
        state, pending, own = told
        for replica in machine.replicas:
            replica.tenures, replica.seen = own[replica]
        snapshots.install(machine, snapshots.Snapshot.model_validate_json(state))
        machine.holds_samples = True
        self.drive(machine.recover(pending.read()))

    def drive(self, procedure, cancel_after=None):
        result = None
        for count in range(_MOST_COMMANDS):
            try:
                command = procedure.send(result)
            except StopIteration as end:
                return end.value
            self.pass_time()
            result = self._execute(command)
            self.pass_time()
            if count == cancel_after:
                return procedure.close()
        raise RuleBroken(4, "a call does not end")

    def _execute(self, command):
        match command:
            case Send(operation, replicas):
                outcomes = {replica: self._call(self.upstreams[replica], operation) for replica in replicas}
                verdicts = {replica.url: outcome.verdict.name for replica, outcome in outcomes.items()}
                self.trace.append(f"  {type(operation).__name__}: {verdicts}")
                return outcomes
            case Look(replicas):
                for replica in replicas:
                    self.look(replica)
            case Score():
                return {}  # Checkpoints score alike here, so nothing may rest on a canary.
            case Stamp(path):
                return str(self.folders[path])
            case Vacate(replicas, how, lora_name):
                for upstream in map(self.upstreams.get, replicas):
                    for sample in list(upstream.samples):
                        if lora_name in (None, sample.lora_name):
                            finishes = how == "wait" or (how == "move" and not sample.movable)
                            self.end(sample, finished=finishes and upstream.runs)
        return None

    def _call(self, upstream, operation):
        if upstream.fault == "down":
            upstream.refusals += 1
            return LOST
        if upstream.fault == "refuses" and not isinstance(operation, op.Resume):
            return REFUSED
        if upstream.fault == "hangs":
            if self.random.random() < 0.5:  # It has done the work, and only its answer is lost.
                upstream.apply(operation, self.folders)
            return LOST
        return upstream.apply(operation, self.folders)

    def look(self, replica):
        upstream = self.upstreams[replica]
        if upstream.fault == "down":
            upstream.refusals += 1
        if upstream.fault == "down" or (upstream.fault == "hangs" and self.random.random() < 0.5):
            self.machine.note_unreachable(replica, "No answer.")
        else:
            self.machine.observe(replica, upstream.evidence())

    def check_health(self, replica, cancel_after=None):
        upkeep, upstream = self.upkeep[replica], self.upstreams[replica]
        hangs = upstream.fault == "hangs" or (upstream.paused and self.kind == "sglang")
        verdict = "unreachable" if upstream.fault == "down" else "hung" if hangs else "passed"
        self.look(replica)
        upkeep.note_health(verdict, "Unwell.")
        self.drive(upkeep.restore(), cancel_after)

    # What goes on meanwhile.

    def pass_time(self):
        for replica, upstream in self.upstreams.items():
            if self.random.random() < self.fault_rate:
                self._disturb(replica, upstream)
            if self.random.random() < 0.1:
                self.look(replica)
            if self.random.random() < 0.3:
                self.start_sample(replica, self.random.choice([None, None, ADAPTER]))
            for sample in list(upstream.samples):
                if upstream.runs:
                    self._sample_token(sample)
                if upstream.runs and self.random.random() < 0.15:
                    self.end(sample, finished=True)

    def _disturb(self, replica, upstream):
        fault = self.random.choice(["restart", "down", "hangs", "refuses", None, None, None])
        self.trace.append(f"    {replica.url}: {fault}")
        if fault in ("restart", "down"):
            for sample in list(upstream.samples):
                self.end(sample, finished=False)
            upstream.launch()
            # A server that shows no process can hide a restart, unless a connection is refused meanwhile.
            upstream.refusals += self.kind in ("sglang", "bare")
        upstream.fault = None if fault == "restart" else fault

    def start_sample(self, replica, lora_name=None):
        """As the router and the relay do it. Returns the sample, if the gateway starts one."""
        machine, upstream = self.machine, self.upstreams[replica]
        if machine.holds_samples or replica.health is Health.PAUSED or not replica.takes_samples(lora_name):
            return None
        if not upstream.runs or (lora_name and upstream.adapter is None):
            return None
        if upstream.evidence() != replica.seen:  # Its connection is new, or else its reply tells.
            self.look(replica)
            if not replica.may_sample(lora_name):
                return None
        ticket = Ticket(replica, machine.adapters.loads(lora_name) if lora_name else None)
        sample = Sample(upstream, ticket, lora_name, self.random.random() < 0.7, self.random.random() < 0.7)
        upstream.samples.append(sample)
        self._sample_token(sample)
        return sample

    def _sample_token(self, sample):
        upstream = sample.upstream
        if not is_whole(upstream.weights):
            raise RuleBroken(2, f"a token was sampled from {upstream.weights}")
        sample.truth.append((upstream.weights, upstream.adapter if sample.lora_name else None))
        sample.versions.append(upstream.version)
        if sample.streams:
            sample.ticket.track(len(sample.truth))

    def end(self, sample, *, finished):
        """Returns the labels of the tokens that reach the client."""
        sample.upstream.samples.remove(sample)
        named = None
        if finished:
            sample.ticket.track(len(sample.truth))
            named = [WeightSpan(own, at, at + 1) for at, own in enumerate(sample.versions) if own is not None]
        spans = sample.ticket.spans(named) or ()
        for span in spans:
            for truth in sample.truth[span.start : span.end]:
                self.tokens += 1
                known = self.weights_by_label.setdefault((sample.lora_name, span.version), truth)
                if known != truth:
                    raise RuleBroken(1, f"{span.version!r} names both {known} and {truth}")
        return [span.version for span in spans]
