"""A job on a daemon thread can be given up, and holds up neither its caller nor the exit."""

import subprocess
import sys
import threading

import pytest

from tests.support.served import wait_until
from trueroll.host.threads import DaemonThreads, is_abandoned


def test_a_running_job_sees_that_it_was_cancelled_and_a_queued_job_never_runs():
    threads, started, ran = DaemonThreads(1, "test"), threading.Event(), []
    running = threads.submit(lambda: (started.set(), wait_until(is_abandoned), ran.append("running")))
    queued = threads.submit(ran.append, "queued")
    assert started.wait(60) and queued.cancel() and running.cancel()
    assert threads.submit(is_abandoned).result(60) is False
    assert ran == ["running"]


def test_jobs_in_turn_share_a_thread_which_ends_with_its_owner():
    threads = DaemonThreads(1, "test")
    (thread,) = {threads.submit(threading.current_thread).result(60) for _ in range(5)}
    with pytest.raises(RuntimeError, match="SystemExit"):
        threads.submit(sys.exit).result(60)
    del threads
    thread.join(60)
    assert not thread.is_alive()


def test_a_job_that_hangs_does_not_hold_up_the_exit():
    code = "import time, trueroll.host.threads as t; t.DaemonThreads(1, 'test').submit(time.sleep, 600)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
