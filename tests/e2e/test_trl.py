"""TRL's own training loop, through the subclass. It overrides private methods, so this pins the release."""

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer

from tests.support.families import write_family
from tests.support.served import serving
from trueroll import Engine
from trueroll.core import BackendError, DataError, ModelError, Request, RequestError, SamplingParams
from trueroll.sampling.vllm_slots import SlotProcessor
from trueroll.train import GRPOTrainer
from trueroll.train.generation_kwargs import sampling_settings
from trueroll.train.remote import RemoteEngine

PROMPTS = ["Hi", "Name a colour that you like.", "Count to 3.", "Why?"]
DATA = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in PROMPTS])


@pytest.fixture
def build(tiny_chat_model, tmp_path, monkeypatch):
    """A trainer, and the completions that its reward function is shown."""
    monkeypatch.setenv("CI", "1")  # TRL then sends no usage report.
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trainers = []

    def build(config=(), model=tiny_chat_model, **options):
        seen = []

        def even(completion_ids, **_):
            seen.append(completion_ids)
            return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]

        settings = {
            "use_cpu": True,
            "max_steps": 3,
            "per_device_train_batch_size": 4,
            "num_generations": 2,
            "max_completion_length": 6,
            "learning_rate": 1e-2,
            "temperature": 0.8,
            "top_k": 50,
            "top_p": 0.9,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        args = trl.GRPOConfig(tmp_path, **settings | dict(config))
        trainers.append(GRPOTrainer(model, even, args, DATA, **options))
        return trainers[-1], seen

    yield build
    for trainer in trainers:
        trainer.engine.close()


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def train_exactly(trainer, checks=3):
    before = trainer.engine.info.fingerprint
    trainer.train()
    assert logged(trainer, "trueroll/exact_fraction") == [1] * checks
    assert all(norm > 0 for norm in logged(trainer, "grad_norm"))
    assert trainer.engine.info.fingerprint != before


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_every_step_is_exact_with_a_reference_model_and_penalties(build, lora):
    config = {
        "beta": 0.1,
        "repetition_penalty": 1.2,
        "generation_kwargs": {"logit_bias": {2: 6}, "min_tokens": 2},
    }
    adapter = LoraConfig(target_modules="all-linear") if lora else None
    trainer, _ = build(config, peft_config=adapter, dtype="int16")
    assert trainer.engine.info.dtype == "int16"
    train_exactly(trainer)
    first, *later = logged(trainer, "kl")
    assert first == 0 and all(kl > 0 for kl in later)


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
    config |= {"eval_strategy": "steps", "eval_steps": 3, "per_device_eval_batch_size": 4}
    trainer, _ = build(config, eval_dataset=DATA)
    train_exactly(trainer, checks=2)  # The other steps reuse a generation after an update.
    assert set(logged(trainer, "eval_trueroll/exact_fraction")) == {1}
    clipped = [share > 0 for share in logged(trainer, "clip_ratio/region_mean")]
    assert clipped == [False, True, False, True]


def test_one_seed_gives_one_run_even_through_a_checkpoint(build, tmp_path):
    ordered = {"shuffle_dataset": False}  # On resuming, TRL shuffles a later epoch as it did the first.
    whole, seen = build(ordered | {"save_strategy": "steps", "save_steps": 2})
    whole.train()
    resumed, again = build(ordered)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert again == seen[2:]
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    other, different = build(ordered | {"seed": 7, "max_steps": 1})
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


def test_a_server_that_samples_from_other_weights_or_edits_logits_is_refused(tiny_chat_model):
    def connect(server):
        return RemoteEngine(server.url, str(tiny_chat_model), needs_text=False, timeout=60)

    requests = [Request([1, 5], SamplingParams(max_tokens=2, top_k=3, logprobs_mode="processed_logprobs"))]
    with Engine(tiny_chat_model, threads=1) as engine, serving(engine, return_sampling_mask=True) as server:
        remote = connect(server)
        remote.weight_version = "default"
        assert len(remote.generate(requests)) == 1
        server.post("/update_weight_version", {"new_version": "theirs"})
        with pytest.raises(BackendError, match="'theirs', and was last sent 'default'"):
            remote.generate(requests)
    with (
        Engine(tiny_chat_model, threads=1, logits_processors=[Unchanged]) as engine,
        serving(engine, return_sampling_mask=True) as server,
        pytest.raises(RequestError, match="logits processors"),
    ):
        connect(server)


class Unchanged(SlotProcessor):
    def apply(self, logits, ctx):
        return logits


def test_truncated_completions_may_all_be_masked(build):
    trainer, _ = build({"mask_truncated_completions": True, "max_steps": 1})
    trainer.train()
    assert logged(trainer, "grad_norm") == [0]


def test_what_would_not_be_exact_is_refused(build, tiny_chat_model):
    with (
        Engine(tiny_chat_model, threads=1, skip_tokenizer_init=True) as engine,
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
