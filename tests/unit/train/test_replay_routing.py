"""A stock transformers model takes the experts that were recorded."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.training import LAYOUTS
from tests.support.versions import is_older, skip_if_router_differs
from trueroll import Sample, SamplingParams
from trueroll.core import DataError, ModelError, RequestError, Routing
from trueroll.train import ExactPolicy, RolloutBatch, replay_logits, replay_routing

pytestmark = pytest.mark.slow

LAYERS, EXPERTS, K = 3, 8, 2
SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": K,
    "initializer_range": 0.3,
    "pad_token_id": None,
    "eos_token_id": 2,
}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 8, "head_dim": 8}
HYBRID = QWEN | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "shared_expert_intermediate_size": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
}
MIXTURES = {
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "granitemoe": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS},
    "mixtral": {"num_local_experts": EXPERTS},
    "glm4_moe": {"n_routed_experts": EXPERTS, "moe_intermediate_size": 8, "routed_scaling_factor": 2.5},
    "qwen3_next": HYBRID,
    "qwen3_5_moe_text": HYBRID,
}
TOKENS = [list(range(3, 10)), list(range(20, 33))]


def build(family="glm4_moe"):
    """GLM's first layer is dense."""
    skip_if_router_differs(family)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **MIXTURES.get(family, {})))


def random_routing(seed=0):
    rng = np.random.default_rng(seed)
    return [rng.random((len(ids) - 1, LAYERS, EXPERTS)).argsort()[..., :K] for ids in TOKENS]


def batch_of(routings, encoding="npy", **layout):
    samples = [
        Sample(
            prompt_token_ids=ids[:3],
            token_ids=ids[3:],
            logprobs=[-1.0] * len(ids[3:]),
            logprobs_mode="processed_logprobs",
            routed_experts=None if routing is None else Routing(routing).encode(encoding),
            routing_shape=None if routing is None else routing.shape[1:],
        )
        for ids, routing in zip(TOKENS, routings, strict=True)
    ]
    return RolloutBatch.from_samples(samples, SamplingParams(), **layout)


def logprobs(model, batch):
    return replay_logits(model(**batch.model_inputs(model)).logits, batch).logprobs[batch.loss_mask]


def gradients(model, values):
    model.zero_grad()
    values.sum().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def taken(model, batch):
    """Each sequence's routing as the experts themselves saw it, with zeros for dense layers."""
    seen = torch.zeros(batch.input_ids.numel(), LAYERS, K, dtype=torch.long)

    def note(layer, _, args):
        seen[:, layer] = args[1]

    hooks = [
        module.register_forward_pre_hook(partial(note, int(name.split(".")[2])))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    model(**batch.model_inputs(model))
    for hook in hooks:
        hook.remove()
    return [ids[:-1].numpy() for ids in seen[batch.attention_mask.flatten()].split(batch.lengths.tolist())]


@pytest.mark.parametrize("family", MIXTURES)
def test_a_models_own_routing_replays_to_its_own_logprobs_and_gradients(family):
    model, plain = build(family), batch_of([None, None])
    batch = batch_of(taken(model, plain))
    expected = logprobs(model, plain)
    with replay_routing(model, batch) as replay:
        found = logprobs(model, batch)
    assert (replay.overruled_fraction, replay.missing_tokens) == (0, 0)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients(model, found), gradients(model, expected), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("encoding", ["npy", "int32"], ids=["vllm", "sglang"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_experts_get_what_was_recorded_and_only_inside_the_block(layout, encoding):
    model, recorded = build(), random_routing()
    batch = batch_of(recorded, encoding, **LAYOUTS[layout])
    own = taken(model, batch)
    with replay_routing(model, batch) as replay:
        found = taken(model, batch)
    assert [ids[:, 1:].tolist() for ids in found] == [ids[:, 1:].tolist() for ids in recorded]
    assert replay.overruled_fraction > 0.8
    assert np.array_equal(np.concatenate(taken(model, batch)), np.concatenate(own))


def test_routing_may_leave_out_the_dense_layers():
    model, recorded = build(), [ids[:, 1:] for ids in random_routing()]
    with replay_routing(model, batch := batch_of(recorded)):
        assert [ids[:, 1:].tolist() for ids in taken(model, batch)] == [ids.tolist() for ids in recorded]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_checkpointed_layers_are_recomputed_with_their_own_batchs_routing(lora, reentrant):
    model = build("qwen3_moe").train()
    if lora:
        targets = ["mlp.gate.weight", "experts.gate_up_proj", "experts.down_proj"]
        config = LoraConfig(target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
        model = get_peft_model(model, config)
    batch, other = batch_of(random_routing()), batch_of(random_routing(1))

    def run(around_backward):
        with replay_routing(model, batch):
            values = logprobs(model, batch)
        with around_backward:
            return gradients(model, values)

    expected = run(nullcontext())
    assert all(gradient.any() for name, gradient in expected.items() if "mlp.gate." in name)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(run(nullcontext()), expected, rtol=0, atol=0)
    torch.testing.assert_close(run(replay_routing(model, other)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("blank", [-1, 0, None], ids=["unrouted", "zeros", "no record"])
def test_tokens_without_routing_are_refused_or_routed_by_the_model(blank):
    model, (first, second) = build(), random_routing()
    batch = batch_of([first, None if blank is None else np.full_like(second, blank)])
    with (
        pytest.raises(DataError, match=r"12 tokens .* position 0 of rollout 1"),
        replay_routing(model, batch),
    ):
        pass
    own = taken(model, batch)
    with replay_routing(model, batch, missing="own") as replay:
        found = taken(model, batch)
    assert replay.missing_tokens == 12
    assert np.array_equal(found[0][:, 1:], first[:, 1:]) and np.array_equal(found[1], own[1])


@pytest.mark.parametrize(
    ("family", "change", "error", "message"),
    [
        ("mixtral", lambda ids: None, DataError, "--enable-return-routed-experts"),
        ("mixtral", lambda ids: ids[:, :2], DataError, "2 layers"),
        ("mixtral", lambda ids: ids[..., :1], DataError, "1 experts per token"),
        ("mixtral", lambda ids: ids + 1, DataError, "names expert 8"),
        ("llama", lambda ids: ids, ModelError, "no router"),
        ("qwen3_next", lambda ids: ids, RequestError, "packed=False"),
    ],
)
def test_routing_that_does_not_fit_the_model_is_refused(family, change, error, message):
    batch = batch_of(map(change, random_routing()), packed=True)
    with pytest.raises(error, match=message), replay_routing(build(family), batch):
        pass


def test_another_batchs_tokens_are_refused():
    model, batch = build(), batch_of(random_routing())
    with pytest.raises(RequestError, match="other input_ids"), replay_routing(model, batch):
        logprobs(model, replace(batch, input_ids=batch.input_ids.flip(0)))


@pytest.mark.skipif(not is_older("transformers", "5.13"), reason="runs at the lowest pins")
@pytest.mark.parametrize(
    ("family", "use"),
    [("glm4_moe", "replay"), ("granitemoe", "replay"), ("granitemoe", "policy"), ("olmo3", "policy")],
)
def test_a_family_names_the_transformers_that_it_needs(family, use):
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES, **MIXTURES.get(family, {}))
    )
    with pytest.raises(ModelError, match=rf"{use} .* {family} model needs transformers 5\.13 or newer"):
        if use == "policy":
            ExactPolicy(model)
        else:
            with replay_routing(model, batch_of(random_routing())):
                pass
