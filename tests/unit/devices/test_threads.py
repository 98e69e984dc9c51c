import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.served import wait_until
from trueroll.core import RequestError
from trueroll.core.arithmetic import BFLOAT16
from trueroll.devices.cpu import Kernels
from trueroll.host.resources import usable_cores

X = np.random.default_rng(0).standard_normal((64, 96)).astype(np.float32)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 16),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "3200000 100000"}, 16),
        (
            {
                "proc/self/cgroup": "0::/pod/job\n",
                "sys/fs/cgroup/pod/cpu.max": "350000 100000",
                "sys/fs/cgroup/pod/job/cpu.max": "800000 100000",
            },
            3,
        ),
        (
            {
                "proc/self/cgroup": "5:memory:/x\n4:cpu,cpuacct:/x\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_the_default_thread_count_respects_affinity_and_quotas(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_workers_sleep():
    tasks = Path("/proc/self/task")
    before = set(tasks.iterdir())
    kernels = Kernels(threads=3)
    workers = set(tasks.iterdir()) - before
    kernels.linear(X, kernels.pack([X], BFLOAT16))

    def states():
        return [(worker / "stat").read_text().rpartition(") ")[2][0] for worker in workers]

    wait_until(lambda: states() == ["S", "S"])


def test_many_callers_share_one_pool():
    kernels = Kernels(threads=3)
    matrix = kernels.pack([np.tile(X, (4, 1))], BFLOAT16)
    with ThreadPoolExecutor(4) as callers:
        results = set(callers.map(lambda _: kernels.linear(X, matrix).tobytes(), range(400)))
    assert results == {Kernels(threads=1).linear(X, matrix).tobytes()}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_works_without_the_parents_workers():
    kernels = Kernels(threads=2)
    matrix = kernels.pack([X], BFLOAT16)
    expected = kernels.linear(X, matrix).tobytes()
    if (child := os.fork()) == 0:
        same = kernels.linear(X, matrix).tobytes() == expected
        del kernels
        os._exit(0 if same else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_an_instruction_set_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setenv("TRUEROLL_ISA", "amx")
    with pytest.raises(RequestError, match=r"'amx'.*portable"):
        Kernels()
