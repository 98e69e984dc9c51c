"""The five rules hold under random trainers and faults. benchmarks/control_plane.py runs many more."""

import pytest

from tests.support.cluster import RuleBroken
from tests.support.schedules import PLANTED_FAULTS, Schedule


def test_the_rules_hold_in_random_schedules():
    tokens = sum(Schedule(seed).run() for seed in range(300))
    assert tokens > 10_000


@pytest.mark.parametrize("fault", PLANTED_FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_breaks_its_rule(fault):
    with fault.patch, pytest.raises(RuleBroken) as broken:
        for seed in range(300):
            Schedule(seed).run()
    assert broken.value.rule in fault.rules
