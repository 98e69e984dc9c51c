"""Each family against transformers, through the engine, however its checkpoint is stored."""

import copy
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.engines import prompt, small_engine
from tests.support.families import (
    FAMILIES,
    family_config,
    family_folder,
    family_tensors,
    save_with_transformers,
    write_family,
)
from tests.support.versions import skip_if_redefined
from trueroll.core import ModelError, RequestError
from trueroll.core.arithmetic import INT16
from trueroll.devices import Model
from trueroll.devices.cpu import CpuDevice, Kernels
from trueroll.models import Checkpoint, ModelConfig

pytestmark = pytest.mark.slow

IDS = prompt(150)  # Past two pages, and past every window.
VISION = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "qwen3_5": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 72},
}
VISION["qwen3_5_moe"] = VISION["qwen3_5"]


def load(folder):
    return Model.load(folder, INT16, CpuDevice(Kernels(1)))


def our_logprobs(folder, dtype):
    with small_engine(folder, dtype=dtype) as engine:
        logits = np.vstack([chunk.copy() for chunk in engine.logits(IDS[:1], IDS[1:])])
    return torch.from_numpy(logits).log_softmax(-1)


@torch.inference_mode()
def their_logprobs(model):
    return model(input_ids=torch.tensor([IDS[:-1]]), use_cache=False).logits[0].float().log_softmax(-1)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_agrees_with_transformers(tmp_path, name):
    theirs = save_with_transformers(tmp_path, name)
    truth = their_logprobs(theirs)
    assert abs(our_logprobs(tmp_path, "float32") - truth).max() < 1e-3  # Float32, summed in other orders.

    model = load(tmp_path)
    assert model.fingerprint == load(family_folder(name)).fingerprint
    assert model.fingerprint == model.with_weights(theirs.state_dict()).fingerprint
    assert model.fingerprint == model.with_weights(load_file(tmp_path / "model.safetensors")).fingerprint

    ours, rough = our_logprobs(tmp_path, "int16"), their_logprobs(theirs.bfloat16())
    assert 0 < abs(ours - truth).mean() < abs(rough - truth).mean()


@pytest.mark.parametrize("name", VISION)
def test_the_text_part_of_a_multimodal_checkpoint(tmp_path, name):
    text = copy.deepcopy(family_config(name))
    if name != "gemma3":
        text["rope_parameters"] = {
            "rope_type": "default",
            "mrope_section": [1, 1, 0],
            "mrope_interleaved": True,
        }
    outer = {"tie_word_embeddings": text["tie_word_embeddings"], "eos_token_id": [7, 2]}
    config = AutoConfig.for_model(name, text_config=text, vision_config=dict(VISION[name]), **outer)
    theirs = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    tensors = {
        key.replace("model.", "model.language_model.", 1): torch.tensor(np.float32(value))
        for key, value in family_tensors(name).items()
    }
    assert not theirs.load_state_dict(tensors, strict=False).unexpected_keys
    theirs.save_pretrained(tmp_path)

    assert abs(our_logprobs(tmp_path, "float32") - their_logprobs(theirs)).max() < 1e-3
    model = load(tmp_path)
    assert model.config.eos_token_ids == (2, 7)
    assert model.fingerprint == load(family_folder(name)).fingerprint
    assert model.fingerprint == model.with_weights(theirs.named_parameters()).fingerprint


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("qwen3_next", ["mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"]),
        ("glm4_moe", ["model.layers.3.eh_proj.weight", "model.layers.3.mlp.experts.5.up_proj.weight"]),
    ],
)
def test_layers_for_multi_token_prediction_are_passed_over(tmp_path, name, extras):
    write_family(tmp_path, name)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {key: torch.ones(2, 2) for key in extras}, path)
    assert load(tmp_path).fingerprint == load(family_folder(name)).fingerprint


def test_experts_given_one_by_one_must_be_whole(tmp_path):
    save_with_transformers(tmp_path, "mixtral")
    model, tensors = load(tmp_path), load_file(tmp_path / "model.safetensors")
    experts, stack = "model.layers.1.block_sparse_moe.experts", "model.layers.1.mlp.experts.gate_up_proj"
    checkpoint, fused = Checkpoint.from_memory(tensors), np.float32(family_tensors("mixtral")[stack])
    assert np.array_equal(np.stack(list(checkpoint.experts(stack))), fused)

    def without(prefix):
        return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}

    for given, message in [
        (without(f"{experts}.2.w3"), "expert 2 is missing"),
        (without(f"{experts}.3."), r"shape \[3, "),
        (tensors | {f"{experts}.1.w2.weight": torch.ones(3, 3)}, "expert 1 is missing, or unlike"),
        (tensors | {f"{experts}.999999.w2.weight": torch.ones(3, 3)}, "expert 4 is missing"),
        (tensors | {stack: fused}, "under two names"),
    ]:
        with pytest.raises(ModelError, match=message):
            model.with_weights(given)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite", {"logits_scaling": 2, "residual_multiplier": 1, "attention_multiplier": 1}),
        ("granite", {"embedding_multiplier": 2}),
        ("gemma3", {"rope_local_base_freq": 600, "rope_theta": 600, "query_pre_attn_scalar": 16}),
        ("olmo3", {"rope_scaling": FAMILIES["olmo3"]["rope_scaling"] | {"attention_factor": 1.1}}),
        ("smollm3", {"no_rope_layers": [0, 0]}),
        ("olmoe", {"norm_topk_prob": True, "num_experts_per_tok": 2}),
        ("glm4_moe", {"n_group": 2, "topk_group": 3, "routed_scaling_factor": 2, "partial_rotary_factor": 1}),
    ],
)
def test_a_setting_that_changes_no_tensor_changes_the_fingerprint_and_is_no_update(tmp_path, name, changes):
    model = load(write_family(tmp_path, name))
    for key, value in changes.items():
        (tmp_path / "config.json").write_text(json.dumps(family_config(name, **{key: value})))
        assert load(tmp_path).fingerprint != model.fingerprint, key
        with pytest.raises(ModelError, match="An update changes weights only"):
            model.with_weights(tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
def test_keys_that_a_config_leaves_out_have_the_defaults_of_transformers(name):
    skip_if_redefined(name)
    sizes = (
        "hidden_size",
        "intermediate_size",
        "vocab_size",
        "num_experts",
        "n_routed",
        "num_local",
        "linear_",
    )
    given = {key: value for key, value in family_config(name).items() if any(part in key for part in sizes)}
    given |= {"model_type": family_config(name)["model_type"], "vocab_size": 200_000}
    given |= {"hidden_size": 512, "num_attention_heads": 32, "num_hidden_layers": 13}
    ours, theirs = (
        ModelConfig.from_dict(given),
        ModelConfig.from_dict(AutoConfig.for_model(**given).to_dict()),
    )
    assert vars(ours) == vars(theirs)


def test_int16_is_the_default_and_bfloat16_is_refused():
    with small_engine(family_folder("olmo2")) as engine:
        assert engine.info.dtype == "int16"
    with pytest.raises(RequestError, match="int16 or float32 for a model of type olmo2"):
        small_engine(family_folder("olmo2"), dtype="bfloat16")
    with small_engine(family_folder("yarn")) as engine:
        assert engine.info.dtype == "int16"
