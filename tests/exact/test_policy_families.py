"""Experts, Gated DeltaNet and the dense families: the exact policy has the engine's bits in each."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.families import FAMILIES, family_config, family_folder, write_family
from tests.support.training import (
    NUCLEUS,
    PROMPTS,
    gradients,
    load,
    placed_policy,
    same_bits,
    start,
    stock_scores,
    with_lora,
)
from tests.support.versions import skip_if_router_differs
from trueroll import Sample, SamplingParams
from trueroll.core import DataError, ModelError, RequestError
from trueroll.train import ExactPolicy, RolloutBatch, replay_logits, replay_routing
from trueroll.train.experts import balancing_loss

pytestmark = pytest.mark.slow

SHORT = replace(NUCLEUS, max_tokens=4)
ADAPTED = ["glm4_moe", "qwen3_next", "granitemoe", "mixtral", "phi3"]  # Each names its matrices its own way.
STACKS = ("gate_up_proj", "down_proj", "gate.weight", "router.weight")


def adapted(model, **options):
    """On every matrix of the layers: fused projections, routers and experts too."""
    stacks = [name for name, _ in model.named_parameters() if name.endswith(STACKS) and "shared" not in name]
    linears = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    return with_lora(model, target_modules=linears, target_parameters=stacks or None, **options)


def sampled(engine, prompts=PROMPTS, **options):
    return RolloutBatch.from_samples(engine.generate(prompts, SHORT), SHORT, **options)


def made_up(*lengths):
    """A batch in which all but each sequence's first three tokens count as sampled."""
    samples = [
        Sample(
            prompt_token_ids=[3, 4, 5],
            token_ids=[3 + (length + i * i) % 199 for i in range(length - 3)],
            logprobs=[-1.0] * (length - 3),
            logprobs_mode="processed_logprobs",
        )
        for length in lengths
    ]
    return RolloutBatch.from_samples(samples, SamplingParams())


def worst_error(ours, theirs):
    return max((float((ours[name] - theirs[name]).norm() / theirs[name].norm()), name) for name in theirs)


@pytest.mark.parametrize(
    ("dtype", "held", "lora"),
    [("int16", torch.float32, False), ("float32", torch.bfloat16, True)],
    ids=["int16 full", "float32 lora"],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_bits_are_the_engines_before_and_after_a_step(family, dtype, held, lora):
    model = load(family_folder(family), held)
    policy = placed_policy(adapted(model) if lora else model, dtype)
    optimiser = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], 1e-2)
    with start(family_folder(family), dtype) as engine:
        if lora:
            policy.sync(engine)
        batch = sampled(engine, packed=True)
        logprobs = policy(batch).logprobs
        assert same_bits(logprobs, batch.logprobs)
        logprobs.sum().backward()
        optimiser.step()
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):  # As a trainer that balances experts does.
                buffer.neg_()
        policy.sync(engine)
        later = sampled(engine, padding_side="left")
    assert same_bits(policy(later).logprobs, later.logprobs)
    assert not same_bits(policy(batch).logprobs, batch.logprobs)


# The bound is that of test_policy.py for float32, widened fourfold for the recurrence's longer chains.
@pytest.mark.parametrize(
    ("family", "lora"), [*((name, False) for name in FAMILIES), *((name, True) for name in ADAPTED)]
)
def test_gradients_agree_with_transformers(family, lora):
    if lora:
        skip_if_router_differs(family)
    model, batch = load(family_folder(family)), made_up(80, 66, 5)
    model = adapted(model, lora_alpha=1) if lora else model
    theirs = gradients(model, replay_logits(model(**batch.model_inputs(model)).logits, batch))
    ours = gradients(model, ExactPolicy(model, "float32", threads=1)(batch))
    assert worst_error(ours, theirs) < (2**-24 * 2000,)


def test_a_states_gradient_holds_across_blocks():
    model, batch = load(family_folder("qwen3_5")), made_up(514)  # The last block is shorter than conv_size.
    batch = replace(batch, loss_mask=batch.position_ids > 500)
    theirs = gradients(model, stock_scores(model, batch))
    ours = gradients(model, ExactPolicy(model, "float32", threads=1)(batch))
    assert worst_error(ours, theirs) < (2**-24 * 5000,)


def test_the_balancing_loss_is_transformers_and_checkpointing_changes_no_bit():
    model, batch = load(family_folder("qwen3_next")).train(), made_up(20, 9)
    policy = ExactPolicy(model, "float32", threads=1)

    def run():
        logits = []
        logprobs = policy(batch, router_logits=logits).logprobs
        loss = balancing_loss(logits, model.config.num_experts_per_tok)
        found = gradients(model, [logprobs, loss])
        assert len(logits) == 3
        return loss, found

    loss, plain = run()
    torch.testing.assert_close(loss, model(**batch.model_inputs(model), output_router_logits=True).aux_loss)
    model.gradient_checkpointing_enable()
    _, checkpointed = run()
    assert all(same_bits(plain[name], checkpointed[name]) for name in plain)


@pytest.mark.parametrize("family", ADAPTED)
def test_a_saved_adapter_has_the_trainers_bits_in_the_engine(family, tmp_path):
    policy = ExactPolicy(adapted(load(family_folder(family))), threads=1)
    policy.save_pretrained(tmp_path)
    with start(str(tmp_path), "int16") as engine:
        batch = sampled(engine)
    assert same_bits(policy(batch).logprobs, batch.logprobs)


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe"])
def test_the_engines_routing_replays_in_transformers(family):
    skip_if_router_differs(family)
    model = load(family_folder(family))
    with start(family_folder(family), "float32", enable_return_routed_experts=True) as engine:
        batch = sampled(engine)
    with replay_routing(model, batch) as replay:
        logprobs = stock_scores(model, batch).logprobs
    assert replay.overruled_fraction == 0
    torch.testing.assert_close(logprobs, batch.logprobs, rtol=0, atol=1e-3)


VISION = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1},
    "qwen3_5_moe": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1},
}


def multimodal(family, folder):
    config = AutoConfig.for_model(family, text_config=family_config(family), vision_config=VISION[family])
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return AutoModelForImageTextToText.from_pretrained(folder)


@pytest.mark.parametrize("family", VISION)
def test_a_saved_adapter_may_reach_into_the_vision_tower(family, tmp_path):
    model = with_lora(multimodal(family, tmp_path / "base"), target_modules="all-linear")
    assert any("vis" in name and "lora_A" in name for name, _ in model.named_parameters())
    policy = ExactPolicy(model, threads=1)
    policy.save_pretrained(tmp_path / "adapter")
    with start(str(tmp_path / "adapter"), "int16") as engine:
        batch = sampled(engine)
    assert same_bits(policy(batch).logprobs, batch.logprobs)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", VISION)
def test_a_multimodal_model_trains_its_text_part(family, lora, tmp_path):
    model = multimodal(family, tmp_path)
    policy = ExactPolicy(with_lora(model, target_modules=["q_proj", "o_proj"]) if lora else model, threads=1)
    with start(tmp_path, "int16") as engine:
        policy.sync(engine)
        batch = sampled(engine)
    assert same_bits(policy(batch).logprobs, batch.logprobs)


def test_a_new_family_defaults_to_int16_and_refuses_bfloat16():
    model = load(family_folder("olmo2"))
    assert ExactPolicy(model).dtype == "int16"
    with pytest.raises(RequestError, match="int16 or float32"):
        ExactPolicy(model, "bfloat16")


@pytest.mark.parametrize("family", ["olmoe", "qwen3_next", "gemma3"])
def test_a_batch_with_nothing_sampled_has_no_gradient(family):
    model = load(family_folder(family))
    assert not any(g.any() for g in gradients(model, ExactPolicy(model, threads=1)(made_up(3, 3))).values())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: load(family_folder("mixtral"), router_jitter_noise=0.1), "router_jitter_noise=0"),
        (lambda: load(family_folder("phi3"), resid_pdrop=0.1), "resid_pdrop=0"),
        (lambda: with_lora(load(family_folder("qwen3_5")), target_modules=["conv1d"], r=160), "convolution"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_exact_is_refused(build, message):
    model = build()
    with pytest.raises(ModelError, match=message):
        ExactPolicy(model)


def test_a_sequence_past_longropes_short_factors_is_refused(tmp_path):
    policy = ExactPolicy(load(write_family(tmp_path, "phi3", original_max_position_embeddings=16)), threads=1)
    policy(made_up(16))
    with pytest.raises(DataError, match="17 tokens"):
        policy(made_up(17))
