"""The self-test passes on sound devices, and an engine refuses a GPU that fails it."""

import numpy as np
import pytest
import triton
from triton.runtime.interpreter import InterpreterBuilder

from tests.cuda.gpus import GPUS
from tests.reference import exact_sums
from tests.support.engines import small_engine
from trueroll.core import BackendError
from trueroll.core.arithmetic import INT16
from trueroll.devices.cpu import available_isas
from trueroll.devices.cuda.launch import INTERPRETED
from trueroll.devices.cuda.tiles import gpu_of, matmul_tiles
from trueroll.devices.selftest.cases import DIGESTS, digest, sums_at_the_bound

interpreted = pytest.mark.skipif(not INTERPRETED, reason="the fault is put into the interpreter")


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda: list(tmp_path.glob("trueroll/selftest/*"))


@pytest.fixture
def break_tensor_cores(monkeypatch):
    """Their accumulator loses its last bit, which only a sum above 2**23 can show."""
    dot = InterpreterBuilder.create_dot

    def narrow_dot(*arguments):
        sums = dot(*arguments)
        sums.data.view(np.int32)[...] &= ~1
        return sums

    return lambda: monkeypatch.setattr(InterpreterBuilder, "create_dot", narrow_dot)


@pytest.mark.parametrize("isa", available_isas())
def test_every_instruction_set_passes(trueroll, monkeypatch, isa):
    monkeypatch.setenv("TRUEROLL_ISA", isa)
    status, out, _ = trueroll("selftest", "--device", "cpu")
    assert (status, out.count(" ok "), out.splitlines()[0]) == (0, 11, f"cpu, {isa}")


@pytest.mark.slow
def test_the_gpu_passes_with_each_tile_and_from_a_graph(trueroll, device):
    status, out, _ = trueroll("selftest", "--device", "cuda", "--repeats", 1)
    tiles = len(matmul_tiles(gpu_of(device.torch_device) or GPUS["H100"]))
    assert (status, out.count(" ok "), out.count("tiles of"), out.count("graph")) == (
        0,
        13 + tiles,
        tiles,
        1,
    ), out


def test_the_sums_reach_the_bound(cpu):
    def multiply(x, weights):
        inputs, held = exact_sums.scale_inputs(x).integers, exact_sums.scale_weights(weights).integers
        assert abs((inputs * held[: len(x)]).sum(-1)).min() > 0.98 * 2**24
        return cpu.linear(x, cpu.pack([weights], INT16))

    assert digest(sums_at_the_bound(multiply)) == DIGESTS["sums"]


@interpreted
def test_an_engine_refuses_a_faulty_gpu(tiny_model, records, break_tensor_cores):
    break_tensor_cores()
    with pytest.raises(BackendError, match=r"fails the self-test \(sums at the bound.*--device cpu"):
        small_engine(tiny_model, device="cuda")
    assert not records()


@interpreted
@pytest.mark.slow
def test_a_pass_is_remembered_until_triton_changes(tiny_model, records, break_tensor_cores, monkeypatch):
    small_engine(tiny_model, device="cuda").close()
    assert len(records()) == 1
    break_tensor_cores()
    small_engine(tiny_model, device="cuda").close()
    monkeypatch.setattr(triton, "__version__", "99.0")
    with pytest.raises(BackendError, match=r"Triton 99\.0"):
        small_engine(tiny_model, device="cuda")


def test_the_command_exits_1_and_names_what_differs(trueroll, monkeypatch):
    monkeypatch.setitem(DIGESTS, "edge", "0")
    status, out, _ = trueroll("selftest", "--device", "cpu")
    assert status == 1
    assert [line[:16] for line in out.splitlines() if "DIFFERS" in line] == [
        "a segment's edge",
        "DIFFERS: 1 of th",
    ]
