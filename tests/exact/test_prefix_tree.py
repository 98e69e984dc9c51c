"""A pass computes each shared prefix once, with the engine's bits and the gradients of an unshared pass."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.families import FAMILIES, family_folder
from tests.support.tiny import write_tiny_model
from tests.support.training import NUCLEUS, load, placed_policy, same_bits, start, with_lora
from tests.support.trees import random_tree
from trueroll.core.arithmetic import DTYPES
from trueroll.devices.cpu.tensor_kernels import CpuKernels
from trueroll.devices.prefix_tree import PrefixTree
from trueroll.train import ExactPolicy, RolloutBatch

SHORT = replace(NUCLEUS, max_tokens=3, n=2)


@pytest.mark.parametrize("seed", range(200))
def test_a_row_is_one_distinct_prefix(seed):
    rng = random.Random(seed)
    sequences = [[rng.choice([1, 256]) for _ in range(rng.randint(1, 9))] for _ in range(rng.randint(1, 9))]
    tree = PrefixTree([np.array(ids) for ids in sequences])
    rows = {
        (tuple(ids[: position + 1]), int(row))
        for ids, path in zip(sequences, tree.paths, strict=True)
        for position, row in enumerate(path)
    }
    assert sorted(row for _, row in rows) == list(range(len(tree)))
    assert len({prefix for prefix, _ in rows}) == len(tree)
    assert all((tree.token_ids[row], tree.positions[row]) == (ids[-1], len(ids) - 1) for ids, row in rows)

    prefix_of, ends = {row: prefix for prefix, row in rows}, {-1: ()}
    for segment in (segment for level in tree.levels(longest=3) for segment in level):
        own = tree.token_ids[segment.rows].tolist()
        ends[segment.number] = (*ends[segment.parent], *own)
        assert ends[segment.number] == prefix_of[segment.rows[-1]] and len(own) <= 3
    assert sum(len(segment.rows) for level in tree.levels() for segment in level) == len(tree)


def gradients_of(policy, samples_and_factors):
    policy.zero_grad()
    for samples, factors in samples_and_factors:
        batch = RolloutBatch.from_samples(samples, SHORT, packed=True)
        scores = policy(batch)
        assert same_bits(scores.logprobs, batch.logprobs)
        (
            (scores.logprobs + scores.entropy).cpu() * torch.tensor(factors)[batch.sequence_ids]
        ).sum().backward()
    return {name: p.grad.clone() for name, p in policy.named_parameters() if p.requires_grad}


def check_against_unshared(policy, folder, dtype, prompts):
    with start(folder, dtype) as engine:
        policy.sync(engine)
        samples = engine.generate(prompts, SHORT)
    factors = np.random.default_rng(0).standard_normal(len(samples)).tolist()
    shared = gradients_of(policy, [(samples, factors)])
    alone = gradients_of(
        policy, [([sample], [factor]) for sample, factor in zip(samples, factors, strict=True)]
    )
    errors = {name: float((shared[name] - alone[name]).norm() / alone[name].norm()) for name in alone}
    # A prefix that missed one branch's gradient would be off by 0.1. On the CPU, only the order of float32
    # sums differs. A GPU rounds a row's gradient to bfloat16: once if it is shared, or else for each branch.
    tolerance = 2**-24 * 500 if policy._kernels.backward_dtype == torch.float32 else 2**-8 * 8
    assert max(errors.values()) < tolerance, errors


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_on_a_random_tree(family):
    seed = list(FAMILIES).index(family)
    model = load(family_folder(family)).train()
    if seed % 2:
        model.gradient_checkpointing_enable()
    model = with_lora(model, target_modules=["o_proj"]) if seed % 3 == 0 else model
    policy = ExactPolicy(model, threads=2)
    check_against_unshared(policy, family_folder(family), "int16", random_tree(seed, 5, 80))


@pytest.mark.slow
@pytest.mark.parametrize("window", [None, 9, 150])
@pytest.mark.parametrize("dtype", DTYPES)
def test_long_branches_in_every_dtype(tmp_path, dtype, window):
    folder = write_tiny_model(tmp_path, "mistral", sliding_window=window, max_position_embeddings=4096)
    prompts = random_tree(window or 0, 4, 700)
    check_against_unshared(placed_policy(load(folder), dtype, threads=2), folder, dtype, prompts)


@pytest.mark.slow
def test_a_state_forks_after_several_blocks():
    folder, trunk = family_folder("qwen3_5"), [3 + i * i % 190 for i in range(600)]
    prompts = [trunk, [*trunk[:512], 7, 8], [*trunk[:514], 9], [*trunk[:1], 5]]
    check_against_unshared(ExactPolicy(load(folder), threads=1), folder, "int16", prompts)


def test_a_groups_prompt_goes_through_the_layers_once(tiny_model):
    prompt = list(range(10, 110))
    ids = torch.tensor([[*prompt, first, 5, 6] for first in (1, 2, 3, 3)])
    policy = ExactPolicy(load(tiny_model), threads=1)
    with mock.patch.object(CpuKernels, "linear", autospec=True, side_effect=CpuKernels.linear) as linear:
        policy.score(ids)
    # Each sequence's last token predicts nothing, and is left out.
    assert max(len(call.args[1]) for call in linear.call_args_list) == 100 + 3 * 2
