import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import engines, simulator
from tests.support.chat_models import smol, templated  # noqa: F401 (fixtures)
from tests.support.clock import clock  # noqa: F401 (fixtures)
from tests.support.collecting import collect, trueroll  # noqa: F401 (fixtures)
from tests.support.tiny import write_tiny_model
from trueroll.devices.base import Device
from trueroll.host.model_files import ModelFiles

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

_NOT_FAST = [Path(__file__).parent / folder for folder in ("e2e", "cuda")]
_INTERPRETER_ASKED_FOR = "TRITON_INTERPRET" in os.environ  # Before tests/cuda falls back on it.


def pytest_addoption(parser):
    parser.addoption(
        "--fast",
        action="store_true",
        help="Leave out tests/e2e, tests/cuda and tests marked slow, and skip those that download.",
    )
    parser.addoption("--offline", action="store_true", help="Skip the tests that download.")
    parser.addoption("--run-ahead", action="store_true", help="The CPU overlaps its steps as a GPU does.")
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="Where tests/exact runs int16.")


def pytest_configure(config):
    simulator.complete()
    if config.getoption("run_ahead"):
        Device.runs_ahead = True
    engines.INT16_DEVICE = config.getoption("device")
    if engines.INT16_DEVICE == "cuda" and not _INTERPRETER_ASKED_FOR:
        import torch

        if not torch.cuda.is_available():
            raise pytest.UsageError(
                "--device cuda finds no GPU. TRITON_INTERPRET=1 runs it slowly with none."
            )


def pytest_ignore_collect(collection_path, config):
    if config.getoption("fast") and collection_path in _NOT_FAST:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def no_download_when_offline(pytestconfig):
    """Under --fast or --offline, a test is skipped when it asks for a real model or its tokenizer."""
    open_files = ModelFiles.__init__

    def open_or_skip(files, model):
        if str(model).startswith("HuggingFaceTB/Smol"):
            pytest.skip(f"downloads {model}")
        open_files(files, model)

    with pytest.MonkeyPatch.context() as monkeypatch:
        if pytestconfig.getoption("fast") or pytestconfig.getoption("offline"):
            monkeypatch.setattr(ModelFiles, "__init__", open_or_skip)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random two-layer Llama with 203 ids and no tokenizer."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat_model(tmp_path_factory):
    """The same with SmolLM2's tokenizer and chat template."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny-chat"), tokenizer=True)


@pytest.fixture(scope="session")
def shared_data():
    """Public samples of other projects' files, kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public samples in ../shared/data are absent")
    return folder
