"""Trains as one of several ranks on gloo, or alone, and saves what it saw.

As a script: MODEL FOLDER URL CASE... A case's name holds any of fsdp, lora, turns, server, rloo and split.
With split, a step has several micro-batches, and some groups have no gradient.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
import trl
from accelerate import DistributedType, PartialState
from datasets import Dataset
from peft import LoraConfig

from trueroll.train import GRPOTrainer, RLOOTrainer

QUIET = {"CI": "1", "TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_OFFLINE": "1"}


def uneven_turns(prompts, trainer):
    rows = [[sample] for sample in trainer.sample(prompts)]
    for extra in (1, 2):  # So ranks call `sample` unequally often.
        if going_on := [row for row in rows if row[0].index == 1 and row[0].token_ids[0] % 3 >= extra - 1]:
            later = trainer.sample([[*row[-1].prompt_token_ids, *row[-1].token_ids, 2] for row in going_on])
            for row, sample in zip(going_on, later, strict=True):
                row.append(sample)
    return trainer.rollout_output(rows)


def train(model, folder, url, case, size=1):
    seen, weights = [], []

    def even(prompts, completion_ids, **_):
        seen.append(completion_ids)
        weights.append(
            torch.cat([one.detach().flatten() for one in trainer.policy.merged_weights().values()])
        )
        shares = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
        return [share * (not prompt.startswith("W")) for prompt, share in zip(prompts, shares, strict=True)]

    sharded = "fsdp" in case and size > 1
    extra = {"fsdp": True, "fsdp_config": {"version": 2}} if sharded else {}
    if "server" in case and size > 1:
        extra |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    # Three groups, so that one is split between two ranks. SGD, as Adam would hide a wrong scale.
    prompts = ["Hi", "Name a colour.", "Count to 3.", "Why?", "Well", "So"]
    if "split" in case:
        prompts = [f"{prompt} " * 12 for prompt in prompts]
        extra |= {
            "per_device_train_batch_size": 4 // size,
            "gradient_accumulation_steps": 3,
            "num_generations": 4,
        }
    else:
        extra |= {"per_device_train_batch_size": 6 // size, "num_generations": 2, "beta": 0.1}
    config = (trl.RLOOConfig if "rloo" in case else trl.GRPOConfig)(
        str(folder),
        use_cpu=True,
        max_steps=3,
        warmup_steps=1,  # The first step changes nothing, so two generations have one process's weights.
        max_completion_length=6,
        top_k=50,
        optim="sgd",
        learning_rate=1e-2,
        max_grad_norm=1e9,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **extra,
    )
    if sharded:  # accelerate turns FSDP on only for accelerators.
        PartialState().distributed_type = DistributedType.MULTI_GPU
    trainer = (RLOOTrainer if "rloo" in case else GRPOTrainer)(
        str(model),
        even,
        config,
        Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(target_modules="all-linear") if "lora" in case else None,
        dtype="int16",
        **({"rollout_func": uneven_turns} if "turns" in case else {}),
    )
    trainer.train()
    assert sharded == any(hasattr(parameter, "full_tensor") for parameter in trainer.model.parameters())
    if "vllm_mode" not in extra:
        trainer.engine.close()
    return {
        "seen": seen,
        "exact": [entry["trueroll/exact_fraction"] for entry in trainer.state.log_history[:-1]],
        "change": weights[2] - weights[0],
    }


def check_two_ranks_against_one(model, folder, cases, url=""):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | QUIET | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, "-m", "tests.support.ranks", str(model), str(folder), url, *cases]
    with subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2]) as launcher:
        try:
            alone = {case: train(model, folder, url, case) for case in cases}
            assert launcher.wait(600) == 0
        finally:
            launcher.terminate()  # It ends its ranks.
    for case, one in alone.items():
        first, second = (torch.load(folder / f"{case}-{rank}.pt") for rank in "01")
        assert first["exact"] == second["exact"] == one["exact"] == [1, 1, 1], case
        for step in (0, 1):
            assert first["seen"][step] + second["seen"][step] == one["seen"][step], case
        assert torch.equal(first["change"], second["change"]), case
        # Sums in another order. Without the reduction, or with a sum for the mean, the gap is about 1.
        assert (first["change"] - one["change"]).norm() < 1e-3 * one["change"].norm(), case


if __name__ == "__main__":
    model, folder, url, *cases = sys.argv[1:]
    for case in cases:
        torch.save(train(model, folder, url, case, 2), Path(folder, f"{case}-{os.environ['RANK']}.pt"))
    torch.distributed.destroy_process_group()
