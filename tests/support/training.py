"""What the trainer's tests share."""

from dataclasses import replace
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.engines import device_for
from tests.support.versions import skip_if_redefined
from trueroll import Engine, SamplingParams
from trueroll.devices.choice import open_device
from trueroll.train import ExactPolicy, replay_hidden

NUCLEUS = SamplingParams(top_k=50, top_p=0.9, temperature=0.8, max_tokens=12, seed=1, ignore_eos=True)
PROMPTS = [list(range(3, 8)), list(range(10, 80)), [9], list(range(100, 133))]
PENALTIES = {
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.7,
    "presence_penalty": -1.9,
    "logit_bias": {5: 4.5, 11: 3.3, 150: 5.1, 7: -100},
}
SETTINGS = {
    "nucleus": NUCLEUS,
    "whole": replace(NUCLEUS, top_k=0, top_p=1),
    "greedy": replace(NUCLEUS, temperature=0),
    "min_p": replace(NUCLEUS, top_k=0, top_p=1, min_p=0.05, temperature=1.7),
    "allowed": replace(NUCLEUS, top_k=0, top_p=1, allowed_token_ids=[4, 5, 11, 200], **PENALTIES),
    "penalties": replace(NUCLEUS, **PENALTIES),
    "sglang": replace(NUCLEUS, convention="sglang", **PENALTIES),
    "whole penalties": replace(NUCLEUS, top_k=0, top_p=1, min_tokens=5, stop_token_ids=[150], **PENALTIES),
    "whole sglang": replace(NUCLEUS, top_k=0, top_p=1, min_tokens=5, convention="sglang", **PENALTIES),
}
LAYOUTS = {"right": {}, "left": {"padding_side": "left", "pad_token_id": 2}, "packed": {"packed": True}}


def load(folder, dtype=torch.float32, **options):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)
    skip_if_redefined(model.config.model_type)
    return model


def load_with_tower(folder, dtype=torch.float32):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)


def policies_on(device):
    """Under Triton's interpreter a GPU's tensors stay on the host, so a policy must be told."""
    return mock.patch("trueroll.train.policy.open_device", lambda _, kernels: open_device(device, kernels))


def placed_policy(model, dtype, threads=1):
    """On pytest's --device."""
    device = device_for(dtype)
    model = model.to(device) if torch.cuda.is_available() else model
    with policies_on(device):
        return ExactPolicy(model, dtype, threads=threads)


def stock_scores(model, batch):
    """transformers' own forward pass, with the masks replayed."""
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    return replay_hidden(
        base.model(**batch.model_inputs(model)).last_hidden_state, base.lm_head.weight, batch
    )


def converse(engine, prompts, params, turns=2):
    """Each sample's turns, with a few ids from the environment between them."""
    conversations = [[sample] for sample in engine.generate(prompts, params)]
    for _ in range(turns - 1):
        longer = [[*c[-1].prompt_token_ids, *c[-1].token_ids, 198, 1, 198] for c in conversations]
        for conversation, sample in zip(
            conversations, engine.generate(longer, replace(params, n=1)), strict=True
        ):
            conversation.append(sample)
    return conversations


def same_bits(a, b):
    return torch.equal(a.detach().cpu().view(torch.int32), b.detach().cpu().view(torch.int32))


def start(folder, dtype="int16", **flags):
    return Engine(folder, device=device_for(dtype), dtype=dtype, threads=1, skip_tokenizer_init=True, **flags)


def with_lora(model, **options):
    torch.manual_seed(0)
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    return get_peft_model(model, LoraConfig(**options))


def gradients(model, scores):
    model.zero_grad()
    generator = torch.Generator().manual_seed(0)
    sum((values * torch.randn(values.shape, generator=generator)).sum() for values in scores).backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}
