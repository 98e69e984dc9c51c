"""A pytest plugin for runs that may be killed: `--progress FILE` keeps the results so far in that file.

The file has the counts, the tests that are running and those that failed, and after a blank line the
tracebacks. pytest itself shows a traceback only once all tests have run.
"""

from collections import Counter
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--progress", type=Path, help="Keep the results so far in this file.")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")  # xdist hands a worker's reports to the main process.
    if config.getoption("progress") and not is_worker:
        config.pluginmanager.register(Progress(config.getoption("progress")))


class Progress:
    def __init__(self, path):
        self._path = path
        self._total = 0
        self._outcomes, self._tracebacks, self._running = {}, {}, set()

    def pytest_collection_finish(self, session):
        self._total = len(session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._total = len(ids)

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logstart(self, nodeid):
        self._running.add(nodeid)
        self._save()

    def pytest_runtest_logreport(self, report):
        test = report.nodeid
        if report.failed:
            self._outcomes[test] = "failed"
            self._tracebacks[test] = self._tracebacks.get(test, "") + report.longreprtext + "\n"
        elif report.skipped or report.when == "call":
            self._outcomes.setdefault(test, report.outcome)
        if report.failed or report.when == "teardown":  # A worker that crashes reports no teardown.
            self._running.discard(test)
            self._save()

    def _save(self):
        counts = Counter(self._outcomes.values())
        tally = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
        lines = [f"Of {self._total} tests: {tally}."]
        lines += [f"RUNNING {test}" for test in sorted(self._running)]
        lines += [f"FAILED {test}" for test in self._tracebacks]
        lines += [f"\n==== {test}\n{traceback}" for test, traceback in self._tracebacks.items()]
        draft = self._path.with_name(f"{self._path.name}.new")
        draft.write_text("\n".join(lines) + "\n")
        draft.replace(self._path)  # A kill never leaves half a file.
