"""TRL's own training loop, through the subclass. It overrides private methods, so this pins the release."""

from dataclasses import replace

import pytest
import torch
import trl
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from tests.support.families import write_family
from tests.support.served import serving
from tests.support.tiny import SMOL
from tests.support.training import stock_scores
from tests.support.trl_runs import DATA, building, by_place, logged, train_exactly
from trueroll import Engine
from trueroll.core import (
    BackendError,
    DataError,
    Grammar,
    MissingExtraError,
    ModelError,
    Request,
    RequestError,
    SamplingParams,
)
from trueroll.sampling.vllm_slots import SlotProcessor
from trueroll.train import ExactPolicy, GRPOTrainer, RLOOTrainer, RolloutBatch
from trueroll.train.remote import RemoteEngine
from trueroll.train.trl.generation_kwargs import sampling_settings

BOTH = pytest.mark.parametrize("kind", [GRPOTrainer, RLOOTrainer], ids=["grpo", "rloo"])


@pytest.fixture
def build(tiny_chat_model, tmp_path, monkeypatch):
    with building(tiny_chat_model, tmp_path, monkeypatch) as build:
        yield build


@BOTH
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_every_step_is_exact_with_a_reference_model_and_penalties(build, kind, lora):
    config = {
        "beta": 0.1,
        "gradient_checkpointing": True,
        "repetition_penalty": 1.2,
        "generation_kwargs": {"logit_bias": {2: 6}, "min_tokens": 2},
    }
    adapter = LoraConfig(target_modules="all-linear") if lora else None
    trainer, _ = build(config, kind=kind, peft_config=adapter, dtype="int16")
    assert trainer.engine.info.dtype == "int16"
    train_exactly(trainer)
    first, *later = logged(trainer, "kl")
    assert first == 0 and all(later)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "low", "high"), [(None, 0.8, 1.2), ("bfloat16", -0.2, 0.2)])
def test_three_steps_at_trls_own_rate_reach_the_sampler(build, dtype, low, high):
    """The yardstick is transformers' float32 pass over the same weights. bfloat16 is the control."""
    samples = []

    def rollout(prompts, trainer):
        samples.extend(trainer.sample(prompts))
        return trainer.rollout_output(samples[-len(prompts) :])

    def logprobs_of_sampler_and_yardstick():
        params = trainer.sampling_params
        scored = [trainer.engine.score(s.prompt_token_ids, s.token_ids, params) for s in samples[:4]]
        batch = RolloutBatch.from_samples(scored, params)
        with torch.no_grad():
            return torch.stack([batch.logprobs, stock_scores(trainer.model, batch).logprobs])

    class BeforeFirstStep(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 0:
                before.append(logprobs_of_sampler_and_yardstick())

    before = []
    config = {"learning_rate": trl.GRPOConfig.learning_rate, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    trainer, _ = build(config, SMOL, dtype=dtype, rollout_func=rollout, callbacks=[BeforeFirstStep()])
    trainer.train()
    sampled, wanted = logprobs_of_sampler_and_yardstick() - before[0]
    share = (sampled * wanted).sum() / wanted.square().sum()
    assert (trainer.args.learning_rate, trainer.engine.info.dtype) == (1e-6, dtype or "int16")
    assert low < share < high


@BOTH
def test_a_model_that_was_loaded_in_bfloat16_takes_the_same_small_steps(build, kind, tiny_chat_model):
    narrow = AutoModelForCausalLM.from_pretrained(tiny_chat_model)
    assert narrow.dtype == torch.bfloat16
    held = []

    class NoteWeights(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            held.append(trainer.engine.info.fingerprint)

    trainer, _ = build(
        {"learning_rate": 1e-6, "bf16": True}, narrow, kind, reward=by_place, callbacks=[NoteWeights()]
    )
    train_exactly(trainer)
    assert len({*held, trainer.engine.info.fingerprint}) == 4  # Every step has reached the sampler.
    loaded_by_trl, _ = build({"learning_rate": 1e-6, "bf16": False}, kind=kind, reward=by_place)
    loaded_by_trl.train()
    assert all(map(torch.equal, narrow.parameters(), loaded_by_trl.model.parameters()))


def test_trl_gets_the_whole_vocabularys_entropy_as_from_its_own_model(build):
    """A mask of one id has no entropy, so the bonus would give no gradient, and no reward differs."""
    trainer, _ = build({"top_k": 1, "entropy_coef": 0.1, "max_steps": 1})
    train_exactly(trainer, checks=1)
    assert logged(trainer, "entropy")[0] > 5


def test_another_release_of_trl_is_refused_by_name(build, monkeypatch):
    monkeypatch.setattr("trueroll.train.trl.settings.version", lambda package: "1.20.0")
    with pytest.raises(MissingExtraError, match=r"runs on TRL 1\.21, not 1\.20\.0"):
        build()


def test_a_hybrid_with_experts_trains_exactly_with_its_balancing_loss(build, tmp_path):
    folder = write_family(
        tmp_path / "model", "qwen3_next", tokenizer=True, architectures=["Qwen3NextForCausalLM"]
    )
    adapter = LoraConfig(target_modules=["in_proj_qkvz"], target_parameters=["experts.down_proj"])
    trainer, _ = build({"max_steps": 2}, folder, peft_config=adapter)
    assert trainer.engine.info.dtype == "int16"
    train_exactly(trainer, checks=2)
    assert [loss >= 3 for loss in logged(trainer, "aux_loss")] == [True, True]  # An even load gives k.


def test_unfiltered_sampling_with_accumulation_reuse_and_evaluation(build):
    config = {"top_k": 0, "top_p": 1.0, "max_steps": 4, "num_iterations": 2, "gradient_accumulation_steps": 2}
    config |= {"learning_rate": 3e-4}  # A larger step clips every token, which leaves no gradient.
    config |= {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 4}
    trainer, _ = build(config, eval_dataset=DATA)
    train_exactly(trainer, checks=2)  # The other steps reuse a generation after an update.
    assert set(logged(trainer, "eval_trueroll/exact_fraction")) == {1}
    clipped = [share > 0 for share in logged(trainer, "clip_ratio/region_mean")]
    assert clipped == [False, True, False, True]


def test_rloos_ratio_is_1_though_trl_trims_columns_between_its_two_sums(build):
    """The weights stay as they are. With an epsilon of 0, half of all other ratios would count as clipped."""
    config = {"learning_rate": 0.0, "epsilon": 0.0, "steps_per_generation": 8, "num_generations": 32}
    config |= {"max_steps": 8, "max_completion_length": 40, "pad_to_multiple_of": None}
    config |= {"per_device_train_batch_size": 8, "generation_kwargs": {"logit_bias": {2: 6}, "min_tokens": 4}}
    config |= {"eval_strategy": "steps", "eval_steps": 8, "num_generations_eval": 2}
    trainer, seen = build(config, kind=RLOOTrainer, eval_dataset=DATA)
    trainer.train()
    assert len({len(ids) for ids in seen[0]}) > 4
    assert logged(trainer, "clip_ratio/region_mean") == [0] * 8
    assert logged(trainer, "eval_trueroll/exact_fraction") == [1]


def test_one_seed_gives_one_run_even_through_a_checkpoint(build, tmp_path):
    whole, seen = build({"max_steps": 5, "save_strategy": "steps", "save_steps": 1})
    whole.train()
    for step in (2, 3):  # An epoch is two steps: this is the second one's start, and then its middle.
        resumed, again = build({"max_steps": 5})
        resumed.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{step}"))
        assert again == seen[step:]
        assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    other, different = build({"seed": 7, "max_steps": 1})
    other.train()
    assert different[0] != seen[0]


def test_trls_tool_loop_is_exact_in_every_turn(build, tiny_chat_model, monkeypatch):
    def ping() -> str:
        """Answers."""
        return "pong"

    def parse(tokenizer, ids, **_):  # Random weights write no calls, so an even first id stands for one.
        calls = [{"type": "function", "function": {"name": "ping", "arguments": {}}}]
        return {"role": "assistant", "content": "", **({} if ids[0] % 2 else {"tool_calls": calls})}

    monkeypatch.setattr("trl.trainer.grpo_trainer.parse_response", parse)
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat_model)
    tokenizer.chat_template = trl.chat_template_utils.qwen2_5_chat_template
    config = {"max_completion_length": 64, "generation_kwargs": {"max_tokens": 8, "frequency_penalty": -2}}
    trainer, seen = build(config, tools=[ping], processing_class=tokenizer)
    train_exactly(trainer)
    assert max(len(ids) for step in seen for ids in step) > 16


def test_a_rollout_func_gives_several_turns(build, tiny_chat_model):
    def rollout(prompts, trainer):
        first = trainer.sample(prompts)
        second = trainer.sample([[*s.prompt_token_ids, *s.token_ids, 2, 198] for s in first])
        return trainer.rollout_output(list(zip(first, second, strict=True)))

    trainer, _ = build(rollout_func=rollout, engine=Engine(tiny_chat_model, dtype="float32", threads=1))
    train_exactly(trainer)
    assert logged(trainer, "completions/mean_length") == [12] * 3


def test_the_engine_serves_the_models_weights_before_and_after_training(build, tmp_path):
    trainer, _ = build({"max_steps": 1})
    assert [len(trainer.sample([[5, 6]] * count)) for count in (0, 2)] == [0, 2]
    trainer.train()
    trainer.save_model(tmp_path / "final")
    with Engine(tmp_path / "final", skip_tokenizer_init=True) as fresh:
        assert trainer.engine.info.fingerprint == fresh.info.fingerprint
    assert trainer.sample([[5, 6]])[0].weight_versions[0].version == "1"


def test_ids_that_were_edited_after_sampling_are_refused(build):
    def rollout(prompts, trainer):
        output = trainer.rollout_output(trainer.sample(prompts))
        output["prompt_ids"][0][0] += 1
        return output

    with pytest.raises(DataError, match="differ from those that were sampled"):
        build(rollout_func=rollout)[0].train()


def test_generation_kwargs_may_have_either_spelling(build):
    theirs = {"max_new_tokens": 3, "min_new_tokens": 2, "eos_token_id": 7, "do_sample": True, "num_beams": 1}
    vllms = {"max_tokens": 3, "min_tokens": 2, "stop_token_ids": [7], "ignore_eos": True, "detokenize": False}
    one, _ = build({"generation_kwargs": theirs})
    other, _ = build({"generation_kwargs": vllms, "use_vllm": True, "vllm_mode": "colocate"})
    assert one.sampling_params == other.sampling_params
    assert one.sampling_params.max_tokens == 3
    with pytest.raises(RequestError, match=r"suppress_tokens.*logit_bias"):
        build({"generation_kwargs": {"suppress_tokens": [3]}})


@pytest.mark.parametrize(
    ("given", "stops"),
    [({"stop_token_ids": [7]}, {2, 7}), ({"eos_token_id": 7}, {7}), ({"ignore_eos": True}, set())],
)
def test_generation_kwargs_end_a_sample_where_their_own_library_would(given, stops):
    settings = sampling_settings(given, [2])
    assert (set(settings["stop_token_ids"]), settings["ignore_eos"]) == (stops, True)


def connect(server, model, needs_text=False):
    return RemoteEngine(server.url, str(model), needs_text=needs_text, timeout=60)


def test_a_second_run_against_one_server_is_exact(build, tiny_chat_model):
    with Engine(tiny_chat_model, threads=1) as engine, serving(engine) as server:
        config = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url, "max_steps": 2}
        for kind, seed, label in ((GRPOTrainer, 1, "2"), (RLOOTrainer, 2, "2+1")):
            trainer, _ = build(config | {"seed": seed}, kind=kind)
            trainer.train()
            assert logged(trainer, "trueroll/exact_fraction") == [1, 1]
            assert engine.info.weight_version == label


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3, "min_tokens": 3, "logit_bias": {7: 2.5}},
        {"top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3, "convention": "sglang"},
        {"grammar": Grammar("regex", "[a-d]{12}"), "stop": ["b"]},
    ],
)
def test_a_server_gives_the_samples_of_the_embedded_engine(tiny_chat_model, settings):
    params = SamplingParams(n=3, max_tokens=8, seed=5, logprobs_mode="processed_logprobs", **settings)
    requests = [Request([1, 5], params, sample_index=2), Request([9], params)]
    with Engine(tiny_chat_model, threads=1) as engine, serving(engine) as server:
        remote = connect(server, tiny_chat_model, needs_text=True)
        assert remote.eos_token_ids == engine.info.eos_token_ids
        for theirs, ours in zip(remote.generate(requests, "default"), engine.generate(requests), strict=True):
            spans = [span._replace(fingerprint=None) for span in ours.weight_versions]
            assert theirs == replace(ours, weight_versions=spans, cached_tokens=theirs.cached_tokens)


def test_a_server_that_samples_from_other_weights_or_edits_logits_is_refused(tiny_chat_model):
    requests = [Request([1, 5], SamplingParams(max_tokens=2, top_k=3, logprobs_mode="processed_logprobs"))]
    policy = ExactPolicy(AutoModelForCausalLM.from_pretrained(tiny_chat_model))
    with Engine(tiny_chat_model, threads=1) as engine, serving(engine) as server:
        remote = connect(server, tiny_chat_model)
        assert policy.sync(server.url, version="0") == "0"
        assert len(remote.generate(requests, "0")) == 1
        next(policy.parameters()).data *= 2
        assert policy.sync(server.url, version="0") == "0+1"
        with pytest.raises(BackendError, match=r"'0\+1', and was last sent '0'"):
            remote.generate(requests, "0")
    with (
        Engine(tiny_chat_model, threads=1, logits_processors=[Unchanged]) as engine,
        serving(engine) as server,
        pytest.raises(RequestError, match="logits processors"),
    ):
        connect(server, tiny_chat_model)


class Unchanged(SlotProcessor):
    def apply(self, logits, ctx):
        return logits


def test_truncated_completions_may_all_be_masked(build):
    trainer, _ = build({"mask_truncated_completions": True, "max_steps": 1})
    trainer.train()
    assert logged(trainer, "grad_norm") == [0]


def test_what_would_not_be_exact_is_refused(build, tiny_chat_model):
    with (
        Engine(tiny_chat_model, dtype="bfloat16", threads=1, skip_tokenizer_init=True) as engine,
        pytest.raises(ModelError, match="engine computes in bfloat16 and the policy in int16"),
    ):
        build(engine=engine, dtype="int16")
    for name, value in {"neftune_noise_alpha": 5, "cast_lm_head_to_fp32": True}.items():
        with pytest.raises(RequestError, match=name):
            build({name: value})
    with pytest.raises(RequestError, match="num_beams"):
        build({"generation_kwargs": {"num_beams": 2}})
    with pytest.raises(ModelError, match="lora_dropout"):
        build(peft_config=LoraConfig(lora_dropout=0.05))
    rows = {"prompt_ids": [[1]] * 4, "completion_ids": [[2]] * 4, "logprobs": [[-1.0]] * 4}
    with pytest.raises(RequestError, match="rollout_output"):
        build(rollout_func=lambda prompts, trainer: rows)[0].train()
