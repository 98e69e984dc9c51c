"""Configs as their makers publish them, and those that must be refused."""

import json
import random

import pytest

from tests.support.families import FAMILIES, YARN, family_config, write_family
from trueroll.chat import Tokenizer
from trueroll.core import ModelError
from trueroll.models import ModelConfig
from trueroll.models.weights import weight_shapes


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, "full_attn_mod": 1}),
        ("gemma3", {"hidden_act": "gelu_pytorch_tanh", "final_logit_softcapping": None}),
        ("qwen3_5_moe", {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}),
        ("qwen3_5", {"rope_parameters": {"mrope_section": [1, 1, 0], "mrope_interleaved": True}}),
        ("qwen3_moe", {"use_sliding_window": False, "sliding_window": None, "max_window_layers": 48}),
        ("glm4_moe", {"num_nextn_predict_layers": 1, "rope_scaling": None}),
        ("olmoe", {"clip_qkv": None, "router_aux_loss_coef": 0.01}),
    ],
)
def test_published_extras_change_nothing(name, extras):
    assert ModelConfig.from_dict(family_config(name, **extras)) == ModelConfig.from_dict(family_config(name))


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("granitemoe", {"model_type": "granitemoehybrid"}, "model_type to granitemoehybrid"),
        ("qwen3_moe", {"model_type": "qwen3_omni_moe"}, "model_type to qwen3_omni_moe"),
        ("qwen3_moe", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        ("gemma3", {"architectures": ["Gemma3TextModel"]}, "Gemma3TextModel"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"rope_scaling": {"type": "linear", "factor": 8}}, "rope_scaling.factor"),
        ("olmo2", {"sliding_window": 64}, "sliding_window"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("olmo3", {"rope_theta": 10000}, "rope_theta"),
        ("olmo3", {"rope_scaling": None, "rope_parameters": YARN}, "rope_parameters.rope_type"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("phi3", {"rope_scaling": YARN}, "rope_type to yarn"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ("yarn", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("qwen3_next", {"linear_key_head_dim": 96}, "linear_key_head_dim"),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 3}, "linear_attention alone"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name_with_the_way_out(name, change, named):
    with pytest.raises(ModelError, match=f"{named}.*--upstream"):
        ModelConfig.from_dict(family_config(name, **change))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (family_config("glm4_moe", n_group=5), "n_group = 5"),
        (family_config("glm4_moe", topk_group=1, num_experts_per_tok=4), "topk_group = 1"),
        (family_config("mixtral", num_experts_per_tok=5), "num_experts_per_tok = 5"),
        (family_config("qwen3_5", linear_num_key_heads=3), "divisor"),
        (family_config("yarn", rope_parameters={"rope_theta": 1e6}), "moved into rope_parameters"),
        ({"model_type": "gemma3", "text_config": "gemma"}, "text_config"),
        ({"model_type": "qwen3_5", "text_config": family_config("olmo2")}, "text_config.model_type"),
        (
            {"model_type": "gemma3", "text_config": family_config("gemma3"), "quantization_config": {}},
            "quantization_config",
        ),
    ],
)
def test_a_config_that_contradicts_itself_is_refused(settings, message):
    with pytest.raises(ModelError, match=message):
        ModelConfig.from_dict(settings)


def test_an_odd_value_anywhere_is_read_or_refused():
    rng, outcomes = random.Random(0), set()
    odd = [None, 0, -1, 1, 0.5, 1e308, 10**400, float("nan"), "", "1", True, [], [[]], {}, {"type": []}]
    for _ in range(600):
        settings = json.loads(json.dumps(family_config(rng.choice(list(FAMILIES)))))
        place = settings["rope_scaling"] if "rope_scaling" in settings and rng.random() < 0.5 else settings
        place[rng.choice([*place, "rope_theta", "rope_parameters", "layer_types"])] = rng.choice(odd)
        try:
            outcomes.add(bool(weight_shapes(ModelConfig.from_dict(settings))))
        except ModelError:
            outcomes.add(False)
    assert outcomes == {True, False}


@pytest.mark.slow
def test_a_multimodal_gemma_states_little_but_its_eos_ids(tmp_path):
    write_family(tmp_path, "gemma3", tokenizer=True)
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    whole = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(whole | {"eos_token_id": [1, 106], "text_config": text}))
    config = ModelConfig.load(tmp_path)
    assert (config.vocab_size, config.head_dim, config.num_key_value_heads) == (262208, 256, 4)
    assert [n for n, spec in config.attention_layers.items() if not spec.window] == [5, 11, 17, 23, 29]
    assert config.tie_word_embeddings
    assert config.eos_token_ids == (1, 106)
    assert Tokenizer.load(str(tmp_path)).stop_ids == {1, 2, 106}
