"""PPO with a value head: teach SmolLM2-135M to be brief.

python examples/ppo.py [--model MODEL] [--steps 10]
"""

import argparse
from dataclasses import replace

import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from trueroll import Engine, SamplingParams
from trueroll.train import ExactPolicy, RolloutBatch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

PROMPTS = [[{"role": "user", "content": f"What is {thing}?"}] for thing in ("a cat", "rain", "a prime")]
PARAMS = SamplingParams(n=4, max_tokens=16, temperature=0.8, top_k=50, top_p=0.9)
EPOCHS, CLIP, GAE_LAMBDA = 2, 0.2, 0.95

engine = Engine(args.model)
policy = ExactPolicy(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
value_head = torch.nn.Linear(policy.config.hidden_size, 1, bias=False)
torch.nn.init.zeros_(value_head.weight)
optimiser = torch.optim.Adam(policy.parameters(), lr=1e-5, fused=True)
optimiser.add_param_group({"params": value_head.parameters(), "lr": 0.2 / policy.config.hidden_size})


def logprobs_and_values(batch):
    scores = policy(batch, hidden=True)
    # Token t was chosen in the state that ends with token t - 1, so the values move one place to the right.
    values = pad(value_head(scores.hidden)[:, :-1, 0], (1, 0))
    return scores.logprobs, values * batch.loss_mask


def estimate_advantages(batch, values):
    """Generalised advantage estimation with no discount. The reward comes with a sequence's last token."""
    errors = pad(values[:, 1:], (0, 1)) - values
    errors[torch.arange(len(batch)), batch.lengths - 1] += batch.rewards
    advantages = errors.clone()
    for t in reversed(range(errors.shape[1] - 1)):
        advantages[:, t] += GAE_LAMBDA * advantages[:, t + 1]
    return advantages


for step in range(args.steps):
    samples = engine.generate(PROMPTS, replace(PARAMS, seed=step))
    batch = RolloutBatch.from_samples(samples, PARAMS, [-len(sample.text) / 64 for sample in samples])
    sampled = batch.loss_mask

    for epoch in range(EPOCHS):
        logprobs, values = logprobs_and_values(batch)
        if epoch == 0:
            # The sampler's logprobs are the old policy's, so no pass is spent on computing them again.
            assert torch.equal(logprobs, batch.logprobs)
            advantages = estimate_advantages(batch, values.detach())[sampled]
            returns = advantages + values.detach()[sampled]
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

        ratios = (logprobs - batch.logprobs)[sampled].exp()
        policy_loss = -torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
        value_loss = (values[sampled] - returns).square().mean()
        optimiser.zero_grad()
        (policy_loss + 0.5 * value_loss).backward()
        optimiser.step()

    policy.sync(engine, version=str(step + 1))
    print(f"step {step:3}  reward {batch.rewards.mean():.3f}  value loss {value_loss.item():.4f}", flush=True)
engine.close()
