import json

import pytest


@pytest.fixture
def env(monkeypatch):
    """The flags that name a class defined in a test."""

    def flags(cls):
        monkeypatch.setattr(json, "env_under_test", cls, raising=False)
        return "--env", "json:env_under_test"

    return flags
