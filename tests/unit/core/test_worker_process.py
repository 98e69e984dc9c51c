"""A worker process keeps its limits, and ends with its owner alone."""

import subprocess
import sys

import psutil
import pytest

from trueroll.host.worker_process import WorkerEndedError, WorkerProcess

LOOP = "sum(iter(int, 1))"


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text("import os, sys\ndef answer(code):\n    return eval(code)\n")
    return tmp_path / "program.py"


def test_it_starts_without_trueroll_and_is_killed_when_dropped(program):
    worker = WorkerProcess(program)
    assert worker.ask("{'trueroll', 'numpy'} & sys.modules.keys()") == set()
    pid = worker.ask("os.getpid()")
    del worker
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    ("limit", "out_of_time"), [({"cpu_seconds": 0.05}, True), ({"abandoned": lambda: True}, False)]
)
def test_an_endless_answer_is_ended(program, limit, out_of_time):
    worker = WorkerProcess(program)
    with pytest.raises(WorkerEndedError) as ended:
        worker.ask(LOOP, **limit)
    assert ended.value.out_of_time == out_of_time
    assert not worker.alive


def test_a_fork_that_exits_leaves_its_parents_worker(program):
    code = f"""
import os, sys
from trueroll.host.worker_process import WorkerProcess
worker = WorkerProcess({str(program)!r})
if not os.fork():
    sys.exit()
os.wait()
print(worker.ask("6 * 7"))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "42\n"
