"""Folders that PEFT itself has saved: the engine has the trainer's bits, and PEFT's logprobs to rounding."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.engines import prompt, seeded, small_engine
from tests.support.families import family_folder, write_family
from tests.support.tiny import write_tiny_model
from tests.support.training import load, placed_policy
from tests.support.versions import skip_if_router_differs
from trueroll.models import ModelConfig

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

SETTINGS = {
    "all-linear": {"target_modules": "all-linear"},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"v_proj": 3, r"layers\.1\..*down_proj": 5},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 3},
        "use_rslora": True,
    },
    "embeddings": {"target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "copies": {
        "target_modules": ["k_proj"],
        "modules_to_save": ["lm_head", "input_layernorm"],
        "bias": "all",
    },
}


def check_folder(base, folder, settings, dtype):
    torch.manual_seed(0)
    model = get_peft_model(load(base), LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    model.save_pretrained(folder)
    ids, params = prompt(12), seeded(max_tokens=6, top_k=0, top_p=1, allowed_token_ids=None)
    with small_engine(folder, dtype=dtype) as engine:
        [sample] = engine.generate(ids, params)
    with torch.no_grad():
        logits = model(torch.tensor([ids + sample.token_ids])).logits[0, len(ids) - 1 : -1]
    theirs = logits.log_softmax(-1)[range(6), sample.token_ids]
    np.testing.assert_allclose(sample.logprobs, theirs, atol=1e-3 if dtype == "float32" else 0.05)
    with small_engine(base, dtype=dtype, lora_modules={"a": folder}) as engine:
        assert engine.generate(ids, params)[0].logprobs != sample.logprobs
        assert engine.generate(ids, params, lora_name="a")[0].logprobs == sample.logprobs
        engine.remove_adapter("a")
        placed_policy(model, dtype).sync(engine)
        assert engine.fingerprint() == sample.weight_versions[0].fingerprint
        assert engine.generate(ids, params)[0].logprobs == sample.logprobs


@pytest.mark.parametrize("dtype", ["float32", "int16"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_saved_adapter_is_the_trainers(tmp_path, name, dtype):
    check_folder(write_tiny_model(tmp_path / "base", "qwen2"), tmp_path / "adapter", SETTINGS[name], dtype)


@pytest.mark.parametrize("family", ["phi3", "granitemoe", "glm4_moe", "qwen3_next", "qwen3_5_moe"])
def test_fused_matrices_routers_and_experts_take_lora_too(tmp_path, family):
    skip_if_router_differs(family)
    settings = {"target_modules": "all-linear"}
    if layers := ModelConfig.load(family_folder(family)).expert_layers:
        router = next(iter(layers.values())).router
        settings = {
            "target_modules": r".*(attn\.\w*proj\w*|shared_experts?\.\w+_proj)",
            "target_parameters": ["experts.gate_up_proj", "experts.down_proj", f"{router}.weight"],
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {f"{router}.weight": 1},
        }
    check_folder(family_folder(family), tmp_path, settings, "float32")


@pytest.mark.parametrize("parameters", [["gate_up_proj"], ["gate_up_proj", "down_proj"]], ids=str)
def test_square_experts_take_lora_in_the_installed_pefts_layout(tmp_path, parameters):
    base = write_family(tmp_path / "base", "olmoe", intermediate_size=36)  # Half of the hidden size.
    settings = {"target_modules": ["q_proj"], "target_parameters": [f"experts.{name}" for name in parameters]}
    check_folder(base, tmp_path / "adapter", settings, "float32")
