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
from collections import defaultdict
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
            policy = ExactPolicy(load(**options).requires_grad_(False))  # Frozen, so it keeps its dtype.
            (seconds,) = medians(rounds, lambda policy=policy: policy.sync(engine))
            print(f"  {name:10} {seconds * 1e3:6.0f} ms  {seconds / step:5.1f} steps")


def whole_softmax(logits, batch):
    scaled = logits[:, :-1].float() / batch.temperatures[:, 1:, None]
    logprobs = scaled.log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0]
    return torch.nn.functional.pad(logprobs, (1, 0))


def stock_logprobs(model, batch):
    return replay_logits(model(**batch.model_inputs(model)).logits, batch).logprobs


def backward(logprobs, batch):
    signs = torch.tensor([1, -1]).repeat(len(batch))[batch.sequence_ids]
    (logprobs * signs)[batch.loss_mask].mean().backward()


def passes(quick):
    """The engine's prefill and the policy's forward pass, on the same number of fresh ids."""
    length, rounds = (16, 1) if quick else (1024, 7)
    policy, rng = ExactPolicy(load().train()), np.random.default_rng(0)
    last = torch.arange(length + 1)[None] == length  # Like a prefill, it computes one token's logits.

    def forward(with_gradients):
        with torch.set_grad_enabled(with_gradients):
            return policy.score(torch.from_numpy(rng.integers(100, 40_000, (1, length + 1))), loss_mask=last)

    with Engine(MODEL) as engine:
        prefill, *others = medians(
            rounds,
            lambda: engine.generate(rng.integers(100, 40_000, length).tolist(), SamplingParams(max_tokens=1)),
            lambda: forward(False),
            lambda: forward(True),
            lambda: forward(True).logprobs.sum().backward(),
        )
    print(f"The engine's prefill of {length} tokens takes {prefill:.2f} s. The exact policy:")
    for name, seconds in zip(("no gradients", "forward", "forward and backward"), others, strict=True):
        print(f"  {name:22} {seconds:5.2f} s  {seconds / prefill:5.2f} prefills")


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
    print(f"The output layer, both passes: {tokens} tokens, {vocab_size} x {width} weights, 50 ids a mask.")
    print(f"Peak memory includes the weights' gradient, {vocab_size * width * 4 / 1e6:.0f} MB:")
    for kind in ("dense", "chunked", "sparse"):  # Chunked is what a token without a mask gets.
        # A fork server's children do not inherit this process's peak.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            seconds, size = pool.apply(one_head, (kind, tokens, vocab_size, width, rounds))
        print(f"  {kind:8} {seconds:7.2f} s {size / 1e6:7.0f} MB")


def conversations(engine, step, count, length):
    """`count` replies, and as many conversations of two turns."""

    def sample(prompts, seed):
        params = replace(NUCLEUS, max_tokens=length, ignore_eos=False)
        return engine.generate(prompts, [replace(params, seed=seed + i) for i in range(len(prompts))])

    replies = sample([PROMPTS[(step + i) % len(PROMPTS)] for i in range(2 * count)], 100 * step)
    question = engine.tokenizer.encode("\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n")
    end = engine.tokenizer.eos_token_id
    closed = [[*s.prompt_token_ids, *s.token_ids, *[end] * (s.token_ids[-1] != end)] for s in replies[count:]]
    later = sample([ids + question for ids in closed], 100 * step + 50)
    entries = {"one turn": replies[:count], "two turns": list(zip(replies[count:], later, strict=True))}
    return {kind: RolloutBatch.from_samples(own, NUCLEUS, strict=False) for kind, own in entries.items()}


def report(name, found):
    tokens = [one.tokens for one in found]
    equal, gap, ratio = np.average([(m.exact_fraction, m.mean_gap, m.mean_ratio) for m in found], 0, tokens)
    low, high = min(one.min_ratio for one in found), max(one.max_ratio for one in found)
    print(
        f"  {name:46} {sum(tokens):4} tokens  equal {equal:6.1%}  mean gap {gap:.4f}  "
        f"ratio {ratio:.4f} ({low:.3f} to {high:.3f})"
    )


def compare_gradients(model, batch, when):
    def flat(logprobs):
        backward(logprobs, batch)
        values = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        model.zero_grad()
        return values

    reference = flat(stock_logprobs(model, batch))
    for dtype in ("float32", "bfloat16"):
        error = flat(ExactPolicy(model, dtype)(batch).logprobs) - reference
        distance = (error.square().sum() / reference.square().sum()).sqrt()
        print(
            f"  {when}, the {dtype} gradient's relative distance from float32 transformers': {distance:.2g}"
        )


def ratios(quick):
    """A run of real steps. Half of the sequences are pushed up, and the others down."""
    steps, count, length = (2, 2, 2) if quick else (6, 2, 24)
    for lora in (False, True):
        model, found = load(lora=lora), defaultdict(list)
        print(f"Trainer against sampler, {steps} steps on {'LoRA' if lora else 'all weights'}:")
        policy = ExactPolicy(model, "bfloat16")
        optimiser = torch.optim.AdamW(model.parameters(), 1e-4 if lora else 1e-5, fused=True)
        with Engine(MODEL, dtype="bfloat16") as engine:
            for step in range(steps):
                batches = conversations(engine, step, count, length)
                if not step:  # Only now do the master weights equal their bfloat16 roundings.
                    compare_gradients(model, batches["one turn"], "Before")
                for kind, batch in batches.items():
                    backward(logprobs := policy(batch).logprobs, batch)
                    found[f"{kind}: exact policy"].append(mismatch(logprobs, batch))
                    # torch's bfloat16 is too slow on many CPUs to run at every step.
                    for dtype in ["float32", "bfloat16"] if step == steps - 1 else ["float32"]:
                        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, dtype == "bfloat16"):
                            logits = model(**batch.model_inputs(model)).logits
                        name = f"{kind}: transformers {dtype}"
                        found[f"{name}, replay"].append(
                            mismatch(replay_logits(logits, batch).logprobs, batch)
                        )
                        found[f"{name}, no replay"].append(mismatch(whole_softmax(logits, batch), batch))
                optimiser.step()
                optimiser.zero_grad()
                policy.sync(engine)
        for name in sorted(found):
            report(name, found[name])
        compare_gradients(model, batches["one turn"], "After")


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
