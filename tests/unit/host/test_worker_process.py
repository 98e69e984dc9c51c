"""A worker process keeps its limits, and ends with its owner alone."""

import os
import subprocess
import sys

import psutil
import pytest

from trueroll.core import OverloadedError
from trueroll.host.worker_pool import WorkerPool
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


def test_an_error_is_raised_in_the_parent_and_the_worker_goes_on(program):
    worker = WorkerProcess(program)
    with pytest.raises(ZeroDivisionError):
        worker.ask("1 / 0")
    with pytest.raises(RuntimeError, match="SystemExit: 3"):
        worker.ask("sys.exit(3)")
    assert worker.ask("6 * 7") == 42


def test_an_answer_is_given_up_though_a_fork_in_another_session_holds_the_socket(program, tmp_path):
    marker = tmp_path / "detached"
    detach = f"os.setsid(), open({str(marker)!r}, 'w'), os.read(reader, 1), os._exit(0)"
    os.mkfifo(fifo := tmp_path / "fifo")
    worker = WorkerProcess(program)
    with open(fifo, "r+b", buffering=0), pytest.raises(WorkerEndedError):  # The fork lives until this closes.
        worker.ask(
            f"(lambda reader: {LOOP} if os.fork() else ({detach}))(os.open({str(fifo)!r}, os.O_RDONLY))",
            abandoned=marker.exists,
        )


def test_a_pool_lends_a_worker_again_and_grows_only_while_all_are_busy(program):
    pool = WorkerPool(lambda: WorkerProcess(program), max_idle=1)
    with pool.borrow() as first, pool.borrow() as second:
        assert first is not second
    assert (first.alive, second.alive) == (False, True)
    with pool.borrow() as again:
        assert again is second
        pool.close()
        assert not second.alive
    with pytest.raises(OverloadedError), pool.borrow():
        pass


def test_a_fork_does_not_borrow_its_parents_worker(program):
    code = f"""
import os
from trueroll.host.worker_pool import WorkerPool, WorkerProcess
pool = WorkerPool(lambda: WorkerProcess({str(program)!r}))
def is_own_child():
    with pool.borrow() as worker:
        return worker.ask("os.getppid()") == os.getpid()
is_own_child()
if os.fork():
    os.wait()
print(is_own_child())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\nTrue\n"
