"""LoRA on stacked experts, in the layout of the PEFT that saved it."""

from importlib.metadata import version

import numpy as np
import pytest

from tests.support.adapters import write_adapter
from tests.support.engines import small_engine
from tests.support.families import family_tensors, write_family
from trueroll.audit.scorers import TransformersScorer
from trueroll.core import ModelError
from trueroll.models.expert_lora import version_transposes

SQUARE = {"intermediate_size": 36}  # Half of the hidden size, as in OLMoE.
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("base"), "olmoe", **SQUARE)


def write(folder, base, parameters, transposed, **settings):
    """The adapter's folder and the merged weights. The factors have so few bits that a merge is exact."""
    merged = {name: np.float32(values) for name, values in family_tensors("olmoe", **SQUARE).items()}
    random, factors = np.random.RandomState(0), {}
    for depth, parameter in enumerate(parameters):
        weight = merged[f"{EXPERTS}.{parameter}"]
        experts, outputs, inputs = (weight.swapaxes(1, 2) if transposed else weight).shape
        a = np.float32(random.randint(-4, 5, (experts, 4, inputs)) / 16)
        b = np.float32(random.randint(-4, 5, (outputs, 4, experts)) / 16)
        weight += 2 * np.einsum("ore,eri->eio" if transposed else "ore,eri->eoi", b, a)
        module = f"base_model.model.{EXPERTS}{'.base_layer' * depth}"
        factors[f"{module}.lora_A.weight"] = a.reshape(-1, inputs)
        factors[f"{module}.lora_B.weight"] = b.reshape(outputs, -1)
    targets = [f"experts.{parameter}" for parameter in parameters]
    return write_adapter(
        folder, base, targets=(), extra=factors, target_parameters=targets, **settings
    ), merged


@pytest.mark.parametrize(
    ("parameters", "version", "transposed"),
    [
        (["gate_up_proj"], "0.18.1", True),
        (["gate_up_proj"], "0.18.2.dev0@UNKNOWN", True),
        (["gate_up_proj"], "0.19.0", True),
        (["gate_up_proj"], "0.19.1", False),
        (["gate_up_proj"], "1.0.0", False),
        (["down_proj", "gate_up_proj"], None, True),
        (["down_proj", "gate_up_proj"], "0.18.1", False),
    ],
)
def test_shapes_or_else_the_version_tell_the_layout(tmp_path, base, parameters, version, transposed):
    folder, merged = write(tmp_path, base, parameters, transposed, peft_version=version)
    with small_engine(folder) as engine:
        adapted = engine.fingerprint()
        engine.update_weights(merged)
        assert engine.fingerprint() == adapted


@pytest.mark.parametrize(
    "settings",
    [{}, {"peft_version": "0.19.1.dev0"}, {"peft_version": "0.18.1", "use_bdlora": None}],
    ids=["no version", "while it changed", "saved again by a later one"],
)
def test_a_layout_that_nothing_tells_is_refused(tmp_path, base, settings):
    with pytest.raises(ModelError, match=r"square .*gate_up_proj.*Set peft_version"):
        small_engine(write(tmp_path, base, ["gate_up_proj"], True, **settings)[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_transformers_does_not_score_what_its_peft_would_transpose(tmp_path, base):
    of_other_layout = "0.19.1" if version_transposes(version("peft")) else "0.18.1"
    folder, _ = write(tmp_path, base, ["gate_up_proj"], True, peft_version=of_other_layout)
    with pytest.raises(ModelError, match="Install the PEFT that trained it"):
        TransformersScorer(folder, None, "cpu", 1)


def test_a_folder_with_both_weights_and_an_adapter_is_refused(tmp_path):
    folder = write_family(tmp_path, "olmoe")
    write_adapter(folder, folder, targets=("q_proj",))
    with pytest.raises(ModelError, match="holds both a whole model's weights and an adapter"):
        small_engine(folder)
