"""Runs a Python that has verl, with the plugin loaded and a CPU in place of the GPU."""

import os
from pathlib import Path

import trueroll
from tests.support.isolated import loopback_only, running

PYTHON = os.environ.get("TRUEROLL_VERL_PYTHON")
JOB = Path(__file__).parents[1] / "peers" / "verl_job"


def run_verl(home, *arguments, modules=(), **env):
    """Returns the output. `modules` names further modules in JOB for verl to load."""
    log = home / "log"
    env |= {
        "VERL_USE_EXTERNAL_MODULES": ",".join(["no_gpu", "trueroll.verl.plugin", *modules]),
        "PYTHONPATH": f"{JOB}:{Path(trueroll.__file__).parents[1]}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "HOME": str(home),
    }
    with loopback_only(), running([PYTHON, *arguments], log, **env) as process:
        assert process.wait() == 0, log.read_text()[-5000:]
    return log.read_text()
