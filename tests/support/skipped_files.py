"""A pytest plugin that fails a run in which all the tests of some file were skipped.

.ci/peers loads it with `-p tests.support.skipped_files`, since there a skipped file means a missing peer.
"""

import pytest


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")

    def files_with(*outcomes):
        return {report.fspath for outcome in outcomes for report in reporter.stats.get(outcome, [])}

    for file in sorted(files_with("skipped") - files_with("passed", "failed", "error")):
        reporter.write(f"\nEvery test of {file} was skipped.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
