import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from tests.support.tiny import tiny_config, tiny_tensors, write_tiny_model
from trueroll.core import ModelError
from trueroll.core.arithmetic import Arithmetic
from trueroll.devices import Model
from trueroll.devices.cpu import CpuDevice, Kernels
from trueroll.models import ModelConfig

KERNELS = Kernels(1)
UP = "model.layers.1.mlp.up_proj.weight"


def load(folder, dtype="bfloat16"):
    return Model.load(folder, Arithmetic.of(dtype), CpuDevice(KERNELS))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_fingerprint_names_the_weights_however_they_are_stored(tmp_path, model_type, dtype):
    model = load(write_tiny_model(tmp_path / "plain", model_type, tie_word_embeddings=True), dtype)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", dtype=torch.bfloat16)
    assert model.with_weights(theirs.state_dict()).fingerprint == model.fingerprint
    theirs.float().save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    assert load(tmp_path / "sharded", dtype).fingerprint == model.fingerprint
    assert model.with_weights(tmp_path / "sharded").fingerprint == model.fingerprint
    assert model.with_weights(theirs.named_parameters()).fingerprint == model.fingerprint


@pytest.mark.parametrize("name", [UP, "model.norm.weight", "lm_head.weight"])
def test_the_fingerprint_sees_one_bit_and_a_swap(tiny_model, name):
    model, tensors = load(tiny_model), tiny_tensors(tiny_config())
    flipped, swapped = tensors[name].copy(), tensors[name].copy()
    flipped.view(np.uint16).flat[5] ^= 1
    swapped.flat[:2] = swapped.flat[1::-1]
    prints = {model.with_weights(tensors | {name: value}).fingerprint for value in (flipped, swapped)}
    assert len(prints | {model.fingerprint}) == 3


def test_an_adapter_equals_its_merged_weights(tiny_model):
    model, tensors = load(tiny_model), tiny_tensors(tiny_config())
    a, b = np.full((2, 72), 0.1, np.float32), np.full((100, 2), 0.3, np.float32)
    merged = model.with_weights(tensors | {UP: KERNELS.merge_lora(tensors[UP], a, b, 2.0)})
    assert (
        model.with_weights(tensors, {UP: (a, b, 2.0)}).fingerprint == merged.fingerprint != model.fingerprint
    )
    with pytest.raises(ModelError, match=r"A \[rank, 72\]"):
        model.with_weights(tensors, {UP: (b, a, 2.0)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type to gpt2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act to gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, "rope_type to dynamic"),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_scaling.factor = None"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"num_key_value_heads": 4}, "divisor"),
        ({"hidden_size": "72"}, "hidden_size = '72'"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(change, message):
    with pytest.raises(ModelError, match=message):
        ModelConfig.from_dict(tiny_config() | change)


def test_every_eos_id_counts():
    assert ModelConfig.from_dict(tiny_config(), {"eos_token_id": [7, 2]}).eos_token_ids == (2, 7)


def test_a_config_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(), indent=1), "utf-8-sig", newline="\r\n")
    assert ModelConfig.load(tmp_path) == ModelConfig.from_dict(tiny_config())
    (tmp_path / "config.json").write_text(json.dumps(tiny_config()), "utf-16")
    with pytest.raises(ModelError, match=r"config\.json.* as UTF-8"):
        ModelConfig.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({UP: None}, f"lacks {UP}"),
        ({UP: np.zeros((72, 100), np.float32)}, r"shape \[72, 100\], but the config needs \[100, 72\]"),
        ({UP: np.zeros((100, 72), np.int8)}, "(I8|int8). Save it in"),
        ({UP: np.full((100, 72), np.nan, ml_dtypes.bfloat16)}, f"NaN or an infinity in {UP}"),
        ({UP: np.full((100, 72), 0x7FFFFFFF, np.uint32).view(np.float32)}, f"NaN or an infinity in {UP}"),
        ({"model.norm.weight": np.full(72, np.inf, np.float16)}, "infinity in model.norm.weight"),
        ({"model.layers.2.input_layernorm.weight": np.ones(72, np.float32)}, "no place"),
    ],
)
def test_a_mismatched_checkpoint_is_refused_on_disk_and_in_memory(tmp_path, change, message):
    model = load(write_tiny_model(tmp_path))
    tensors = {
        name: value for name, value in (tiny_tensors(tiny_config()) | change).items() if value is not None
    }
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        load(tmp_path)
    with pytest.raises(ModelError, match=message):
        model.with_weights(tensors)


def test_an_output_layer_that_contradicts_the_tie_is_refused(tmp_path):
    write_tiny_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(tie_word_embeddings=True)))
    with pytest.raises(ModelError, match="tie_word_embeddings"):
        load(tmp_path)


def test_an_update_cannot_change_the_architecture(tiny_model, tmp_path):
    with pytest.raises(ModelError, match=r"rms_norm_eps = 0\.1"):
        load(tiny_model).with_weights(write_tiny_model(tmp_path, rms_norm_eps=0.1))


@pytest.mark.parametrize("kept", [0, 5, 500, -1])
def test_a_cut_file_is_refused(tmp_path, kept):
    path = Path(write_tiny_model(tmp_path), "model.safetensors")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match="cut short or damaged"):
        load(tmp_path)


def test_missing_files_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="'nobody/nothing'"):
        load("nobody/nothing")
    with pytest.raises(ModelError, match="not a folder"):
        load(str(tmp_path / "absent"))
    Path(write_tiny_model(tmp_path), "model.safetensors").unlink()
    with pytest.raises(ModelError, match="Only safetensors"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part-1.safetensors"}}')
    with pytest.raises(ModelError, match=r"has no part-1\.safetensors"):
        load(tmp_path)
