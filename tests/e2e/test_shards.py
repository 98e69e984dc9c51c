"""The exact policy on two FSDP2 ranks over gloo."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.support.families import family_folder
from tests.support.images import png
from tests.support.tiny import write_tiny_model
from tests.support.towers import image_prompt, tower_folder, tower_processor
from tests.support.training import load, load_with_tower, same_bits, with_lora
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
    for lora in (False, True):
        check_towers(rank, mesh, lora)
    dist.destroy_process_group()


def backward_with_images(policy, images):
    prompt = image_prompt("qwen3_vl", [3, 4], *(png(seed, 16, 24) for seed in range(images)), [5, 6])
    arrays = tower_processor("qwen3_vl").model_inputs([prompt])
    pixels = {key: torch.from_numpy(arrays[key]) for key in ("pixel_values", "image_grid_thw") if images}
    logprobs = policy.score(torch.tensor([prompt.token_ids]), **pixels).logprobs
    logprobs.sum().backward()
    return logprobs


def check_towers(rank, mesh, lora):
    """The ranks have different numbers of images, and then one has none, and then neither has any."""
    alone, sharded = (load_with_tower(tower_folder("qwen3_vl")).train() for _ in range(2))
    if lora:
        alone, sharded = (with_lora(model, target_modules=["proj", "o_proj"]) for model in (alone, sharded))
    else:
        sharded.gradient_checkpointing_enable()
    for module in (*sharded.get_encoder("image").blocks, *sharded.get_decoder().layers, sharded):
        fully_shard(module, mesh=mesh)
    for counts in ((1, 2), (0, 1), (0, 0)):
        logprobs = [backward_with_images(ExactPolicy(alone, threads=1), count) for count in counts]
        assert same_bits(backward_with_images(ExactPolicy(sharded, threads=1), counts[rank]), logprobs[rank])
    for ours, wanted in zip(sharded.parameters(), alone.parameters(), strict=True):
        if wanted.requires_grad:
            torch.testing.assert_close(ours.grad.full_tensor(), wanted.grad / 2, rtol=1e-4, atol=1e-4)
    ours, wanted = (ExactPolicy(model, threads=1).merged_weights() for model in (sharded, alone))
    assert ours.keys() == wanted.keys() and all(torch.equal(ours[name], wanted[name]) for name in wanted)


def test_ranks_have_one_processs_bits_and_the_mean_of_its_gradients(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    folders = [family_folder("qwen3_next"), family_folder("gemma3"), tiny_model]
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store", folders), 2)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_rank_peaks_at_under_two_thirds_of_one_process(tmp_path):
    folder = write_tiny_model(tmp_path, hidden_size=384, intermediate_size=1536, num_hidden_layers=12)
    command = [sys.executable, ROOT / "benchmarks/shards.py", "--model", folder]
    assert 0.5 <= float(subprocess.check_output(command, text=True).split()[-1]) < 2 / 3
