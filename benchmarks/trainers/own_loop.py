"""A GRPO loop on trueroll, or on stock transformers. Both take one pass for each group."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM
from turns import LEARNING_RATE, TOP_K, TOP_P, Turns

_OBSERVATION = 100  # The tokens that an environment adds between two turns.


class Exact:
    def __init__(self, model, load):
        from trueroll import Engine, SamplingParams
        from trueroll.train import ExactPolicy, RolloutBatch

        self.load, self.batch_of = load, RolloutBatch.from_samples
        self.engine, self.policy = Engine(load.model, dtype="int16"), ExactPolicy(model, "int16")
        self.params = SamplingParams(max_tokens=load.new, top_k=TOP_K, top_p=TOP_P, ignore_eos=True)

    def generate(self, prompts, observations):
        first = self.engine.generate(prompts.tolist(), replace(self.params, n=self.load.n))
        episodes = [[sample] for sample in first]
        for added in observations.tolist():
            pairs = zip(episodes, added, strict=True)
            longer = [[*turns[-1].prompt_token_ids, *turns[-1].token_ids, *ids] for turns, ids in pairs]
            for turns, sample in zip(episodes, self.engine.generate(longer, self.params), strict=True):
                turns.append(sample)
        return episodes

    def logprobs(self, episodes):
        batch = self.batch_of(episodes, self.params)
        logprobs = self.policy(batch).logprobs
        assert torch.equal(logprobs, batch.logprobs)
        return logprobs

    def sync(self):
        self.policy.sync(self.engine)


class Stock:
    def __init__(self, model, load):
        self.model, self.load = model, load
        model.generation_config.eos_token_id = None
        self.autocast = torch.autocast("cpu", torch.bfloat16, load.precision == "bfloat16")

    @torch.no_grad()
    def generate(self, prompts, observations):
        settings = {"do_sample": True, "top_k": TOP_K, "top_p": TOP_P, "return_dict_in_generate": True}
        ids, cache, self.sampled = prompts.repeat_interleave(self.load.n, 0), None, []
        self.model.eval()
        for added in (ids[:, :0], *observations):
            ids = torch.cat([ids, added], 1)
            self.sampled += range(ids.shape[1], ids.shape[1] + self.load.new)
            inputs = {"attention_mask": torch.ones_like(ids), "past_key_values": cache}
            with self.autocast:
                result = self.model.generate(ids, **inputs, max_new_tokens=self.load.new, **settings)
            ids, cache = result.sequences, result.past_key_values
        self.model.train()
        return ids

    def logprobs(self, ids):
        sampled = torch.tensor(self.sampled)
        with self.autocast:
            logits = self.model(ids, logits_to_keep=sampled - 1, use_cache=False).logits
        return logits.float().log_softmax(-1).gather(2, ids[:, sampled, None])[..., 0]

    def sync(self):
        """The model that trains is the one that samples."""


def main():
    load, turns = SimpleNamespace(**json.loads(sys.argv[1])), Turns()
    model = AutoModelForCausalLM.from_pretrained(load.model, dtype=torch.float32).train()
    if load.checkpointing:
        model.gradient_checkpointing_enable()
    side = (Exact if load.exact else Stock)(model, load)
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    generator, episodes = torch.Generator().manual_seed(0), load.prompts * load.n

    def random_ids(*shape):
        return torch.randint(100, model.config.vocab_size, shape, generator=generator)

    while True:
        turns.begin()
        with turns.timed("generate"):
            prompts = random_ids(load.prompts, load.length)
            rollouts = side.generate(prompts, random_ids(load.turns - 1, episodes, _OBSERVATION))
        for first in range(0, episodes, load.n):
            with turns.timed("forward"):
                logprobs = side.logprobs(rollouts[first : first + load.n])
                advantages = torch.randn(load.n, 1, generator=generator)
                loss = -((logprobs - logprobs.detach()).exp() * advantages).sum() / (episodes * load.new)
            with turns.timed("backward"):
                loss.backward()
        with turns.timed("optimiser"):
            optimiser.step()
            optimiser.zero_grad()
        with turns.timed("sync"):
            side.sync()
        turns.end()


if __name__ == "__main__":
    main()
