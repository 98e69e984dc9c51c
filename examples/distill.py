"""On-policy distillation: SmolLM2-135M samples, and learns what SmolLM2-360M would have said in its place.

python examples/distill.py [--model MODEL] [--teacher MODEL] [--steps 10]
"""

import argparse
from dataclasses import replace

import torch
from transformers import AutoModelForCausalLM

from trueroll import Engine, SamplingParams
from trueroll.train import ExactPolicy, RolloutBatch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="with MODEL's tokenizer")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=3e-5)
args = parser.parse_args()

PROMPTS = [[{"role": "user", "content": f"What is {thing}?"}] for thing in ("a cat", "rain", "a prime")]
# There is no top_k or top_p, since an id outside a token's mask has a logprob of -inf.
PARAMS = SamplingParams(n=4, max_tokens=16, logprobs=16)

engine = Engine(args.model)
student = ExactPolicy(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
teacher = ExactPolicy(AutoModelForCausalLM.from_pretrained(args.teacher).requires_grad_(False))
optimiser = torch.optim.Adam(student.parameters(), lr=args.lr, fused=True)


def likeliest(samples, batch):
    """The student's likeliest ids as [sequences, tokens, k], and the sampler's logprobs of them."""
    tops = [alternatives.top for sample in samples for alternatives in sample.alternatives]
    ids = batch.input_ids.new_zeros(*batch.input_ids.shape, PARAMS.logprobs)
    ids[batch.loss_mask] = torch.tensor([[candidate.token_id for candidate in top] for top in tops])
    return ids, torch.tensor([[candidate.logprob for candidate in top] for top in tops])


def with_rest(logprobs):
    """One more column holds the probability of all other ids, so that each row is a distribution."""
    rest = (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=1e-6)
    return torch.cat([logprobs, rest.log()], -1)


for step in range(args.steps):
    samples = engine.generate(PROMPTS, replace(PARAMS, seed=step))
    batch = RolloutBatch.from_samples(samples, PARAMS)
    ids, sampler_logprobs = likeliest(samples, batch)

    student_logprobs = student(batch, token_ids=ids).token_logprobs[batch.loss_mask]
    assert torch.equal(student_logprobs, sampler_logprobs)  # The ids that were not drawn are exact too.
    teacher_logprobs = teacher(batch, token_ids=ids).token_logprobs[batch.loss_mask]

    log_p, log_q = with_rest(student_logprobs), with_rest(teacher_logprobs)
    kl = (log_p.exp() * (log_p - log_q)).sum(-1).mean()  # The reverse KL: KL(student, teacher).
    optimiser.zero_grad()
    kl.backward()
    optimiser.step()

    student.sync(engine, version=str(step + 1))
    print(f"step {step:3}  KL {kl.item():.4f}", flush=True)
engine.close()
