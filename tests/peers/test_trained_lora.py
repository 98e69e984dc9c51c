"""LoRA steps on trained weights have an importance ratio of exactly 1. It downloads both models."""

import os
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.training import NUCLEUS, load, same_bits
from trueroll import Engine
from trueroll.train import ExactPolicy, RolloutBatch, mismatch

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MODELS = {
    "ibm-granite/granite-3.1-1b-a400m-instruct": {
        "target_modules": ATTENTION,
        "target_parameters": ["router.weight", "experts.gate_up_proj", "experts.down_proj"],
    },
    "allenai/OLMo-2-0425-1B-Instruct": {"target_modules": "all-linear"},
}


@pytest.mark.skipif(not os.environ.get("TRUEROLL_TRAINED_MODELS"), reason="set TRUEROLL_TRAINED_MODELS")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", MODELS)
def test_the_ratio_is_one_before_and_after_a_lora_step(name):
    torch.manual_seed(0)
    model = get_peft_model(load(name, torch.bfloat16), LoraConfig(r=4, **MODELS[name]))
    policy = ExactPolicy(model)
    optimiser = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], 1e-4)
    params = replace(NUCLEUS, n=2, max_tokens=8, temperature=1)
    with Engine(name, max_model_len=256) as engine:
        before = engine.info.fingerprint
        for step in range(2):
            batch = RolloutBatch.from_samples(engine.generate("My favourite word is", params), params)
            logprobs = policy(batch).logprobs
            found = mismatch(logprobs, batch)
            assert same_bits(logprobs, batch.logprobs)
            assert found.min_ratio == found.max_ratio == 1
            if step == 0:
                (-logprobs.sum()).backward()
                optimiser.step()
                policy.sync(engine)
                assert engine.info.fingerprint != before
