"""The short forms of the benchmarks that check the record themselves. Nothing here is timed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nginx import NGINX

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def output_of(benchmark, *arguments):
    run = subprocess.run([sys.executable, BENCHMARKS / benchmark, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize("record", ["jsonl", "db"])
def test_every_token_is_in_a_rewarded_row_once_through_kills(record):
    sizes = ["--episodes", "12", "--turns", "5", "--kills", "3", "--long-turns", "20", "--clients", "4"]
    output = output_of("episodes.py", *sizes, "--format", record)
    assert "18,000 tokens, each in a rewarded row once, through 3 kills" in output
    assert "1,000 tokens, each in a rewarded row once" in output


@pytest.mark.skipif(
    not (NGINX and shutil.which("ip") and os.geteuid() == 0), reason="needs nginx, iproute2 and root"
)
def test_two_gateways_record_whole_episodes_with_true_labels_through_updates():
    sizes = ["--clients", "12", "--turns", "9", "--seconds-between", "0.1", "--rounds", "1"]
    assert "2 gateways: 64,800 tokens" in output_of("several_gateways.py", *sizes)
