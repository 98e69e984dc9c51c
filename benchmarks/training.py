"""The trainer's costs, and how far stock transformers lies from the sampler.

    python benchmarks/training.py [--quick] [update] [pass] [head] [ratios]

`ratios` times nothing. Each output layer in `head` runs in a process of its own, for its peak memory.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from trueroll import Engine, Sample, SamplingParams
from trueroll.core import Mask
from trueroll.train import ExactPolicy, RolloutBatch, mismatch, replay_hidden, replay_logits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUCLEUS = SamplingParams(top_k=50, top_p=0.9, temperature=0.8, seed=0, ignore_eos=True)
TOPICS = ["rain", "a lighthouse", "prime numbers", "bread", "the moon", "a violin", "bees", "trains"]
PROMPTS = [[{"role": "user", "content": f"Write a few lines about {topic}."}] for topic in TOPICS]


def medians(rounds, *jobs):
    """Each job's median seconds. They take turns, after one round of warming up."""
    times = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, own in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def load(dtype=torch.float32, lora=False):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    if not lora:
        return model
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))


def update(quick):
    steps, rounds = (4, 1) if quick else (64, 5)
    with Engine(MODEL) as engine:
        params = replace(NUCLEUS, n=4, max_tokens=1)
        first, whole = medians(
            rounds,
            lambda: engine.generate(PROMPTS, params),
            lambda: engine.generate(PROMPTS, replace(params, max_tokens=1 + steps)),
        )
        step = (whole - first) / steps
        print(f"A decode step at batch 32 takes {step * 1e3:.1f} ms. An update from memory:")
        for name, options in {
            "float32": {},
            "bfloat16": {"dtype": torch.bfloat16},
            "LoRA": {"lora": True},
        }.items():
            policy = ExactPolicy(load(**options))
            (seconds,) = medians(rounds, lambda policy=policy: policy.sync(engine))
            print(f"  {name:10} {seconds * 1e3:6.0f} ms  {seconds / step:5.1f} steps")


def stock_logprobs(model, batch, replay=True):
    """As trainers usually get them: all logits, then a softmax over the mask or the whole vocabulary."""
    logits = model(**batch.model_inputs()).logits
    if replay:
        return replay_logits(logits, batch).logprobs
    scaled = logits[:, :-1].float() / batch.temperatures[:, 1:, None]
    return torch.nn.functional.pad(
        scaled.log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0], (1, 0)
    )


def gradient(model, logprobs, batch):
    model.zero_grad()
    signs = torch.tensor([1, -1]).repeat(len(batch))[batch.sequence_ids]
    (logprobs * signs)[batch.loss_mask].mean().backward()


def passes(quick):
    count, length, rounds = (2, 8, 1) if quick else (8, 96, 3)
    whole = replace(NUCLEUS, top_k=0, top_p=1)
    prompts = [list(range(1000 + 32 * i, 1032 + 32 * i)) for i in range(count)]  # Equal lengths: no padding.
    print(f"Forward and backward, {count} x (32 + {length}) tokens, against float32 transformers:")
    cases = [("bfloat16", NUCLEUS, False), ("bfloat16", whole, False), ("bfloat16", NUCLEUS, True)]
    for dtype, params, lora in [*cases, ("float32", NUCLEUS, False), ("float32", whole, False)]:
        with Engine(MODEL, dtype=dtype) as engine:
            batch = RolloutBatch.from_samples(
                engine.generate(prompts, replace(params, max_tokens=length)), params
            )
        model = load(lora=lora).train()
        policy = ExactPolicy(model, dtype)
        ours, theirs = medians(
            rounds,
            lambda m=model, b=batch, p=policy: gradient(m, p(b).logprobs, b),
            lambda m=model, b=batch: gradient(m, stock_logprobs(m, b, replay=False), b),
        )
        name = f"{dtype}, {'masks' if params.top_k else 'no filter'}{', LoRA' * lora}"
        print(f"  {name:24} exact {ours:6.2f} s  stock {theirs:6.2f} s  {ours / theirs:5.2f}x")


def one_head(kind, tokens, vocab_size, width, rounds):
    rng = np.random.default_rng(0)
    masks = [np.unique(rng.integers(vocab_size, size=50)) for _ in range(tokens)]
    sample = Sample(
        prompt_token_ids=[0],
        token_ids=[int(mask[0]) for mask in masks],
        logprobs=[0.0] * tokens,
        logprobs_mode="processed_logprobs",
        mask=Mask.from_rows(masks) if kind == "sparse" else None,
    )
    batch = RolloutBatch.from_samples([sample], SamplingParams())
    hidden = torch.randn(1, tokens + 1, width, requires_grad=True)
    weight = torch.empty(vocab_size, width).normal_(std=0.02).requires_grad_()

    def run():
        hidden.grad = weight.grad = None
        if kind == "dense":
            loss = torch.nn.functional.cross_entropy(hidden[0, :-1] @ weight.T, batch.input_ids[0, 1:])
        else:
            loss = replay_hidden(hidden, weight, batch).logprobs.mean()
        loss.backward()

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    before = peak()
    return *medians(rounds, run), peak() - before


def head(quick):
    tokens, vocab_size, width, rounds = (128, 150_000, 32, 1) if quick else (2048, 150_000, 896, 2)
    print(
        f"The output layer, forward and backward: {tokens} tokens, {vocab_size} x {width} weights, 50 ids a mask."
    )
    print(f"Peak memory includes the weights' gradient, {vocab_size * width * 4 / 1e6:.0f} MB:")
    for kind in ("dense", "chunked", "sparse"):  # Chunked is what a token without a mask gets.
        # A fork server's children do not inherit this process's peak.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            seconds, size = pool.apply(one_head, (kind, tokens, vocab_size, width, rounds))
        print(f"  {kind:8} {seconds:7.2f} s {size / 1e6:7.0f} MB")


def ratios(quick):
    """After two optimiser steps, so that the master weights are no longer bfloat16 values."""
    params = replace(NUCLEUS, max_tokens=4 if quick else 48)
    model, prompts = load(), PROMPTS[: 2 if quick else None]
    policy, optimiser = ExactPolicy(model), torch.optim.AdamW(model.parameters(), 1e-6, fused=True)
    with Engine(MODEL) as engine:
        for step in range(3):
            samples = engine.generate(
                prompts, [replace(params, seed=8 * step + i) for i in range(len(prompts))]
            )
            batch = RolloutBatch.from_samples(samples, params)
            gradient(model, logprobs := policy(batch).logprobs, batch)
            if step < 2:
                optimiser.step()
                policy.sync(engine)

    def report(name, logprobs):
        found = mismatch(logprobs, batch)
        print(
            f"  {name:36} equal {found.exact_fraction:6.1%}  mean gap {found.mean_gap:.4f}  "
            f"ratio {found.mean_ratio:.4f} ({found.min_ratio:.3f} to {found.max_ratio:.3f})"
        )

    def flat_gradient(logprobs):
        gradient(model, logprobs, batch)
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    print(f"Trainer against sampler, {int(batch.loss_mask.sum())} tokens:")
    report("exact policy", logprobs)
    gradients = {"exact, bfloat16": torch.cat([p.grad.flatten() for p in model.parameters()])}
    gradients["exact, float32"] = flat_gradient(ExactPolicy(model, "float32")(batch).logprobs)
    for name, autocast in (("float32", False), ("bfloat16", True)):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            with torch.no_grad():
                report(f"transformers {name}, no replay", stock_logprobs(model, batch, replay=False))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            report(f"transformers {name}, mask replay", logprobs := stock_logprobs(model, batch))
        gradients[f"transformers, {name}"] = flat_gradient(logprobs)
    reference = gradients.pop("transformers, float32")
    print("The gradient's relative distance from float32 transformers':")
    for name, values in gradients.items():
        print(f"  {name:24} {((values - reference).square().sum() / reference.square().sum()).sqrt():.2g}")


if __name__ == "__main__":
    parts = {"update": update, "pass": passes, "head": head, "ratios": ratios}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in args.parts or parts:
        parts[name](args.quick)
