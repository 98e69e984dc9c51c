"""What the interpreter cannot show: the code that each GPU would run, at real models' shapes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.gpus import GPUS

pytestmark = pytest.mark.slow
KERNELS = Path(__file__).parents[2] / "src/trueroll/devices/cuda/kernels"


@pytest.fixture(scope="module", params=GPUS)
def compiled(request):
    """In a process of its own, as Triton chooses between compiling and interpreting when it is imported."""
    command = [sys.executable, "-m", "tests.cuda.compiling", request.param]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line) for line in ran.stdout.splitlines()]


@pytest.fixture
def kernels(compiled):
    return [kernel for kernel in compiled if kernel["name"] != "control"]


def test_the_checks_catch_a_careless_kernel(compiled):
    (control,) = [kernel for kernel in compiled if kernel["name"] == "control"]
    assert control["accumulates"] and "div.full.f32" in control["inexact"] and control["float_sums"] == [16]


def test_every_kernel_compiles_once_for_all_batch_sizes(kernels):
    written = sum(path.read_text().count("@triton.jit") for path in KERNELS.glob("*.py"))
    assert len({kernel["name"] for kernel in kernels}) == written
    assert [kernel for kernel in kernels if kernel["recompiled"]] == []


def test_each_fits_the_registers_and_the_shared_memory(kernels):
    limit = GPUS[kernels[0]["gpu"]].shared_bytes
    assert [kernel for kernel in kernels if kernel["spilled"] or kernel["shared"] > limit] == []


def test_products_are_on_tensor_cores_and_start_from_zero(kernels):
    for kernel in kernels:
        assert kernel["tensor_cores"] == (kernel["name"] in ("linear", "grouped_linear", "attend")), kernel
        assert not kernel["accumulates"], kernel


def test_no_float_sum_has_more_than_two_terms(kernels):
    assert {terms for kernel in kernels for terms in kernel["float_sums"]} == {2}


def test_no_instruction_is_approximate(kernels):
    assert [kernel for kernel in kernels if kernel["inexact"]] == []
