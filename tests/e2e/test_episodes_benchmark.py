"""The short form of benchmarks/episodes.py, which checks the record itself."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks" / "episodes.py"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("record", ["jsonl", "db"])
def test_every_token_is_in_a_rewarded_row_once_through_kills(record):
    sizes = ["--episodes", "12", "--turns", "5", "--kills", "3", "--long-turns", "20", "--clients", "4"]
    run = subprocess.run(
        [sys.executable, BENCHMARK, *sizes, "--format", record], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "18,000 tokens, each in a rewarded row once, through 3 kills" in run.stdout
    assert "1,000 tokens, each in a rewarded row once" in run.stdout
