"""The trainers regroup TRL's micro-batches into passes and skip needless work, and the gradient stays."""

import random
from collections import Counter

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from tests.support.families import write_family
from tests.support.trl_runs import GradientCheck, building, by_place, logged
from trueroll.train import GRPOTrainer, RLOOTrainer
from trueroll.train.trl.passes import PrefixCounter, plan_passes
from trueroll.train.trl.regrouping import MicroBatch

LONG = Dataset.from_dict({"prompt": [f"{word} " * 24 for word in ("one", "two", "red", "sun", "cat", "why")]})
# Two groups of four in each step, in four micro-batches.
SPLIT = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 4,
    "num_generations": 4,
    "pad_to_multiple_of": None,  # Micro-batches then differ in width.
    "max_grad_norm": 0,
    "learning_rate": 3e-4,
    "gradient_checkpointing": False,
    "generation_kwargs": {"logit_bias": {2: 7.5}},  # Samples then end at all sorts of lengths.
}
ROUNDING = 1e-5  # Of a gradient's norm: float32 sums in another order, at 6e-8 each.


@pytest.fixture
def build(tiny_chat_model, tmp_path, monkeypatch):
    def build(config, reward=by_place, **options):
        return build_any(SPLIT | config, data=LONG, reward=reward, **options)[0]

    with building(tiny_chat_model, tmp_path, monkeypatch) as build_any:
        yield build


def watch_passes(trainer):
    """Fills with each pass's rows, its distinct prompts, and whether it had gradients."""
    passes = []

    def note(_, args):
        passes.append((len(args[0]), len(args[0].groups), torch.is_grad_enabled()))

    for policy in filter(None, (trainer.policy, trainer._reference)):
        policy.register_forward_pre_hook(note)
    return passes


def watch_syncs(trainer, monkeypatch):
    versions, sync = [], trainer.policy.sync

    def noting(engine, *, version):
        versions.append(version)
        return sync(engine, version=version)

    monkeypatch.setattr(trainer.policy, "sync", noting)
    return versions


def gaps_with(trainer, settings):
    """Trains a step with each of these settings of the trainer's."""

    class Switch(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            vars(trainer).update(settings[state.global_step])

    trainer.args.max_steps = len(settings)
    trainer.add_callback(Switch())
    check = GradientCheck(trainer)
    trainer.train()
    assert len(check.gaps) == len(settings)
    return check.gaps


def distinct_tokens(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def test_a_plan_covers_the_micro_batches_within_the_memory_of_one():
    rng = random.Random(0)
    for _ in range(200):
        size, count = rng.randint(1, 3), rng.randint(1, 6)
        rows = [rng.choices([1, 256], [5, 1], k=rng.randint(1, 9)) for _ in range(size * count)]
        needed = [rng.random() < 0.5 for _ in range(count)]
        plan = plan_passes(rows, size, needed)
        assert [index for run, _ in plan for index in run] == list(range(count))
        for run, needs_gradient in plan:
            start, stop = run.start * size, run.stop * size
            tokens = distinct_tokens(rows[start:stop])
            assert PrefixCounter(rows).tokens(start, stop) == tokens <= size * max(map(len, rows))
            assert needs_gradient == any(needed[run.start : run.stop])


@pytest.mark.parametrize(("prompt", "size", "passes"), [(256, 4, 2), (256, 2, 4), (512, 2, 2), (1, 2, 8)])
def test_a_group_is_one_pass_where_its_tree_fits(prompt, size, passes):
    rows = [[group] * prompt + [10 + index] * 64 for group in range(2) for index in range(8)]
    plan = plan_passes(rows, size, [True] * (16 // size))
    assert len(plan) == passes
    assert 8 // size in [run.start for run, _ in plan]  # No pass holds part of each group.


def test_every_loss_type_has_the_gradient_of_trls_order(build):
    """Each is used twice on one generation, and so both with a ratio of 1 and without."""
    losses = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
    trainer = build({"num_iterations": 2, "beta": 0.1, "entropy_coef": 0.05, "epsilon": 0.02})
    assert max(gaps_with(trainer, [{"loss_type": loss} for loss in losses for _ in range(2)])) < ROUNDING
    assert any(logged(trainer, "clip_ratio/region_mean"))


def test_without_its_corrections_regrouping_would_change_the_gradient(build, monkeypatch):
    trainer = build({"entropy_coef": 1.0})
    plain = {"loss_type": "dapo", "entropy_coef": 0.0, "top_entropy_quantile": 1.0}
    cases = [
        plain | case for case in ({"loss_type": "bnpo"}, {"entropy_coef": 1}, {"top_entropy_quantile": 0.3})
    ]
    assert max(gaps_with(trainer, cases)) < ROUNDING
    monkeypatch.setattr(MicroBatch, "rescale", lambda *_: None)
    monkeypatch.setattr(GRPOTrainer, "_rows_are_independent", lambda _: True)
    assert min(gaps_with(build({"entropy_coef": 1.0}), cases)) > 100 * ROUNDING


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (GRPOTrainer, {"steps_per_generation": 8, "importance_sampling_level": "sequence"}),
        # An epoch has 12 micro-steps, so its last step is short, and steps straddle generations.
        (GRPOTrainer, {"steps_per_generation": 4, "gradient_accumulation_steps": 5, "max_steps": 4}),
        (RLOOTrainer, {"steps_per_generation": 4, "gradient_accumulation_steps": 3, "num_iterations": 2}),
    ],
    ids=["several steps on a generation", "uneven steps", "rloo"],
)
def test_steps_that_are_not_generations_have_the_gradient_of_trls_order(build, kind, config):
    own = {"loss_type": "bnpo", "mask_truncated_completions": True} if kind is GRPOTrainer else {}
    trainer = build(config | own, kind=kind)
    assert max(gaps_with(trainer, [{}] * trainer.args.max_steps)) < ROUNDING


def test_the_balancing_loss_keeps_trls_micro_batches_within_a_shared_pass(build, tmp_path):
    folder = write_family(
        tmp_path / "model", "qwen3_moe", tokenizer=True, architectures=["Qwen3MoeForCausalLM"]
    )
    trainer = build({"router_aux_loss_coef": 1.0, "gradient_accumulation_steps": 2}, model=folder)
    passes = watch_passes(trainer)
    assert max(gaps_with(trainer, [{}])) < ROUNDING
    assert (4, 1, True) in passes


def test_the_balancing_loss_reads_only_the_prompt_of_a_masked_row(build, tmp_path):
    folder = write_family(
        tmp_path / "model", "qwen3_moe", tokenizer=True, architectures=["Qwen3MoeForCausalLM"]
    )
    config = {"router_aux_loss_coef": 1.0, "mask_truncated_completions": True, "max_steps": 1}
    config |= {"generation_kwargs": {"min_tokens": 6}, "gradient_accumulation_steps": 2}
    trainer = build(config, model=folder, dtype="float32")
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    trainer.train()
    inputs = trainer._buffered_inputs[0]
    assert not inputs["completion_mask"].any()
    expected = stock(inputs["prompt_ids"], inputs["prompt_mask"], output_router_logits=True).aux_loss
    assert logged(trainer, "aux_loss") == [pytest.approx(expected.item(), rel=ROUNDING)]


def test_a_subclass_with_its_own_loss_gets_trls_micro_batches_and_the_same_adaptive_entropy(build):
    class Own(GRPOTrainer):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, inputs)

    config = {"max_steps": 1, "use_adaptive_entropy": True, "entropy_target": 100.0, "entropy_coef": 0.01}
    own, plain = build(config, kind=Own), build(config)
    own_passes, plain_passes = watch_passes(own), watch_passes(plain)
    own.train()
    plain.train()
    assert [rows for rows, _, _ in own_passes] == [2] * 4 and len(plain_passes) == 2
    assert own.entropy_coef == plain.entropy_coef > 0.01
    assert own._last_world_entropy == pytest.approx(plain._last_world_entropy, rel=ROUNDING)


@pytest.mark.parametrize(
    ("kind", "adapter"), [(GRPOTrainer, LoraConfig(target_modules="all-linear")), (RLOOTrainer, None)]
)
def test_a_group_takes_one_pass_for_the_loss_one_for_the_reference_and_none_for_old_logprobs(
    build, kind, adapter
):
    trainer = build({"beta": 0.1, "num_iterations": 2, "max_steps": 3}, kind=kind, peft_config=adapter)
    passes = watch_passes(trainer)
    trainer.train()
    assert Counter(passes) == {(4, 1, True): 3 * 2, (4, 1, False): 2 * 2}
    assert logged(trainer, "kl")[0] == 0 and logged(trainer, "kl")[-1] != 0


def test_old_logprobs_are_computed_for_samples_of_other_weights(build):
    def rollout(prompts, trainer):
        samples[:] = samples or trainer.sample(prompts)
        return trainer.rollout_output(samples)

    samples = []
    trainer = build({"num_iterations": 2, "epsilon": 0.0}, rollout_func=rollout)
    passes = watch_passes(trainer)
    trainer.train()
    assert [has_gradient for _, _, has_gradient in passes] == [True] * 4 + [False] * 2 + [True] * 2
    assert [share > 0 for share in logged(trainer, "clip_ratio/region_mean")] == [False, True, False]


def test_a_group_with_equal_rewards_takes_no_backward_pass(build):
    rewards = iter([[0, 1, 2, 3, 1, 1, 1, 1], [1] * 8])
    trainer = build({"max_steps": 2}, reward=lambda **_: next(rewards))
    check = GradientCheck(trainer)
    passes = watch_passes(trainer)
    trainer.train()
    assert [has_gradient for rows, _, has_gradient in passes if rows == 4] == [False, True] * 2
    assert check.gaps[0] < ROUNDING
    assert all(entropy > 0 for entropy in logged(trainer, "entropy"))


def test_weights_are_sent_once_unless_they_or_the_engines_change(build, monkeypatch):
    config = {"max_steps": 2, "steps_per_generation": 2, "per_device_eval_batch_size": 4}
    trainer = build(
        config, eval_dataset=LONG.select(range(2)), peft_config=LoraConfig(target_modules="all-linear")
    )
    syncs = watch_syncs(trainer, monkeypatch)
    trainer.train()
    assert syncs == ["1", "2"]  # There were four generations. The constructor sent step 0.
    trainer.evaluate()

    def syncs_of_an_evaluation():
        syncs.clear()
        assert trainer.evaluate()["eval_trueroll/exact_fraction"] == 1
        return len(syncs)

    assert syncs_of_an_evaluation() == 0
    weight = next(parameter for parameter in trainer.model.parameters() if parameter.requires_grad)
    weight.data[0] = weight.data[0].flip(0)  # torch counts no write through `data`.
    assert syncs_of_an_evaluation() == 1
    weight.data.neg_()  # An even number of sign bits would cancel in a sum that wraps around.
    assert syncs_of_an_evaluation() == 1
    trainer.engine.update_weights(trainer.model.config.name_or_path)
    assert syncs_of_an_evaluation() == 1
    with trainer.model.disable_adapter():
        assert syncs_of_an_evaluation() == 1


def test_a_loss_that_is_replaced_on_the_trainer_itself_gets_its_own_inputs(build):
    trainer = build({"max_steps": 1})
    compute_loss = trainer.compute_loss

    def without_advantages(model, inputs, **options):
        return compute_loss(model, inputs | {"advantages": inputs["advantages"] * 0}, **options)

    trainer.compute_loss = without_advantages
    trainer.train()
    assert logged(trainer, "grad_norm") == [0]


def test_a_subclass_that_leaves_out_a_micro_step_loses_only_that_micro_batch(build):
    class Skipping(GRPOTrainer):
        def training_step(self, model, inputs, num_items_in_batch):
            if self._step == 1:
                self._step += 1
                return torch.zeros(())
            return super().training_step(model, inputs, num_items_in_batch)

    trainer = build({"max_steps": 1}, kind=Skipping)
    passes = watch_passes(trainer)
    trainer.train()
    assert sum(rows for rows, _, has_gradient in passes if has_gradient) == 6
