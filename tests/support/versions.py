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


def skip_if_router_differs(model_type):
    """Before transformers 5.13, GLM's router is not replayed, and its own forward fails with LoRA on it."""
    if model_type in ("glm4_moe", "granitemoe"):
        skip_below("transformers", "5.13")


def skip_if_smolvlm_needs_torchvision():
    """Before transformers 5.18, AutoProcessor asks for torchvision even for SmolVLM's Pillow back end."""
    skip_below("transformers", "5.18")
