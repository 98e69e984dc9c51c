"""A reward for `main_ppo`, and a record of what its loss is given. Loaded as one of verl's modules."""

import json
from pathlib import Path

import torch
from verl.workers import engine_workers
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

FIELDS = ["rollout_log_probs", "old_log_probs", "ref_log_prob"]


def reward(solution_str, **_):
    return sum(solution_str.encode()) % 7


def recorded_loss(config, model_output, data, dp_group=None):
    """Writes a line for each micro-batch, with each logprob as the integer that has its bits."""
    found = {name: torch.cat(data[name].unbind()) for name in FIELDS if name in data}
    sampled = data["response_mask"].to_padded_tensor(0).bool()
    found["log_probs"] = no_padding_2_padding(model_output["log_probs"], data)[sampled].detach()
    line = {name: values.float().view(torch.int32).tolist() for name, values in found.items()}
    line |= {"step": int(data["global_steps"][0]), "prompts": [ids.tolist() for ids in data["prompts"]]}
    line["rank"] = rank = torch.distributed.get_rank()
    with (Path.home() / f"rank-{rank}.jsonl").open("a") as file:
        print(json.dumps(line), file=file)
    return ppo_loss(config, model_output, data, dp_group)


engine_workers.ppo_loss = recorded_loss
