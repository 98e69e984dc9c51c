"""Checks the five rules of the control plane under random schedules of trainers and faults.

python benchmarks/control_plane.py [--schedules 10000]
"""

import argparse
import logging
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.support.cluster import RuleBroken
from tests.support.schedules import PLANTED_FAULTS, Schedule


def first_failure(schedules: int) -> str | None:
    for seed in range(schedules):
        try:
            Schedule(seed).run()
        except RuleBroken as broken:
            return f"seed {seed}: {broken}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    schedules = parser.parse_args().schedules
    logging.disable()
    tokens = sum(Schedule(seed).run() for seed in range(schedules))
    print(f"The rules hold in {schedules:,} schedules, with {tokens:,} labelled tokens.")
    for fault in PLANTED_FAULTS:
        with fault.patch:
            found = first_failure(schedules)
        print(f"Planted: {fault.name}. Found: {found}")
        if found is None:
            sys.exit(1)


if __name__ == "__main__":
    main()
