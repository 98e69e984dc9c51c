"""`--device auto` says why it leaves a GPU unused."""

import sys
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest

from trueroll.core import MissingExtraError, RequestError
from trueroll.devices import choice
from trueroll.devices.cpu import Kernels

SUITABLE = {"torch": "2.11.0+cu130", "triton": "3.6.0"}


@pytest.fixture
def machine(monkeypatch):
    """Sets what is installed and what the driver sees. Triton is never imported, as that fixes its mode."""

    def set_up(packages, gpus=1, unusable=None, interpreted=False):
        def version(name):
            if name not in packages:
                raise PackageNotFoundError(name)
            return packages[name]

        monkeypatch.setattr(choice, "version", version)
        monkeypatch.setattr(choice, "visible_gpus", lambda: gpus)
        device = SimpleNamespace(
            why_unusable=lambda _: unusable, CudaDevice=lambda *_: SimpleNamespace(name="gpu")
        )
        monkeypatch.setitem(sys.modules, "trueroll.devices.cuda.device", device)
        monkeypatch.setitem(
            sys.modules, "trueroll.devices.cuda.launch", SimpleNamespace(INTERPRETED=interpreted)
        )

    return set_up


def chosen(name, dtype=None):
    return choice.open_device(name, Kernels(threads=1), dtype).name


@pytest.mark.parametrize(
    ("packages", "unusable", "dtype", "words"),
    [
        ({}, None, None, "pip install 'trueroll[cuda]'"),
        ({"torch": "2.13.0+cpu"}, None, None, "pip install 'trueroll[cuda]'"),
        (SUITABLE | {"triton": "3.5.1"}, None, None, "Triton 3.6 or newer, and 3.5.1 is installed"),
        (SUITABLE, "torch 2.13.0+cpu was built without CUDA", None, "built without CUDA"),
        (SUITABLE, "it is an sm_75", "int16", "sm_75"),
        (SUITABLE, None, "bfloat16", "--dtype int16"),
    ],
)
def test_auto_warns_when_it_takes_the_cpu_beside_a_gpu(machine, caplog, packages, unusable, dtype, words):
    machine(packages, gpus=0, unusable=unusable)
    assert (chosen("auto", dtype), caplog.text) == ("cpu", "")
    machine(packages, unusable=unusable)
    assert (chosen("cpu", dtype), caplog.text) == ("cpu", "")
    assert chosen("auto", dtype) == "cpu"
    assert "WARNING" in caplog.text and words in caplog.text


@pytest.mark.parametrize("triton", ["3.6.0", "3.6.0+git9844da95", "3.10.0"])
def test_auto_takes_a_gpu_from_triton_3_6_on(machine, caplog, triton):
    machine(SUITABLE | {"triton": triton})
    assert (chosen("auto"), caplog.text) == ("gpu", "")


def test_a_gpu_that_was_asked_for_is_refused_with_the_cause(machine):
    machine({})
    with pytest.raises(MissingExtraError, match="cuda"):
        chosen("cuda")
    machine(SUITABLE | {"triton": "3.5.1"})
    with pytest.raises(RequestError, match=r"Triton 3\.6 or newer"):
        chosen("cuda:1")
    machine(SUITABLE | {"triton": "3.8.0"}, interpreted=True)
    with pytest.raises(RequestError, match=r"interpreter .* from 3\.9 on.* a GPU needs only 3\.6"):
        chosen("cuda")
