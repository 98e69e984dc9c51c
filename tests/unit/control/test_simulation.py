"""The five rules hold under random trainers and faults. benchmarks/control_plane.py runs many more."""

from unittest.mock import patch

import pytest

from tests.support.cluster import Cluster, RuleBroken
from tests.support.schedules import PLANTED_FAULTS, Schedule
from trueroll.control import operations as op


def test_the_rules_hold_in_random_schedules():
    tokens = sum(Schedule(seed).run() for seed in range(300))
    assert tokens > 10_000


@pytest.mark.parametrize("fault", PLANTED_FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_breaks_its_rule(fault):
    with fault.patch, pytest.raises(RuleBroken) as broken:
        for seed in range(300):
            Schedule(seed).run()
    assert broken.value.rule in fault.rules


def test_a_restart_from_before_a_sleep_is_not_taken_for_a_wake():
    cluster = next(cluster for cluster in map(Cluster, range(100)) if cluster.kind == "vllm")
    cluster.pass_time = lambda: None
    replica, upstream = next(iter(cluster.upstreams.items()))
    upstream.launch()
    with patch.object(cluster, "look", lambda unseen: cluster.machine.note_unreachable(unseen, "No answer.")):
        cluster.perform(op.Sleep())
        cluster.perform(op.Wake())
    assert upstream.asleep
    for _ in range(2):
        cluster.check_health(replica)
    assert replica.is_serving and not upstream.asleep
