"""The version has one home, and the scheduled run of the peers leaves out no test."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

import trueroll

ROOT = Path(__file__).parents[2]
PASSES = "def test_passes(): pass\n"
SKIPS = "import pytest\ndef test_skips(): pytest.skip()\n"
SKIPS_ON_IMPORT = "import pytest\npytest.skip(allow_module_level=True)\n"


def test_the_build_reads_the_version_that_the_package_reports():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "version" not in settings["project"]
    [source] = (
        entry["input"] for entry in settings["tool"]["dynamic-metadata"] if entry["field"] == "version"
    )
    stated = re.findall(r'^__version__ = "(.*)"$', (ROOT / source).read_text(), re.MULTILINE)
    assert stated == [trueroll.__version__]


def test_the_version_is_spelt_as_in_a_wheels_name():
    """The release workflow compares the tag with the name of the built file."""
    assert str(Version(trueroll.__version__)) == trueroll.__version__


@pytest.mark.skipif(sys.platform != "linux", reason=".ci/peers is for Linux")
def test_the_schedule_runs_each_file_of_peers_tests_once():
    listing = subprocess.check_output([ROOT / ".ci" / "peers", "--list"], text=True)
    scheduled = [name for line in listing.splitlines() for name in line.split()[1:]]
    assert sorted(scheduled) == sorted(file.stem for file in (ROOT / "tests" / "peers").glob("test_*.py"))


@pytest.mark.slow
@pytest.mark.parametrize(("source", "status"), [(PASSES + SKIPS, 0), (SKIPS, 1), (SKIPS_ON_IMPORT, 1)])
def test_a_file_whose_tests_all_skip_fails_the_peers_run(source, status, tmp_path, monkeypatch):
    (tmp_path / "test_first.py").write_text(PASSES)
    (tmp_path / "test_second.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skipped_files"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert ("Every test of test_second.py was skipped." in done.stdout) == bool(status)
