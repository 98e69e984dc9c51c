"""Two ranks give the exact actor batches that a run of `main_ppo` does not make. torchrun starts this.

The rows are padded, as verl's older trainer has them. They have a tool's tokens and a temperature each, and
one micro-batch of the second rank has no sampled token at all, as happens with verl's filler rows.
"""

import json
import sys

import torch
from job import configured
from tensordict import TensorDict
from transformers import AutoModelForCausalLM
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine import EngineRegistry
from verl.workers.utils.padding import left_right_2_no_padding, no_padding_2_padding

from trueroll.core import RequestError
from trueroll.train import ExactPolicy

PROMPT_WIDTH = 3
IDS = torch.tensor(
    [
        [[5, 6, 7, 8, 9, 10], [0, 4, 4, 8, 0, 0], [5, 6, 7, 8, 3, 0], [0, 4, 4, 9, 9, 9]],
        [[0, 0, 2, 2, 0, 0], [5, 6, 7, 9, 8, 7], [0, 0, 2, 2, 0, 0], [0, 6, 7, 3, 3, 0]],
    ]
)
IS_SAMPLED = (IDS > 2) & (torch.arange(6) >= PROMPT_WIDTH)
IS_SAMPLED[0, 0, 4] = False  # A tool's token.
TEMPERATURES = torch.tensor([0.5, 1.0, 0.7, 2.0])


def batch_of(rank):
    ids, real = IDS[rank], (IDS[rank] != 0).long()
    fields = {
        "input_ids": ids,
        "attention_mask": real,
        "position_ids": (real.cumsum(1) - 1).clamp(min=0),
        "prompts": ids[:, :PROMPT_WIDTH],
        "responses": ids[:, PROMPT_WIDTH:],
        "response_mask": IS_SAMPLED[rank, :, PROMPT_WIDTH:].long(),
        "temperature": TEMPERATURES,
    }
    batch = left_right_2_no_padding(TensorDict(fields, batch_size=len(ids)))
    options = {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2, "return_model_output": True}
    tensordict_utils.assign_non_tensor(batch, **options)
    return batch


def loss_function(model_output, data, dp_group):
    logprobs = no_padding_2_padding(model_output["log_probs"], data)
    return (logprobs * data["response_mask"]).sum() / data["batch_num_tokens"] * data["dp_size"], {}


def compared(folder, fsdp_size):
    """With one pass of an unsharded policy over the rows of both ranks."""
    settings = "actor.strategy=trueroll", "actor.ppo_micro_batch_size_per_gpu=2"
    config = configured(folder, *settings, f"actor.fsdp_config.fsdp_size={fsdp_size}").actor_rollout_ref
    actor, model = omega_conf_to_dataclass(config.actor), omega_conf_to_dataclass(config.model)
    engine = EngineRegistry.new(
        "language_model", "trueroll", model, actor.engine, actor.optim, actor.checkpoint
    )
    engine.initialize()
    rank = torch.distributed.get_rank()
    batch = batch_of(rank)
    with engine.train_mode(zero_grad_on_exit=False):
        output = engine.forward_backward_batch(batch, loss_function)
    found = no_padding_2_padding(output["model_output"]["log_probs"], batch)

    policy = ExactPolicy(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    ids, is_sampled, temperatures = IDS.flatten(0, 1), IS_SAMPLED.flatten(0, 1), TEMPERATURES.repeat(2)
    wanted = policy.score(ids, ids != 0, loss_mask=is_sampled, temperature=temperatures[:, None]).logprobs
    wanted[is_sampled].mean().backward()
    gaps = [
        (shard.grad.full_tensor() - whole.grad).norm() / whole.grad.norm()
        for shard, whole in zip(engine.module.parameters(), policy.parameters(), strict=True)
    ]
    is_exact = torch.equal(found, wanted.view_as(IDS)[rank, :, PROMPT_WIDTH:])
    return {
        "is_exact": is_exact,
        "gradient_gap": float(max(gaps)),
        "images": refusal_of_images(engine, batch),
    }


def refusal_of_images(engine, batch):
    media = [{"pixel_values": torch.zeros(4, 6)}, None, {}, {}]
    tensordict_utils.assign_non_tensor_stack(batch, "multi_modal_inputs", media)
    try:
        engine.forward_backward_batch(batch, loss_function)
    except RequestError as error:
        return str(error)
    return "No error."


torch.distributed.init_process_group("gloo")
findings = [None, None]
torch.distributed.all_gather_object(findings, [compared(sys.argv[1], fsdp_size) for fsdp_size in (-1, 1)])
if torch.distributed.get_rank() == 0:
    print("FINDINGS" + json.dumps([found for of_rank in findings for found in of_rank]), flush=True)
torch.distributed.destroy_process_group()
