"""`ExactPolicy.score` takes a trainer's own tensors, however they are laid out."""

import gc
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support.families import family_folder
from tests.support.training import (
    LAYOUTS,
    NUCLEUS,
    PROMPTS,
    SETTINGS,
    converse,
    gradients,
    load,
    same_bits,
    start,
)
from tests.support.trees import random_tree
from trueroll import SamplingParams
from trueroll.core import RequestError
from trueroll.devices.cpu.tree_attention import CpuTreeAttention
from trueroll.train import ExactPolicy, RolloutBatch
from trueroll.train.head import Head


@pytest.fixture(scope="module")
def engine(tiny_model):
    with start(tiny_model) as engine:
        yield engine


@pytest.fixture(scope="module")
def policy(tiny_model):
    return ExactPolicy(load(tiny_model), threads=1)


def padded_masks(batch):
    rows = batch.mask_ids.split(batch.mask_offsets.diff().tolist())
    return torch.nn.utils.rnn.pad_sequence(rows, True, -1).unflatten(0, batch.input_ids.shape)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_has_the_samplers_bits_and_the_batchs_gradients(engine, policy, layout, autocast):
    settings = [replace(SETTINGS[name], n=2) for name in ("nucleus", "whole", "min_p")]
    entries = [(turns, params) for params in settings for turns in converse(engine, PROMPTS, params)]
    batch = RolloutBatch.from_samples(*zip(*entries, strict=True), **LAYOUTS[layout])
    wanted = gradients(policy, policy(batch))
    tensors = (
        {"position_ids": batch.position_ids}
        if batch.packed
        else {"attention_mask": batch.attention_mask.long()}
    )
    for masks in (padded_masks(batch), (batch.mask_offsets, batch.mask_ids)):
        with torch.autocast("cpu", torch.bfloat16, autocast):
            scores = policy.score(
                batch.input_ids,
                **tensors,
                loss_mask=batch.loss_mask,
                temperature=batch.temperatures,
                masks=masks,
            )
            found = gradients(policy, scores)
        assert same_bits(scores.logprobs, batch.logprobs)
        assert all(same_bits(found[name], wanted[name]) for name in wanted)


@pytest.mark.parametrize("seed", range(5))
def test_by_default_all_tokens_have_the_engines_prompt_logprobs(engine, policy, seed):
    """As TRL has them: prompts padded on the left, and completions on the right."""
    sequences = random_tree(seed, 6, 90)
    ids, wanted = torch.full((6, 600), -100), torch.zeros(6, 600)
    samples = engine.generate(sequences, SamplingParams(max_tokens=0, prompt_logprobs=0))
    for row, (sequence, sample) in enumerate(zip(sequences, samples, strict=True)):
        ids[row, row : row + len(sequence)] = torch.tensor(sequence)
        wanted[row, row + 1 : row + len(sequence)] = torch.tensor(
            [entry.chosen.logprob for entry in sample.prompt_logprobs[1:]]
        )
    assert same_bits(policy.score(ids, ids >= 0).logprobs, wanted)


@pytest.mark.parametrize("family", ["granite", "qwen3_5"])
def test_chosen_ids_and_hidden_states_have_transformers_values_and_gradients(family):
    model = load(family_folder(family))
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 7, 3, 4], [5, 6, 9, 0, 0]])
    real = ids > 0
    scored = real & (torch.arange(5) > 0)
    chosen = torch.randint(200, (3, 5, 4), generator=torch.Generator().manual_seed(0))
    hidden = model.model(ids).last_hidden_state * real[..., None]
    logprobs = (model(ids).logits / 0.7).log_softmax(-1).roll(1, 1).gather(2, chosen) * scored[..., None]
    scores = ExactPolicy(model, "float32").score(ids, real, temperature=0.7, token_ids=chosen, hidden=True)
    torch.testing.assert_close(scores.token_logprobs, logprobs, rtol=0, atol=1e-4)
    torch.testing.assert_close(scores.hidden, hidden, rtol=0, atol=1e-4)
    theirs, ours = (
        gradients(model, [logprobs, hidden]),
        gradients(model, [scores.token_logprobs, scores.hidden]),
    )
    assert max((ours[name] - theirs[name]).norm() / theirs[name].norm() for name in theirs) < 2**-24 * 2000


def test_chosen_ids_have_the_samplers_bits_and_are_impossible_outside_the_mask(engine, policy):
    samples = engine.generate(PROMPTS, NUCLEUS)
    batch = RolloutBatch.from_samples(samples, NUCLEUS)
    every_id = torch.arange(policy.config.vocab_size).expand(*batch.input_ids.shape, -1)
    scores = policy(batch, token_ids=every_id)
    assert same_bits(scores.token_logprobs.gather(2, batch.input_ids[..., None])[..., 0], batch.logprobs)
    possible = scores.token_logprobs[batch.loss_mask] > -torch.inf
    assert torch.equal(possible.sum(1), batch.mask_offsets.diff()[batch.loss_mask.flatten()])
    torch.testing.assert_close(scores.token_logprobs[batch.loss_mask].exp().sum(1), torch.ones(len(possible)))
    assert all(gradient.isfinite().all() for gradient in gradients(policy, [scores.token_logprobs]).values())


def test_the_whole_entropy_ignores_masks(policy):
    ids = torch.tensor([[5, 6, 7]])
    masked = policy.score(ids, masks=ids[..., None], whole_entropy=True)
    assert same_bits(masked.entropy, policy.score(ids).entropy)
    assert not masked.logprobs.any() and not policy.score(ids, masks=ids[..., None]).entropy.any()


@pytest.mark.parametrize("edited", ["input_ids", "attention_mask", "loss_mask", "token_ids"])
def test_editing_a_tensor_before_the_backward_pass_changes_no_gradient(policy, edited):
    ids = torch.tensor([[5, 6, 7], [8, 9, 10]])
    tensors = {
        "input_ids": ids,
        "attention_mask": ids > 0,
        "loss_mask": torch.tensor([[False, True, True]] * 2),
        "token_ids": ids[..., None] + 1,
    }
    before, after = (policy.score(**tensors, hidden=True) for _ in range(2))
    wanted = gradients(policy, vars(before).values())
    tensors[edited][0] = 0
    found = gradients(policy, vars(after).values())
    assert all(same_bits(found[name], wanted[name]) for name in wanted)


def test_editing_the_ids_of_csr_masks_before_the_backward_pass_is_refused(policy):
    mask_ids = torch.tensor([6, 7])
    scores = policy.score(torch.tensor([[5, 6]]), masks=(torch.tensor([0, 0, 2]), mask_ids))
    mask_ids[1] = 8
    with pytest.raises(RuntimeError, match="inplace"):
        scores.logprobs.sum().backward()


def test_tensors_that_were_made_in_inference_mode_can_be_trained_on(policy):
    with torch.inference_mode():
        ids = torch.tensor([[5, 6]])
        real, masks = ids > 0, (torch.tensor([0, 0, 2]), torch.tensor([6, 7]))
    scores = policy.score(ids, real, masks=masks, hidden=True)
    assert all(gradient.any() for gradient in gradients(policy, [*scores, scores.hidden]).values())


def test_scores_are_the_pair_of_logprobs_and_entropy(policy):
    logprobs, entropy = scores = policy.score(torch.tensor([[5, 6]]), hidden=True)
    assert len(scores) == 2 and scores[0] is logprobs is scores.logprobs and scores[1] is entropy


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"find_unused_parameters": True}])
def test_ddp_reduces_the_gradients_of_every_step(engine, tiny_model, monkeypatch, options):
    batch, reduced = RolloutBatch.from_samples(engine.generate(PROMPTS, NUCLEUS), NUCLEUS), set()

    def reduce(_, bucket):
        reduced.add(step)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = DistributedDataParallel(ExactPolicy(load(tiny_model), threads=1), **options)
        wrapped.register_comm_hook(None, reduce)
        for step in range(3):  # noqa: B007
            logprobs = wrapped(batch).logprobs
            assert same_bits(logprobs, batch.logprobs)
            logprobs.sum().backward()
    finally:
        dist.destroy_process_group()
    assert reduced == {0, 1, 2}


IDS = torch.tensor([[5, 6, 7]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": [[5, 6]]}, "input_ids is a list"),
        ({"input_ids": IDS[0]}, r"shape \[3\]. Give integers of shape \[rows, tokens\]"),
        ({"input_ids": IDS.float()}, "torch.float32"),
        ({"input_ids": -IDS}, "input_ids"),
        ({"input_ids": IDS * 1000}, "vocabulary"),
        ({"attention_mask": torch.zeros(1, 3)}, "no token but padding"),
        ({"attention_mask": torch.tensor([[1, 1, 2]])}, "0 or 1"),
        ({"attention_mask": torch.ones(1, 1, 3, 3)}, r"attention_mask .* Give shape \[1, 3\]"),
        ({"position_ids": IDS}, r"position_ids\[0, 0\] is 5"),
        ({"position_ids": torch.tensor([[0, 1, 3]])}, r"position_ids\[0, 2\] is 3"),
        ({"position_ids": torch.zeros(3, 1, 3).long()}, "position_ids is a tensor"),
        ({"loss_mask": torch.tensor([[1, 1, 0]])}, r"loss_mask\[0, 0\].*do not shift"),
        ({"temperature": 0}, "above 0"),
        ({"temperature": torch.nan}, "above 0"),
        ({"temperature": torch.ones(3)}, "temperature is a tensor"),
        ({"temperature": None}, "temperature"),
        ({"masks": IDS.roll(-1)[..., None]}, r"input_ids\[0, 1\] does not name that token"),
        ({"masks": IDS[..., None].expand(1, 3, 2)}, "twice"),
        ({"masks": (torch.tensor([0, 1]), torch.tensor([6]))}, "must be 4 numbers"),
        ({"masks": IDS}, "masks is a tensor"),
        ({"token_ids": IDS}, r"token_ids .* \[1, 3, k\]"),
        ({"token_ids": IDS[..., None] * 1000}, "vocabulary"),
    ],
)
def test_tensors_that_cannot_be_right_are_refused_by_name(policy, arguments, message):
    with pytest.raises(RequestError, match=message):
        policy.score(**{"input_ids": IDS} | arguments)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loss_that_is_kept_after_its_backward_pass_holds_no_buffers(tiny_model, checkpointing):
    def holders():
        return sum(type(value) in (CpuTreeAttention, Head) for value in gc.get_objects())

    model = load(tiny_model).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    gc.collect()
    before = holders()
    loss = ExactPolicy(model, threads=1).score(IDS).logprobs.sum()
    loss.backward(retain_graph=True)
    assert holders() == before + 2
    loss.backward()
    assert holders() == before
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
