"""For tests that need a newer library than the lowest pins, which .ci/pins installs."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_older(package, release):
    return Version(version(package)) < Version(release)


def skip_below(package, release):
    if is_older(package, release):
        pytest.skip(f"needs {package} {release}")


def skip_if_redefined(model_type):
    """transformers 5.13 changed the modules of Granite's experts, and which of OLMo 3's layers scale RoPE."""
    if model_type in ("granitemoe", "olmo3"):
        skip_below("transformers", "5.13")
