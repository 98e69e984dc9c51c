"""For tests that need a newer library than the lowest pins, which .ci/pins installs."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_older(package, release):
    return Version(version(package)) < Version(release)


def skip_below(package, release):
    if is_older(package, release):
        pytest.skip(f"needs {package} {release}")
