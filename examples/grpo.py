"""GRPO in a plain loop: teach SmolLM2-135M to answer a question about a sentence in one word.

python examples/grpo.py [--steps 18] [--lora] [--out FOLDER]
"""

import argparse
import random
import re
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trueroll import Engine, SamplingParams
from trueroll.train import ExactPolicy, RolloutBatch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=18)
parser.add_argument("--tasks", type=int, default=6, help="tasks per step")
parser.add_argument("--held-out", type=int, default=60, help="tasks per evaluation")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--lora", action="store_true", help="train an adapter instead of all weights")
parser.add_argument("--out", help="folder to save the result in")
args = parser.parse_args()

GROUP = 4
PARAMS = SamplingParams(n=GROUP, max_tokens=10, stop=["\n"], temperature=0.8, top_k=50, top_p=0.9)
# Who, which colour and where. Evaluation uses words that training never sees.
TRAINING = ("Tom Ann Sam Eva Ben Mia Leo Amy", "red blue green black pink", "park shop school garden office")
HELD_OUT = ("Max Lucy Paul Kate", "white yellow brown purple", "kitchen library forest station")
QUESTIONS = ("Who saw it?", "What colour was it?", "Where was it?")

rng = random.Random(args.seed)
torch.manual_seed(args.seed)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
engine = Engine(args.model)
policy = ExactPolicy(model)
optimiser = torch.optim.AdamW(policy.parameters(), lr=1e-3 if args.lora else 1e-4, weight_decay=0, fused=True)


def new_task(words):
    facts = who, colour, place = [rng.choice(kind.split()) for kind in words]
    question, answer = rng.choice(list(zip(QUESTIONS, facts, strict=True)))
    return f"{who} saw a {colour} hat in the {place}.\nQ: {question}\nA:", answer


def reward(reply, answer):
    """The F1 score of the reply's words: 1 for the answer alone, less among others, 0 without it."""
    words = re.findall(r"\w+", reply.lower())
    return 2 * (answer.lower() in words) / (len(words) + 1)


def roll_out(tasks, params, seed):
    each = [replace(params, seed=seed + place) for place in range(len(tasks))]
    samples = engine.generate([prompt for prompt, _ in tasks], each)
    rewards = [reward(sample.text, tasks[place // params.n][1]) for place, sample in enumerate(samples)]
    return samples, torch.tensor(rewards).view(-1, params.n)


def evaluate(step):
    samples, rewards = roll_out(held_out, replace(PARAMS, n=1), seed=0)
    print(f"step {step:3}  held-out reward {rewards.mean():.2f}  {[s.text for s in samples[:3]]}", flush=True)


held_out = [new_task(HELD_OUT) for _ in range(args.held_out)]
evaluate(0)
for step in range(1, args.steps + 1):
    tasks = [new_task(TRAINING) for _ in range(args.tasks)]
    samples, rewards = roll_out(tasks, PARAMS, seed=rng.getrandbits(62))
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()

    batch = RolloutBatch.from_samples(samples, PARAMS, packed=True)
    logprobs = policy(batch).logprobs
    assert torch.equal(logprobs, batch.logprobs)  # So the ratio is exactly 1, and there is nothing to clip.
    ratios = (logprobs - batch.logprobs).exp()
    loss = -(ratios * advantages[batch.sequence_ids])[batch.loss_mask].mean()

    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    policy.sync(engine, version=str(step))

    print(
        f"step {step:3}  training reward {rewards.mean():.2f}  weights {engine.info.fingerprint}", flush=True
    )
    if step % 2 == 0 or step == args.steps:
        evaluate(step)

if args.out:
    policy.save_pretrained(args.out)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.out)
engine.close()
