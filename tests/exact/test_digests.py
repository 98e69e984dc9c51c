"""The same bits on any CPU: each machine that runs this compares itself with the one that pinned them."""

import pytest

from tests.exact.digests import IMAGE_CASES, REAL_CASES, TINY_CASES, digest, pinned
from tests.support.families import FAMILIES
from trueroll.core.arithmetic import DTYPES
from trueroll.devices.cpu import available_isas

CASES = [pytest.param(*case, marks=[pytest.mark.slow] if case[0] in FAMILIES else []) for case in TINY_CASES]


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize(("name", "dtype"), CASES + IMAGE_CASES)
def test_tiny_models_give_the_pinned_bits(name, dtype, isa):
    assert digest(name, dtype, isa) == pinned()[f"{name} {dtype}"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_real_model_gives_the_pinned_bits(dtype):
    assert digest("real", dtype) == pinned()[f"real {dtype}"]


@pytest.mark.parametrize("isa", [isa for isa in available_isas()[1:] if isa != "portable"])
@pytest.mark.parametrize("dtype", ["bfloat16", "int16"])
def test_the_real_model_gives_them_on_the_other_vector_units(dtype, isa):
    assert digest("real", dtype, isa) == pinned()[f"real {dtype}"]


def test_the_digests_tell_models_and_dtypes_apart():
    assert len(set(pinned().values())) == len(TINY_CASES + REAL_CASES + IMAGE_CASES)
