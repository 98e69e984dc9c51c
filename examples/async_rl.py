"""Async RL: `trueroll serve` samples half of the next batch while the trainer steps on this one.

python examples/async_rl.py [--model MODEL] [--steps 10]
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from threading import Thread
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM

from trueroll.train import ExactPolicy, RolloutBatch, importance_weights

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=10)
args = parser.parse_args()

QUESTIONS = ("What is a cat?", "What is rain?")
SETTINGS = {"model": args.model, "max_tokens": 16, "temperature": 0.8, "top_k": 50, "top_p": 0.9}
episode_numbers = count()


def wait_for_url(log):
    for line in log:
        if "Serving" in line:
            problems = (later for later in log if " INFO " not in later)
            Thread(target=sys.stderr.writelines, args=[problems], daemon=True).start()
            return line.split()[-1]
        sys.stderr.write(line)
    sys.exit("The server did not start.")


def post(url, body):
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def roll_out(url, number, question):
    """One episode, rewarded for brevity. Its rows hold the ids, logprobs, masks and weight versions."""
    chat = SETTINGS | {"messages": [{"role": "user", "content": question}], "seed": number}
    reply = post(f"{url}/episodes/{number}/v1/chat/completions", chat)["choices"][0]["message"]["content"]
    return post(f"{url}/episodes/{number}/close", {"reward": -len(reply or ""), "group": question})["rows"]


def start_half_batch(agents, url):
    return [agents.submit(roll_out, url, next(episode_numbers), question) for question in QUESTIONS * 2]


with ExitStack() as stack:
    command = [sys.executable, "-m", "trueroll", "serve", args.model, "--port=0"]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    stack.callback(server.wait)
    stack.callback(server.terminate)
    policy = ExactPolicy(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
    optimiser = torch.optim.Adam(policy.parameters(), lr=1e-5, fused=True)
    url = wait_for_url(server.stderr)
    agents = stack.enter_context(ThreadPoolExecutor(4 * len(QUESTIONS)))

    policy.sync(url, version="0")  # The server's first label is "default", which is no number.
    running = start_half_batch(agents, url)
    for step in range(args.steps):
        running += start_half_batch(agents, url)  # This half starts late, which bounds the stale share.
        batch = RolloutBatch.from_rollouts(row for episode in running for row in episode.result())
        running = start_half_batch(agents, url) if step + 1 < args.steps else []

        logprobs = policy(batch).logprobs
        staleness = step - batch.weight_versions
        fresh, stale = staleness == 0, staleness > 0
        assert torch.equal(logprobs[fresh], batch.logprobs[fresh])  # Only the stale tokens need a correction.
        weights = torch.where(stale, importance_weights(logprobs, batch, cap=2.0), 1)
        advantages = batch.advantages(normalize=True)[batch.sequence_ids]
        optimiser.zero_grad()
        (-weights * advantages * logprobs)[batch.loss_mask].mean().backward()
        optimiser.step()

        # Samples that are still running go on under the new weights, so their later tokens are fresh.
        policy.sync(url, version=str(step + 1))
        counts = f"fresh {fresh.sum()}  stale {stale.sum()}  inexact {(logprobs != batch.logprobs).sum()}"
        print(f"step {step:3}  reward {batch.rewards.mean():.1f}  {counts}", flush=True)
