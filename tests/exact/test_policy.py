"""The exact policy gives the sampler's bits, and transformers' gradients."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model

from tests.support.tiny import write_tiny_model
from tests.support.training import (
    LAYOUTS,
    NUCLEUS,
    PROMPTS,
    SETTINGS,
    converse,
    gradients,
    load,
    placed_policy,
    same_bits,
    start,
    stock_scores,
    with_lora,
)
from trueroll import Engine, Request
from trueroll.core import Grammar, ModelError, RequestError
from trueroll.core.arithmetic import DTYPES
from trueroll.rollouts import RolloutWriter, Turn, episode_rows, read_rollouts
from trueroll.train import ExactPolicy, RolloutBatch, replay_logits

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 4},
    "mistral": {"sliding_window": 9},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Weights in float32, which bfloat16 has to round."""
    return {
        family: write_tiny_model(tmp_path_factory.mktemp(family), family, dtype=np.float32, **config)
        for family, config in FAMILIES.items()
    }


@pytest.fixture(scope="module")
def engine(folders):
    with start(folders["llama"]) as engine:
        yield engine


@pytest.fixture(scope="module")
def batch(engine):
    return RolloutBatch.from_samples(converse(engine, PROMPTS, NUCLEUS), NUCLEUS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_setting_and_layout_gives_the_samplers_bits(folders, family, dtype):
    policy = placed_policy(load(folders[family]), dtype, threads=2)
    with start(folders[family], dtype) as engine:
        entries = [(turns, p) for p in SETTINGS.values() for turns in converse(engine, PROMPTS, p)]
    for layout in LAYOUTS.values():
        batch = RolloutBatch.from_samples(*zip(*entries, strict=True), eos_token_ids=[2], **layout)
        assert same_bits(policy(batch).logprobs, batch.logprobs)


def test_trainable_weights_are_widened_and_refused_once_they_are_narrow_again(folders, batch):
    model = with_lora(load(folders["llama"], torch.bfloat16), modules_to_save=["norm"])
    policy = ExactPolicy(model)
    held = {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()}
    assert held == {(True, torch.float32), (False, torch.bfloat16)}
    model.half()
    with pytest.raises(ModelError, match=r"trains .* in torch.float16.*dtype=torch.float32"):
        policy(batch)
    with torch.no_grad():
        assert policy(batch).logprobs.isfinite().all()


def test_the_whole_entropy_is_that_of_transformers_logits(folders):
    model, params = load(folders["llama"]), SETTINGS["penalties"]
    with start(folders["llama"], "float32") as engine:
        batch = RolloutBatch.from_samples(engine.generate(PROMPTS, params), params)
    scores = ExactPolicy(model, "float32")(batch, whole_entropy=True)
    logits = model(**batch.model_inputs(model)).logits[:, :-1] / params.temperature
    theirs = torch.distributions.Categorical(logits=logits).entropy()[batch.loss_mask[:, 1:]]
    torch.testing.assert_close(scores.entropy[batch.loss_mask], theirs)
    assert same_bits(scores.logprobs, batch.logprobs)


def test_transformers_itself_does_not(folders, batch):
    assert not same_bits(stock_scores(load(folders["llama"]), batch).logprobs, batch.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("held", [torch.float32, torch.bfloat16], ids=["master32", "master16"])
@pytest.mark.parametrize("tuning", ["full", "lora", "embeddings", "saved"])
def test_bits_stay_equal_through_optimiser_steps(folders, dtype, held, tuning):
    model = load(folders["qwen3"], held)
    options = {
        "lora": {"use_rslora": True},
        "embeddings": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
        "saved": {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
    }
    policy = placed_policy(model if tuning == "full" else with_lora(model, **options[tuning]), dtype)
    optimiser = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], 1e-2, fused=True)
    with start(folders["qwen3"], dtype) as engine:
        for _ in range(3):
            policy.sync(engine)
            batch = RolloutBatch.from_samples(converse(engine, PROMPTS, NUCLEUS), NUCLEUS, packed=True)
            logprobs = policy(batch).logprobs
            assert same_bits(logprobs, batch.logprobs)
            optimiser.zero_grad()
            logprobs.sum().backward()
            optimiser.step()
            assert policy(batch).logprobs.sum() < logprobs.sum()


# Each tensor's gradient, as |ours - theirs| / |theirs|. A unit roundoff is 2^-24 in float32, 2^-8 in bfloat16
# and 2^-9 in int16's attention. These random weights are large, so a pass amplifies it some tenfold, and in
# float32 the sums' own errors add as much again. A missing term or factor gives errors near 1.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2**-24 * 500), ("bfloat16", 2**-8 * 25), ("int16", 2**-9 * 25)]
)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_agree_with_transformers(folders, engine, family, lora, dtype, tolerance):
    model = load(folders[family])
    if lora:
        ends = [] if family == "qwen2" else ["embed_tokens", "lm_head"]
        model = with_lora(
            model, target_modules=["q_proj", "v_proj", "o_proj", "up_proj", *ends], lora_alpha=1
        )
    settings = [SETTINGS["penalties"], SETTINGS["whole"]]
    entries = [(turns, p) for p in settings for turns in converse(engine, PROMPTS, p)]
    batch = RolloutBatch.from_samples(*zip(*entries, strict=True), strict=False)  # For a policy of any dtype.
    theirs = gradients(model, replay_logits(model(**batch.model_inputs(model)).logits, batch))
    ours = gradients(model, ExactPolicy(model, dtype, threads=1)(batch))
    errors = {name: float((ours[name] - theirs[name]).norm() / theirs[name].norm()) for name in theirs}
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_gradient_checkpointing_keeps_less_and_changes_no_bit(folders, batch, lora):
    model = load(folders["llama"])
    policy = ExactPolicy(with_lora(model) if lora else model, threads=1).train()

    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            scores = policy(batch)
        return sum(kept), gradients(policy, scores)

    plain_size, plain = run()
    policy.model.gradient_checkpointing_enable()
    size, checkpointed = run()
    assert size < plain_size / 3
    assert all(same_bits(plain[name], checkpointed[name]) for name in plain)


def test_autocast_changes_no_bit(folders, batch):
    with torch.autocast("cpu", torch.bfloat16):
        logprobs = ExactPolicy(load(folders["llama"]), threads=1)(batch).logprobs
    assert same_bits(logprobs, batch.logprobs)


def test_one_seed_gives_one_run(folders):
    def run(seed):
        policy, history = ExactPolicy(load(folders["llama"]), threads=2), []
        optimiser = torch.optim.AdamW(policy.parameters(), 1e-2)
        with start(folders["llama"]) as engine:
            for step in range(3):
                history.append(engine.generate(PROMPTS, replace(NUCLEUS, seed=seed + step)))
                optimiser.zero_grad()
                policy(RolloutBatch.from_samples(history[-1], NUCLEUS)).logprobs.sum().backward()
                optimiser.step()
                policy.sync(engine)
        return history

    assert run(0) == run(0) != run(3)


def test_saved_weights_and_adapters_load_again(folders, batch, tmp_path):
    policy = ExactPolicy(load(folders["llama"]), threads=1)
    policy.model.lm_head.weight.data *= 1.01
    policy.save_pretrained(tmp_path / "full")
    with start(tmp_path / "full") as fresh:
        later = RolloutBatch.from_samples(fresh.generate(PROMPTS, NUCLEUS), NUCLEUS)
    assert same_bits(policy(later).logprobs, later.logprobs)

    adapted = ExactPolicy(with_lora(load(folders["llama"])), threads=1)
    adapted.save_pretrained(tmp_path / "adapter")
    again = ExactPolicy(PeftModel.from_pretrained(load(folders["llama"]), tmp_path / "adapter"), threads=1)
    assert same_bits(again(batch).logprobs, adapted(batch).logprobs)


def test_a_disabled_adapter_gives_the_base_model(folders, batch):
    policy = ExactPolicy(with_lora(load(folders["llama"]), modules_to_save=["lm_head"]), threads=1)
    policy.model.lm_head.modules_to_save["default"].weight.data *= 2
    assert not same_bits(policy(batch).logprobs, batch.logprobs)
    with policy.model.disable_adapter():
        assert same_bits(policy(batch).logprobs, batch.logprobs)


def test_a_file_replays_exactly_with_a_resumed_sample(folders, engine, tmp_path):
    params = SETTINGS["sglang"]
    (first,) = engine.generate(PROMPTS[0], params)
    start = len(PROMPTS[0])
    (rest,) = engine.generate(Request([*PROMPTS[0], *first.token_ids], params, output_start=start))
    turns = [
        Turn.of(first, params, engine.info),
        Turn.of(rest, params, engine.info, id=1, parent=0, output_start=start),
    ]
    with RolloutWriter(tmp_path / "rollouts.jsonl") as writer:
        writer.append(episode_rows(turns, episode="a", reward=0.5))
    batch = RolloutBatch.from_rollouts(read_rollouts(tmp_path / "rollouts.jsonl"))
    assert batch.loss_mask.sum() == 24
    assert same_bits(ExactPolicy(load(folders["llama"]), threads=1)(batch).logprobs, batch.logprobs)


def test_a_grammars_wide_masks_replay_exactly(tiny_chat_model):
    params = replace(SETTINGS["whole"], grammar=Grammar("regex", "[0-9]{2}[a-z ]{90}"), n=2)
    with Engine(tiny_chat_model, threads=1) as engine:
        batch = RolloutBatch.from_samples(engine.generate("Go", params), params)
    assert batch.mask_offsets.diff().max() > 10_000
    assert same_bits(ExactPolicy(load(tiny_chat_model), threads=1)(batch).logprobs, batch.logprobs)


def test_a_batch_with_nothing_sampled_has_no_gradient(folders, engine):
    params = replace(NUCLEUS, max_tokens=0)
    model = load(folders["llama"])
    scores = ExactPolicy(model, threads=1)(
        RolloutBatch.from_samples(engine.generate(PROMPTS, params), params)
    )
    assert not any(gradient.any() for gradient in gradients(model, scores).values())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda f: load(f["llama"], attention_dropout=0.1), "attention_dropout=0"),
        (lambda f: with_lora(load(f["llama"]), lora_dropout=0.1), "lora_dropout=0"),
        (lambda f: with_lora(load(f["llama"]), use_dora=True), "plain LoRA"),
        (lambda f: with_lora(load(f["qwen2"]), target_modules=["lm_head"]), "ties"),
        (lambda f: with_lora(load(f["qwen2"]), modules_to_save=["lm_head"]), "ties"),
        (lambda f: with_lora(load(f["llama"]), trainable_token_indices=[3]), "TrainableTokens"),
        (lambda f: get_peft_model(load(f["llama"]), IA3Config()), "LoraConfig"),
        (lambda f: load(f["llama"], hidden_act="gelu"), "hidden_act"),
        (lambda f: load(f["llama"]).to("meta"), "replay_hidden"),
        (lambda f: load(f["llama"]).model, "AutoModelForCausalLM"),
        (lambda f: f["llama"], "AutoModelForCausalLM"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_exact_is_refused(folders, build, message):
    model = build(folders)
    with pytest.raises(ModelError, match=message):
        ExactPolicy(model)


def test_sync_refuses_another_dtype_or_architecture_and_bad_weights(folders, engine):
    before = engine.info.fingerprint
    with pytest.raises(RequestError, match="dtype"):
        ExactPolicy(load(folders["llama"]), "float16")
    for dtype in ("float32", "bfloat16"):
        with pytest.raises(ModelError, match=f"engine computes in int16 and the policy in {dtype}"):
            ExactPolicy(load(folders["llama"]), dtype).sync(engine)
    with pytest.raises(ModelError, match="rms_norm_eps"):
        ExactPolicy(load(folders["llama"], rms_norm_eps=0.1)).sync(engine)
    broken = load(folders["llama"])
    broken.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(ModelError, match="NaN"):
        ExactPolicy(broken).sync(engine)
    assert engine.info.fingerprint == before


def test_a_windows_gradients_hold_across_blocks_of_queries(folders):
    model = load(folders["mistral"])
    with start(folders["mistral"], "float32") as engine:
        samples = engine.generate([[3 + i * i % 200 for i in range(506)]], NUCLEUS)  # Sampled across 512.
    batch = RolloutBatch.from_samples(samples, NUCLEUS)
    theirs = gradients(model, stock_scores(model, batch))
    ours = gradients(model, ExactPolicy(model, "float32", threads=1)(batch))
    # As above, and transformers' angles at position 500 are off by 500 roundoffs.
    assert max((ours[name] - theirs[name]).norm() / theirs[name].norm() for name in theirs) < 2**-24 * 5000
