"""A policy on the GPU's kernels has the CPU engine's logprobs, and the CPU policy's gradients."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from tests.support.chat_models import write_tokenizer
from tests.support.engines import prompt, small_engine
from tests.support.families import family_folder
from tests.support.tiny import write_tiny_model
from tests.support.training import SETTINGS, load, policies_on, same_bits
from trueroll.core import RequestError
from trueroll.train import ExactPolicy, GRPOTrainer, RolloutBatch

MODELS = {
    "full": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "lora": {"model_type": "qwen3"},
}
PARAMS = [replace(SETTINGS[name], max_tokens=5) for name in ("penalties", "whole")]


def rollouts(engine):
    """The second sequence leaves the first inside its second page, and the third inside its first."""
    params = [*PARAMS, PARAMS[0]]
    return RolloutBatch.from_samples(engine.generate([prompt(68), prompt(66), prompt(3)], params), params)


def gpu_policy(model, device, dtype=None):
    with policies_on("cuda"):
        return ExactPolicy(model.to(device.torch_device), dtype, threads=1)


def assert_near_the_cpus(found, wanted):
    """bfloat16's unit roundoff is 2^-8, and a pass amplifies it. A missing term gives errors near 1."""
    errors = {name: float((found[name] - wanted[name]).norm() / wanted[name].norm()) for name in wanted}
    assert 2**-12 < max(errors.values()) < 2**-8 * 25, errors


def gradients(policy, scores):
    policy.zero_grad()
    (scores.logprobs.sum() + scores.entropy.sum()).backward()
    return {name: p.grad.to("cpu", copy=True) for name, p in policy.named_parameters() if p.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize("tuning", MODELS)
def test_a_step_keeps_the_cpu_engines_bits(tmp_path, device, tuning):
    folder = write_tiny_model(tmp_path, dtype=np.float32, **MODELS[tuning])
    model = load(folder)
    if tuning == "lora":
        torch.manual_seed(0)
        targets = ["embed_tokens", "q_proj", "down_proj", "lm_head"]
        model = get_peft_model(
            model, LoraConfig(r=3, lora_alpha=1, target_modules=targets, init_lora_weights=False)
        )
    with small_engine(folder, dtype="int16") as engine:
        on_cpu = ExactPolicy(model, "int16", threads=1)
        on_cpu.sync(engine)
        batch = rollouts(engine)
        wanted = gradients(on_cpu, on_cpu(batch))

        policy = gpu_policy(model, device)
        scores = policy(batch)
        assert same_bits(scores.logprobs, batch.logprobs)
        assert_near_the_cpus(gradients(policy, scores), wanted)

        torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], 1e-2).step()
        policy.sync(engine)
        later = rollouts(engine)
    assert not same_bits(later.logprobs, batch.logprobs)
    assert same_bits(policy(later).logprobs, later.logprobs)


@pytest.mark.slow
def test_experts_states_and_gates_keep_the_cpu_engines_bits(device):
    folder = family_folder("qwen3_next")
    model = load(folder)
    on_cpu = ExactPolicy(model, threads=1)
    with small_engine(folder, dtype="int16") as engine:
        batch = RolloutBatch.from_samples(engine.generate([prompt(4), prompt(2)], PARAMS), PARAMS)
    wanted = gradients(on_cpu, on_cpu(batch))
    policy = gpu_policy(model, device)
    scores = policy(batch)
    assert same_bits(scores.logprobs, batch.logprobs)
    found = gradients(policy, scores)
    errors = {name: float((found[name] - wanted[name]).norm() / wanted[name].norm()) for name in wanted}
    assert max(errors.values()) < 2**-8 * 25, errors


def test_releasing_the_kv_leaves_no_reference_to_it(tiny_model, device, monkeypatch):
    made, new_cache = weakref.WeakSet(), type(device).new_cache

    def noted(*arguments):
        made.add(cache := new_cache(*arguments))
        return cache

    monkeypatch.setattr(type(device), "new_cache", noted)
    with small_engine(tiny_model, device="cuda") as engine:
        engine.generate([5], replace(PARAMS[1], max_tokens=1))
        held = len(made)
        engine.release_kv()
        assert (held, len(made)) == (1, 0)


def test_other_dtypes_are_refused(tiny_model, device):
    with pytest.raises(RequestError, match="int16 for a model on a GPU"):
        gpu_policy(load(tiny_model), device, "bfloat16")


@pytest.mark.slow
def test_trl_shares_the_gpu_with_an_engine_that_gives_up_its_kv(tmp_path, device, monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then sends no usage report.
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # On a GPU, transformers would download kernels.
    folder = write_tiny_model(tmp_path / "model", vocab_size=300, num_hidden_layers=1)
    write_tokenizer(folder, "qwen2_5", pad_token="</s>")
    settings = {
        "per_device_train_batch_size": 2,
        "num_generations": 2,
        "max_completion_length": 2,
        "top_k": 9,
    }
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    on_host = device.torch_device.type == "cpu"
    args = trl.GRPOConfig(tmp_path, use_cpu=on_host, max_steps=1, learning_rate=1e-2, **settings, **quiet)
    with small_engine(folder, device="cuda", kv_cache_tokens=256) as engine, policies_on("cuda"):
        releases, release_kv = [], engine.release_kv
        monkeypatch.setattr(engine, "release_kv", lambda: releases.append(release_kv()))
        data = Dataset.from_dict({"prompt": ["Hi"]})
        trainer = GRPOTrainer(load(folder), lambda **_: [0.0, 1.0], args, data, engine=engine)
        before = engine.info.fingerprint
        trainer.train()
        assert trainer.state.log_history[-1]["trueroll/exact_fraction"] == 1
        assert len(releases) == 1 and engine.info.fingerprint != before
