"""The exact policy on two FSDP2 ranks over gloo."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.support.families import family_folder
from tests.support.tiny import write_tiny_model
from tests.support.training import load, same_bits, with_lora
from trueroll.train import ExactPolicy

ROOT = Path(__file__).parents[2]
# The ranks' trees differ, and only one of them has masks.
IDS = [torch.tensor([[5, 6, 7, 8], [5, 6, 9, 3]]), torch.tensor([[9, 8, 7, 6, 5, 4]])]
MASKS = [None, torch.stack([IDS[1], IDS[1] + 20], 2)]


def backward(policy, rank):
    scores = policy.score(IDS[rank], masks=MASKS[rank], whole_entropy=True)
    (scores.logprobs + scores.entropy).sum().backward()
    return scores.logprobs


def check_rank(rank, store, folders):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh, narrow = dist.init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16)
    for folder, lora, checkpointed in zip(folders, (False, False, True), (False, True, False), strict=True):
        alone, sharded = (with_lora(load(folder)) if lora else load(folder).train() for _ in range(2))
        logprobs = [backward(ExactPolicy(alone, threads=1), each) for each in range(2)]
        if checkpointed:
            sharded.gradient_checkpointing_enable()
        for module in (*sharded.base_model.get_decoder().layers, sharded):
            fully_shard(module, mesh=mesh, mp_policy=narrow)
        assert same_bits(backward(ExactPolicy(sharded, threads=1), rank), logprobs[rank])
        for ours, wanted in zip(sharded.parameters(), alone.parameters(), strict=True):
            if wanted.requires_grad:
                torch.testing.assert_close(ours.grad.full_tensor(), wanted.grad / 2)
    dist.destroy_process_group()


def test_ranks_have_one_processs_bits_and_the_mean_of_its_gradients(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    folders = [family_folder("qwen3_next"), family_folder("gemma3"), tiny_model]
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store", folders), 2)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_rank_peaks_at_under_two_thirds_of_one_process(tmp_path):
    folder = write_tiny_model(tmp_path, hidden_size=384, intermediate_size=1536, num_hidden_layers=12)
    command = [sys.executable, ROOT / "benchmarks/shards.py", "--model", folder]
    assert 0.5 <= float(subprocess.check_output(command, text=True).split()[-1]) < 2 / 3
