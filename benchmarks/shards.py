"""A pass's peak memory for weights and gradients, alone and on two FSDP2 ranks over gloo. It needs Linux.

    python benchmarks/shards.py [--model MODEL]

The batch is tiny, so activations do not count. The peak is the rank's parameters, plus how far its resident
memory rises during the pass.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from trueroll.train import ExactPolicy


def resident_bytes(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def measure(rank, ranks, name, folder):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        mesh = dist.init_device_mesh("cpu", (ranks,))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    policy = ExactPolicy(model, threads=1)
    for _ in range(2):  # The first pass loads libraries and pages the weights in.
        model.zero_grad()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = resident_bytes("VmRSS")
        policy.score(torch.tensor([[5, 6, 7, 8 + rank]])).logprobs.sum().backward()
    held = sum((p.to_local() if ranks > 1 else p).nbytes for p in model.parameters())
    Path(folder, str(rank)).write_text(str(held + resident_bytes("VmHWM") - before))
    if ranks > 1:
        dist.destroy_process_group()


def peak_bytes(name, ranks):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(measure, (ranks, name, folder), ranks)
        return max(int(Path(folder, str(rank)).read_text()) for rank in range(ranks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    # With this threshold, glibc gives every freed tensor back at once.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "16384", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    alone, sharded = peak_bytes(name, 1), peak_bytes(name, 2)
    print(f"Alone: {alone / 1e6:.0f} MB. One of two: {sharded / 1e6:.0f} MB. Ratio: {sharded / alone:.2f}")
