"""Random schedules of trainers and faults for the simulated cluster, with the checks of rules 3 to 5."""

import itertools
from typing import NamedTuple
from unittest.mock import patch

from tests.support.cluster import ADAPTER, TENSORS, Cluster, RuleBroken
from trueroll.control import operations as op
from trueroll.control.adapters import PoolAdapters
from trueroll.control.labels import Labels
from trueroll.control.updates import TRANSITIONS, Coverage, Event, Phase

_STYLES = ("disk", "pause", "begin", "pause and begin", "loose", "sleep", "adapter")


class Schedule:
    def __init__(self, seed):
        self.cluster = Cluster(seed)
        self.random, self.machine = self.cluster.random, self.cluster.machine
        self.steps = itertools.count(1)

    def run(self):
        """Returns how many tokens had their labels checked."""
        cluster = self.cluster
        try:
            cluster.fault_rate = self.random.choice([0, 0.01, 0.03, 0.1])
            for _ in range(self.random.randint(2, 6)):
                self.random.choice([self.train, self.train, self.train, self.act_from_outside])()
                for replica in self.machine.replicas:
                    if self.random.random() < 0.5:
                        cluster.check_health(replica, self.random.choice([None, None, 1, 2, 3]))
                self.check_health_tells()
            self.check_recovery()
        except RuleBroken as broken:
            broken.add_note("\n".join([cluster.kind, *map(_short, cluster.trace)]))
            raise
        return cluster.tokens

    # Trainers.

    def calls(self, style, step):
        """What a trainer sends for one checkpoint."""
        # Versions are left out, and used again by a trainer that starts over.
        version = self.random.choice([None, str(step), str(step), "1"])
        path = self.random.choice([f"/{step}", f"/{step}", "/latest"])
        if style in ("disk", "adapter"):
            path += style
            self.cluster.folders[path] = step
        call = op.Call("/", {"step": step})
        halves = [[op.TensorSpec(name, "", ()) for name in half] for half in (TENSORS[:2], TENSORS[2:])]
        # Our engine refuses a bucket that neither completes the model nor announces more.
        announces = self.random.random() < 0.5 or self.cluster.kind == "trueroll"
        buckets = [
            op.Bucket(call=call, tensors=half, version=version, more_follows=announces) for half in halves
        ]
        pause = op.Pause(mode=self.random.choice(["abort", "wait", "recompute", "keep"]))
        bracketed = [op.Begin(end_call=op.Call("/end")), *buckets, op.End()]
        return {
            "disk": [op.LoadWeights(path=path, version=version)],
            "pause": [pause, *buckets, op.Resume()],
            "begin": bracketed,
            "pause and begin": [pause, *bracketed, op.Resume()],
            "loose": [*buckets, op.ResetCache()],
            "sleep": [op.Sleep(level=2), op.Wake(tags=frozenset({"weights"})), *bracketed, op.Wake()],
            "adapter": [op.LoadAdapter(name=ADAPTER, path=path, replace=True)],
        }[style]

    def train(self, style=None, dies=None):
        style, step = style or self.random.choice(_STYLES), next(self.steps)
        calls = self.calls(style, step)
        dies = self.random.random() < 0.4 if dies is None else dies
        sent = calls[: self.random.randrange(len(calls))] if dies else calls
        all_answered_200 = True
        for operation in sent:
            outcomes = self.cluster.perform(operation)
            all_answered_200 &= outcomes is not None and all(outcome.done for outcome in outcomes.values())
            self.check_health_tells()
            # A trainer that is refused raises, or else goes on regardless.
            if not all_answered_200 and self.random.random() < 0.5:
                break
        else:
            if all_answered_200 and not dies:
                self.check_took_effect(step, style)
        # An operator resumes, or the time-out strikes, or else the next trainer finds the update open.
        if self.machine.updates.open and (aftermath := self.random.choice([op.Resume(), op.GiveUp(), None])):
            self.cluster.perform(aftermath)
        return all_answered_200

    def act_from_outside(self):
        """A trainer pauses the upstreams themselves, and may update them too."""
        cluster, step = self.cluster, next(self.steps)
        if cluster.kind == "bare" or self.machine.holds_samples:
            return
        updates = self.random.random() < 0.5
        cluster.trace.append(f"from outside, with an update: {updates}")
        for replica, upstream in cluster.upstreams.items():
            if upstream.fault or replica.paused_by_us:
                continue
            upstream.paused = True
            for _ in range(self.random.randrange(4)):
                cluster.check_health(replica)
            if updates:
                for sample in list(upstream.samples):  # Its pause aborts them.
                    cluster.end(sample, finished=False)
                upstream.take((step,) * len(TENSORS), f"direct {step}")
            upstream.paused = False
            cluster.pass_time()

    # Rules.

    def probe(self, lora_name=None):
        """What a sample on each upstream that takes one is made from."""
        truths = []
        for replica in self.machine.replicas:
            if sample := self.cluster.start_sample(replica, lora_name):
                truths.append(sample.truth[0])
                self.cluster.end(sample, finished=True)
        return truths

    def check_took_effect(self, step, style):
        if style == "adapter":
            wrong = [adapter for _, adapter in self.probe(ADAPTER) if adapter != step]
        else:
            wrong = [weights for weights, _ in self.probe() if weights != (step,) * len(TENSORS)]
        if wrong:
            raise RuleBroken(3, f"step {step} was answered with 200, and {wrong} is served")

    def check_health_tells(self):
        machine = self.machine
        is_waiting = machine.paused or machine.asleep or machine.updates.open
        if machine.holds_samples != bool(is_waiting):
            raise RuleBroken(4, "samples are held with no pause, sleep or update, or flow during one")
        if not (is_waiting or machine.failure() or any(replica.is_serving for replica in machine.replicas)):
            raise RuleBroken(4, "nothing can be sampled, and /health does not say so")

    def settle(self):
        for replica in self.machine.replicas * 2:  # A look at a later one may move the pool.
            for checks in range(12):
                self.cluster.check_health(replica)
                if checks and replica.is_serving and not replica.lacking_adapters:
                    break

    def check_recovery(self):
        cluster, machine = self.cluster, self.machine
        cluster.fault_rate = 0
        cluster.trace.append("faults stop")
        for upstream in cluster.upstreams.values():
            upstream.fault = None
        # A pause and a sleep are orders, which only a trainer lifts. A dead trainer's update ends by itself.
        if machine.updates.open:
            cluster.perform(op.GiveUp())
        if machine.updates.open:
            raise RuleBroken(5, "an update stays open after its trainer has died")
        if machine.paused:
            cluster.perform(op.Resume())
        if machine.asleep:
            cluster.perform(op.Wake())
        self.settle()
        self.check_health_tells()

        serving = self.probe()
        if bool(serving) == bool(machine.failure()):
            raise RuleBroken(4, f"/health says {machine.failure()!r}, and {len(serving)} upstreams serve")
        source = machine.source
        can_reload = source is not None and str(cluster.folders[source.path]) == source.stamp
        if can_reload and len(serving) < len(machine.replicas):
            raise RuleBroken(5, "an upstream was not given the weights, whose path is known")
        for replica, upstream in cluster.upstreams.items():
            # Its version or fingerprint shows that it took the last update, whole.
            is_proven = str(upstream.weights) == machine.ledger.fingerprint
            if is_proven and not replica.is_serving:
                raise RuleBroken(5, f"{replica.url} holds the pool's weights, and does not serve")

        style = self.random.choice(_STYLES[:-1])
        if not self.train(style, dies=False) or len(self.probe()) < len(machine.replicas):
            raise RuleBroken(5, f"a whole update ({style}) did not bring back every upstream")
        self.train("adapter", dies=False)
        restarted = self.random.choice(list(cluster.upstreams.values()))
        self.train("disk", dies=False)
        restarted.launch()
        restarted.refusals += 1
        self.settle()
        if len(set(truths := self.probe(ADAPTER))) != 1 or len(truths) < len(machine.replicas):
            raise RuleBroken(5, "an upstream that came back was not given the weights and the adapter")


def _short(event):
    if isinstance(event, str):
        return event
    shown = {
        name: getattr(event, name, None) for name in ("version", "names", "more_follows", "path", "mode")
    }
    return f"{type(event).__name__} { {name: value for name, value in shown.items() if value} }"


class PlantedFault(NamedTuple):
    name: str
    rules: set  # Those of which the simulation must find one broken.
    patch: object


def _label_as_asked(labels, version, identity):
    return labels.current if version is None else version


PLANTED_FAULTS = [
    PlantedFault("a label is used again", {1}, patch.object(Labels, "propose", _label_as_asked)),
    PlantedFault("half an update counts as whole", {2}, patch.object(Coverage, "is_whole", lambda *_: True)),
    PlantedFault(
        "a restart loses no adapter", {1, 5}, patch.object(PoolAdapters, "note_restart", lambda *_: None)
    ),
    PlantedFault(
        "a dead trainer's update stays open",
        {5},
        patch.dict(TRANSITIONS, {(Phase.BEGUN, Event.SILENCE): (Phase.BEGUN, set())}),
    ),
]
